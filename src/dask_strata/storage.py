"""Stored things: a folder of parts, and a JSON manifest that names them.

A part's file is named after its content, and the manifest is replaced last, in one step. So a
reader sees the old thing or the new one, whole, and equal things give equal bytes. Nothing is
pickled, and no file is removed because of its name alone.
"""

import hashlib
import io
import json
import os
import re
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypedDict

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.implementations.local import LocalFileSystem

from dask_strata import atomic, object_stores, published, urls
from dask_strata.atomic import PathLike as PathLike
from dask_strata.atomic import located as located
from dask_strata.atomic import write_file as write_file
from dask_strata.errors import (
    InvalidTypeError,
    InvalidValueError,
    MissingFileError,
    OccupiedPathError,
    ReplacedError,
)

logger = urls.logger(__name__)

MANIFEST = "manifest.json"
PART_NAME = re.compile(r"[\w.-]+-[0-9a-f]{16}\.(npy|parquet|safetensors)")
_LOAD_TRIES = 20


class PartFile(TypedDict):
    """What the manifest records of a file."""

    file: str
    sha256: str


def encoded(content: Any) -> tuple[bytes, str]:
    """The bytes of the file that holds a part's content, and that file's suffix."""
    if isinstance(content, bytes):
        return content, "safetensors"
    buffer = io.BytesIO()
    if isinstance(content, pa.Table):
        pq.write_table(content, buffer, compression="zstd")
        return buffer.getvalue(), "parquet"
    np.save(buffer, content, allow_pickle=False)
    return buffer.getvalue(), "npy"


def write_part(folder: PathLike, name: str, content: Any, *, claim: bool = True) -> PartFile:
    """Write a NumPy array, an Arrow table or the bytes of a safetensors file into `folder`.

    Workers call this for what is too large for the client. The part counts only once `save` has
    put the returned record in a manifest. Until then, its `claim` shows that it is ours.
    """
    data, suffix = encoded(content)
    digest = hashlib.sha256(data).hexdigest()
    part = PartFile(file=f"{name}-{digest[:16]}.{suffix}", sha256=digest)
    if claim:
        with atomic.writing(folder):
            atomic.claim(*located(folder), [part["file"]])
    write_file(f"{os.fspath(folder)}/{part['file']}", data)
    return part


def read_part(folder: PathLike, part: PartFile) -> Any:
    """What `write_part` was given, after checking it against its digest."""
    name = part["file"]
    if not PART_NAME.fullmatch(name):
        raise _damaged(folder, f"its manifest names the foreign file {name!r}")
    fs, root = located(folder)
    try:
        with atomic.reading(folder):
            data = object_stores.get(fs, f"{root}/{name}")
    except FileNotFoundError:
        if _was_replaced(fs, root, name):
            raise ReplacedError(
                f"{os.fspath(folder)} was replaced after it was opened. Load it again."
            ) from None
        raise _damaged(folder, f"{name} is missing") from None
    if hashlib.sha256(data).hexdigest() != part["sha256"]:
        raise _damaged(folder, f"{name} does not match its checksum")
    if name.endswith(".npy"):
        return np.load(io.BytesIO(data), allow_pickle=False)
    return pq.ParquetFile(pa.BufferReader(data)).read() if name.endswith(".parquet") else data


def save(
    path: PathLike,
    kind: str,
    version: int,
    meta: Mapping[str, Any],
    contents: Mapping[str, Any] | Iterable[tuple[str, Any]],
    written: Mapping[str, PartFile] | None = None,
) -> None:
    """Store a thing at `path`, in place of an earlier one of its kind.

    `contents` go through `write_part` one at a time. `written` are parts already in the folder.
    """
    fs, root = located(path)
    parts = dict(written or {})
    given = {part["file"] for part in parts.values()}
    check, in_use = partial(_check_replaceable, path, kind), partial(files_of, fs, root)
    with atomic.new_content(path, check, in_use, MANIFEST, given) as draft, atomic.writing(path):
        if given - atomic.entries(fs, root):
            raise ReplacedError(f"{os.fspath(path)} was replaced while its parts were in use.")
        for name, content in contents.items() if isinstance(contents, Mapping) else contents:
            parts[name] = write_part(draft, name, content, claim=False)
        body = {"kind": kind, "format_version": version, "meta": meta, "parts": parts}
        text = json.dumps({**body, "sha256": _digest(body)}, indent=1)
        write_file(f"{draft}/{MANIFEST}", text.encode())


def check_writable(path: PathLike, kind: str) -> None:
    """Refuse now what `save` would refuse after the work."""
    _check_replaceable(path, kind)
    atomic.check_creatable(path)


def holds(path: PathLike, kind: str) -> bool:
    """Whether a thing of this kind is stored at `path`."""
    with suppress(MissingFileError, InvalidValueError):
        return bool(_manifest(*located(_home(path)))["kind"] == kind)
    return False


def files_of(fs: Any, root: str) -> set[str]:
    """The parts that the folder's manifest names, if its checksum shows it to be ours."""
    with suppress(MissingFileError, InvalidValueError):
        manifest = _manifest(fs, root)
        if manifest.pop("sha256", None) == _digest(manifest):
            return {part["file"] for part in manifest["parts"].values()}
    return set()


