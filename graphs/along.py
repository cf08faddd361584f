"""The graph of quantiles along an array's axes. Its result is quantiles by groups by cells.

A task selects from a tile that holds whole series. On a cluster, Dask's rechunking makes the tiles.
In one process, blocks wait for the rest of their series, in memory or in a scratch file. That file
lives only while a graph runs, and a series too long for a task needs a graph for each pass. So that
the result stays lazy, those graphs are run by the tasks of the result.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from itertools import pairwise, product
from operator import getitem
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.task_spec import DataNode, List, Task, TaskRef
from dask.tokenize import tokenize

from dask_strata.columns import types
from dask_strata.columns.ragged import Ragged
from dask_strata.device import array_module, gpu_memory_advice, on_gpu
from dask_strata.graphs import run
from dask_strata.graphs.exact import keys_by_passes, tallies_of
from dask_strata.graphs.io import arrays
from dask_strata.graphs.io.arrays import Chunks
from dask_strata.graphs.io.bands import Bands
from dask_strata.graphs.memory import MEMORY_LIMIT
from dask_strata.graphs.sketching import WeightedFeed, summary_graph
from dask_strata.scratch import ScratchFile
from dask_strata.sketches.exact import packing, tiles
from dask_strata.sketches.exact.tiles import Question

#: The least and the most bytes of a tile and its answers, unless that is over a sixteenth of its
#: thread's memory. Between them, there are a few tiles for each thread.
TILE_BYTES = 2**22, 2**27
#: In one process, blocks of the same cells wait on disk once over this or a quarter of memory.
WAITING_BYTES = 2**30
#: The most values of a series in a task, unless they need a quarter of its thread's memory.
SERIES_VALUES, _BYTES_A_VALUE = 2**24, 64
#: A smaller piece of a tile costs less to copy than to handle.
_PIECE_BYTES = 2**17
#: Between workers, a smaller piece costs more to handle than to move twice.
_SENT_BYTES = 2**15
#: With fewer values of a cell in a block, its flag costs about what leaving it out would save.
_FLAGGED_FROM = 16
_BRACKET_EPS = 1e-3
_ADVICE = "Give the array smaller chunks along the axes that stay."

#: An array, its weights or None, and what is asked of them.
_Job = tuple[Any, Any, Question]


def quantiles(array: Any, weights: Any, question: Question) -> Any:
    """A Dask array. The inputs may be in memory, and `weights` may have axes of length 1."""
    cells, groups = question.of_cells(arrays.chunks_of(array)), question.groups
    if not (array.size and len(question.q) and question.n_groups) or (groups and not groups.size):
        chunks = (len(question.q),), (question.n_groups,), *cells
        shape = tuple(map(sum, chunks))
        blank = tiles.missing(question.dtype) if math.prod(shape) else np.zeros((), question.dtype)
        whole = array_module(meta_from_array(array)).full(shape, blank, question.dtype)
        return arrays.in_chunks(whole, chunks)
    if not dask.is_dask_collection(array):
        return _here(arrays.in_chunks(array, arrays.chunks_of(array)), weights, question)
    threads, memory = _capacity()
    if _series_length(array, question) > min(SERIES_VALUES, memory / 4 / _BYTES_A_VALUE):
        return _too_long(array, weights, question)
    if run.on_cluster():
        tile_bytes, most = _tile_bytes(array, weights, question)
        tile_cells = tile_bytes / _cell_bytes(array, weights, question)
        return _moved(array, weights, question, tile_cells, most // 2, len(run.worker_sizes()))
    room, series = threads * memory / 4 / question.n_arrays, _series_bytes(array, question)
    others = _cell_bytes(array, weights, question) - series
    column = math.prod(map(max, cells))
    waits = not arrays.is_in_memory(array) and _n_blocks(array, question) > 1
    if waits * column * series > min(WAITING_BYTES, room) or column * others > room:
        return _in_turn(_by_disk, array, weights, question, arrays.split(cells, room / others))
    return _here(array, weights, question)


def _capacity() -> tuple[int, float]:
    """A cluster that has no workers yet is taken for one like this machine."""
    threads, memory = run.capacity()
    return (
        (threads, memory) if threads else (run.local_threads(), MEMORY_LIMIT / run.local_threads())
    )


def _series_length(array: Any, question: Question) -> int:
    """A step counts each time that it is in a group."""
    first, *rest = (array.shape[axis] for axis in question.axes)
    return int(max(first, question.groups.size if question.groups else 0) * math.prod(rest))


def _vary_by_cell(weights: Any, question: Question) -> bool:
    return weights is not None and math.prod(question.of_cells(weights.shape)) > 1


def _n_blocks(array: Any, question: Question) -> int:
    """Those of one series."""
    return math.prod(array.numblocks[axis] for axis in question.axes)


def _series_bytes(array: Any, question: Question) -> int:
    return int(math.prod(array.shape[axis] for axis in question.axes) * max(4, array.itemsize))


def _cell_bytes(array: Any, weights: Any, question: Question) -> int:
    """With its own weights and its answers."""
    n_weights = math.prod(array.shape[own] for own in question.axes) * _vary_by_cell(
        weights, question
    )
    answers = question.n_groups * (4 + 24 * len(question.q))
    return int(_series_bytes(array, question) + 16 * n_weights + answers)


def _tile_bytes(array: Any, weights: Any, question: Question) -> tuple[float, int]:
    """Those that suit this array, and the most of any block."""
    (threads, memory), n_cells = _capacity(), math.prod(question.of_cells(array.shape))
    share = n_cells * _cell_bytes(array, weights, question) / (8 * threads)
    most = int(min(TILE_BYTES[1], memory / 16))
    return min(max(TILE_BYTES[0], share), most), most


def _with_cells(question: Question, cells: Sequence[Any], others: tuple[Any, ...]) -> Any:
    """An item for each axis: those of `cells` in turn, and on reduced axes those of `others`."""
    left = iter(cells)
    return tuple(own if axis in question.axes else next(left) for axis, own in enumerate(others))


def _here(array: Any, weights: Any, question: Question, file: ScratchFile | None = None) -> Any:
    """In one process nothing need move, since the kernels read a tile as pieces of its blocks."""
    tile_bytes, most = _tile_bytes(array, weights, question)
    tile_cells = tile_bytes / _cell_bytes(array, weights, question)
    in_memory, given, first = arrays.is_in_memory(array), array.chunks, question.axes[0]
    whole = _whole(array, question, arrays.split(question.of_cells(given), tile_cells))
    tile_step = math.prod(map(max, whole)) / array.shape[first] * array.dtype.itemsize
    block_step = math.prod(map(max, given)) / max(given[first]) * array.dtype.itemsize
    steps = arrays.merged(given[first], min(_PIECE_BYTES / tile_step, most / block_step))
    array = array.rechunk({first: steps})
    if in_memory or _n_blocks(array, question) == 1:
        return _selected(array, weights, question, tile_cells)
    n_first = max(question.axes) + 1
    if _vary_by_cell(weights, question) or math.prod(array.chunksize[:n_first]) < _FLAGGED_FROM:
        n_first = array.ndim
    cohorts = _cohorts(array, weights, question, max(most, _capacity()[0] * tile_bytes))
    tile_cells = tile_bytes / max(_cell_bytes(*own) for own in cohorts)
    parts: list[Any] = []
    for own in cohorts:
        parts.append(_selected(*own, tile_cells, packing.Store(n_first, file), parts[-1:]))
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
            _weights_at(weights, (*[slice(None)] * first, own)),
            replace(question, groups=Ragged(groups.between(*some).offsets, (places,))),
        )
        for some, (own, places) in zip(pairwise(cuts), needed, strict=True)
    ]


def _weights_at(weights: Any, index: tuple[Any, ...]) -> Any:
    """Those of the array at `index`. Their axes of length 1 stay."""
    if weights is None:
        return None
    pairs = zip(index, weights.shape, strict=False)
    return weights[tuple(own if size > 1 else slice(None) for own, size in pairs)]


def _selected(
    array: Any, weights: Any, question: Question, tile_cells: float,
    store: packing.Store = packing.AS_THEY_ARE, after: Sequence[Any] = (),
) -> Any:  # fmt: skip
    """A tile waits for that of its cells in the results `after`, so that Dask reads in turn."""
    cells, below = arrays.split(question.of_cells(array.chunks), tile_cells), [array, *after]
    if weights is not None:
        pairs = zip(_whole(array, question, cells), weights.shape, strict=True)
        own = tuple(each if size > 1 else (1,) for each, size in pairs)
        below.append(weights := arrays.in_chunks(weights, own))
    token = tokenize(below, question, cells, run.device_setting())
    name, counts = f"along_select-{token}", [array.numblocks[axis] for axis in question.axes]
    # A task that needs only its tile is fused with the one that makes it, so no tile waits.
    select, tasks = partial(_tile, question, counts, run.device_setting(), store), {}
    homes = [*map(arrays.homes, question.of_cells(array.chunks), cells)]
    for home in np.ndindex(*map(len, homes)):
        inside = [*product(*map(getitem, homes, home))]
        whole, blocks = (slice(None),) * array.ndim, []
        cut = partial(
            store.cut, [_with_cells(question, [s for _, s in own], whole) for own in inside]
        )
        at = list(_with_cells(question, home, (0,) * array.ndim))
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
                place = _with_cells(question, cell, (0,) * array.ndim)
                given = TaskRef((weights.name, *map(int.__mod__, place, weights.numblocks)))
            key, earlier = (name, 0, 0, *cell), (TaskRef((r.name, 0, 0, *cell)) for r in after)
            tasks[key] = Task(key, select, TaskRef(column), number, given, *earlier)
    return _result(name, tasks, below, question, cells, array)


def _whole(array: Any, question: Question, cells: Chunks) -> Chunks:
    """The chunks of tiles that have these `cells`."""
    return tuple(_with_cells(question, cells, tuple((own,) for own in array.shape)))


def _moved(
    array: Any, weights: Any, question: Question, tile_cells: float, most: int, workers: int
) -> Any:
    """On a cluster, each tile becomes one block, with a piece of every block that has its cells.

    So that pieces stay large, small blocks are joined up to `most` bytes. If they are still too
    many, some at a time are joined and cut into bands of cells, and each band is then moved alike.
    Bands take turns, since every shuffle that is under way keeps buffers on every worker.
    """
    size, axes, fan = array.dtype.itemsize, question.axes, max(4, most / _SENT_BYTES)
    longer = _longer(array.chunks, axes, most / size / math.prod(array.chunksize))
    array = array.rechunk(longer, method="tasks")
    if (n_blocks := _n_blocks(array, question)) <= fan:
        whole = _whole(array, question, arrays.split(question.of_cells(longer), tile_cells))
        return _selected(array.rechunk(whole, block_size_limit=most), weights, question, tile_cells)
    times = math.ceil(n_blocks ** (1 / math.ceil(math.log(n_blocks, fan))))
    longer = _longer(longer, axes, max(times, min(fan, workers)))
    n_cells = most / size / math.prod(max(longer[axis]) for axis in axes)
    cells = arrays.split(question.of_cells(longer), max(tile_cells, n_cells))
    bands = Bands(array, _with_cells(question, cells, longer), most)
    # Dask gives each worker some neighbouring bands, so as many chains of them run side by side.
    parts: list[Any] = []
    chain = math.ceil(math.prod(map(len, cells)) / max(1, workers))
    for _, slices in arrays.blocks(cells):
        index = _with_cells(question, slices, (slice(None),) * array.ndim)
        band = bands.after(parts[-1] if len(parts) % chain else None, index)
        parts.append(_moved(band, _weights_at(weights, index), question, tile_cells, most, workers))
    grid = np.fromiter(parts, object).reshape([*map(len, cells)])
    return da.block(grid.tolist())


def _longer(chunks: Chunks, axes: tuple[int, ...], times: float) -> Chunks:
    """With blocks joined along `axes`, up to so many `times` the size of the largest."""
    result = list(chunks)
    for axis in axes:
        result[axis] = arrays.merged(chunks[axis], max(0, int(times) - 1) * max(chunks[axis]) + 1)
        times *= max(chunks[axis]) / max(result[axis])
    return tuple(result)


def _result(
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


def _too_long(array: Any, weights: Any, question: Question) -> Any:
    """Groups are halved until their steps fit a task, or one alone goes by passes."""
    groups, first = question.groups, question.axes[0]
    if not groups:
        cells = question.of_cells(array.chunks)
        # A pass has one weight for each row.
        cells = arrays.split(cells, 1 if _vary_by_cell(weights, question) else array.size)
        return _in_turn(_by_passes, array, weights, question, cells)
    parts, half = [], (len(groups) + 1) // 2
    for some in filter(len, (groups.between(0, half), groups.between(half, len(groups)))):
        steps, own = some.arrays[0], None
        if len(some) > 1:
            steps, places = np.unique(steps, return_inverse=True)
            own = Ragged(some.offsets, (places,))
        index = *[slice(None)] * first, steps if own else np.sort(steps)
        taken = array[index], _weights_at(weights, index)
        parts.append(quantiles(*taken, replace(question, groups=own)))
    return da.concatenate(parts, axis=1)


def _in_turn(
    function: Callable[..., Any], array: Any, weights: Any, question: Question, cells: Chunks
) -> Any:
    """The result of a `function` that computes, for one chunk of `cells` after another."""
    token = tokenize(array, weights, question, cells, run.device_setting())
    name, settings, before = f"along{function.__name__}-{token}", f"along_settings-{token}", None
    tasks: dict[Any, Any] = {settings: DataNode(settings, (array, weights, question))}
    for cell, slices in arrays.blocks(cells):
        key, index = (name, 0, 0, *cell), _with_cells(question, slices, (slice(None),) * array.ndim)
        tasks[key] = Task(key, _turn, function, TaskRef(settings), index, before)
        before = TaskRef(key)
    return _result(name, tasks, (), question, cells, array)


def _turn(function: Callable[..., Any], settings: Any, index: tuple[slice, ...], _: Any) -> Any:
    array, weights, question = settings
    return function(array[index], _weights_at(weights, index), question)


def _by_disk(array: Any, weights: Any, question: Question) -> Any:
    with closing(ScratchFile(dask.config.get("temporary-directory", None))) as file:
        # Inside a task, Dask would start more threads than cores, each with blocks in hand.
        options = {"scheduler": run.scheduler_here(), "num_workers": run.local_threads()}
        return _here(array, weights, question, file).compute(**options)


def _by_passes(array: Any, weights: Any, question: Question) -> Any:
    from dask_strata.graphs.io.dask_feeds import feed_of

    cells, meta = question.of_cells(array.shape), tiles.plain(meta_from_array(array))
    feed = feed_of(arrays.as_rows(array.map_blocks(tiles.plain, meta=meta), question.axes))
    if weights is not None:
        rows = _with_cells(question, ((1,),) * len(cells), array.chunks)
        weights = arrays.as_rows(arrays.broadcast(weights, rows), question.axes)[:, 0]
        feed = feed.attach("weights", weights.map_blocks(tiles.checked_weights, dtype=float))
    data = WeightedFeed(feed, weights is not None)
    [summary] = run.compute(summary_graph(data, _BRACKET_EPS))
    keys = keys_by_passes(partial(tallies_of, data), summary, question.q, question.method)
    type_ = summary.types[0]
    found = tiles.answers(question, summary.total, types.raw_of(keys, type_).swapaxes(1, 2), type_)
    return array_module(meta).asarray(found.reshape(len(question.q), 1, *cells))
