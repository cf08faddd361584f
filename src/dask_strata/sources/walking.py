"""What lies under one path, folder or glob, whatever its format."""

import glob
import os
import posixpath
import re
import stat
from collections.abc import Mapping
from fnmatch import fnmatchcase
from heapq import heappop, heappush
from typing import Any, NamedTuple

from fsspec.implementations.local import LocalFileSystem

from dask_strata import atomic, object_stores, urls
from dask_strata.errors import (
    FileAccessError,
    MissingFileError,
    StrataError,
)
from dask_strata.sources import kinds
from dask_strata.sources.files import machine_errno, reason_of, size_and_time
from dask_strata.sources.kinds import is_hidden
from dask_strata.sources.membership import RealPaths


class Seen(NamedTuple):
    size: int = 0
    modified: str = ""
    problem: StrataError | None = None


#: By path. A folder that cannot be listed stands for its files, with a slash at its end.
Found = dict[str, Seen]


def expand(fs: Any, target: str, format: str | None, real: RealPaths) -> tuple[str, Found]:
    """The folder that `target` starts from, and the files that it names."""
    if _is_folder(fs, target):
        if format in (None, "delta") and fs.isdir(log := f"{target}/{kinds.DELTA_LOG}"):
            return target, {log: Seen()}
        return target, _walk(fs, target, real)
    bare = urls.without_query(target)
    if not glob.has_magic(bare) or fs.isfile(target):
        return posixpath.dirname(bare), {target: Seen(*size_and_time(fs, target))}
    root = posixpath.dirname(re.split(r"[*?[]", target)[0])
    if isinstance(fs, LocalFileSystem):
        found = _glob(fs, root, target[len(root) :].strip("/").split("/"), real)
    else:
        found = Found()
        for match, info in object_stores.without_markers(fs.glob(target, detail=True)).items():
            if not is_hidden(match[len(root) :]):
                is_folder = info["type"] != "file" and fs.isdir(match)
                found |= _walk(fs, match, real) if is_folder else _seen(fs, match, info)
    if not found:
        raise FileNotFoundError("no file matches it.")
    return root, found


def _glob(fs: Any, root: str, steps: list[str], real: RealPaths) -> Found:
    """Unlike fsspec, this follows links, and reports what it cannot enter on the way."""
    if any("**" in step and step != "**" for step in steps):
        raise ValueError("** must stand alone between slashes, as in **/*.parquet.")
    # Of the ways to one folder, the first has the fewest links, and then gives the most columns.
    found, visited, ways = Found(), set(), [(0, 0, root.rstrip("/"), 0)]
    while ways:
        links, rank, folder, at = heappop(ways)
        if (place := (os.path.realpath(f"{folder}/"), at)) in visited:
            continue
        visited.add(place)
        if steps[at:] in ([], ["**"]):
            found |= _walk(fs, folder, real)
            continue
        if is_deep := steps[at] == "**":
            heappush(ways, (links, rank, folder, at + 1))
        try:
            entries = list(os.scandir(f"{folder}/"))
        except OSError as error:
            found |= _failed(f"{folder}/", error)
            continue
        for entry in entries:
            if not fnmatchcase(entry.name, steps[at]) or is_hidden(entry.name):
                continue
            path, is_link = entry.path, entry.is_symlink()
            if os.path.isdir(path) if is_link else entry.is_dir():
                heappush(ways, (links + is_link, -path.count("="), path, at + (not is_deep)))
            elif at == len(steps) - 1 or (is_link and _may_have_led_to_folder(path)):
                found |= _seen(fs, path)
    return found


def _may_have_led_to_folder(link: str) -> bool:
    return not os.path.exists(link) and (
        "=" in posixpath.basename(link) or kinds.lacks_suffix(link)
    )


def _is_folder(fs: Any, path: str) -> bool:
    try:
        return bool(fs.isdir(path))
    except PermissionError:
        # One may have leave to get an object, but not to list.
        if fs.info(path)["type"] != "file":
            raise
        return False


def _walk(fs: Any, root: str, reals: RealPaths) -> Found:
    """The files under `root` that are not hidden, and the `kinds.MARKS`."""
    if not isinstance(fs, LocalFileSystem):
        infos = object_stores.without_markers(fs.find(root, detail=True)).items()
        shown = {
            p: Seen(*size_and_time(fs, p, info))
            for p, info in infos
            if not is_hidden(p[len(root) :])
        }
        marks = (_hidden_mark(root, path) for path, _ in infos if path not in shown)
        return shown | dict.fromkeys(filter(None, marks), Seen())
    # Unlike fsspec, this follows links, and reports a folder that it may not read.
    found, visited, top = Found(), set(), os.path.realpath(root)

    def note(error: OSError) -> None:
        found.update(_failed(f"{error.filename}/", error))

    for folder, below, names in os.walk(root, onerror=note, followlinks=True):
        real = os.path.realpath(folder)
        # Where a link such as `current` leads to `day=3`, the folder's own name gives a column.
        inside = real[len(top) :] if atomic.is_within(real, top) else ""
        is_alias = "=" in inside and not is_hidden(inside) and inside != folder[len(root) :]
        if real in visited or is_alias:
            below.clear()
            continue
        visited.add(real)
        kept = [name for name in names if not is_hidden(name)]
        kept += filter(is_hidden, kinds.MARKS.intersection([*names, *below]))
        below[:] = sorted(name for name in below if not is_hidden(name))
        for name in kept:
            try:
                if stat.S_ISLNK((status := os.lstat(path := f"{folder}/{name}")).st_mode):
                    status = os.stat(path)
                else:
                    reals[path] = f"{real.rstrip('/')}/{name}"
                found[path] = Seen(status.st_size, str(status.st_mtime_ns))
            except OSError as error:
                found |= _failed(path, error)
    return found


def _hidden_mark(root: str, path: str) -> str:
    """The first hidden step from `root` to `path`, if it is a mark."""
    steps = path[len(root) :].split("/")
    first = next(i for i, step in enumerate(steps) if is_hidden(step))
    return root + "/".join(steps[: first + 1]) if steps[first] in kinds.MARKS else ""


def unopened(path: str, error: Exception) -> StrataError:
    kind = MissingFileError if isinstance(error, FileNotFoundError) else FileAccessError
    # An object store's error is only the key.
    is_bare = kind is MissingFileError and str(error).strip("/") in path
    reason = "there is nothing there." if is_bare else reason_of(error)
    problem = kind(f"Cannot open {urls.public(path)}: {reason}")
    problem.errno = machine_errno(error)
    return problem


def _failed(path: str, error: OSError) -> Found:
    """Nothing if it has just gone, as when a writer renames its draft."""
    if isinstance(error, FileNotFoundError) and not os.path.islink(path):
        return {}
    # A broken link may have led to a hive partition.
    return {path + "/" * ("=" in posixpath.basename(path)): Seen(problem=unopened(path, error))}


def _seen(fs: Any, path: str, info: Mapping[str, Any] | None = None) -> Found:
    try:
        return {path: Seen(*size_and_time(fs, path, info))}
    except OSError as error:
        return _failed(path, error)
