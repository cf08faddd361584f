"""Choosing the columns that have quantiles.

Other columns are left out by default, and refused when they are asked for by name. A column of
Python objects is judged by its values, so only after it has been read.
"""

from collections.abc import Hashable, Iterable
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from dask_strata.columns import types
from dask_strata.errors import InvalidTypeError, listing
from dask_strata.graphs import run
from dask_strata.graphs.io.feeds import Feed
from dask_strata.graphs.sketching import WeightedFeed, summary_graph
from dask_strata.pipelines.dataset import feed_for
from dask_strata.pipelines.roles import arrange, as_names, feature_names, names_one
from dask_strata.sketches.groups.exact import GroupAnswers
from dask_strata.sketches.groups.summary import GroupSummary
from dask_strata.sketches.table import TableSummary

Columns = TypeVar("Columns", TableSummary, GroupSummary, GroupAnswers)


def ordered_columns(
    data: Any, columns: Hashable | Iterable[Hashable] | None, weights: Any, label: Any = None
) -> WeightedFeed:
    feed = feed_for(data)
    names = ordered_names(feed, columns, weights, label)
    return WeightedFeed(arrange(feed, names, {"weights": weights})[0], weights is not None)


def ordered_names(
    feed: Feed,
    columns: Hashable | Iterable[Hashable] | None,
    weights: Any,
    label: Any = None,
    besides: Iterable[Hashable] = (),
) -> pd.Index:
    """The columns to summarise, which are never the weights or those `besides`."""
    if columns is None:
        names = feature_names(feed, {"weights": weights, "label": label})
    else:
        names = as_names(columns).unique()
    for name in [*besides, *([weights] if names_one(weights, feed) else [])]:
        names = names.delete(names.get_loc(name)) if name in names else names
    dtypes = feed.schema.dtypes[feed.schema.positions(names)]
    unordered = types.of_dtypes(dtypes) == types.OTHER
    if columns is not None and unordered.any():
        raise _refusal(names[unordered], f" ({dtypes[unordered][0]})")
    return names[~unordered]


def summary_of(data: WeightedFeed, eps: float, *, nonzero: bool = False) -> TableSummary:
    """For quantiles alone: it has no moments."""
    summary: TableSummary = run.compute(summary_graph(data, eps, nonzero=nonzero, moments=False))[0]
    return summary


def keep_ordered(summary: Columns, *, named: bool) -> Columns:
    unordered = summary.types == types.OTHER
    if named and unordered.any():
        raise _refusal(summary.names[unordered], "")
    return summary.take(np.flatnonzero(~unordered)) if unordered.any() else summary


def _refusal(names: Iterable[Hashable], detail: str) -> InvalidTypeError:
    return InvalidTypeError(
        f"Column {listing(names)}{detail} has no quantiles: only numbers, booleans, dates, times "
        "and durations do, if they are all of one kind."
    )
