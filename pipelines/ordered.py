"""Choosing the columns that have quantiles.

Other columns are left out by default, and refused when they are asked for by name. A column of
Python objects is judged by its values, so only after it has been read.
"""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from dask_strata.columns import types
from dask_strata.errors import InvalidTypeError, listing
from dask_strata.graphs import run
from dask_strata.graphs.sketching import Weighted, summary_graph
from dask_strata.pipelines.dataset import feed_for
from dask_strata.pipelines.roles import arrange, as_names, feature_names, names_one
from dask_strata.sketches.table import TableSummary


def ordered_columns(
    data: Any, columns: Hashable | Iterable[Hashable] | None, weights: Any, label: Any = None
) -> Weighted:
    feed, roles = feed_for(data), {"weights": weights}
    if columns is None:
        names = feature_names(feed, {**roles, "label": label})
    else:
        names = as_names(columns).unique()
    if names_one(weights, feed) and weights in names:
        names = names.delete(names.get_loc(weights))
    dtypes = feed.schema.dtypes[feed.schema.positions(names)]
    unordered = types.of_dtypes(dtypes) == types.OTHER
    if columns is not None and unordered.any():
        raise _refusal(names[unordered], f" ({dtypes[unordered][0]})")
    return Weighted(arrange(feed, names[~unordered], roles)[0], weights is not None)


def summary_of(data: Weighted, eps: float, *, nonzero: bool = False) -> TableSummary:
    summary: TableSummary = run.compute(summary_graph(data, eps, nonzero=nonzero))[0]
    return summary


def keep_ordered(summary: TableSummary, *, named: bool) -> TableSummary:
    unordered = summary.types == types.OTHER
    if named and unordered.any():
        raise _refusal(summary.names[unordered], "")
    return summary.take(np.flatnonzero(~unordered)) if unordered.any() else summary


def _refusal(names: Iterable[Hashable], detail: str) -> InvalidTypeError:
    return InvalidTypeError(
        f"Column {listing(names)}{detail} has no quantiles: only numbers, booleans, dates, times "
        "and durations do, if they are all of one kind."
    )
