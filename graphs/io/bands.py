"""A rechunked array that stays on the workers' disks until each band of it has its turn."""

from itertools import product
from typing import Any

import dask.array as da
import numpy as np
from dask.graph_manipulation import checkpoint
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef
from dask.tokenize import tokenize

from dask_strata.graphs.io import arrays
from dask_strata.graphs.private_distributed import barriers_of


class Bands:
    def __init__(self, array: Any, chunks: arrays.Chunks, most_bytes: int) -> None:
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
            tasks[name, *at] = Task(
                (name, *at), _first, self._tasks[array.name, *old], TaskRef(turn)
            )
        return arrays.array_of(name, tasks, [array, *done], tuple(chunks), array, array.dtype)


def _first(item: Any, *_: Any) -> Any:
    return item
