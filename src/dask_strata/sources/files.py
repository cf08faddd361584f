"""From paths, folders, globs and URLs to the data files that they name, without opening any.

The order is that of the paths given, and within a folder or glob that of the names, with numbers
compared as numbers. A file that might hold rows is never left out without a word,
unless it is our own output.
"""

import errno
import glob
import logging
import os
import posixpath
import re
import socket
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any
from urllib.parse import unquote

from fsspec.implementations.local import LocalFileSystem

from dask_strata import atomic, object_stores
from dask_strata.errors import (
    MACHINE_ERRNOS,
    FileAccessError,
    InvalidValueError,
    MissingFileError,
    StrataError,
    listing,
)
from dask_strata.sources import kinds, own_output
from dask_strata.storage import PathLike

logger = logging.getLogger(__name__)

_NOT_DATA = re.compile(r"^(readme|licen[cs]e|notice)|\.(md|json|ya?ml|crc|log|html|png|py|tmp)$")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_TIME_KEYS = ("mtime", "LastModified", "last_modified", "updated", "created", "ETag", "etag")
_ETAG = re.compile(r'"[^"]+"')
_LIST_TRIES = 5

#: The size and the modification time of files, by path.
Found = dict[str, tuple[int, str]]


@dataclass(frozen=True)
class File:
    """A data file, or the folder of an SCDL or Zarr store."""

    fs: Any
    #: Within `fs`, and absolute, since workers have working folders of their own.
    path: str
    size: int
    #: As the file system gives it: compare it only for equality.
    modified: str
    format: str = ""
    #: The machine that listed it. Another may have a copy of its own, with another time.
    host: str = field(default_factory=socket.gethostname, compare=False, kw_only=True)
    #: Columns with one value in all its rows, such as the `name=value` folders above it: each
    #: one's name, value and type. The type is `int`, `str` or one of Arrow's.
    hive: tuple[tuple[str, Any, Any], ...] = ()
    #: The folder that its listing started from.
    root: str = ""

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def name(self) -> str:
        """The path or URL, as messages and the index's labels give it."""
        return self.path if self.is_local else str(self.fs.unstrip_protocol(self.path))

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Name this file in whatever goes wrong, and refuse it if it changed since its listing."""
        try:
            self._check()
            with object_stores.os_errors():
                yield
        except (StrataError, MemoryError):
            raise
        except FileNotFoundError as error:
            raise MissingFileError(f"{self.name} has vanished, or a part of it: {error}") from error
        except PermissionError as error:
            raise FileAccessError(f"Cannot read {self.name}: {error}") from error
        except Exception as error:
            number = errno.EIO if isinstance(error, ConnectionError | TimeoutError) else None
            if (number := number or getattr(error, "errno", None)) in MACHINE_ERRNOS:
                raise FileAccessError(number, f"Cannot read {self.name}: {error}") from error
            if self._was_rewritten():
                raise self.changed() from error
            if kind := kinds.unread_kind(self.path):
                raise InvalidValueError(
                    f"{self.name} is {kind} by its name, and cannot be read as {self.format}. "
                    f"{kinds.READ}. Convert it, or load it and pass the frame or table."
                ) from error
            # Each library has errors of its own for a damaged file.
            raise InvalidValueError(
                f"Cannot read {self.name} as {self.format}: {str(error).rstrip('.')}. "
                "It may be truncated or damaged. If it is of another kind, set format: "
                f"{kinds.READ}."
            ) from error

    def open(self, **options: Any) -> Any:
        """A stream of its bytes. A store says on opening whether they are those that it listed."""
        stream = self.fs.open(self.path, **options)
        if self._differs(getattr(stream, "details", {})):
            stream.close()
            raise self.changed()
        return stream

    def _differs(self, info: Mapping[str, Any]) -> bool:
        # A listing may give the time more finely than a file's own header does.
        listed, now = _ETAG.search(self.modified), _ETAG.search(info.get("ETag", ""))
        return bool(listed and now and listed[0] != now[0])

    def _was_rewritten(self) -> bool:
        with suppress(OSError), object_stores.os_errors():
            return object_stores.is_store(self.fs) and self._differs(self.fs.info(self.path))
        return False

    def _check(self) -> None:
        if not self.size and self.format != "scdl":
            raise InvalidValueError(f"{self.name} is empty: it has 0 bytes.")
        if self.is_local and self._has_changed():
            raise self.changed()

    def _has_changed(self) -> bool:
        # A CSV file's rows have a checksum, so its time does not matter.
        timed = self.format != "csv" and self.host == socket.gethostname()
        if self.format == "scdl":
            parts = (f"{self.path}/{name}.npy" for name in ("data", "col_ptr", "row_ptr"))
            return timed and any(_stamp(self.fs, part)[1] > self.modified for part in parts)
        if self.format == "zarr" and os.path.isdir(self.path):
            # Writing a store again replaces everything at its top.
            parts = (part.path for part in os.scandir(self.path) if part.name in kinds.MARKS)
            return timed and any(_stamp(self.fs, part)[1] > self.modified for part in parts)
        size, modified = _stamp(self.fs, self.path)
        return size != self.size or (timed and modified != self.modified)

    def holding(self, columns: Collection[str]) -> "File":
        """This file, once it is known to have `columns`, which its folders then need not give."""
        if not self.hive:
            return self
        return replace(self, hive=tuple(item for item in self.hive if item[0] not in columns))

    def changed(self) -> InvalidValueError:
        return InvalidValueError(f"{self.name} has changed since it was opened. Open it again.")


def list_files(
    paths: PathLike | Sequence[PathLike],
    format: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> list[File]:
    """The data files under `paths`. Any part of the list opens with the same hive columns.

    A Delta table stands as its log, which `formats.data_files` replaces by its live files.
    """
    format = None if format is None else kinds.checked_format(format)
    if not isinstance(storage_options, Mapping | None):
        raise InvalidValueError(f"storage_options must be a mapping, not {storage_options!r}.")
    items = [paths] if isinstance(paths, str | os.PathLike) else paths
    texts = [os.fspath(item) for item in items]
    if not texts or not all(texts):
        raise MissingFileError("No path was given.")
    files, roots = [], []
    for path in texts:
        try:
            with object_stores.os_errors():
                fs, target = atomic.file_system(path, storage_options or {})
                root, found = _listed(fs, target, format)
        except (OSError, ValueError, ImportError) as error:
            kind = MissingFileError if isinstance(error, FileNotFoundError) else FileAccessError
            # An object store's error is only the key.
            is_bare = kind is MissingFileError and str(error).strip("/") in path
            problem = kind(f"Cannot open {path}: {'there is nothing there.' if is_bare else error}")
            problem.errno = errno.EIO if isinstance(error, ConnectionError) else None
            raise problem from error
        listed = [File(fs, name, *found[name], root=root) for name in sorted(found, key=_natural)]
        if list(found) == [target]:
            files.append(replace(listed[0], format=format or kinds.likely_format(target)))
        else:
            files += _data_among(_with_folders_folded(listed, format), path, format)
        roots.append(f"/{root.lstrip('/')}")
    return _with_hive(files, posixpath.commonpath(roots))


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


def _listed(fs: Any, target: str, format: str | None) -> tuple[str, Found]:
    """What `_expand` finds now, less our own output."""
    fs.invalidate_cache()
    root, found = _expand(fs, target, format)
    if target in found:
        return root, found
    for _ in range(_LIST_TRIES):
        suspects = own_output.suspect_folders(fs, found)
        kept = _without_own_output(fs, root, found, suspects)
        if not object_stores.is_store(fs) or not (folders := own_output.unsettled(kept, suspects)):
            return root, kept
        # Results that are whole by now may have been arriving during the listing.
        before, (root, found) = own_output.like_results(found), _expand(fs, target, format)
        changed = before ^ own_output.like_results(found)
        if folders.isdisjoint(map(posixpath.dirname, changed)):
            return root, kept
    raise OSError("results are being written there. Open it when they are whole.")


def _without_own_output(fs: Any, root: str, found: Found, suspects: own_output.Folders) -> Found:
    finished, unfinished = own_output.among(fs, root, found, suspects)
    ours = finished | unfinished
    if not any(path not in ours and may_be_data(posixpath.basename(path)) for path in found):
        ours = unfinished  # With nothing else there, the output is what was meant.
        if unfinished and not finished:
            raise FileNotFoundError(
                "it holds no data files but those of a write that has not finished. "
                "If that was stopped, run it again."
            )
    if folders := sorted(set(map(posixpath.dirname, ours))):
        logger.info("Left out what dask-strata wrote in %s.", listing(folders))
    return {path: stamp for path, stamp in found.items() if path not in ours}


def _expand(fs: Any, target: str, format: str | None) -> tuple[str, Found]:
    """The folder that `target` starts from, and the files that it names."""
    if fs.isdir(target):
        if format in (None, "delta") and fs.isdir(log := f"{target}/{kinds.DELTA_LOG}"):
            return target, {log: (0, "")}
        if format is None and ("=" in posixpath.basename(target) or target.endswith("/data")):
            _warn_within_table(fs, target)
        return target, _walk(fs, target)
    if not glob.has_magic(target) or fs.isfile(target):
        return posixpath.dirname(target), {target: _stamp(fs, target)}
    root = posixpath.dirname(re.split(r"[*?[]", target)[0])
    if format is None:
        _warn_within_table(fs, root)
    found: Found = {}
    for match, info in _less_markers(fs, fs.glob(target, detail=True)).items():
        if not _is_hidden(match[len(root) :]):
            is_folder = info["type"] != "file" and fs.isdir(match)
            found |= _walk(fs, match) if is_folder else {match: _stamp(fs, match, info)}
    if not found:
        raise FileNotFoundError("no file matches it.")
    return root, found


def _warn_within_table(fs: Any, folder: str) -> None:
    while "=" in posixpath.basename(folder):
        folder = posixpath.dirname(folder)
    # Iceberg keeps its files in a folder called `data`.
    for table in dict.fromkeys([folder, folder.removesuffix("/data")]):
        if table and (kind := _kind_of_table(fs, table)):
            advice = (
                "Open the table itself with filters"
                if kind == "Delta"
                else f"Pass the Arrow table or stream that {kind}'s own library gives"
            )
            warnings.warn(
                f"These files lie in the {kind} table {table}, so some may have been replaced or "
                f"deleted. {advice}, or set format to 'parquet'.",
                stacklevel=7,
            )
            return


def _kind_of_table(fs: Any, folder: str) -> str:
    # One may be allowed to list the files that were asked for, and nothing around them.
    with suppress(OSError):
        if fs.isdir(f"{folder}/{kinds.DELTA_LOG}"):
            return "Delta"
        if fs.isdir(f"{folder}/.hoodie"):
            return "Hudi"
        if fs.isdir(metadata := f"{folder}/metadata"):
            found = kinds.whole_folders(fs.ls(metadata, detail=False), None)
            return "Iceberg" if "Iceberg" in found.values() else ""
    return ""


def _walk(fs: Any, root: str) -> Found:
    """The files under `root` that are not hidden, and the `kinds.MARKS`."""
    if not isinstance(fs, LocalFileSystem):
        infos = _less_markers(fs, fs.find(root, detail=True)).items()
        shown = {p: _stamp(fs, p, info) for p, info in infos if not _is_hidden(p[len(root) :])}
        marks = (_hidden_mark(root, path) for path, _ in infos if path not in shown)
        return shown | dict.fromkeys(filter(None, marks), (0, ""))
    # Unlike fsspec, this follows links, and reports a folder that it may not read.
    found, visited = {}, set()
    for folder, below, names in os.walk(root, onerror=_raise, followlinks=True):
        if (real := os.path.realpath(folder)) in visited:
            below.clear()
            continue
        visited.add(real)
        kept = [name for name in names if not _is_hidden(name)]
        kept += [name for name in (*names, *below) if name in kinds.MARKS and _is_hidden(name)]
        below[:] = sorted(name for name in below if not _is_hidden(name))
        found.update({path: _stamp(fs, path) for path in (f"{folder}/{name}" for name in kept)})
    return found


def _less_markers(fs: Any, found: object_stores.Listing) -> object_stores.Listing:
    return found if isinstance(fs, LocalFileSystem) else object_stores.without_markers(found)


def _hidden_mark(root: str, path: str) -> str:
    """The first hidden step from `root` to `path`, if it is a mark."""
    steps = path[len(root) :].split("/")
    first = next(i for i, step in enumerate(steps) if _is_hidden(step))
    return root + "/".join(steps[: first + 1]) if steps[first] in kinds.MARKS else ""


def _raise(error: OSError) -> None:
    raise error


def _stamp(fs: Any, path: str, info: Mapping[str, Any] | None = None) -> tuple[int, str]:
    if isinstance(fs, LocalFileSystem):
        status = os.stat(path)
        return status.st_size, str(status.st_mtime_ns)
    info = info or fs.info(path)
    return int(info["size"]), " ".join(str(info[key]) for key in _TIME_KEYS if key in info)


def _is_hidden(relative: str) -> bool:
    """Markers such as `_SUCCESS`, the drafts of writers, spreadsheets' locks, and `lost+found`."""
    parts = relative.split("/")
    return any(
        part.startswith((".", "~$", "lost+found")) or (part[:1] == "_" and "=" not in part)
        for part in parts
    )


