"""Tiles in one process, where blocks wait for the rest of their series."""

import math
from dataclasses import replace
from itertools import pairwise
from typing import Any

import dask.array as da
import numpy as np

from dask_strata.columns.ragged import Ragged
from dask_strata.graphs.along.selection import (
    blocks_of_series,
    capacity,
    cell_bytes,
    selected,
    tile_sizes,
    vary_by_cell,
    weights_at,
    whole_series,
)
from dask_strata.graphs.io import arrays
from dask_strata.scratch import ScratchFile
from dask_strata.sketches.exact import packing
from dask_strata.sketches.exact.tiles import Question

#: A smaller piece of a tile costs less to copy than to handle.
_PIECE_BYTES = 2**17
#: With fewer values of a cell in a block, its flag costs about what leaving it out would save.
_FLAGGED_FROM = 16
#: An array, its weights or None, and what is asked of them.
_Job = tuple[Any, Any, Question]


def quantiles_here(
    array: Any, weights: Any, question: Question, file: ScratchFile | None = None
) -> Any:
    """Nothing need move, since the kernels read a tile as pieces of its blocks."""
    tile_bytes, most = tile_sizes(array, weights, question)
    tile_cells = tile_bytes / cell_bytes(array, weights, question)
    in_memory, given, first = arrays.is_in_memory(array), array.chunks, question.axes[0]
    whole = whole_series(array, question, arrays.split(question.of_cells(given), tile_cells))
    tile_step = math.prod(map(max, whole)) / array.shape[first] * array.dtype.itemsize
    block_step = math.prod(map(max, given)) / max(given[first]) * array.dtype.itemsize
    steps = arrays.merged(given[first], min(_PIECE_BYTES / tile_step, most / block_step))
    array = array.rechunk({first: steps})
    if in_memory or blocks_of_series(array, question) == 1:
        return selected(array, weights, question, tile_cells)
    n_first = max(question.axes) + 1
    if vary_by_cell(weights, question) or math.prod(array.chunksize[:n_first]) < _FLAGGED_FROM:
        n_first = array.ndim
    cohorts = _cohorts(array, weights, question, max(most, capacity()[0] * tile_bytes))
    tile_cells = tile_bytes / max(cell_bytes(*own) for own in cohorts)
    parts: list[Any] = []
    for own in cohorts:
        parts.append(selected(*own, tile_cells, packing.Store(n_first, file), parts[-1:]))
    return da.concatenate(parts, axis=1)


def _cohorts(array: Any, weights: Any, question: Question, least: float) -> list[_Job]:
    """A *cohort* is some neighbouring groups, which need not wait for the blocks of later ones.

    One starts at each group that is the first to need a block, unless the last has too few bytes.
    """
    groups, first, whole = question.groups, question.axes[0], [(array, weights, question)]
    if not groups:
        return whole
    steps, n_steps = groups.arrays[0], array.shape[first]
    blocks = np.searchsorted(np.cumsum(array.chunks[first]), steps, "right")
    starts = np.searchsorted(groups.offsets, np.unique(blocks, return_index=True)[1], "right") - 1
    lengths = np.diff(groups.offsets[[0, *np.unique(starts)[1:], -1]])
    # A window's steps may be in two cohorts, and count once.
    ends = np.cumsum(arrays.merged(lengths.tolist(), least / array.nbytes * len(steps)))
    cuts = [0, *np.searchsorted(groups.offsets, ends[:-1]).tolist(), len(groups)]
    needed = [
        np.unique(groups.between(*own).arrays[0], return_inverse=True) for own in pairwise(cuts)
    ]
    n_parts = sum(len(np.unique(own)) for own in np.split(blocks, ends[:-1]))
    n_taken = sum(len(own) for own, _ in needed)
    if len(needed) < 2 or n_parts > 4 * array.numblocks[first] or n_taken > 1.25 * n_steps:
        return whole
    return [
        (
            arrays.taken(array, first, own),
            weights_at(weights, (*[slice(None)] * first, own)),
            replace(question, groups=Ragged(groups.between(*some).offsets, (places,))),
        )
        for some, (own, places) in zip(pairwise(cuts), needed, strict=True)
    ]
