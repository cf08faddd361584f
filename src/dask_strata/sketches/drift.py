"""How far two summaries' distributions lie apart."""

import numpy as np
import pandas as pd

from dask_strata.sketches.alignment import align
from dask_strata.sketches.table import TableSummary


def ks_distance(a: TableSummary, b: TableSummary) -> pd.DataFrame:
    """The Kolmogorov-Smirnov `distance` of each column that has values in both.

    The true distance lies within `error` of it, since each estimated distribution function lies
    within its summary's `rank_error` of the true one everywhere.
    """
    a, b = align([a, b])
    shared = np.flatnonzero(a.has_values & b.has_values)
    distance = np.empty(len(shared))
    for i, column in enumerate(shared.tolist()):
        steps = np.concatenate([a.entries[column][0], b.entries[column][0]])
        distance[i] = np.abs(np.subtract(a.shares(column, steps), b.shares(column, steps))).max()
    error = (a.rank_error + b.rank_error)[shared]
    return pd.DataFrame({"distance": distance, "error": error}, a.names.take(shared))
