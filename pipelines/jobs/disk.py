"""A job's output on a disk, where a lock keeps other runs out and `current` is a link.

Batches lie beside the versions, and unchanged files are hard links. A removed version's folder of
codes is put by, and the next run changes only the links in it that differ.
"""

import logging
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from dask_strata import atomic, locks, storage
from dask_strata.errors import MissingFileError, OccupiedPathError
from dask_strata.pipelines.jobs import state
from dask_strata.pipelines.jobs.errors import JobRunningError
from dask_strata.pipelines.jobs.output import Output
from dask_strata.pipelines.jobs.upgrade import is_older, upgrade

logger = logging.getLogger(__name__)

LOCK = ".lock"
_BATCH = re.compile(r"\d{6,}(-[0-9a-f]{16})?")
_VERSION = re.compile(r"\d{8}T\d{6}\.\d{6}Z")


class DiskOutput(Output):
    """The folder, for one run that holds its lock."""

    def __init__(self, folder: Path) -> None:
        super().__init__(str(folder))
        self.folder = folder
        self.current = folder / "current"
        self._home = folder / "versions"
        self.batches = folder / "batches"
        self._spare_codes = self.batches / ".strata-codes"
        if self.current.exists() and not self.current.is_symlink():
            raise OccupiedPathError(
                f"{self.current} is not the link that a job makes. Move it, or choose another "
                "output. To copy a job's folder, keep its links, as `cp -a` does."
            )
        self.previous = folder / self.current.readlink() if self.current.is_symlink() else None
        self.has_published = bool(self.previous)
        # A version with a log was published. Starting afresh would remove it, and its frozen bins.
        logged = [name for name in self._versions() if (folder / "runs" / name).exists()]
        if logged and not self.previous:
            raise MissingFileError(
                f"The link {self.current} is gone. Put it back with `ln -s versions/{max(logged)} "
                f"current` in {folder}, or remove that folder to start afresh."
            )

    def published(self, name: str) -> str | None:
        path = self.previous / name if self.previous else None
        return str(path) if path and path.exists() else None

    def holding_counts(self) -> list[Path]:
        """The folders of all versions and batches."""
        batches = filter(_BATCH.fullmatch, self.batch_names())
        return [*(self._home / v for v in self._versions()), *(self.batches / b for b in batches)]

    def batch_names(self) -> set[str]:
        return atomic.entries(*atomic.located(self.batches))

    def batch(self, name: str) -> Path:
        return self.batches / name

    @contextmanager
    def drafting(self, batches: Collection[str]) -> Iterator[None]:
        last = self.previous.name if self.previous else ""
        # Versions after the published one were left by killed runs, and may be filling the disk.
        self._remove([name for name in self._versions() if name > last])
        self._keep_batches(batches)
        try:
            with ExitStack() as self._building:
                new = atomic.new_folder(self._home / self.run)
                self.draft = Path(self._building.enter_context(new))
                yield
        finally:
            # An interrupt can fall just after the link has moved, so the link itself decides.
            if self.current.resolve() == (self._home / self.run).resolve():
                retired = [name for name in self._versions() if name not in (last, self.run)]
                self._put_codes_by(retired)
                self._remove(retired)
                self._keep_batches(self._new_batches)
            else:
                self._remove([self.run])
                self._keep_batches(batches)
                _remove_if_empty(self._home)

    def carry(self, folder: str, wanted: Callable[[str], bool] = bool) -> None:
        if folder == "codes":
            with suppress(FileNotFoundError):
                self._spare_codes.rename(self.draft / "codes")
        source, target = f"{self.previous}/{folder}", f"{self.draft}/{folder}"
        os.makedirs(target, exist_ok=True)
        entries = {entry.name: entry for entry in os.scandir(source) if wanted(entry.name)}
        for there in list(os.scandir(target)):
            if there.name in entries and entries[there.name].inode() == there.inode():
                del entries[there.name]
            else:
                os.unlink(there)
        for entry in entries.values():
            if entry.is_dir():
                self.carry(f"{folder}/{entry.name}")
            else:
                _link(entry.path, f"{target}/{entry.name}")

    def results(self, folder: str) -> str:
        return str(self.draft / folder)

    def result_paths(self, folder: str) -> dict[str, str]:
        return {name: f"{self.draft}/{folder}/{name}" for name in os.listdir(self.draft / folder)}

    def _put_codes_by(self, retired: Collection[str]) -> None:
        atomic.remove(*atomic.located(self._spare_codes))
        codes = self._home / max(retired, default=self.run) / "codes"
        try:
            # `carry` expects only files there.
            if retired and codes.exists() and all(e.is_file() for e in list(os.scandir(codes))):
                codes.rename(self._spare_codes)
        except OSError as error:
            logger.info("Could not put %s by: %s", codes, error)

    def publish(self, batches: Collection[str]) -> None:
        self._new_batches = batches
        for folder, _, _ in os.walk(self.draft):
            _flush(folder)
        if (added := self.draft / "batches").exists():
            with atomic.writing(self.batches):
                self.batches.mkdir(exist_ok=True)
                for batch in added.iterdir():
                    batch.rename(self.batches / batch.name)
            added.rmdir()
            for changed in (self.batches, self.draft, self.folder):
                _flush(changed)
        self._building.close()
        _flush(self._home)
        link = self._home / self.run / ".link"
        link.symlink_to(link.parent.relative_to(self.folder))
        link.replace(self.current)
        _flush(self.folder)

    def _versions(self) -> list[str]:
        """The names of the whole versions, which their state shows to be ours."""
        found = (path for path in self._home.glob("*") if _VERSION.fullmatch(path.name))
        return [path.name for path in found if storage.holds(path / "state", state.KIND)]

    def _keep_batches(self, names: Collection[str]) -> None:
        """Remove every other batch, which its sketch shows to be ours."""
        others = atomic.entries(*atomic.located(self.batches)).difference(names)
        found = (self.batches / name for name in filter(_BATCH.fullmatch, others))
        ours = [path.name for path in found if storage.holds(path / "sketch", "sketch")]
        if others:
            self._remove(ours, self.batches)
            _remove_if_empty(self.batches)

    def _remove(self, names: Collection[str], folder: Path | None = None) -> None:
        """Remove these versions, or these entries of `folder`, and what killed runs left there."""
        fs, home = atomic.located(folder or self._home)
        for name in atomic.entries(fs, home).intersection(names):
            try:
                # Half of a version may lack its state, but a draft is known by its name.
                os.rename(f"{home}/{name}", atomic.scratch(home, "tmp"))
            except OSError as error:
                logger.warning("Could not remove %s/%s: %s", home, name, error)
        for name in filter(atomic.SCRATCH.fullmatch, atomic.entries(fs, home)):
            atomic.remove(fs, f"{home}/{name}")


