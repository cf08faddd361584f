"""A job's output in an object store, laid out as `published.py` says.

There is no lock. A run may publish only if `current` is still as it found it, and the store's
conditional write decides that. So versions form one chain, and are numbered along it.

Once version n is published, no other draft of number n or less can be. A later version lists only
objects of version n, and its own. Hence its run may remove every object of number n or less that
it does not list, whatever other runs are doing, and it touches no other. No clock is trusted.
"""

import posixpath
import shutil
import tempfile
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from zipfile import ZipFile

from dask_strata import atomic, object_stores, published, urls
from dask_strata.errors import (
    FileAccessError,
    InvalidValueError,
    MissingFileError,
    OccupiedPathError,
)
from dask_strata.pipelines.jobs.errors import JobRunningError
from dask_strata.pipelines.jobs.output import Output
from dask_strata.published import OBJECTS, Entry, Version

logger = urls.logger(__name__)

#: So many versions `current` remembers, for a run that did not hear whether its write succeeded.
_REMEMBERED = 32


class StoreOutput(Output):
    def __init__(self, url: str, scratch: Path) -> None:
        super().__init__(url)
        self._url, self._scratch = urls.public(url), scratch
        self._fs, root = atomic.located(url)
        self._root = root = root.rstrip("/")
        if not object_stores.is_s3(self._fs):
            raise self._unconditional()
        with atomic.reading(self._url):
            # Listed first, since a version that appears in between is no sign of a lost pointer.
            versions = self._versions()
            self._etag, self._chain = self._pointer()
            if not self._chain:
                self._check_never_published(versions)
            none = Version(root, "", {})
            self._base = Version.load(self._fs, root, self._chain[0]) if self._chain else none
            #: Listed once. What other runs add from here on is theirs or a later run's to remove.
            self._objects = set(self._fs.find(f"{root}/{OBJECTS}"))
        self.has_published = bool(self._chain)
        self._number = _number(self._base.name) + 1 if self._chain else 1

    def published(self, name: str) -> str | None:
        folder = self._base.folder_of(name)
        return folder and self._url_of(folder)

    def batch_names(self) -> set[str]:
        names = self._base.matching("batches")
        return {Path(name).stem for name in names if self._base.path_of(name) in self._objects}

    def batch(self, name: str) -> Path:
        if not (folder := self._scratch / name).exists():
            with atomic.reading(self._url):
                packed = object_stores.get(self._fs, self._base.path_of(_batch_entry(name)))
            ZipFile(BytesIO(packed)).extractall(folder)
        return folder

    @contextmanager
    def drafting(self, batches: Collection[str]) -> Iterator[None]:
        self._name = f"{self._number:06}-{self.run}-{uuid.uuid4().hex[:8]}"
        self._own = f"{self._root}/{OBJECTS}/{self._name}"
        self._carried: dict[str, Entry] = {}
        self._may_be_published = False
        self.draft = self._scratch / self._name
        self.draft.mkdir()
        try:
            self._check_conditional()
            yield
        except Exception as error:
            # The run that won has removed our draft, which shows as one error or another.
            if not self._may_be_published and self._was_overtaken():
                raise self._overtaken() from error
            raise
        finally:
            if not self._may_be_published:
                with self._clearing():
                    self._delete([self._listing(self._name), *self._fs.find(self._own)])

    def carry(self, folder: str, wanted: Callable[[str], bool] = bool) -> None:
        names = (n for n in self._base.matching(folder) if wanted(n.removeprefix(f"{folder}/")))
        self._carried |= {name: self._base.entries[name] for name in names}

    def results(self, folder: str) -> str:
        return self._url_of(f"{self._own}/{folder}")

    def result_paths(self, folder: str) -> dict[str, str]:
        with atomic.reading(self._url):
            draft = self._drafted()
        paths = map(draft.path_of, draft.matching(folder))
        return {posixpath.basename(path): self._url_of(path) for path in paths}

    def publish(self, batches: Collection[str]) -> None:
        old = self._base.entries
        self._carried |= {name: old[name] for name in map(_batch_entry, batches) if name in old}
        for folder in list(self.draft.glob("batches/*")):
            _pack(folder, self.draft / _batch_entry(folder.name))
        names = [p.relative_to(self.draft).as_posix() for p in self.draft.rglob("*") if p.is_file()]
        with atomic.writing(self._url):
            object_stores.each(self._fs, self._upload, names)
            version = self._drafted()
            version.save(self._fs)
        self._move_pointer()
        with self._clearing():
            self._remove_all_but(version, self._base)

    def _upload(self, name: str) -> None:
        self._fs.pipe_file(f"{self._own}/{name}", (self.draft / name).read_bytes())

    def _drafted(self) -> Version:
        found = object_stores.without_markers(self._fs.find(self._own, detail=True)).items()
        own = {
            path.removeprefix(f"{self._own}/"): Entry(self._name, info["size"])
            for path, info in found
            if not posixpath.basename(path).startswith(".")
        }
        return Version(self._root, self._name, dict(sorted((self._carried | own).items())))

    def _move_pointer(self) -> None:
        content = published.pointer([self._name, *self._chain][:_REMEMBERED])
        self._may_be_published = True
        try:
            with atomic.writing(self._url):
                if object_stores.put_if(self._fs, f"{self._root}/current", content, self._etag):
                    return
            problem: Exception = FileAccessError("the store refused to move current.")
        except OSError as error:
            problem = error
        # The write may have taken effect. Even a refusal may be of the client's second try.
        chain = self._chain_now()
        winner = next((name for name in chain if _number(name) == self._number), None)
        if winner == self._name:
            return
        if winner:
            self._may_be_published = False
            raise self._overtaken()
        # It may yet take effect, so the draft stays. The next version's run removes it.
        unsure = FileAccessError(
            f"It is unknown whether this run published to {self._url}. Run the job again, which "
            f"is safe. {problem}"
        )
        unsure.errno = getattr(problem, "errno", None)
        raise unsure from problem

    def _pointer(self) -> tuple[str | None, list[str]]:
        """Its tag is read first: if it moves in between, this run cannot publish."""
        try:
            info = self._fs.info(f"{self._root}/current", refresh=True)
        except FileNotFoundError:
            return None, []
        if not (chain := info["size"] and published.pointed_at(self._fs, self._root)):
            raise OccupiedPathError(
                f"{self._url}/current is not the object that a job makes. Move it, or choose "
                "another output."
            )
        return info["ETag"], chain

    def _chain_now(self) -> list[str]:
        with suppress(OSError), object_stores.os_errors():
            return published.pointed_at(self._fs, self._root)
        return []

    def _was_overtaken(self) -> bool:
        return self._chain_now() not in ([], self._chain)

    def _overtaken(self) -> JobRunningError:
        return JobRunningError(
            f"Another run has published to {self._url} meanwhile, so this one published nothing."
        )

    def _check_conditional(self) -> None:
        """Some stores, and old clients, drop a write's condition without a word."""
        probe = f"{self._own}/.probe"
        with atomic.writing(self._url):
            self._fs.pipe_file(probe, b"")
            try:
                wrong = (None, f'"{"0" * 32}"')
                is_ignored = any(object_stores.put_if(self._fs, probe, b"", tag) for tag in wrong)
            except NotImplementedError:
                is_ignored = True
            self._fs.rm_file(probe)
        if is_ignored:
            raise self._unconditional()

    def _unconditional(self) -> InvalidValueError:
        return InvalidValueError(
            f"A job cannot publish to {self._url}: two runs could overwrite each other there. It "
            "needs a folder on a disk, or an s3:// store that honours If-Match and If-None-Match "
            "on writes, with botocore 1.36 or later."
        )

    def _check_never_published(self, versions: Collection[str]) -> None:
        """Starting afresh would lose the frozen bins. Only a published version has a successor."""
        for name in sorted(versions, key=_number, reverse=True):
            if _number(name) > 1 or self._is_logged(name):
                raise MissingFileError(
                    f"{self._url}/current is gone. Write {published.pointer([name]).decode()} "
                    "there, or remove all of that output to start afresh."
                )

    def _is_logged(self, name: str) -> bool:
        """Whether the version's run left the same record in `runs/`, and so did not fail."""
        logged = f"{self._root}/runs/{name.split('-')[1]}/record.json"
        with suppress(FileNotFoundError):
            own = self._fs.cat_file(f"{self._root}/{OBJECTS}/{name}/record.json")
            return bool(self._fs.cat_file(logged) == own)
        return False

    def _versions(self) -> list[str]:
        names = map(posixpath.basename, self._fs.find(f"{self._root}/versions"))
        return list(filter(published.NAME.fullmatch, names))

    def _remove_all_but(self, *kept: Version) -> None:
        """Listings go first, so that one that is there is whole."""
        others = set(self._versions()) - {version.name for version in kept}
        self._delete(self._listing(name) for name in others if self._is_settled(name))
        listed = {version.path_of(name) for version in kept for name in version.entries}
        home = f"{self._root}/{OBJECTS}/"
        found = {path.removeprefix(home) for path in self._objects - listed}
        self._delete(home + path for path in found if self._is_settled(path.partition("/")[0]))

    def _is_settled(self, name: str) -> bool:
        return bool(published.NAME.fullmatch(name)) and _number(name) <= self._number

    def _listing(self, name: str) -> str:
        return f"{self._root}/versions/{name}"

    def _url_of(self, path: str) -> str:
        return str(self._fs.unstrip_protocol(path))

    def _delete(self, paths: Iterable[str]) -> None:
        object_stores.delete_all(self._fs, paths)

    @contextmanager
    def _clearing(self) -> Iterator[None]:
        try:
            with object_stores.os_errors():
                yield
        except OSError as error:
            logger.warning("Could not clear up %s. The next run will. %s", self._url, error)


@contextmanager
def opened(url: str) -> Iterator[StoreOutput]:
    with tempfile.TemporaryDirectory(prefix="strata-job-") as scratch:
        yield StoreOutput(url, Path(scratch))


def _number(name: str) -> int:
    return int(name.partition("-")[0])


def _batch_entry(name: str) -> str:
    """A batch is one object, so that it takes one request."""
    return f"batches/{name}.zip"


def _pack(folder: Path, target: Path) -> None:
    with ZipFile(target, "w") as packed:
        for path in sorted(filter(Path.is_file, folder.rglob("*"))):
            packed.write(path, path.relative_to(folder))
    shutil.rmtree(folder)
