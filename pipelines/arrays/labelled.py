"""`quantile_along` for xarray: dimensions as axes on the way in, and its labels on the way out."""

import math
import sys
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from dask_strata.columns.ragged import Floats, Ragged
from dask_strata.errors import InvalidTypeError, InvalidValueError, StrataError, listing
from dask_strata.extras import require
from dask_strata.pipelines.arrays import along

QUANTILE = "quantile"


def is_xarray(data: Any) -> bool:
    xr = sys.modules.get("xarray")
    return xr is not None and isinstance(data, xr.DataArray | xr.Dataset)


@contextmanager
def blaming(argument: str) -> Iterator[None]:
    """Turn what xarray says of an argument into our error."""
    try:
        yield
    except StrataError:
        raise
    except KeyError as error:
        raise InvalidValueError(f"{argument} does not fit the data: not found: {error}") from error
    except (AttributeError, TypeError, ValueError) as error:
        raise InvalidValueError(f"{argument} does not fit the data: {error}") from error


@dataclass(frozen=True, eq=False)
class _Groups:
    #: The dimension that they divide, and those that take its place.
    dim: Hashable
    sizes: Mapping[Hashable, int]
    steps: Ragged
    coords: list[Any]

    @property
    def lone(self) -> Hashable | None:
        """xarray puts one dimension of groups in front or in place, but several at the end."""
        return next(iter(self.sizes)) if len(self.sizes) == 1 else None


def quantiles(
    data: Any, q: Floats, dim: Any, by: Any, window: int, weights: Any, method: str
) -> Any:
    xr = require("xarray")
    dims = _dims(data, dim)
    groups = None if by is None else _groups(data, by, dims, dim is None, window)
    if groups:
        dims = [groups.dim, *(own for own in dims if own != groups.dim and dim is not None)]
    for name in [QUANTILE] * q.ndim + list(groups.sizes if groups else ()):
        if name in data.dims and name not in dims:
            raise InvalidValueError(
                f"The data has a dimension {name!r}, as the result will. Rename it."
            )
    given = None if weights is None else weights_of(data, weights, dims)
    keep_attrs = xr.get_options()["keep_attrs"] is not False
    arrays = data.data_vars.values() if isinstance(data, xr.Dataset) else [data]
    largest = max((own.nbytes for own in arrays), default=0)
    n_arrays = max(1, sum(2 * own.nbytes >= largest for own in arrays))
    # CMIP's files have dates of their calendar as a variable too: the bounds of each step.
    calendars = (own for own in data.indexes.values() if isinstance(own, xr.CFTimeIndex))
    origin = next((own[0] for own in calendars if len(own)), None)

    def reduced(name: Hashable, variable: Any) -> Any:
        what = "The data" if variable is getattr(data, "variable", None) else f"Variable {name!r}"
        if origin is None or variable.dtype != object:
            own = _reduced(what, variable, q, dims, groups, given, method, n_arrays)
        else:
            own = _mapped(partial(_since, what, origin), variable, "m8[us]")
            own = _reduced(what, own, q, dims, groups, given, method, n_arrays)
            own = _mapped(partial(_after, origin), own, object)
        return xr.Variable(own.dims, own.data, variable.attrs if keep_attrs else None)

    # As in xarray, coordinates that have no dimension are dropped too.
    gone = [name for name, own in data.coords.items() if not own.dims or set(own.dims) & {*dims}]
    coords = data.coords.to_dataset().drop_vars(gone)
    if given is not None and is_xarray(weights):
        coords = coords.assign_coords(
            {d: weights[d].variable for d in weights.indexes if d not in data.dims}
        )
    for own in groups.coords if groups else ():
        coords = coords.assign_coords(own)
    if q.ndim or QUANTILE not in coords.dims:
        coords = coords.assign_coords({QUANTILE: q})
    if isinstance(data, xr.DataArray):
        found = reduced(data.name, data.variable)
        if groups:
            order = (groups.lone if own == groups.dim else own for own in data.dims)
            order = (own for own in order if own in found.dims)
            found = found.transpose(*order, *[QUANTILE] * q.ndim, ...)
        found = xr.DataArray(found, coords.coords)
        found.name = data.name
        return found
    variables = {}
    for name in data.data_vars:
        own = data.variables[name]
        if set(own.dims) & {*dims} or (not own.dims and own.dtype.kind in along.ORDERED):
            own = reduced(name, own)
        if groups:
            own = own.set_dims({**groups.sizes, **own.sizes})
            own = own.transpose(..., *groups.sizes) if groups.lone is None else own
        variables[name] = own
    return xr.Dataset(variables, coords.coords, data.attrs if keep_attrs else None)


def _reduced(
    what: str, variable: Any, q: Floats, dims: list[Hashable], groups: _Groups | None,
    weights: Any, method: str, n_arrays: int,
) -> Any:  # fmt: skip
    array = along.checked_array(variable.data, what)
    if weights is not None and variable.dims:
        variable = variable.set_dims({**variable.sizes, **weights.sizes})
        array, weights = variable.data, weights.set_dims(variable.dims).data
    else:
        weights = None
    groups = groups if groups and groups.dim in variable.dims else None
    axes = variable.get_axis_num([own for own in dims if own in variable.dims])
    steps = groups.steps if groups else None
    found = along.quantiles(array, q, axes, steps, weights, method, n_arrays)
    sizes = groups.sizes if groups else {}
    if len(sizes) != 1:
        found = found.reshape(q.size, *sizes.values(), *found.shape[2:])
    names = *sizes, *(own for own in variable.dims if own not in dims)
    xr = require("xarray")
    return xr.Variable((QUANTILE, *names), found) if q.ndim else xr.Variable(names, found[0, ...])


