"""The one way to write a file or a folder whole, on a disk or in an object store.

A folder's content is built in a hidden draft. If a disk has no such folder yet, the draft is
renamed. But one that exists may be a mount point, or have its own mode and owner, and a store
cannot rename. So there the draft's entries are *claimed* in a hidden file, and then moved in.

A claimed entry that no manifest names is unfinished: no reader takes it, and the next writer
removes it. Nothing else is ever removed, but for drafts.

On a disk, a writer waits for the folder's lock. Then, and where there are no locks, it takes its
turn by removing the drafts of the others. One that is still alive notices, and fails.
"""

import errno
import os
import posixpath
import re
import shutil
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from dask_strata import locks, object_stores, published, urls
from dask_strata.errors import FileAccessError, OccupiedPathError, StrataError
from dask_strata.object_stores import is_store, os_errors

logger = urls.logger(__name__)

PathLike = str | os.PathLike[str]
#: A `tmp` is the draft of a folder that is not there yet. A `draft` belongs to the folder it is in.
SCRATCH = re.compile(r"\.strata-[0-9a-f]{32}\.(tmp|draft|claim)")
#: What an empty folder may hold: a lock, a new disk's own folder, and an earlier release's draft.
_NO_CONTENT = re.compile(
    rf"{SCRATCH.pattern}|\{locks.FOLDER_LOCK}|lost\+found|\.[0-9a-f]{{32}}\.tmp"
)
#: The last object of results in a store, as Hadoop and Spark write it.
SUCCESS = "_SUCCESS"
#: In a draft for as long as no later writer has taken the folder over.
_TURN = ".strata-turn"


def located(path: PathLike) -> tuple[Any, str]:
    """The file system of `path`, and the path there."""
    try:
        fs, root = file_system(os.fspath(path), {})
    except (ValueError, ImportError) as error:  # An unknown protocol, or one without its package.
        urls.raise_from(FileAccessError(f"Cannot reach {os.fspath(path)}: {error}"), error)
    return fs, root


