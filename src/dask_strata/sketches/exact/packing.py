"""An array's blocks while they wait in one process for the rest of their series.

Holding them is the dearest part of the job, as all their memory is fresh. So a block is *packed*:
copied without the cells that have no value in it, such as the sea on a grid of the land. The copy
is worth making even if no cell goes. It lets the reader use its buffers again, and has Dask's
threads touch the fresh memory, which Zarr would do on its one thread.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from dask_strata.columns.ragged import Flags
from dask_strata.scratch import ScratchFile


class Packed(NamedTuple):
    values: Any
    #: None, or the places on the block's last axes that `values` has, on its one last axis.
    kept: Flags | None = None


class Store(NamedTuple):
    """Where blocks wait, as a piece for each tile."""

    #: As for `packed`, or None for blocks that are not copied.
    n_first: int | None = None
    file: ScratchFile | None = None

    def cut(self, tiles: Sequence[tuple[slice, ...]], block: Any) -> Any:
        whole = Packed(block) if self.n_first is None else packed(block, self.n_first)
        pieces = [part_of(whole, own) for own in tiles]
        return np.array([*map(self.file.add, pieces)]) if self.file else pieces

    def read(self, piece: Any) -> Packed:
        return Packed(*(self.file.read(piece) if self.file else piece))


AS_THEY_ARE = Store()


def packed(block: Any, n_first: int) -> Packed:
    """Only the axes after the first `n_first` lose places, so that values keep their order."""
    if type(block) is not np.ndarray:
        return Packed(block)
    first, last = block.shape[:n_first], block.shape[n_first:]
    may_drop = block.dtype.kind == "f" and last and block.size
    if not (may_drop and np.isnan(block[(0,) * n_first]).any()):
        return Packed(block.copy("K"))
    rows = block.reshape(math.prod(first), -1)
    kept = ~np.isnan(np.fmax.reduce(rows))
    values = rows.take(np.flatnonzero(kept), axis=1, mode="wrap")
    return Packed(values.reshape(*first, values.shape[1]), kept.reshape(last))


def part_of(block: Packed, slices: tuple[slice, ...]) -> Packed:
    """A view. On the last axes, `slices` must take places that follow each other."""
    values, kept = block
    if kept is None:
        return Packed(values[slices])
    first, last = slices[: -kept.ndim], slices[-kept.ndim :]
    before = np.ravel_multi_index([own.start for own in last], kept.shape)
    start, own = np.count_nonzero(kept.ravel()[:before]), kept[last]
    return Packed(values[*first, start : start + np.count_nonzero(own)], own)


def aligned(parts: Sequence[Packed]) -> tuple[list[Any], Flags | None]:
    """The values of parts of the same cells, on the places that any of them kept, and those."""
    flags = [own.kept for own in parts if own.kept is not None]
    if len(flags) < len(parts):
        return [own if kept is None else spread(own, kept) for own, kept in parts], None
    kept = reduce(np.logical_or, flags)
    size = np.count_nonzero(kept)
    pairs = zip((own.values for own in parts), flags, strict=True)
    return [own if own.shape[-1] == size else spread(own, at[kept]) for own, at in pairs], kept


def spread(values: Any, kept: Flags) -> Any:
    """The last axis of `values` goes to the `kept` places, and the others are missing."""
    rows = values.reshape(math.prod(values.shape[:-1]), values.shape[-1])
    rows = np.concatenate([np.full((len(rows), 1), np.nan, values.dtype), rows], axis=1)
    whole = rows.take(np.cumsum(kept) * kept.ravel(), axis=1, mode="wrap")
    return whole.reshape(*values.shape[:-1], *kept.shape)