def _mapped(function: Any, variable: Any, dtype: Any) -> Any:
    if variable.chunks is None:
        return variable.copy(data=function(variable.data))
    meta = np.empty((0,) * variable.ndim, dtype)
    return variable.copy(data=variable.data.map_blocks(function, meta=meta))


def _since(what: str, origin: Any, dates: Any) -> Any:
    """cftime's dates as durations."""
    found, present = np.full(np.shape(dates), "NaT", "m8[us]"), pd.notna(dates)
    try:
        found[present] = np.asarray(dates)[present] - origin
    except TypeError as error:
        raise InvalidTypeError(
            f"{what} must hold numbers, or dates of the calendar {origin.calendar!r}: {error}."
        ) from error
    return found


def _after(origin: Any, durations: Any) -> Any:
    found, present = np.full(np.shape(durations), np.nan, object), ~np.isnat(durations)
    found[present] = origin + np.asarray(durations)[present].astype(object)
    return found


def _dims(data: Any, dim: Any) -> list[Hashable]:
    if dim is None or dim is ...:
        return list(data.dims)
    dims = list(dim) if pd.api.types.is_list_like(dim) else [dim]
    for own in dims:
        if not pd.api.types.is_hashable(own) or own not in data.dims:
            raise InvalidValueError(
                f"The data has no dimension {own!r}, only {listing(data.dims)}."
            )
    if len(set(dims)) < len(dims):
        raise InvalidValueError(f"dim repeats a dimension: {dim!r}.")
    return dims


def weights_of(data: Any, weights: Any, dims: list[Hashable]) -> Any:
    """As a variable. A plain array has `dims`, or all of a DataArray's."""
    xr = require("xarray")
    if isinstance(weights, str):
        with blaming("weights"):
            weights = data[weights]
    if isinstance(weights, xr.DataArray):
        with blaming("weights"):
            xr.align(data, weights, join="exact", copy=False)
        return xr.Variable(weights.dims, along.checked_weights(weights.data))
    names = list(data.dims) if isinstance(data, xr.DataArray) else dims
    shape, axes = tuple(data.sizes[own] for own in names), tuple(map(names.index, dims))
    shaped = along.shaped_weights(along.checked_weights(weights), shape, axes)
    stretched = [own for own, size in zip(names, shaped.shape, strict=True) if size == 1]
    return xr.Variable(names, shaped).squeeze(stretched)


def _groups(data: Any, by: Any, dims: list[Hashable], any_dim: bool, window: int) -> _Groups:
    xr = require("xarray")
    if _holds_labels(data, by):
        if not dims or (any_dim and len(dims) > 1):
            raise InvalidValueError("With labels for by, give the dimension that they run along.")
        labels = along.checked_labels(by, data.sizes[dims[0]], repr(dims[0]))
        by = xr.DataArray(np.asarray(labels), dims=dims[:1], name=getattr(labels, "name", None))
    with blaming("by"):
        # xarray refuses lazy labels, which chunking makes of every coordinate that is no index.
        if isinstance(by, xr.DataArray):
            by = by.compute()
        elif not isinstance(by, xr.Variable):
            names = by if isinstance(by, Mapping | list | tuple) else [by]
            stems = (str(own).partition(".")[0] for own in names)
            known = {*data.coords, *getattr(data, "data_vars", ())} & {*names, *stems}
            lazy = [own for own in known if data[own].chunks and data[own].ndim == 1]
            data = data.assign_coords({own: data[own].variable.compute() for own in lazy})
        groupers = data.groupby(by).groupers
    spanned = list(dict.fromkeys(own for each in groupers for own in each.codes.dims))
    if len(spanned) != 1 or spanned[0] not in dims:
        raise InvalidValueError(
            f"by must run along one of the reduced dimensions, {listing(dims)}, "
            f"but runs along {listing(spanned) or 'none'}."
        )
    sizes, coords, codes = {}, [], np.zeros(data.sizes[spanned[0]], np.int64)
    for each in groupers:
        own = along.checked_labels(each.codes.data, len(codes), repr(spanned[0]))
        name, index = each.name, each.full_index
        name = spanned[0] if name == "__resample_dim__" else name
        codes = np.where((codes < 0) | (own < 0), -1, codes * len(index) + own)
        sizes[name] = len(index)
        if isinstance(index, pd.MultiIndex):
            coords.append(xr.Coordinates.from_pandas_multiindex(index, name))
        elif name not in data.dims or name in data.coords or not isinstance(index, pd.RangeIndex):
            coords.append({name: xr.Variable([name], index, each.codes.attrs)})
    steps = along.groups_of(codes, math.prod(sizes.values()), window)
    return _Groups(spanned[0], sizes, steps, coords)


def _holds_labels(data: Any, by: Any) -> bool:
    """As against naming them, or being one of xarray's ways to group."""
    if isinstance(by, list | tuple):
        known = {*data.dims, *data.coords, *getattr(data, "data_vars", ())}
        return not any(
            isinstance(own, str) and {own, own.partition(".")[0]} & known for own in by[:1]
        )
    is_ours = type(by).__module__.startswith("xarray") or isinstance(by, Mapping)
    return not is_ours and (isinstance(by, range) or np.ndim(by) > 0)
