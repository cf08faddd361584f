"""How far two summaries' distributions lie apart."""

import numpy as np
import pandas as pd

from dask_strata.errors import InvalidValueError, listing
from dask_strata.sketches.alignment import align, retyped, united_columns
from dask_strata.sketches.backends import kernels_holding
from dask_strata.sketches.groups.keys import places_among, united_by
from dask_strata.sketches.groups.rollup import as_entries
from dask_strata.sketches.groups.summary import GroupSummary
from dask_strata.sketches.table import TableSummary


def ks_distance(a: TableSummary | GroupSummary, b: TableSummary | GroupSummary) -> pd.DataFrame:
    """The Kolmogorov-Smirnov `distance` of each column, of each group, that has values in both.

    The true distance lies within `error` of it, since each estimated distribution function lies
    within its summary's `rank_error` of the true one everywhere.
    """
    keys = [[key.name for key in each.by] for each in (a, b)]
    if keys[0] != keys[1]:
        one, other = (listing(each) or "no key" for each in keys)
        raise InvalidValueError(
            f"A sketch by {one} cannot be compared with one by {other}. Roll them up to the same."
        )
    if isinstance(a, GroupSummary) and isinstance(b, GroupSummary):
        a, b = _paired(a, b)
    assert isinstance(a, TableSummary)
    assert isinstance(b, TableSummary)
    a, b = align([a, b])
    shared = np.flatnonzero(a.has_values & b.has_values)
    a, b = a.take(shared), b.take(shared)
    steps = kernels_holding(a.entries).merge(a.entries, b.entries)
    distance = np.maximum.reduceat(np.abs(a.shares(steps) - b.shares(steps)), steps.offsets[:-1])
    return pd.DataFrame({"distance": distance, "error": a.rank_error + b.rank_error}, a.names)


def _paired(a: GroupSummary, b: GroupSummary) -> list[TableSummary]:
    """The segments that both have, as the columns of two tables. They go group by group."""
    groups = places_among(united_by([a.by, b.by]), b.keys, a.keys)
    columns = b.names.get_indexer(a.names)
    own = np.flatnonzero(columns >= 0), np.flatnonzero(groups >= 0)
    a, b = a.take(*own), b.take(columns[own[0]], groups[own[1]])
    types, names = united_columns([a, b])[1], a.labels.index(a.names.to_flat_index())
    order = np.arange(len(names)).reshape(len(types), a.n_groups).T.ravel()
    return [
        TableSummary(
            names, np.tile(types, a.n_groups),
            as_entries(retyped(each, types), kernels_holding(each.values)).take(order),
            each.count[order], each.missing[order], each.n_rows, each.eps, rounding=each.rounding,
        )
        for each in (a, b)
    ]  # fmt: skip
