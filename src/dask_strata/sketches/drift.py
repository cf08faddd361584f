"""How far two summaries' distributions lie apart."""

import numpy as np
import pandas as pd

from dask_strata.sketches.alignment import align
from dask_strata.sketches.backends import kernels_holding
from dask_strata.sketches.table import TableSummary


def ks_distance(a: TableSummary, b: TableSummary) -> pd.DataFrame:
    """The Kolmogorov-Smirnov `distance` of each column that has values in both.

    The true distance lies within `error` of it, since each estimated distribution function lies
    within its summary's `rank_error` of the true one everywhere.
    """
    a, b = align([a, b])
    shared = np.flatnonzero(a.has_values & b.has_values)
    a, b = a.take(shared), b.take(shared)
    steps = kernels_holding(a.entries).merge(a.entries, b.entries)
    distance = np.maximum.reduceat(np.abs(a.shares(steps) - b.shares(steps)), steps.offsets[:-1])
    return pd.DataFrame({"distance": distance, "error": a.rank_error + b.rank_error}, a.names)
