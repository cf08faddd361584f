"""A listed file, the errors of reading it, and the folders that no output may harm."""

import errno
import os
import posixpath
import re
import socket
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from dask_strata import atomic, object_stores, urls
from dask_strata.errors import (
    MACHINE_ERRNOS,
    FileAccessError,
    InvalidValueError,
    MissingFileError,
    StrataError,
)
from dask_strata.sources import kinds
from dask_strata.sources.hive import Hive
from dask_strata.sources.membership import Membership, RealPaths

_TIME_KEYS = ("mtime", "LastModified", "last_modified", "updated", "created", "ETag", "etag")
_ETAG = re.compile(r'"[^"]+"')


@dataclass(frozen=True)
class File:
    """A data file, or the folder of an SCDL or Zarr store."""

    fs: Any
    #: Within `fs`, and absolute, since workers have working folders of their own.
    #: A URL's credentials are in it, so show and store only `name`.
    path: str = field(repr=False)
    size: int
    #: As the file system gives it: compare it only for equality.
    modified: str
    format: str = ""
    #: The machine that listed it. Another may have a copy of its own, with another time.
    host: str = field(default_factory=socket.gethostname, compare=False, kw_only=True)
    #: Columns with one value in all its rows, such as the `name=value` folders above it.
    hive: Hive = ()
    #: The folder that its listing started from.
    root: str = field(default="", repr=False)
    #: Whether a path was its own, and not a folder's or a glob.
    is_named: bool = field(default=False, compare=False, kw_only=True)
    #: The table that it lies in, until that table's log has been asked about it.
    table: Membership | None = field(default=None, compare=False, repr=False, kw_only=True)
    #: Tells apart different files whose URLs differ only in their credentials.
    number: int = field(default=1, kw_only=True)
    #: Why its listing shows that it cannot be read. Opening it raises this.
    problem: StrataError | None = field(default=None, compare=False, repr=False, kw_only=True)

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def name(self) -> str:
        """The path or URL, as messages and the index's labels give it."""
        name = name_of(self.fs, self.path)
        return f"{name}#{self.number}" if self.number > 1 else name

    def name_of(self, path: str) -> str:
        return name_of(self.fs, path)

    @property
    def etag(self) -> str:
        """A listing may give the time more finely than a file's own header does, but not this."""
        return found[0] if (found := _ETAG.search(self.modified)) else ""

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Name this file in whatever goes wrong, and refuse it if it changed since its listing."""
        try:
            self._check()
            with object_stores.os_errors():
                yield
        except (StrataError, MemoryError):
            raise
        except Exception as error:
            urls.raise_from(self._problem(error), error)

    def _problem(self, error: Exception) -> StrataError:
        if isinstance(error, FileNotFoundError):
            return MissingFileError(f"{self.name} has vanished, or a part of it: {error}")
        if isinstance(error, PermissionError) or machine_errno(error):
            number = machine_errno(error)
            message = f"Cannot read {self.name}: {reason_of(error)}"
            return FileAccessError(number, message) if number else FileAccessError(message)
        if self._was_rewritten():
            return self.changed()
        if kind := kinds.unread_kind(self.path):
            return InvalidValueError(
                f"{self.name} is {kind} by its name, and cannot be read as {self.format}. "
                f"{kinds.READ}. Convert it, or load it and pass the frame or table."
            )
        # Each library has errors of its own for a damaged file.
        return InvalidValueError(
            f"Cannot read {self.name} as {self.format}: {str(error).rstrip('.')}. "
            f"It may be truncated or damaged. If it is of another kind, set format: {kinds.READ}."
        )

    def open(self, **options: Any) -> Any:
        """A stream of its bytes. A store says on opening whether they are those that it listed."""
        stream = self.fs.open(self.path, **options)
        if self._differs(getattr(stream, "details", {})):
            stream.close()
            raise self.changed()
        return stream

    def _differs(self, info: Mapping[str, Any]) -> bool:
        now = _ETAG.search(info.get("ETag", ""))
        return bool(self.etag and now and self.etag != now[0])

    def _was_rewritten(self) -> bool:
        with suppress(OSError), object_stores.os_errors():
            return object_stores.is_store(self.fs) and self._differs(self.fs.info(self.path))
        return False

    def _check(self) -> None:
        if not self.size and self.format not in ("scdl", "jsonl"):
            raise InvalidValueError(f"{self.name} is empty: it has 0 bytes.")
        if self.is_local and self._has_changed():
            raise self.changed()

    def _has_changed(self) -> bool:
        # A CSV file's rows have a checksum, so its time does not matter.
        timed = self.format != "csv" and self.host == socket.gethostname()
        if self.format == "scdl":
            parts = (f"{self.path}/{name}.npy" for name in ("data", "col_ptr", "row_ptr"))
            return timed and any(size_and_time(self.fs, part)[1] > self.modified for part in parts)
        if self.format == "zarr" and os.path.isdir(self.path):
            # Writing a store again replaces everything at its top.
            parts = (part.path for part in os.scandir(self.path) if part.name in kinds.MARKS)
            return timed and any(size_and_time(self.fs, part)[1] > self.modified for part in parts)
        size, modified = size_and_time(self.fs, self.path)
        return size != self.size or (timed and modified != self.modified)

    def holding(self, columns: Collection[str]) -> "File":
        """This file, once it is known to have `columns`, which its folders then need not give."""
        if not self.hive:
            return self
        return replace(self, hive=tuple(item for item in self.hive if item[0] not in columns))

    def changed(self) -> InvalidValueError:
        return InvalidValueError(f"{self.name} has changed since it was opened. Open it again.")


def name_of(fs: Any, path: str) -> str:
    return path if isinstance(fs, LocalFileSystem) else urls.public(fs.unstrip_protocol(path))


def machine_errno(error: Exception) -> int | None:
    """The number of a fault that is the machine's or the store's, and not the input's."""
    if isinstance(error, ConnectionError | TimeoutError):
        return errno.EIO
    return number if (number := getattr(error, "errno", None)) in MACHINE_ERRNOS else None