def may_be_data(relative: str) -> bool:
    """Whether a file inside a folder or an archive may hold rows."""
    is_note = _NOT_DATA.search(posixpath.basename(relative).lower())
    return not _is_hidden(relative) and bool(kinds.format_by_suffix(relative) or not is_note)


def _natural(path: str) -> tuple[list[Any], str]:
    parts = re.split(r"([0-9]+)", path)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], path


def _with_folders_folded(files: list[File], format: str | None) -> list[File]:
    """`files`, with the parts of each store or table replaced by one entry."""
    if not (whole := kinds.whole_folders((file.path for file in files), format)):
        return files

    @cache
    def outermost(folder: str) -> str | None:
        parent = posixpath.dirname(folder)
        around = None if parent == folder else outermost(parent)
        return around or (folder if folder in whole else None)

    groups: dict[str, list[File]] = {}
    for file in files:
        groups.setdefault(outermost(posixpath.dirname(file.path)) or file.path, []).append(file)
    return [_as_one(p, whole[p], parts) if p in whole else parts[0] for p, parts in groups.items()]


def _as_one(folder: str, kind: str, parts: list[File]) -> File:
    size, modified = sum(part.size for part in parts), max(part.modified for part in parts)
    path = f"{folder}/{kinds.DELTA_LOG}" if kind == "delta" else folder
    whole = replace(parts[0], path=path, size=size, modified=modified, format=kind)
    if kind in kinds.UNREAD_TABLES:
        raise InvalidValueError(
            f"{whole.name} is an Apache {kind} table, whose folder may hold replaced and deleted "
            f"rows. {kinds.READ}. Pass the Arrow table or stream that {kind}'s own library gives, "
            "or set format to 'parquet' to read every file."
        )
    return whole


