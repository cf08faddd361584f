"""Tiles on a cluster, which Dask's rechunking makes."""

import math
from itertools import product
from typing import Any

import dask.array as da
import numpy as np
from dask.graph_manipulation import checkpoint
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef
from dask.tokenize import tokenize

from dask_strata.graphs import run
from dask_strata.graphs.along.selection import (
    blocks_of_series,
    cell_bytes,
    selected,
    tile_sizes,
    weights_at,
    whole_series,
    with_cells,
)
from dask_strata.graphs.io import arrays
from dask_strata.graphs.io.arrays import Chunks
from dask_strata.graphs.private_distributed import barriers_of
from dask_strata.sketches.exact.tiles import Question

#: Between workers, a smaller piece costs more to handle than to move twice.
_SENT_BYTES = 2**15


def quantiles_on_workers(array: Any, weights: Any, question: Question) -> Any:
    tile_bytes, most = tile_sizes(array, weights, question)
    tile_cells = tile_bytes / cell_bytes(array, weights, question)
    # A worker holds several of the blocks that it sends, and their copies.
    return _moved(array, weights, question, tile_cells, most // 2, len(run.worker_sizes()))


def _moved(
    array: Any, weights: Any, question: Question, tile_cells: float, most: int, workers: int
) -> Any:
    """Each tile becomes one block, with a piece of every block that has its cells.

    So that pieces stay large, small blocks are joined up to `most` bytes. If they are still too
    many, some at a time are joined and cut into bands of cells, and each band is then moved alike.
    Bands take turns, since a shuffle keeps its last messages for as long as it is under way.
    """
    size, axes, fan = array.dtype.itemsize, question.axes, max(4, most / _SENT_BYTES)
    longer = _longer(array.chunks, axes, most / size / math.prod(array.chunksize))
    array = array.rechunk(longer, method="tasks")
    if (n_blocks := blocks_of_series(array, question)) <= fan:
        whole = whole_series(array, question, arrays.split(question.of_cells(longer), tile_cells))
        # For few blocks Dask would choose tasks, which hold them all.
        array = array.rechunk(whole, block_size_limit=most, method="p2p" if n_blocks > 8 else None)
        return selected(array, weights, question, tile_cells)
    times = math.ceil(n_blocks ** (1 / math.ceil(math.log(n_blocks, fan))))
    longer = _longer(longer, axes, max(times, min(fan, workers)))
    n_cells = most / size / math.prod(max(longer[axis]) for axis in axes)
    cells = arrays.split(question.of_cells(longer), max(tile_cells, n_cells))
    bands = _Bands(array, with_cells(question, cells, longer), most)
    # Dask gives each worker some neighbouring bands, so as many chains of them run side by side.
    parts: list[Any] = []
    chain = math.ceil(math.prod(map(len, cells)) / max(1, workers))
    for _, slices in arrays.blocks(cells):
        index = with_cells(question, slices, (slice(None),) * array.ndim)
        band = bands.after(parts[-1] if len(parts) % chain else None, index)
        parts.append(_moved(band, weights_at(weights, index), question, tile_cells, most, workers))
    grid = np.fromiter(parts, object).reshape([*map(len, cells)])
    return da.block(grid.tolist())


def _longer(chunks: Chunks, axes: tuple[int, ...], times: float) -> Chunks:
    """With blocks joined along `axes`, up to so many `times` the size of the largest."""
    result = list(chunks)
    for axis in axes:
        result[axis] = arrays.merged(chunks[axis], max(0, int(times) - 1) * max(chunks[axis]) + 1)
        times *= max(chunks[axis]) / max(result[axis])
    return tuple(result)


class _Bands:
    """A rechunked array that stays on the workers' disks until each band of it has its turn."""

    def __init__(self, array: Any, chunks: Chunks, most_bytes: int) -> None:
        moved = array.rechunk(chunks, method="p2p", block_size_limit=most_bytes)
        # Dask's own layer would be culled whole, since no task uses its blocks by their keys.
        self._tasks = dict(moved.dask.layers[moved.name])
        layers = {**moved.dask.layers, moved.name: self._tasks}
        graph = HighLevelGraph(layers, moved.dask.dependencies)
        self._array = da.Array(graph, moved.name, chunks, meta=moved)

    def after(self, earlier: Any, index: tuple[slice, ...]) -> Any:
        """The whole blocks at `index`, once all have been sent and any `earlier` array is done."""
        array, done = self._array, [] if earlier is None else [checkpoint(earlier)]
        awaited = [own.key for own in done] or barriers_of(self._tasks)
        token, numbers, chunks = tokenize(array, awaited, index), [], []
        for own, sizes in zip(index, array.chunks, strict=True):
            first, stop = np.searchsorted(np.cumsum([0, *sizes]), own.indices(sum(sizes))[:2])
            numbers.append(range(first, stop))
            chunks.append(sizes[first:stop])
        name, turn = f"band-{token}", f"band_turn-{token}"
        tasks: dict[Any, Any] = {turn: Task(turn, _first, None, *map(TaskRef, awaited))}
        for at, old in zip(np.ndindex(*map(len, chunks)), product(*numbers), strict=True):
            # The task that reads the block is taken in, so that it is the one which waits.
            key, read = (name, *at), self._tasks[array.name, *old]
            tasks[key] = Task(key, _first, read, TaskRef(turn))
        return arrays.array_of(name, tasks, [array, *done], tuple(chunks), array, array.dtype)


def _first(item: Any, *_: Any) -> Any:
    return item
