"""`quantile_along`: exact quantiles along the axes of an array or the dimensions of xarray's."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import pandas as pd

from dask_strata import checks
from dask_strata.errors import InvalidTypeError, InvalidValueError
from dask_strata.pipelines.answers import checked_quantiles
from dask_strata.pipelines.arrays import along, labelled
from dask_strata.sketches.exact import methods


def quantile_along(
    data: Any,
    q: Any = 0.5,
    dim: Any = None,
    *,
    by: Any = None,
    window: int | None = None,
    weights: Any = None,
    method: str = "linear",
) -> Any:
    """Exact quantiles along some dimensions of an array, however it is chunked.

    Missing values are skipped: NaN, NaT and what is masked. A series without values gives NaN or
    NaT. If the data or the weights are lazy, so is the result, and this call reads neither.

    Parameters
    ----------
    data
        An xarray DataArray or Dataset, or a Dask, NumPy or CuPy array, of numbers, booleans, times
        or durations. xarray's may also hold cftime's dates, in the calendar of their index. A
        Dataset's variables that lack the dimensions are kept as they are.
    q
        A number from 0 to 1, or a list of them.
    dim
        A dimension's name or an axis' number, or a list of them. By default all, or with `by` the
        one that it runs along.
    by
        Groups along one of those dimensions. For xarray, it is what `groupby` takes, such as
        "time.month", a DataArray, a list of names or `{"time": TimeResampler("YS")}`. For any data,
        it may be a label for each step of the first of `dim`. A step whose label is missing is in
        no group. Labels give the result its shape, so lazy ones are computed now.
    window
        With `by`, an odd number of steps. Each step lends its group so many, centred on itself, as
        with `rolling(center=True).construct`. They are not copied.
    weights
        Finite and not negative. A DataArray, or the name of one in the data, is matched by
        dimension, and must have the data's coordinates. A plain array has the shape of the reduced
        axes, or else all the data's axes, of which any may have length 1.
    method
        Any of `numpy.quantile`'s, but with weights only "inverted_cdf".

    Returns
    -------
    DataArray, Dataset or array
        For xarray, what its `quantile` or `groupby(by).quantile` gives, with the same dimensions,
        coordinates, attributes and type. For an array, what `numpy.nanquantile` gives; with `by`,
        the first reduced axis stays, and has a place for each distinct label, in sorted order.

    Notes
    -----
    Numbers are blended in float64, and a blend with one infinity is that infinity, where NumPy may
    give NaN. Integers become floats if they are masked, or if a group has no steps.

    A task holds a tile of whole series, of at most 128 MiB or a sixteenth of its thread's memory.
    On a cluster, Dask's rechunking makes the tiles, through the workers' disks if need be. Without
    one, chunks that have the same cells wait together: in memory, or in a file in Dask's
    `temporary-directory` if they are over 1 GiB or a quarter of memory. Only answers or weights
    that are over that quarter have the data read again, for each band of cells. A series of over
    16 million values, or of one for each 256 bytes of a thread's memory, is narrowed by passes, as
    in `exact_quantile`. These choices are made now, so start the client before this call.

    See Also
    --------
    exact_quantile : The quantiles of a table's columns.

    Examples
    --------
    >>> import numpy as np
    >>> import dask_strata as ds
    >>> stack = np.array([[1, 10], [2, np.nan], [6, 30]])
    >>> ds.quantile_along(stack, 0.5, 0).tolist()
    [2.0, 20.0]
    >>> ds.quantile_along(stack, 0.5, 0, by=["a", "a", "b"]).tolist()
    [[1.5, 10.0], [6.0, 30.0]]
    """
    shares, method = checked_quantiles(q), methods.checked(method, weighted=weights is not None)
    if window is not None and by is None:
        raise InvalidValueError("window needs by, which names the groups that steps lend to.")
    window = 1 if window is None else checks.whole_number("window", window, 1, 2**31)
    if not window % 2:
        raise InvalidValueError(f"window must be odd, so that it has a centre, not {window}.")
    if labelled.is_xarray(data):
        return labelled.quantiles(data, shares, dim, by, window, weights, method)
    array = along.checked_array(data, "The data")
    axes, groups = _axes(dim, array.ndim, grouped=by is not None), None
    if by is not None:
        codes, labels = _coded(along.checked_labels(by, array.shape[axes[0]], f"axis {axes[0]}"))
        groups = along.groups_of(codes, len(labels), window)
    if weights is not None:
        weights = along.shaped_weights(along.checked_weights(weights), array.shape, axes)
    # NumPy's type of result depends on whether `q` is one of Python's numbers.
    q = q if type(q) in (int, float) else shares
    found = along.quantiles(array, q, axes, groups, weights, method)
    if groups is None:
        found = found[:, 0]
    else:
        place = 1 + sum(axis not in axes for axis in range(axes[0]))
        found = found.transpose(0, *range(2, place + 1), 1, *range(place + 1, found.ndim))
    return found if shares.ndim else found[0]


def _axes(dim: Any, ndim: int, *, grouped: bool) -> tuple[int, ...]:
    if dim is None or dim is ...:
        given: Sequence[Any] = range(ndim)
        if grouped and ndim > 1 and dim is None:
            raise InvalidValueError("With by, give the axis that the labels run along.")
    else:
        given = dim if isinstance(dim, list | tuple | range) else [dim]
    for axis in given:
        if (
            isinstance(axis, bool)
            or not isinstance(axis, Integral)
            or not -ndim <= int(axis) < ndim
        ):
            raise InvalidValueError(
                f"The array has no axis {axis!r}. Its {ndim} axes have numbers, from 0."
            )
    axes = tuple(int(axis) % ndim for axis in given)
    if len(set(axes)) < len(axes):
        raise InvalidValueError(f"dim repeats an axis: {dim!r}.")
    if grouped and not axes:
        raise InvalidValueError("With by, give the axis that the labels run along.")
    return axes


def _coded(labels: Any) -> tuple[Any, Any]:
    try:
        codes, distinct = pd.factorize(labels, sort=True)
    except TypeError as error:
        raise InvalidTypeError(f"The labels of by cannot be sorted: {error}.") from error
    return codes, distinct
