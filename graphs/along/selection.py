"""The size of tiles, and the tasks that cut them from an array's blocks and select from them."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from itertools import product
from operator import getitem
from typing import Any

import numpy as np
from dask.array.utils import meta_from_array
from dask.task_spec import List, Task, TaskRef
from dask.tokenize import tokenize

from dask_strata.device import array_module, gpu_memory_advice, on_gpu
from dask_strata.graphs import run
from dask_strata.graphs.io import arrays
from dask_strata.graphs.io.arrays import Chunks
from dask_strata.graphs.memory import MEMORY_LIMIT
from dask_strata.sketches.exact import packing, tiles
from dask_strata.sketches.exact.tiles import Question

#: The least and the most bytes of a tile and its answers, unless that is over a sixteenth of its
#: thread's memory. Between them, there are a few tiles for each thread.
TILE_BYTES = 2**22, 2**27
_ADVICE = "Give the array smaller chunks along the axes that stay."


def capacity() -> tuple[int, float]:
    """A cluster that has no workers yet is taken for one like this machine."""
    threads, memory = run.capacity()
    return (
        (threads, memory) if threads else (run.local_threads(), MEMORY_LIMIT / run.local_threads())
    )


def blocks_of_series(array: Any, question: Question) -> int:
    return math.prod(array.numblocks[axis] for axis in question.axes)


def series_bytes(array: Any, question: Question) -> int:
    return int(math.prod(array.shape[axis] for axis in question.axes) * max(4, array.itemsize))


def cell_bytes(array: Any, weights: Any, question: Question) -> int:
    """With its own weights and its answers."""
    n_steps = math.prod(array.shape[axis] for axis in question.axes)
    own = 16 * n_steps * vary_by_cell(weights, question)
    return int(series_bytes(array, question) + own + question.n_groups * (4 + 24 * len(question.q)))


def tile_sizes(array: Any, weights: Any, question: Question) -> tuple[float, int]:
    """The bytes of a tile of this array, and the most of any block."""
    (threads, memory), n_cells = capacity(), math.prod(question.of_cells(array.shape))
    share = n_cells * cell_bytes(array, weights, question) / (8 * threads)
    most = int(min(TILE_BYTES[1], memory / 16))
    return min(max(TILE_BYTES[0], share), most), most


def vary_by_cell(weights: Any, question: Question) -> bool:
    return weights is not None and math.prod(question.of_cells(weights.shape)) > 1


def weights_at(weights: Any, index: tuple[Any, ...]) -> Any:
    """Those of the array at `index`. Their axes of length 1 stay."""
    if weights is None:
        return None
    pairs = zip(index, weights.shape, strict=False)
    return weights[tuple(own if size > 1 else slice(None) for own, size in pairs)]


def with_cells(question: Question, cells: Sequence[Any], others: tuple[Any, ...]) -> Any:
    """An item for each axis: those of `cells` in turn, and on reduced axes those of `others`."""
    left = iter(cells)
    return tuple(own if axis in question.axes else next(left) for axis, own in enumerate(others))


def whole_series(array: Any, question: Question, cells: Chunks) -> Chunks:
    """The chunks of tiles that have these `cells`."""
    return tuple(with_cells(question, cells, tuple((own,) for own in array.shape)))


def selected(
    array: Any, weights: Any, question: Question, tile_cells: float,
    store: packing.Store = packing.AS_THEY_ARE, after: Sequence[Any] = (),
) -> Any:  # fmt: skip
    """A tile waits for that of its cells in the results `after`, so that Dask reads in turn."""
    cells, below = arrays.split(question.of_cells(array.chunks), tile_cells), [array, *after]
    if weights is not None:
        pairs = zip(whole_series(array, question, cells), weights.shape, strict=True)
        own = tuple(each if size > 1 else (1,) for each, size in pairs)
        below.append(weights := arrays.in_chunks(weights, own))
    token = tokenize(below, question, cells, run.device_setting())
    name, counts = f"along_select-{token}", [array.numblocks[axis] for axis in question.axes]
    # A task that needs only its tile is fused with the one that makes it, so no tile waits.
    select, tasks = partial(_tile, question, counts, run.device_setting(), store), {}
    homes = [*map(arrays.homes, question.of_cells(array.chunks), cells)]
    everything = (slice(None),) * array.ndim
    for home in np.ndindex(*map(len, homes)):
        inside = [*product(*map(getitem, homes, home))]
        slices = [with_cells(question, [s for _, s in own], everything) for own in inside]
        cut, blocks = partial(store.cut, slices), []
        at = list(with_cells(question, home, (0,) * array.ndim))
        for steps in np.ndindex(*counts):
            for axis, step in zip(question.axes, steps, strict=True):
                at[axis] = step
            key = (f"along_cut-{token}", *at)
            tasks[key] = Task(key, cut, TaskRef((array.name, *at)))
            blocks.append(TaskRef(key))
        column = (f"along_blocks-{token}", 0, *home)
        tasks[column] = Task(column, list, List(*blocks))
        for number, each in enumerate(inside):
            cell, given = [i for i, _ in each], None
            if weights is not None:
                place = with_cells(question, cell, (0,) * array.ndim)
                given = TaskRef((weights.name, *map(int.__mod__, place, weights.numblocks)))
            key, earlier = (name, 0, 0, *cell), (TaskRef((r.name, 0, 0, *cell)) for r in after)
            tasks[key] = Task(key, select, TaskRef(column), number, given, *earlier)
    return result(name, tasks, below, question, cells, array)


def result(
    name: str, tasks: dict[Any, Any], below: Any, question: Question, cells: Chunks, array: Any
) -> Any:
    like = array_module(meta_from_array(array)).empty(0, question.dtype)
    chunks = (len(question.q),), (question.n_groups,), *cells
    return arrays.array_of(name, tasks, below, chunks, like, question.dtype)


def _tile(
    question: Question, counts: list[int], device_setting: str, store: packing.Store,
    blocks: list[Any], number: int, weights: Any, *_: Any,
) -> Any:  # fmt: skip
    pieces, kept = packing.aligned([store.read(own[number]) for own in blocks])
    if kept is not None and not kept.any():
        cells = *question.of_cells(pieces[0].shape[:-1]), *kept.shape
        return np.full((len(question.q), question.n_groups, *cells), np.nan, question.dtype)
    if kept is not None and weights is not None:
        weights = weights.reshape(weights.shape[: pieces[0].ndim])
    device = run.task_device(device_setting, data_on_gpu=on_gpu(pieces[0]))
    with gpu_memory_advice(_ADVICE) if device == "cuda" else nullcontext():
        pieces = tiles.joined(pieces, question.axes, counts)
        found = tiles.quantiles(pieces, weights, question, device)
    return found if kept is None else packing.spread(found, kept)