def _data_among(files: list[File], path: str, format: str | None) -> list[File]:
    """The files of a folder or glob that hold its rows."""
    by_format: dict[str, list[File]] = {}
    for file in files:
        if file.format or may_be_data(posixpath.basename(file.path)):
            own = file.format or kinds.format_by_suffix(file.path)
            own = "parquet" if own == "delta" and format is None else own
            by_format.setdefault(own, []).append(file)
    unknown = by_format.pop("", [])
    if format is None and len(by_format) > 1:
        # Earlier releases read such a folder, and left its Zarr stores out.
        unknown += by_format.pop("zarr", [])
    if format is None and len(by_format) > 1:
        examples = listing(group[0].name for group in by_format.values())
        raise InvalidValueError(
            f"{path} holds files of several formats, such as {examples}. "
            f"Set format to one of {listing(by_format)}, or list the files."
        )
    format = format or next(iter(by_format), None)
    if format in by_format and unknown:
        warnings.warn(
            f"Left out of {path}, as they are not named like {format} files: "
            f"{listing(file.name for file in unknown)}. To read them, list the files.",
            stacklevel=4,
        )
    chosen = by_format.get(format or "", [] if format == "delta" else unknown)
    if not chosen:
        others = sorted({kinds.unread_kind(file.path) for file in files} - {""})
        seen = f" It holds {' and '.join(others)}, but {kinds.READ}." if others else ""
        raise MissingFileError(f"{path} holds no {format or 'data'} files.{seen}")
    return [replace(f, format=f.format or format or kinds.likely_format(f.path)) for f in chosen]


def _with_hive(files: list[File], root: str) -> list[File]:
    """Add the `name=value` folders below `root`. A column is of integers if all its values are."""
    found = []
    for file in files:
        folders = f"/{file.path.lstrip('/')}"[len(root) :].split("/")[:-1]
        pairs = (map(unquote, folder.split("=", 1)) for folder in folders if "=" in folder[1:])
        found.append({name: None if value == _HIVE_NULL else value for name, value in pairs})
    types: dict[str, type] = {}
    for name, value in {pair for columns in found for pair in columns.items()}:
        whole = value is None or re.fullmatch(r"-?[0-9]{1,18}", value)
        types[name] = types.get(name, int) if whole else str
    return [
        replace(file, hive=tuple((n, v and types[n](v), types[n]) for n, v in columns.items()))
        for file, columns in zip(files, found, strict=True)
    ]
