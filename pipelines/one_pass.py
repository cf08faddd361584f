"""`sketch`: a `Sketch` from one pass over the data."""

from collections.abc import Hashable, Iterable
from typing import Any

from dask.delayed import Delayed

from dask_strata import checks
from dask_strata.graphs.layers import then
from dask_strata.pipelines.arrays.tables import as_table
from dask_strata.pipelines.grouping import group_keys
from dask_strata.pipelines.ordered import keep_ordered
from dask_strata.pipelines.sketching import Sketch, graph_of
from dask_strata.sketches import merging


def sketch(
    data: Any,
    *,
    columns: Hashable | Iterable[Hashable] | None = None,
    by: Any = None,
    weights: Any = None,
    eps: float = 1e-3,
    nonzero: bool = False,
) -> Delayed:
    """Summarise the ordered columns of `data`. Call `.compute()` on the result for a `Sketch`.

    Parameters
    ----------
    data
        Anything that `open_dataset` takes. An xarray DataArray, or an array of three axes or more,
        is one column. An xarray Dataset has a column for each variable, and as between files, one
        counts as missing in the rows of those that have other dimensions. `by` and `weights` may
        name their coordinates, and weights may be a DataArray.
    columns
        By default, every ordered column. Others are left out, or refused if you name them.
    by
        The keys of groups: a column's name, a `pandas.Grouper` of a time column, or a list of
        those. Each group is summarised on its own.
    weights
        A column's name, or one finite, non-negative value for each row, matched by position. That
        column is not sketched. A row of weight 0 affects no quantile, minimum or maximum.
    eps
        The most rank error, as a share of a column's weight, from 1e-6 to 1. Size and merge time
        grow as `1 / eps`.
    nonzero
        Whether to leave zeros out.

    Column types
    ------------
    Quantiles come back in the column's type. A column without values gives NaN or NaT, and a Series
    across mixed types has the dtype `object`.

    - Floats, integers and booleans (NumPy, nullable or Arrow-backed): The same NumPy type. Integers
      are exact to 64 bits. Infinities are values, and -0.0 is 0.0. `longdouble` is read as float64.
    - Decimals of up to 18 digits, and whole ones of any width: `Decimal`, exactly. A value beyond
      int64 is refused.
    - Wider decimals with a fraction: The nearest float64. A value from 2⁵³ that this would change
      is refused.
    - Timestamps and durations: The same unit and time zone.
    - Dates and times of day: `datetime.date`, and `datetime.time` to the microsecond.
    - Python objects: As above, if all the values are of one such kind.

    Text, categoricals, complex numbers and nested columns have no quantiles. Dask turns a frame's
    Python objects into text unless its setting `dataframe.convert-string` is false, so give dates
    and decimals Arrow dtypes there, or pass us the files.

    Group keys
    ----------
    - A key is a column of any flat type, or a hive or `obs` column. Key columns are not summarised,
      even if `columns` names them. To group by a frame's index, call `reset_index()` first.
      Intervals, as from `pandas.cut`, periods and UUIDs come back as text. A frame's categories
      keep their order, and those of files are sorted by value.
    - A missing key is a group, and comes last. Only groups that have rows appear. One whose values
      are all missing has count 0 and missing quantiles.
    - Keys are compared by value, so 1 as int32 in one file and as int64 in another is one group. So
      are -0.0 and 0.0.

    Time buckets
    ------------
    Buckets are pandas' own, on the clock of the column's zone. So the day on which the clocks go
    forward has 23 hours, and sketches of two zones refuse to merge. ISO 8601 text, as in logs and
    hive folders, counts as a date or a time, in UTC if it has an offset. A bucket that the column's
    type cannot hold, such as the week of `pd.Timestamp.max`, is an error.

    pandas counts some buckets from the first day of the data: several days, weeks or months, such
    as `2D` or `2W`, and lengths such as `7h` that do not divide a day. With a time zone, so it does
    for lengths that do not divide an hour. These cost one extra read of the key column, which
    happens **at the call** to `sketch`, before `compute`.

    A sketch keeps its first day, so rows that `update` adds fall into the same buckets. Two
    sketches whose first days give different buckets refuse to merge. For days or anything shorter,
    `origin="epoch"` or a fixed time avoids both the read and the refusal. `origin="end"`,
    `"end_day"`, business hours and calendars of holidays are refused.

    Limits
    ------
    A result has at most 250 million answers: groups x columns x quantiles, or x a histogram's
    edges. A sketch by group counts as five quantiles. More is refused as soon as it shows.

    A sketch by group keeps a group's values themselves, at 8 bytes each, while they take less room
    than a summary: up to 10/`eps` of them, or 32/`eps` during a merge. So many small groups can
    take as much room as their data. With weights, a finished sketch takes up to 24 bytes a value.
    Workers merge groups in ranges of a hash of the key, but the finished sketch must fit in one
    process.

    A Dask collection of thousands of partitions is sketched in bundles, each made by one task.
    Another result of the same `compute` that needs those partitions makes them again.

    See Also
    --------
    exact_quantile : No error at all, for quantiles that are known beforehand.

    Examples
    --------
    >>> import pandas as pd
    >>> import dask_strata as ds
    >>> trips = pd.DataFrame({"line": list("aabb"), "delay": [1, 3, 10, 30]})
    >>> ds.sketch(trips).compute().quantile(0.5).to_dict()
    {'delay': 3}
    >>> ds.sketch(trips, by="line").compute().max["delay"].to_dict()
    {'a': 3, 'b': 30}
    """
    eps = checks.number("eps", eps, merging.MIN_EPS, merging.MAX_EPS)
    keys = () if by is None else group_keys(by)
    data, weights = as_table(data, [key.name for key in keys], weights)
    root = graph_of(data, keys, columns, weights, eps, bool(nonzero))
    return then(root, "sketch", _finished, columns is not None).delayed()


def _finished(summary: Any, named: bool) -> Sketch:
    return Sketch._of(keep_ordered(summary, named=named))