def file_system(url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
    """Like `located`, with fsspec's own options and errors."""
    fs, root = fsspec.url_to_fs(url, **object_stores.uncached(url, options))
    return fs, root


def resolved(fs: Any, path: str) -> str:
    """A path or URL without links, which means the same in any process and working folder."""
    if isinstance(fs, LocalFileSystem):
        return os.path.realpath(path).replace(os.sep, "/")
    return str(fs.unstrip_protocol(path)).rstrip("/")


def lies_in(path: PathLike, folder: PathLike) -> bool:
    """`is_within`, for paths or URLs as users give them."""
    return is_within(resolved(*located(path)), resolved(*located(folder)))


def is_within(path: str, folder: str) -> bool:
    """Whether one resolved path is the other, or lies below it."""
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def entries(fs: Any, root: str) -> set[str]:
    """The names in a folder, or none if there is no such folder."""
    fs.invalidate_cache(root)
    if not fs.isdir(root):
        return set()
    if isinstance(fs, LocalFileSystem):
        return set(os.listdir(root))  # fsspec would fail on an entry that has just gone.
    paths = {path.rstrip("/") for path in fs.ls(root, detail=False)}
    return {path.rpartition("/")[2] for path in paths - {root}}  # Less the folder's own marker.


def content(fs: Any, root: str) -> set[str]:
    """A folder's entries, less those of unfinished writes."""
    names = entries(fs, root)
    return {name for name in names - claimed(fs, root, names) if not _NO_CONTENT.fullmatch(name)}


def is_vacant(path: PathLike, counts: Callable[[str], bool] = bool) -> bool:
    """Whether there is nothing at `path`, or a folder with no content whose name `counts`."""
    fs, root = located(path)
    with writing(path):
        return not fs.isfile(root) and not any(
            not is_store(fs) or object_stores.holds_objects(fs, f"{root}/{name}")
            for name in filter(counts, content(fs, root))
        )


def check_creatable(path: PathLike) -> None:
    """Find out before the work, and not after it, that nothing can be written at `path`."""
    fs, root = located(path)
    while isinstance(fs, LocalFileSystem) and not os.path.exists(root):
        root = os.path.dirname(root)
    with writing(path):
        fs.pipe_file(probe := scratch(root, "tmp"), b"")
        fs.rm_file(probe)


def write_file(path: PathLike, data: bytes) -> None:
    """Write one file, whole or not at all."""
    fs, target = located(path)
    folder = target.rpartition("/")[0]
    draft, local = scratch(folder, "draft"), isinstance(fs, LocalFileSystem)
    with writing(path):
        if is_store(fs):
            fs.pipe_file(target, data)
            return
        try:
            fs.makedirs(folder or "/", exist_ok=True)
            with fs.open(draft, "wb") as file:
                if local and os.path.isfile(target):
                    shutil.copymode(target, draft)  # A private file stays private.
                file.write(data)
                if local:
                    file.flush()
                    os.fsync(file.fileno())
            _replace(fs, draft, target)
        except BaseException:
            remove(fs, draft)
            raise


def new_folder(path: PathLike) -> AbstractContextManager[str]:
    """A hidden folder to fill, whose content appears at `path` if the block ends well."""

    def check() -> None:
        if not is_vacant(path):
            raise OccupiedPathError(
                f"{os.fspath(path)} exists and is not an empty folder. Choose another path."
            )

    return new_content(path, check)


@contextmanager
def new_content(
    path: PathLike,
    check: Callable[[], None],
    in_use: Callable[[], set[str]] = set,
    manifest: str = "",
    given: Collection[str] = (),
) -> Iterator[str]:
    """Like `new_folder`, in any place that `check` allows, and in place of the entries `in_use`.

    With a `manifest`, which names those entries, the new content counts once that file has moved,
    and the old goes afterwards. Without one, the old goes first, and the new counts once its claim
    has gone. `given` are claimed entries that others have put in the folder for this write.
    """
    fs, root = located(path)
    local = isinstance(fs, LocalFileSystem)
    root = resolved(fs, root) if local else root
    beside = local and not os.path.exists(root)
    draft = scratch(os.path.dirname(root), "tmp") if beside else scratch(root, "draft")
    last = {manifest} if manifest else {SUCCESS} if is_store(fs) else set()
    may_clear = False

    def take_turn() -> None:
        nonlocal may_clear
        if local:
            stack.enter_context(locks.holding(root))
        stack.callback(finish)
        make_folder(fs, draft)
        fs.pipe_file(f"{draft}/{_TURN}", b"")
        _remove_drafts(fs, root, but=draft)
        check()
        may_clear = True
        _remove_claimed(fs, root, in_use() | set(given), claims_too=not given)

    def check_turn() -> None:
        if not fs.exists(f"{draft}/{_TURN}"):
            raise OccupiedPathError(f"Another writer has taken {os.fspath(path)} over.")

    def finish() -> None:
        with _clearing(root):
            if may_clear and fs.exists(f"{draft}/{_TURN}"):
                _remove_claimed(fs, root, in_use())
        remove(fs, draft)

    check()
    with ExitStack() as stack:
        with writing(path):
            if published.version_at(fs, root):
                raise OccupiedPathError(
                    f"{os.fspath(path)} lies in a job's version. Choose another path."
                )
            if beside:
                stack.callback(remove, fs, draft)
                make_folder(fs, draft)
            else:
                take_turn()
        yield draft if local else fs.unstrip_protocol(draft)
        with writing(path):
            if beside:
                if _renamed(draft, root):
                    return
                take_turn()  # Another writer was first.
            if SUCCESS in last:
                fs.pipe_file(f"{draft}/{SUCCESS}", b"")
            names = entries(fs, draft) - {_TURN}
            check_turn()
            if names & entries(fs, root):
                check()  # Something may have been put there in the meantime.
            claim_file = claim(fs, root, (names | (old := in_use())) - {manifest})
            if not fs.exists(f"{draft}/{_TURN}"):
                fs.rm_file(claim_file)  # It names what the other writer is to bring.
                check_turn()
            if old and not manifest:
                _remove_claimed(fs, root, claims_too=False)
            _move(fs, draft, root, names - last)
            check_turn()  # Else a part of the draft may have been gone.
            may_clear = False  # A request that fails may yet take effect, and then needs its parts.
            _move(fs, draft, root, last)
            may_clear = True
            check_turn()
            if not manifest:
                remove(fs, draft)  # No later write would clear it from beside finished results.
                fs.rm_file(claim_file)


def make_folder(fs: Any, path: str) -> None:
    """A store needs no folder, and fsspec would make the bucket."""
    if not is_store(fs):
        fs.makedirs(path, exist_ok=True)


def claim(fs: Any, root: str, names: Iterable[str]) -> str:
    """Record that we wrote these entries of a folder, or are about to. Gives the claim's path."""
    make_folder(fs, root)
    fs.pipe_file(path := scratch(root, "claim"), "".join(f"{name}\n" for name in names).encode())
    return path


def claimed(fs: Any, root: str, names: set[str]) -> set[str]:
    """Those of a folder's entries that a claim among them names."""
    found: set[str] = set()
    for name in _scratch_among(names, "claim"):
        with suppress(FileNotFoundError):  # Its writer has finished.
            # A last line without its end was cut short.
            found.update(fs.cat_file(f"{root}/{name}").decode(errors="replace").split("\n")[:-1])
    return found & names


def clear_away(fs: Any, root: str) -> None:
    """Remove a folder's drafts and claimed entries, and the folder if that empties it."""
    _remove_drafts(fs, root)
    _remove_claimed(fs, root)
    if isinstance(fs, LocalFileSystem) and os.path.exists(lock := f"{root}/{locks.FOLDER_LOCK}"):
        with locks.attempt(lock):
            pass  # Whoever held a lock removes it.
    if not is_store(fs) and fs.exists(root):
        fs.rmdir(root)


def scratch(folder: str, kind: str) -> str:
    """A new path in `folder` that nothing else has, and that shows it to be ours."""
    return f"{folder}/.strata-{uuid.uuid4().hex}.{kind}"


def remove(fs: Any, path: str) -> None:
    """Remove a file or a folder of ours. A failure is logged, as it only costs space."""
    folder, name = posixpath.split(path)
    with _clearing(path):
        _delete(fs, folder, [name])


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Name `path` in any error of the file system, and keep its number (a full disk, say)."""
    try:
        with os_errors():
            yield
    except OccupiedPathError:
        raise
    except OSError as error:
        cause = error.__cause__ or error if isinstance(error, FileAccessError) else error
        reason = getattr(cause, "strerror", None) or cause
        problem = FileAccessError(f"Cannot write {os.fspath(path)}: {reason}")
        problem.errno = error.errno
        urls.raise_from(problem, cause)


@contextmanager
def reading(path: PathLike) -> Iterator[None]:
    """Name `path` in any error of the file system, other than that something is not there."""
    try:
        with os_errors():
            yield
    except (StrataError, FileNotFoundError, NotADirectoryError):
        raise
    except OSError as error:
        problem = FileAccessError(f"Cannot read {os.fspath(path)}: {error}")
        problem.errno = error.errno
        urls.raise_from(problem, error)


@contextmanager
def _clearing(path: str) -> Iterator[None]:
    try:
        with os_errors():
            yield
    except OSError as error:
        logger.warning("Could not clear up %s: %s", path, error)


def _remove_drafts(fs: Any, root: str, but: str = "") -> None:
    for name in _scratch_among(entries(fs, root), "draft"):
        if (draft := f"{root}/{name}") != but:
            # The turn goes first, so that its writer cannot take what is left for the whole. On a
            # disk, the draft may be another user's.
            with _clearing(draft) if isinstance(fs, LocalFileSystem) else nullcontext():
                _delete(fs, draft, [_TURN])
            remove(fs, draft)


def _remove_claimed(
    fs: Any, root: str, keep: Collection[str] = (), *, claims_too: bool = True
) -> None:
    """`SUCCESS` goes first and the claims last, so that no reader trusts what is left."""
    names = entries(fs, root)
    gone = claimed(fs, root, names).difference(keep)
    claims = _scratch_among(names, "claim") if claims_too else []
    for some in (gone & {SUCCESS}, gone - {SUCCESS}, claims):
        _delete(fs, root, some)


def _scratch_among(names: Iterable[str], kind: str) -> list[str]:
    return [name for name in names if (match := SCRATCH.fullmatch(name)) and match[1] == kind]


def _renamed(draft: str, root: str) -> bool:
    try:
        os.rename(draft, root)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    return True


def _move(fs: Any, source: str, target: str, names: Collection[str]) -> None:
    if is_store(fs):
        object_stores.move(fs, source, target, names)
    else:
        for name in names:
            _replace(fs, f"{source}/{name}", f"{target}/{name}")


def _replace(fs: Any, source: str, target: str) -> None:
    if isinstance(fs, LocalFileSystem):
        os.replace(source, target)
    else:
        fs.mv(source, target, recursive=fs.isdir(source))


def _delete(fs: Any, root: str, names: Collection[str]) -> None:
    if is_store(fs):
        object_stores.delete(fs, root, names)
    else:
        for path in (f"{root}/{name}" for name in names):
            with suppress(FileNotFoundError, NotADirectoryError):
                is_folder = fs.isdir(path) and not os.path.islink(path)
                fs.rm(path, recursive=True) if is_folder else fs.rm_file(path)
