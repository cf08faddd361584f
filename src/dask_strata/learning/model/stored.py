"""Snapshots in storage. Class weights lie in small blocks, each read only when it is needed.

So whoever holds a stored snapshot holds its body, and none of its class weights.
"""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_strata import storage
from dask_strata.errors import InvalidValueError
from dask_strata.extras import require
from dask_strata.learning.model.snapshot import TRAINING, ClassRange, Snapshot

_BLOCK_BYTES = 2**25


@dataclass(frozen=True, eq=False)
class StoredArrays(Mapping[str, NDArray[Any]]):
    """The arrays of a class range, read afresh on each access."""

    folder: str
    parts: dict[str, storage.PartFile]
    nbytes: int

    def __getitem__(self, name: str) -> NDArray[Any]:
        try:
            array: NDArray[Any] = storage.read_part(self.folder, self.parts[name])
        except InvalidValueError as error:
            raise type(error)(
                f"{error} Large class weights stay in their folder, which the workers must reach, "
                "and which must not change while they are in use."
            ) from None
        return array

    def __contains__(self, name: object) -> bool:
        return name in self.parts

    def __iter__(self) -> Iterator[str]:
        return iter(self.parts)

    def __len__(self) -> int:
        return len(self.parts)


def size_of(part: ClassRange) -> int:
    """The bytes of a range's arrays, found without reading them."""
    if isinstance(part.arrays, StoredArrays):
        return part.arrays.nbytes
    return sum(array.nbytes for array in part.arrays.values())


def in_memory(snapshot: Snapshot) -> Snapshot:
    return replace(snapshot, ranges=[replace(p, arrays=dict(p.arrays)) for p in snapshot.ranges])


def overlapping(snapshot: Snapshot, start: int, stop: int) -> Snapshot:
    """The body and the ranges that hold any of these classes. Unlike `cut`, this reads nothing."""
    ranges = [part for part in snapshot.ranges if part.start < stop and start < part.stop]
    return replace(snapshot, ranges=ranges)


def best_model(checkpoint: Snapshot) -> Snapshot:
    """`checkpoint.model()`, with stored class weights left where they are."""
    ranges = []
    for part in checkpoint.ranges:
        if not isinstance(part.arrays, StoredArrays):
            return checkpoint.model()
        every = part.arrays.parts
        parts = {name: every[name] for name in every if not name.startswith(TRAINING)}
        # A checkpoint's arrays by class are of about one size.
        size = part.arrays.nbytes * len(parts) // len(every)
        ranges.append(replace(part, arrays=StoredArrays(part.arrays.folder, parts, size)))
    return replace(replace(checkpoint, ranges=[]).model(), ranges=ranges)


def write_ranges(folder: str | None, piece: Snapshot) -> Snapshot:
    """`piece` with its class weights moved to `folder`, if there is one. `save` must follow."""
    if folder is None:
        return piece
    ranges = []
    for block in _blocks(piece):
        parts = {
            name: storage.write_part(folder, _part_name(block.start, name), array)
            for name, array in block.arrays.items()
        }
        ranges.append(replace(block, arrays=StoredArrays(folder, parts, size_of(block))))
    return replace(piece, ranges=ranges)


def save(
    path: storage.PathLike,
    kind: str,
    version: int,
    snapshot: Snapshot,
    meta: Mapping[str, Any],
    contents: Mapping[str, Any],
) -> None:
    """Store `snapshot` along with other things. Blocks from elsewhere pass through one by one."""
    blocks = list(_blocks(snapshot))
    written = {
        _part_name(block.start, name): part
        for block in blocks
        if isinstance(block.arrays, StoredArrays) and block.arrays.folder == os.fspath(path)
        for name, part in block.arrays.parts.items()
    }

    def unwritten() -> Iterator[tuple[str, Any]]:
        yield from contents.items()
        body = {name: np.asarray(array, order="C") for name, array in snapshot.body.items()}
        yield "body", require("safetensors.numpy").save(body)
        for block in blocks:
            for name in block.arrays:
                if (part := _part_name(block.start, name)) not in written:
                    yield part, block.arrays[name]

    ranges = [
        {"start": b.start, "stop": b.stop, "arrays": list(b.arrays), "bytes": size_of(b)}
        for b in blocks
    ]
    described = {**meta, "network": snapshot.meta, "ranges": ranges}
    storage.save(path, kind, version, described, unwritten(), written)


def load(path: storage.PathLike, kind: str, version: int) -> storage.Stored:
    """What `save` stored, with the class weights left unread."""
    return storage.load(path, kind, version, later=("classes.",))


def restore(stored: storage.Stored) -> Snapshot:
    """The snapshot that `save` stored."""
    ranges = []
    for block in stored.meta["ranges"]:
        parts = {name: stored.parts[_part_name(block["start"], name)] for name in block["arrays"]}
        arrays = StoredArrays(stored.path, parts, block["bytes"])
        ranges.append(ClassRange(block["start"], block["stop"], arrays))
    body = require("safetensors.numpy").load(stored["body"])
    return Snapshot(stored.meta["network"], body, ranges)


def _blocks(snapshot: Snapshot) -> Iterator[ClassRange]:
    for part in snapshot.ranges:
        if isinstance(part.arrays, StoredArrays):
            yield part
            continue
        step = max(1, _BLOCK_BYTES * (part.stop - part.start) // max(size_of(part), 1))
        for start in range(part.start, part.stop, step):
            yield from replace(snapshot, ranges=[part]).cut(start, start + step).ranges


def _part_name(start: int, name: str) -> str:
    return f"classes.{start}.{name}"