def reason_of(error: Exception) -> str:
    is_ours = isinstance(error, ConnectionError) and error.errno == errno.EIO
    return str(getattr(error, "strerror", "") if is_ours else error) or type(error).__name__


def listed_folders(files: Sequence[File]) -> set[str]:
    """The folders that were listed to find `files`, with links resolved."""
    places = {(f.fs, place) for f in files for place in (f.root, posixpath.dirname(f.path))}
    return {atomic.resolved(fs, place) for fs, place in places}


def any_within(files: Sequence[File], folder: str) -> bool:
    """Whether emptying `folder`, a path without a protocol, loses a file or the way to one."""
    steps: dict[str, Any] = {}
    for file in files:
        path = file.path
        while path not in steps:
            steps[path], path = file.fs, posixpath.dirname(path)
    homes = {fs: atomic.resolved(fs, folder) for fs in set(steps.values())}
    return any(atomic.is_within(atomic.resolved(fs, p), homes[fs]) for p, fs in steps.items() if p)


def any_beside(files: Sequence[File], folder: str) -> bool:
    """Whether Parquet parts written to `folder`, or its partitions, replace or join `files`."""
    tables, real = [file for file in files if file.format in ("parquet", "delta")], RealPaths()
    homes = {(file.fs, posixpath.dirname(file.path)) for file in tables}
    homes |= {(file.fs, posixpath.dirname(real[file.path])) for file in tables if file.is_local}
    for fs, home in list(homes):
        while "=" in posixpath.basename(home):
            homes.add((fs, home := posixpath.dirname(home)))
    return any(atomic.resolved(fs, home) == atomic.resolved(fs, folder) for fs, home in homes)


def size_and_time(fs: Any, path: str, info: Mapping[str, Any] | None = None) -> tuple[int, str]:
    if isinstance(fs, LocalFileSystem):
        status = os.stat(path)
        return status.st_size, str(status.st_mtime_ns)
    info = info or fs.info(path)
    return int(info["size"]), " ".join(str(info[key]) for key in _TIME_KEYS if key in info)
