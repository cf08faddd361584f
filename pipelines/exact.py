"""`exact_quantile`: no error at all, out of core."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import pandas as pd

from dask_strata.columns import types
from dask_strata.graphs import exact_groups
from dask_strata.graphs.exact import quantiles_by_passes
from dask_strata.graphs.held import held_quantiles
from dask_strata.pipelines.answers import checked_quantiles, points_of
from dask_strata.pipelines.arrays.tables import as_table
from dask_strata.pipelines.grouping import group_keys, grouped_columns
from dask_strata.pipelines.ordered import keep_ordered, ordered_columns, summary_of
from dask_strata.sketches.exact import methods
from dask_strata.sketches.results import Labels, check_answers

_BRACKET_EPS = 1e-3


def exact_quantile(
    data: Any,
    q: Any = 0.5,
    *,
    columns: Hashable | Iterable[Hashable] | None = None,
    by: Any = None,
    weights: Any = None,
    method: str = "inverted_cdf",
    nonzero: bool = False,
) -> pd.DataFrame | pd.Series:
    """Exact quantiles, shaped like `DataFrame.quantile`. This runs now, in one pass or a few.

    `data`, `columns`, `by`, `weights` and `nonzero` are as for `sketch`, and so are the column
    types, the group keys and the limit on answers.

    Parameters
    ----------
    q
        A number from 0 to 1, or a list of them.
    method
        Any of `numpy.quantile`'s, but with weights only "inverted_cdf". That gives observed values,
        like a sketch, as do "lower", "higher", "nearest" and "closest_observation". The others are
        "linear", which is **pandas' default**, "midpoint", "averaged_inverted_cdf", "hazen",
        "weibull", "interpolated_inverted_cdf", "median_unbiased" and "normal_unbiased". They give
        float64 for numbers, and round times to their unit.

    Returns
    -------
    Series or DataFrame
        A series by column for one `q`, or a frame with a row for each of a list. With `by`, a frame
        with a row for each group, or for each group and `q`.

    Reads and memory
    ----------------
    Memory has a bound, however many rows there are. Beyond it come the partitions being read, and
    about 100 bytes an answer. Every route gives the same answers, and only groups are shuffled.

    - **One read** serves unweighted columns of local Parquet files, or of dense data in memory when
      there is no client, on the CPU, if a task can hold a whole column. A task holds at most 256
      MiB of columns, or a quarter of its thread's memory if that is less, plus a copy of one column
      and 2 bytes a row.
    - **Passes** work for any data. The first sketches it, which brackets each wanted rank. A second
      counts what lies below each bracket and collects what lies inside. If that would be too much,
      it counts the inside into finer brackets first. Each pass reads the data anew, so it must not
      change meanwhile: a pass whose counts or ends contradict the sketch is an error. They hold at
      most 256 MiB of collected values, twice that while selecting, and 16 MiB of counts a task.
    - **Groups** keep their values in up to an eighth of all the workers' memory, and more go
      through the disk. One task selects from a few copies of about 128 MiB of them, or of a
      sixteenth of its thread's memory if that is less. A larger group is narrowed by passes. If the
      values may not fit, or the number of rows is not known beforehand, one more read first weighs
      the groups, by their keys alone if there are at most 16 columns.

    See Also
    --------
    sketch : One pass, a proven error, and a result that merges and can be stored.
    quantile_along : Quantiles along some of an array's dimensions.

    Examples
    --------
    >>> import pandas as pd
    >>> import dask_strata as ds
    >>> trips = pd.DataFrame({"line": list("aabb"), "delay": [1, 3, 10, 30]})
    >>> ds.exact_quantile(trips, 0.5, method="linear").to_dict()
    {'delay': 6.5}
    >>> ds.exact_quantile(trips, 0.5, by="line", method="linear")["delay"].to_dict()
    {'a': 2.0, 'b': 20.0}
    """
    shares = checked_quantiles(q)
    method = methods.checked(method, weighted=weights is not None)
    by = () if by is None else group_keys(by)
    data, weights = as_table(data, [key.name for key in by], weights)
    if by:
        grouped = grouped_columns(
            data, by, columns, weights, eps=_BRACKET_EPS, nonzero=bool(nonzero),
            n_quantiles=shares.size,
        )  # fmt: skip
        whole, index = exact_groups.quantiles(grouped, shares.ravel(), method)
        whole = keep_ordered(whole, named=columns is not None)
        keys = whole.found.reshape(whole.known.size, shares.size)
        return Labels(whole.names, whole.types, index).values(keys, whole.known, points_of(shares))
    source = ordered_columns(data, columns, weights)
    names, flat = source.names, shares.ravel()
    check_answers(1, len(names), len(flat))
    types_ = types.of_dtypes(source.feed.schema.dtypes[: len(names)])
    answers = held_quantiles(source, flat, method, bool(nonzero))
    if rest := [column for column in range(len(names)) if column not in answers]:
        source = source.only(names[rest])
        summary = summary_of(source, _BRACKET_EPS, nonzero=bool(nonzero))
        types_[rest] = summary.types
        summary = keep_ordered(summary, named=columns is not None)
        found = quantiles_by_passes(source, summary, flat, method)
        answers.update(zip(names.get_indexer(summary.names).tolist(), found, strict=True))

    kept = sorted(answers)
    known = np.array([answers[column] is not None for column in kept], bool)
    keys = np.zeros((len(kept), len(flat)), np.int64)
    for row, column in enumerate(kept):
        if (own := answers[column]) is not None:
            keys[row] = own
    types_ = np.array([methods.result_type(method, each) for each in types_[kept]], object)
    return Labels(names[kept], types_).values(keys, known, points_of(shares))
