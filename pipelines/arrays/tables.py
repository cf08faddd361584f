"""xarray's objects, and arrays of three axes or more, as tables to summarise."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import dask

from dask_strata.errors import InvalidValueError
from dask_strata.pipelines.arrays import along, labelled
from dask_strata.pipelines.dataset import Dataset
from dask_strata.pipelines.roles import is_name

_WEIGHTS = "<weights>"
#: The values of one partition of an array in memory.
_PARTITION_VALUES = 2**22

#: A grid's arrays, which broadcast to the first of them.
_Grid = Mapping[Hashable, Any]


def as_table(data: Any, keys: Iterable[Hashable], weights: Any) -> tuple[Any, Any]:
    """The data, with the columns that are named as group `keys`, and its weights.

    Other kinds of data stay as they are.
    """
    if labelled.is_xarray(data):
        names, grids = _variables(data, list(keys), weights)
    elif along.is_array(data) and data.ndim > 2:
        names, grids = [0], [{0: along.checked_array(data, "The data")}]
        if weights is not None:
            given, axes = along.checked_weights(weights), tuple(range(data.ndim))
            grids = [{**grids[0], _WEIGHTS: along.shaped_weights(given, data.shape, axes)}]
    else:
        return data, weights
    from dask_strata.graphs.io.grid_feeds import GridFeed

    others = [name for name in grids[0] if name not in names]
    feed = GridFeed([*map(_in_chunks, grids)], [*names, *others], others)
    return Dataset(feed), weights if weights is None or is_name(weights) else _WEIGHTS


def _variables(data: Any, keys: list[Hashable], weights: Any) -> tuple[list[Hashable], list[_Grid]]:
    """The columns to summarise, and a grid for each set of dimensions that any of them has."""
    if weights is not None and is_name(weights):
        keys, weights = [*keys, weights], None
    with labelled.blaming("by or weights"):
        others = {name: data[name].variable for name in keys}
    if weights is not None:
        others[_WEIGHTS] = labelled.weights_of(data, weights, list(data.dims))
    if hasattr(type(data), "data_vars"):
        columns = {name: data.variables[name] for name in data.data_vars if name not in others}
    else:
        columns = {0 if data.name is None else data.name: data.variable}
    if not columns:
        raise InvalidValueError("The Dataset has no variable to summarise.")
    by_dims: dict[Any, dict[Hashable, Any]] = defaultdict(dict)
    for name, variable in columns.items():
        by_dims[frozenset(variable.dims)][name] = variable
    grids: list[_Grid] = []
    for own in by_dims.values():
        name, first = next(iter(own.items()))
        for other, variable in others.items():
            for dim in set(variable.dims) - set(first.dims):
                raise InvalidValueError(
                    f"{other!r} runs along {dim!r}, which variable {name!r} lacks. Select the "
                    "variables that have it."
                )
        grids.append({n: each.set_dims(first.dims).data for n, each in (own | others).items()})
    return list(columns), grids


def _in_chunks(grid: _Grid) -> _Grid:
    from dask_strata.graphs.io import arrays

    for name, array in grid.items():
        along.checked_array(array, f"Column {name!r}", None)
    grid = {name: own if own.ndim else own[None] for name, own in grid.items()}
    first = next(iter(grid.values()))
    chunks = arrays.chunks_of(first)
    chunks = chunks if dask.is_dask_collection(first) else arrays.split(chunks, _PARTITION_VALUES)
    return {name: arrays.broadcast(own, chunks) for name, own in grid.items()}
