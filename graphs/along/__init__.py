"""The graph of quantiles along an array's axes. Its result is quantiles by groups by cells.

A task selects from a tile that holds whole series. On a cluster, Dask's rechunking makes the tiles.
In one process, blocks wait for the rest of their series, in memory or in a scratch file. That file
lives only while a graph runs, and a series too long for a task needs a graph for each pass. So that
the result stays lazy, those graphs are run by the tasks of the result.
"""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.task_spec import DataNode, Task, TaskRef
from dask.tokenize import tokenize

from dask_strata.columns import types
from dask_strata.columns.ragged import Ragged
from dask_strata.device import array_module
from dask_strata.graphs import run
from dask_strata.graphs.along.in_process import quantiles_here
from dask_strata.graphs.along.on_workers import quantiles_on_workers
from dask_strata.graphs.along.selection import (
    blocks_of_series,
    capacity,
    cell_bytes,
    result,
    series_bytes,
    vary_by_cell,
    weights_at,
    with_cells,
)
from dask_strata.graphs.exact import keys_by_passes, tallies_of
from dask_strata.graphs.io import arrays
from dask_strata.graphs.io.arrays import Chunks
from dask_strata.graphs.private_dask import scheduler_in_task
from dask_strata.graphs.sketching import WeightedFeed, summary_graph
from dask_strata.scratch import ScratchFile
from dask_strata.sketches.exact import tiles
from dask_strata.sketches.exact.tiles import Question

#: In one process, blocks of the same cells wait on disk once over this or a quarter of memory.
WAITING_BYTES = 2**30
#: The most values of a series in a task, unless they need a quarter of its thread's memory.
SERIES_VALUES, _BYTES_A_VALUE = 2**24, 64
_BRACKET_EPS = 1e-3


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
        return quantiles_here(arrays.in_chunks(array, arrays.chunks_of(array)), weights, question)
    threads, memory = capacity()
    if _series_length(array, question) > min(SERIES_VALUES, memory / 4 / _BYTES_A_VALUE):
        return _too_long(array, weights, question)
    if run.on_cluster():
        return quantiles_on_workers(array, weights, question)
    room, series = threads * memory / 4 / question.n_arrays, series_bytes(array, question)
    others = cell_bytes(array, weights, question) - series
    column = math.prod(map(max, cells))
    waits = not arrays.is_in_memory(array) and blocks_of_series(array, question) > 1
    if waits * column * series > min(WAITING_BYTES, room) or column * others > room:
        return _in_turn(_by_disk, array, weights, question, arrays.split(cells, room / others))
    return quantiles_here(array, weights, question)


def _series_length(array: Any, question: Question) -> int:
    """A step counts each time that it is in a group."""
    first, *rest = (array.shape[axis] for axis in question.axes)
    return int(max(first, question.groups.size if question.groups else 0) * math.prod(rest))


def _too_long(array: Any, weights: Any, question: Question) -> Any:
    """Groups are halved until their steps fit a task, or one alone goes by passes."""
    groups, first = question.groups, question.axes[0]
    if not groups:
        cells = question.of_cells(array.chunks)
        # A pass has one weight for each row.
        cells = arrays.split(cells, 1 if vary_by_cell(weights, question) else array.size)
        return _in_turn(_by_passes, array, weights, question, cells)
    parts, half = [], (len(groups) + 1) // 2
    for some in filter(len, (groups.between(0, half), groups.between(half, len(groups)))):
        steps, own = some.arrays[0], None
        if len(some) > 1:
            steps, places = np.unique(steps, return_inverse=True)
            own = Ragged(some.offsets, (places,))
        index = *[slice(None)] * first, steps if own else np.sort(steps)
        taken = array[index], weights_at(weights, index)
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
        key, index = (name, 0, 0, *cell), with_cells(question, slices, (slice(None),) * array.ndim)
        tasks[key] = Task(key, _turn, function, TaskRef(settings), index, before)
        before = TaskRef(key)
    return result(name, tasks, (), question, cells, array)


def _turn(function: Callable[..., Any], settings: Any, index: tuple[slice, ...], _: Any) -> Any:
    array, weights, question = settings
    return function(array[index], weights_at(weights, index), question)


def _by_disk(array: Any, weights: Any, question: Question) -> Any:
    with closing(ScratchFile(dask.config.get("temporary-directory", None))) as file:
        # On a worker, Dask would start more threads than cores, each with blocks in hand.
        get = scheduler_in_task() or partial(run.scheduler_here(), num_workers=run.local_threads())
        return quantiles_here(array, weights, question, file).compute(scheduler=get)


def _by_passes(array: Any, weights: Any, question: Question) -> Any:
    from dask_strata.graphs.io.dask_feeds import feed_of

    cells, meta = question.of_cells(array.shape), tiles.plain(meta_from_array(array))
    feed = feed_of(arrays.as_rows(array.map_blocks(tiles.plain, meta=meta), question.axes))
    if weights is not None:
        rows = with_cells(question, ((1,),) * len(cells), array.chunks)
        weights = arrays.as_rows(arrays.broadcast(weights, rows), question.axes)[:, 0]
        feed = feed.attach("weights", weights.map_blocks(tiles.checked_weights, dtype=float))
    data = WeightedFeed(feed, weights is not None)
    [summary] = run.compute(summary_graph(data, _BRACKET_EPS))
    keys = keys_by_passes(partial(tallies_of, data), summary, question.q, question.method)
    type_ = summary.types[0]
    found = tiles.answers(question, summary.total, types.raw_of(keys, type_).swapaxes(1, 2), type_)
    return array_module(meta).asarray(found.reshape(len(question.q), 1, *cells))