@contextmanager
def locked(folder: Path) -> Iterator[DiskOutput]:
    """Hold the folder. A first run that comes to nothing leaves nothing."""
    with ExitStack() as stack:
        if not folder.exists():
            stack.callback(_remove_if_empty, folder)
        with atomic.writing(f"to the output folder {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
            held = stack.enter_context(locks.attempt(folder / LOCK))
        if not held:
            raise JobRunningError(f"Another run is writing to {folder}, so this one did nothing.")
        output = DiskOutput(folder)
        if output.previous and is_older(output.previous):
            upgrade(output.previous, output.holding_counts)
        yield output


@contextmanager
def untouched(folder: Path) -> Iterator[DiskOutput]:
    """For a dry run. What an earlier release published is upgraded in a copy, less its results."""
    output = DiskOutput(folder)
    with ExitStack() as stack:
        if output.previous and is_older(output.previous):
            copy = Path(stack.enter_context(TemporaryDirectory()), output.previous.name)
            results = shutil.ignore_patterns("codes", "model", "predictions")
            output.previous = shutil.copytree(output.previous, copy, ignore=results)
            upgrade(copy, lambda: [copy])
        yield output


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError as error:  # Some mounted file systems have no hard links.
        logger.debug("Copying %s, which cannot be linked: %s", source, error)
        shutil.copyfile(source, target)


def _flush(folder: str | Path) -> None:
    """Make a folder's entries outlast a power cut. Each file was flushed as it was written."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
