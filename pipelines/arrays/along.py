"""The checks and the call that plain arrays and xarray's variables share."""

from typing import Any

import dask
import numpy as np
import pandas as pd

from dask_strata.columns.ragged import Ints, Ragged
from dask_strata.device import on_gpu, to_host
from dask_strata.errors import InvalidTypeError, InvalidValueError, TooLargeError
from dask_strata.graphs import run
from dask_strata.sketches.exact import methods, tiles
from dask_strata.sources.memory import type_name

#: The most steps of all groups, counting each time that a window lends one.
MOST_LENT = 2**28
#: NumPy's kinds of type that have quantiles.
ORDERED = "biufMm"


def is_array(data: Any) -> bool:
    """Whether it is NumPy's, CuPy's or Dask's."""
    if dask.is_dask_collection(data):
        return hasattr(type(data), "numblocks")
    return isinstance(data, np.ndarray) or (on_gpu(data) and hasattr(type(data), "strides"))


def checked_array(data: Any, what: str, kinds: str | None = ORDERED) -> Any:
    if isinstance(data, list | tuple | range | np.matrix) or np.isscalar(data):
        try:
            data = np.asarray(data)
        except ValueError as error:
            raise InvalidValueError(f"{what} is not an array: {error}") from error
    if not is_array(data):
        raise InvalidTypeError(
            f"{what} must be an array of xarray, Dask, NumPy or CuPy, not {type_name(data)}. For a "
            "table use exact_quantile, and for a stored array dask.array.from_array."
        )
    if dask.is_dask_collection(data):
        from dask.array.utils import meta_from_array

        if not is_array(block := meta_from_array(data)):
            raise InvalidTypeError(f"{what} must have dense blocks, not {type_name(block)}.")
    if kinds and data.dtype.kind not in kinds:
        wanted = "numbers, booleans, times or durations" if "M" in kinds else "numbers"
        raise InvalidTypeError(f"{what} must hold {wanted}, not {data.dtype}.")
    if np.isnan(data.shape).any():
        raise InvalidValueError(f"{what} has an unknown shape. Call its compute_chunk_sizes().")
    return data


def checked_weights(weights: Any) -> Any:
    """Lazy ones are checked when they are read."""
    weights = weights.to_numpy() if isinstance(weights, pd.Series | pd.Index) else weights
    weights = checked_array(weights, "weights", "biuf")
    return weights if dask.is_dask_collection(weights) else tiles.checked_weights(weights)


def shaped_weights(weights: Any, shape: tuple[int, ...], axes: tuple[int, ...]) -> Any:
    """With an axis for each of `shape`."""
    reduced = tuple(shape[axis] for axis in axes)
    if weights.shape == reduced and (len(axes) < len(shape) or reduced != shape):
        others = tuple(slice(None) if axis in axes else None for axis in range(len(shape)))
        return weights.transpose(np.argsort(axes).tolist())[others]
    pairs = zip(weights.shape, shape, strict=False)
    if weights.ndim != len(shape) or any(own not in (1, size) for own, size in pairs):
        raise InvalidValueError(
            f"weights must have the shape of the reduced axes, {reduced}, or of the data, {shape}, "
            f"not {weights.shape}."
        )
    return weights


def checked_labels(by: Any, length: int, along: str) -> Any:
    labels = to_host(by.compute() if dask.is_dask_collection(by) else by)
    labels = pd.Index(labels, tupleize_cols=False) if isinstance(labels, list | tuple) else labels
    labels = pd.Index(labels) if isinstance(labels, range | np.ma.MaskedArray) else labels
    if np.shape(labels) != (length,):
        found = f"Its shape is {np.shape(labels)}" if np.ndim(labels) else f"It is {by!r:.200}"
        raise InvalidValueError(
            f"by must have one label for each of the {length:,} steps of {along}. {found}."
        )
    return labels


def groups_of(codes: Ints, n_groups: int, window: int) -> Ragged:
    if window > 1 and len(codes) * min(window, len(codes)) > MOST_LENT:
        raise TooLargeError(
            f"{len(codes):,} steps with a window of {window:,} are over {MOST_LENT:,} in all. "
            "Use a shorter window."
        )
    return tiles.grouped_steps(codes.astype(np.int64), n_groups, window)


def quantiles(
    array: Any, q: Any, axes: tuple[int, ...], groups: Ragged | None, weights: Any, method: Any,
    n_arrays: int = 1,
) -> Any:  # fmt: skip
    """Quantiles by groups by the axes that stay. The result is lazy only if an input is."""
    from dask.array.utils import meta_from_array

    from dask_strata.graphs import along

    if not axes:
        array, weights, axes = array[None], None if weights is None else weights[None], (0,)
    may_miss = isinstance(meta_from_array(array), np.ma.MaskedArray)
    may_miss |= not all(array.shape[axis] for axis in axes) or bool(groups and 0 in groups.lengths)
    dtype = array.dtype.newbyteorder("=")
    if dtype.kind == "f":
        dtype = np.quantile(np.zeros(1, dtype), q, method=method).dtype
    elif dtype.kind in "biu" and (may_miss or methods.blends(method)):
        dtype = np.dtype(np.float64)
    question = tiles.Question(np.array(q, float, ndmin=1), method, axes, groups, dtype, n_arrays)
    found = along.quantiles(array, weights, question)
    if dask.is_dask_collection(array) or dask.is_dask_collection(weights):
        return found
    # Sending data that is in this process to workers would take longer than selecting from it.
    return found.compute(scheduler=run.scheduler_here())