def discard(path: PathLike, kind: str) -> None:
    """Remove a stored `kind`, or an unfinished one. Anything else in its folder stays."""
    fs, root = located(path)
    try:
        with atomic.writing(path):
            if holds(path, kind):
                atomic.claim(fs, root, files_of(fs, root))
                # The manifest goes first, so that what a killed process leaves does not load.
                fs.rm_file(f"{root}/{MANIFEST}")
            if MANIFEST not in atomic.entries(fs, root) and fs.isdir(root):
                atomic.clear_away(fs, root)
    except OSError as error:
        logger.info("Left %s in place: %s", os.fspath(path), error)


@dataclass(frozen=True)
class Stored:
    """An opened thing. `stored[name]` is the content of a part that was read with the manifest."""

    path: str = field(repr=False)
    version: int
    meta: dict[str, Any]
    parts: dict[str, PartFile]
    contents: dict[str, Any]

    def __getitem__(self, name: str) -> Any:
        return self.contents[name]


def load(path: PathLike, kind: str, version: int, later: tuple[str, ...] = ()) -> Stored:
    """Read a stored `kind` of format `version` or older.

    Parts whose names start with one of `later` are left for `read_part`.
    """
    for _ in range(_LOAD_TRIES - 1):
        try:
            return _load(path, kind, version, later)
        except ReplacedError:
            logger.info("%s was replaced while it was read. Reading it again.", os.fspath(path))
    return _load(path, kind, version, later)


def _home(path: PathLike) -> str:
    """Parts may be read later, from another working folder or after `current` has moved."""
    fs, root = located(path)
    if isinstance(fs, LocalFileSystem):
        return atomic.resolved(fs, root)
    with atomic.reading(path):
        return published.followed(fs, root) or os.fspath(path)


def _load(path: PathLike, kind: str, version: int, later: tuple[str, ...]) -> Stored:
    where, home = os.fspath(path), _home(path)
    manifest = _manifest(*located(home), where)
    if manifest["kind"] != kind:
        raise InvalidValueError(f"{where} holds a {manifest['kind']!r}, not a {kind!r}.")
    if manifest["format_version"] > version:
        raise InvalidValueError(
            f"{where} has format version {manifest['format_version']}, newer than the version "
            f"{version} that this dask-strata reads. Upgrade dask-strata."
        )
    if manifest.pop("sha256", None) != _digest(manifest):
        raise _damaged(path, f"{MANIFEST} does not match its checksum")
    parts = manifest["parts"]
    contents = {name: read_part(home, parts[name]) for name in parts if not name.startswith(later)}
    return Stored(home, manifest["format_version"], manifest["meta"], parts, contents)


def names_to_json(names: Iterable[Hashable]) -> list[Any]:
    """Column names in a form that JSON keeps, types included."""
    return [_name_to_json(name) for name in names]


def names_from_json(items: Iterable[Any]) -> list[Hashable]:
    return [_name_from_json(item) for item in items]


def _name_to_json(name: Hashable) -> Any:
    if isinstance(name, tuple):
        return names_to_json(name)
    if isinstance(name, pd.Timestamp):
        return {"timestamp": name.isoformat()}
    plain = name.item() if isinstance(name, np.generic) else name
    if plain is None or isinstance(plain, str | int | float):
        return plain
    raise InvalidTypeError(f"The name {name!r} cannot be stored. Use text or a number.")


def _name_from_json(item: Any) -> Hashable:
    if isinstance(item, list):
        return tuple(names_from_json(item))
    name: Hashable = pd.Timestamp(item["timestamp"]) if isinstance(item, dict) else item
    return name


def _check_replaceable(path: PathLike, kind: str) -> None:
    # In this order, since another writer can turn a vacant folder into a stored thing.
    if not atomic.is_vacant(path) and not holds(path, kind):
        raise OccupiedPathError(
            f"{os.fspath(path)} exists and is not a stored {kind}. Choose another path."
        )


def _was_replaced(fs: Any, root: str, missed: str) -> bool:
    """Whether a part was missing because of a later save. One more may have brought it back."""
    with suppress(FileNotFoundError):
        before, named = fs.ukey(f"{root}/{MANIFEST}"), files_of(fs, root)
        back = fs.exists(f"{root}/{missed}")
        return bool(missed not in named or back or fs.ukey(f"{root}/{MANIFEST}") != before)
    return False


def _manifest(fs: Any, root: str, shown: str = "") -> dict[str, Any]:
    path = shown or root
    try:
        with atomic.reading(path):
            manifest = json.loads(object_stores.get(fs, f"{root}/{MANIFEST}"))
    except (FileNotFoundError, NotADirectoryError):
        raise MissingFileError(
            f"Nothing is stored at {path}: there is no {MANIFEST} in it."
        ) from None
    except (ValueError, RecursionError):
        raise _damaged(path, f"{MANIFEST} is not valid JSON") from None
    match manifest:
        case {"kind": str(), "format_version": int()}:
            return dict(manifest)
    raise _damaged(path, f"{MANIFEST} lacks a kind or a format version")


def _digest(body: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body).encode()).hexdigest()


def _damaged(path: PathLike, problem: str) -> InvalidValueError:
    return InvalidValueError(f"{os.fspath(path)} is damaged: {problem}.")
