"""Dask arrays of any number of axes: choosing their chunks, and making them from layers."""

import math
import uuid
from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from operator import getitem
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode, Task, TaskRef
from dask.tokenize import tokenize

from dask_strata.columns.ragged import Ints

Chunks = tuple[tuple[int, ...], ...]


def chunks_of(array: Any) -> Chunks:
    """An array in memory is one block."""
    is_lazy = dask.is_dask_collection(array)
    return tuple(array.chunks) if is_lazy else tuple((size,) for size in array.shape)


def split(chunks: Chunks, most: float) -> Chunks:
    """At most `most` items a block, or one. First axes are cut first, so that rows stay long."""
    result = []
    for axis, own in enumerate(chunks):
        width = max(1, int(most // max(1, math.prod(map(max, chunks[axis + 1 :])))))
        counts = [(size, -(-size // width)) for size in own]
        result.append(tuple((size + i) // n for size, n in counts for i in range(n)) or (0,))
        most /= max(1, *result[-1])
    return tuple(result)


def merged(sizes: Sequence[int], least: float) -> tuple[int, ...]:
    """One axis' chunks, with neighbours joined until they have at least so many places."""
    result = [0]
    for size in sizes:
        if result[-1] < least or not size:
            result[-1] += size
        else:
            result.append(size)
    return tuple(result)


def blocks(chunks: Chunks) -> Iterator[tuple[tuple[int, ...], tuple[slice, ...]]]:
    """Each block's number along every axis, and its slices."""
    slices = ([slice(*own) for own in pairwise(np.cumsum([0, *each]).tolist())] for each in chunks)
    return zip(np.ndindex(*map(len, chunks)), product(*slices), strict=True)


def block_sizes(chunks: Chunks) -> list[int]:
    return [*map(math.prod, product(*chunks))]


def array_of(
    name: str, tasks: dict[Any, Any], below: Sequence[Any], chunks: Chunks, like: Any, dtype: Any
) -> Any:
    """A Dask array of `tasks`, which may use the blocks of the arrays `below`."""
    graph = HighLevelGraph.from_collections(name, tasks, below)
    return da.Array(graph, name, chunks, meta=meta_from_array(like, len(chunks), dtype))


def in_chunks(array: Any, chunks: Chunks) -> Any:
    """A Dask array. One in memory is cut into views, where `from_array` would copy and hash it."""
    if dask.is_dask_collection(array):
        return array.rechunk(chunks)
    name = f"array-{uuid.uuid4().hex}"
    tasks = {(name, *at): DataNode((name, *at), array[(*own, ...)]) for at, own in blocks(chunks)}
    return array_of(name, tasks, (), chunks, array, array.dtype)


def homes(chunks: Sequence[int], finer: Sequence[int]) -> list[list[tuple[int, slice]]]:
    """Along one axis, for each block, the number and slice of each of the `finer` chunks in it."""
    firsts, starts = np.cumsum([0, *chunks[:-1]]), np.cumsum([0, *finer[:-1]])
    at = np.searchsorted(firsts, starts, "right") - 1
    found: list[list[tuple[int, slice]]] = [[] for _ in chunks]
    for number, (i, start) in enumerate(zip(at, (starts - firsts[at]).tolist(), strict=True)):
        found[i].append((number, slice(start, start + finer[number])))
    return found


def taken(array: Any, axis: int, places: Ints) -> Any:
    """At some ascending `places`. Unlike indexing, it joins no blocks, and may give views."""
    name, ends = f"take-{tokenize(array, axis, places)}", np.cumsum([0, *array.chunks[axis]])
    numbers, firsts = np.unique(np.searchsorted(ends, places, "right") - 1, return_index=True)
    sizes: list[int] = []
    tasks, others = {}, (*array.numblocks[:axis], 1, *array.numblocks[axis + 1 :])
    for number, some in zip(numbers.tolist(), np.split(places, firsts[1:]), strict=True):
        own = some - ends[number]
        index = slice(own[0], own[-1] + 1) if own[-1] - own[0] < len(own) else own
        for at in np.ndindex(others):
            key = (name, *at[:axis], len(sizes), *at[axis + 1 :])
            block = TaskRef((array.name, *at[:axis], number, *at[axis + 1 :]))
            tasks[key] = Task(key, getitem, block, (*[slice(None)] * axis, index))
        sizes.append(len(own))
    chunks = (*array.chunks[:axis], tuple(sizes), *array.chunks[axis + 1 :])
    return array_of(name, tasks, [array], chunks, array, array.dtype)


def is_in_memory(array: Any) -> bool:
    """Whether a Dask array's blocks are values in its graph, as after `persist` or `from_array`."""
    layer = array.dask.layers.get(array.name)
    return isinstance(layer, MaterializedLayer) and isinstance(
        layer.get((array.name, *[0] * array.ndim)), DataNode | np.ndarray
    )


def broadcast(array: Any, chunks: Chunks) -> Any:
    """`array` in these chunks, stretched along its axes of length 1."""
    if array.shape == tuple(map(sum, chunks)):
        return in_chunks(array, chunks)
    own = tuple(c if sum(c) == size else (1,) for c, size in zip(chunks, array.shape, strict=True))
    return da.broadcast_to(in_chunks(array, own), tuple(map(sum, chunks)), chunks)


def as_rows(array: Any, axes: tuple[int, ...]) -> Any:
    """A matrix with a column for each place on the other axes. Unlike `reshape`, it moves no data
    along `axes`, so its rows are in the order of the blocks."""
    others = tuple(axis for axis in range(array.ndim) if axis not in axes)
    array = array.rechunk(dict.fromkeys(others, -1))
    name, width = f"rows-{tokenize(array, axes)}", math.prod(array.shape[own] for own in others)
    tasks, heights = {}, []
    for number, (at, slices) in enumerate(blocks(array.chunks)):
        heights.append(math.prod(slices[axis].stop - slices[axis].start for axis in axes))
        block, shape = TaskRef((array.name, *at)), (heights[-1], width)
        tasks[name, number, 0] = Task((name, number, 0), _turned, block, (*axes, *others), shape)
    return array_of(name, tasks, [array], (tuple(heights), (width,)), array, array.dtype)


def _turned(block: Any, order: tuple[int, ...], shape: tuple[int, int]) -> Any:
    return block.transpose(order).reshape(shape)
