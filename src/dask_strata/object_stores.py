"""How S3 and its like differ from a disk.

They put one object whole, but have no rename, no lock and no folders. Nothing here makes or removes
a folder, since fsspec would make or remove a bucket for it.
"""

import errno
import posixpath
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from fsspec.utils import get_protocol

from dask_strata.errors import StrataError

_PROTOCOLS = {"s3", "s3a", "gs", "gcs", "abfs", "abfss", "az"}
_REQUESTS_AT_ONCE = 8

#: What fsspec says of each path in a listing.
Listing = Mapping[str, Mapping[str, Any]]


def is_store(fs: Any) -> bool:
    """Whether this is an object store, or a cache in front of one."""
    names = getattr(getattr(fs, "fs", fs), "protocol", ())
    return not _PROTOCOLS.isdisjoint([names] if isinstance(names, str) else names)


def uncached(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """fsspec's `options`, such that no process keeps a listing of the store that `url` is in."""
    if (protocol := get_protocol(url.rpartition("::")[2])) not in _PROTOCOLS:
        return dict(options)
    return {**options, protocol: {**options.get(protocol, {}), "use_listings_cache": False}}


@contextmanager
def os_errors() -> Iterator[None]:
    """Give an outage of S3 as `EIO`, and as an `OSError` whatever else s3fs lets through."""
    try:
        yield
    except StrataError:
        raise
    except Exception as error:
        if _is_outage(error) or _is_outage(error.__cause__):
            reason = getattr(error, "strerror", None) or str(error)
            raise ConnectionError(errno.EIO, reason) from error
        if _botocore_kinds(error):
            raise PermissionError(str(error)) from error
        raise


def _is_outage(error: Any) -> bool:
    if "ClientError" in (kinds := _botocore_kinds(error)):
        return bool(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) >= 500)
    return not kinds.isdisjoint({"ConnectionError", "HTTPClientError", "IncompleteReadError"})


def _botocore_kinds(error: object) -> set[str]:
    """By name, since botocore is slow to import, and need not be installed."""
    return {k.__name__ for k in type(error).__mro__ if k.__module__ == "botocore.exceptions"}


def without_markers(listing: Listing) -> Listing:
    """Less the empty objects that stand for folders: `a/`, `a_$folder$`, and `a` beside `a/b`."""
    folders: set[str] = set()
    for path in listing:
        while (path := posixpath.dirname(path)) not in folders:
            folders.add(path)
    return {
        path: info
        for path, info in listing.items()
        if info["type"] != "file"
        or info["size"]
        or not (path.endswith(("/", "_$folder$")) or path in folders)
    }


def holds_objects(fs: Any, path: str) -> bool:
    """Whether there is more than folder markers at `path`. It stops at the first that it finds."""
    if not fs.isdir(path):
        return bool(fs.exists(path) and without_markers({path: fs.info(path)}))
    below = without_markers({info["name"]: info for info in fs.ls(path, detail=True)})
    return any(info["type"] == "file" for info in below.values()) or any(
        holds_objects(fs, folder) for folder in below
    )


def objects(fs: Any, root: str) -> dict[str, list[str]]:
    """The objects that make up each entry of a folder, by their paths from the folder."""
    found: dict[str, list[str]] = {}
    for path in without_markers(fs.find(root, detail=True)):
        if path.startswith(f"{root}/"):
            relative = path[len(root) + 1 :]
            found.setdefault(relative.partition("/")[0], []).append(relative)
    return found


def files_in(fs: Any, folders: Collection[str]) -> dict[str, set[str]]:
    """The names of the objects in each of some folders, without a request for each."""
    found: dict[str, set[str]] = {folder: set() for folder in folders}
    top = posixpath.commonpath(list(folders))
    for start in [top] if top else folders:  # A glob can span buckets.
        for folder, name in map(posixpath.split, fs.find(start)):
            found.get(folder, set()).add(name)
    return found


def copy(fs: Any, source: str, target: str, paths: Iterable[str]) -> None:
    """Have the store copy objects from one folder to another."""
    _each(lambda path: fs.cp_file(f"{source}/{path}", f"{target}/{path}"), paths)


def delete(fs: Any, root: str, paths: Iterable[str]) -> None:
    """Not `fs.rm`, which would take a folder called `out[1]` for a pattern."""

    def request(path: str) -> None:
        with suppress(FileNotFoundError):
            fs.rm_file(f"{root}/{path}")

    _each(request, paths)


def _each(request: Callable[[str], object], paths: Iterable[str]) -> None:
    """After a failure or an interrupt, no request is still under way."""
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        list(pool.map(request, paths))
