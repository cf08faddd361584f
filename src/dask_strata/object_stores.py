"""How S3 and its like differ from a disk.

They put one object whole, but have no rename, no lock and no folders. Nothing here makes or removes
a folder, since fsspec would make or remove a bucket for it.
"""

import errno
import posixpath
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import get_protocol

from dask_strata.errors import StrataError

_PROTOCOLS = {"s3", "s3a", "gs", "gcs", "abfs", "abfss", "az"}
_REQUESTS_AT_ONCE, _DELETED_AT_ONCE = 8, 1000
#: Answers of S3 below 500 that are no mistake in the request. To HEAD it gives only the number.
_PASSING = {
    "400", "ExpiredToken", "InvalidToken", "TokenRefreshRequired", "RequestTimeout",
    "IncompleteBody", "RequestTimeTooSkewed",
}  # fmt: skip
#: The errors of botocore and aiohttp for a connection that fails, stalls or is cut short.
_BROKEN = {
    "ConnectionError", "HTTPClientError", "IncompleteReadError", "ClientConnectionError",
    "ClientPayloadError",
}  # fmt: skip

T = TypeVar("T")

#: What fsspec says of each path in a listing.
Listing = Mapping[str, Mapping[str, Any]]


def is_store(fs: Any) -> bool:
    """Whether this is an object store, or a cache in front of one."""
    return not _PROTOCOLS.isdisjoint(_protocols(fs))


def is_s3(fs: Any) -> bool:
    """Whether this is S3's own client, with no cache in front."""
    return "s3" in _protocols(fs) and not hasattr(fs, "fs")


def is_web(fs: Any) -> bool:
    return "http" in _protocols(fs)


def _protocols(fs: Any) -> Collection[str]:
    names = getattr(getattr(fs, "fs", fs), "protocol", ())
    return [names] if isinstance(names, str) else names


def uncached(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """fsspec's `options`, such that no process keeps a listing of the store that `url` is in."""
    if (protocol := get_protocol(url.rpartition("::")[2])) not in _PROTOCOLS:
        return dict(options)
    return {**options, protocol: {**options.get(protocol, {}), "use_listings_cache": False}}


@contextmanager
def os_errors() -> Iterator[None]:
    """Give a store's or web server's failure as `EIO`, and its refusal as a `PermissionError`."""
    try:
        yield
    except StrataError:
        raise
    except Exception as error:
        for link in _chain(error):
            if _is_outage(link):
                reason = getattr(link, "strerror", None) or str(link) or "it timed out"
                raise ConnectionError(errno.EIO, f"the store failed: {reason}") from error
            if "ClientResponseError" in _kinds(link) and link.status in (401, 403):
                raise PermissionError(str(link)) from error
        if _kinds(error) and not isinstance(error, OSError):
            raise PermissionError(str(error)) from error
        raise


def _chain(error: BaseException | None) -> Iterator[Any]:
    """fsspec and the formats' libraries wrap what the client raised in errors of their own."""
    while error:
        yield error
        error = error.__cause__ if error.__suppress_context__ else error.__context__


def _is_outage(error: Any) -> bool:
    kinds = _kinds(error)
    if "ClientResponseError" in kinds:
        status = error.status
    elif "ClientError" in kinds and hasattr(error, "response"):
        if error.response.get("Error", {}).get("Code") in _PASSING:
            return True
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    else:
        return isinstance(error, TimeoutError) or not kinds.isdisjoint(_BROKEN)
    return bool(status >= 500 or status in (408, 429))


def _kinds(error: object) -> set[str]:
    """By name, since these libraries are slow to import, and need not be installed."""
    modules = ("botocore.exceptions", "aiohttp.client_exceptions")
    return {k.__name__ for k in type(error).__mro__ if k.__module__ in modules}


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


def files_in(fs: Any, folders: Collection[str]) -> dict[str, set[str]]:
    """The names of the objects in each of some folders, without a request for each."""
    found: dict[str, set[str]] = {folder: set() for folder in folders}
    top = posixpath.commonpath(list(folders))
    for start in [top] if top else folders:  # A glob can span buckets.
        for folder, name in map(posixpath.split, fs.find(start)):
            found.get(folder, set()).add(name)
    return found


def get(fs: Any, path: str) -> bytes:
    """A file that is not empty. Given no range, s3fs would spend a request on its size."""
    return bytes(fs.cat_file(path, start=0) if is_s3(fs) else fs.cat_file(path))


def delete_all(fs: Any, paths: Iterable[str]) -> None:
    """Delete objects of one bucket of S3, a thousand with each request."""
    found = [path.split("/", 1) for path in paths]
    for start in range(0, len(found), _DELETED_AT_ONCE):
        keys = [{"Key": key} for _, key in found[start : start + _DELETED_AT_ONCE]]
        wanted = {"Objects": keys, "Quiet": True}
        if errors := fs.call_s3("delete_objects", Bucket=found[0][0], Delete=wanted).get("Errors"):
            raise OSError(f"{errors[0].get('Key')} was not deleted: {errors[0].get('Message')}")


def put_if(fs: Any, path: str, data: bytes, etag: str | None) -> bool:
    """Write an object to S3 if it has this tag, or for None if it is absent. False is a refusal."""
    try:
        fs.pipe_file(path, data, **({"IfMatch": etag} if etag else {"IfNoneMatch": "*"}))
    except OSError as error:
        answer = getattr(error.__cause__, "response", {}).get("ResponseMetadata", {})
        if (status := answer.get("HTTPStatusCode")) == 501:
            raise NotImplementedError from error
        # 409 is for another write at the same moment, and 404 for an object that has gone.
        if status in (409, 412) or (etag and status == 404):
            return False
        raise
    return True


def move(fs: Any, source: str, target: str, names: Collection[str]) -> None:
    """Have the store copy these entries of one folder to another, and then delete them."""
    paths = _objects(fs, source, names)
    each(fs, lambda path: fs.cp_file(f"{source}/{path}", f"{target}/{path}"), paths)
    _delete(fs, source, paths)


def delete(fs: Any, root: str, names: Collection[str]) -> None:
    """Delete these entries of a folder."""
    _delete(fs, root, _objects(fs, root, names))


def _objects(fs: Any, root: str, names: Collection[str]) -> list[str]:
    """The objects that make up these entries of a folder, by their paths from the folder."""
    found = without_markers(fs.find(root, detail=True)) if names else {}
    paths, wanted = (p[len(root) + 1 :] for p in found if p.startswith(f"{root}/")), set(names)
    return [path for path in paths if path.partition("/")[0] in wanted]


def _delete(fs: Any, root: str, paths: Iterable[str]) -> None:
    """Not `fs.rm`, which would take a folder called `out[1]` for a pattern."""

    def request(path: str) -> None:
        with suppress(FileNotFoundError):
            fs.rm_file(f"{root}/{path}")

    each(fs, request, paths)


def each(fs: Any, request: Callable[[str], T], paths: Iterable[str]) -> dict[str, T]:
    """The answer for each path. After a failure or an interrupt, no request is still under way."""
    paths = list(paths)
    if isinstance(fs, LocalFileSystem):
        return {path: request(path) for path in paths}
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return dict(zip(paths, pool.map(request, paths), strict=True))
