"""Exact quantiles in one read, by tasks that each hold a few whole columns.

Whether that beats passes over the partitions is decided here. The answers are the same either way.
"""

import math

import numpy as np

from dask_strata.columns import types
from dask_strata.columns.ragged import Floats, Ints
from dask_strata.columns.types import Keys
from dask_strata.graphs import run
from dask_strata.graphs.io.feeds import Feed
from dask_strata.graphs.sketching import WeightedFeed
from dask_strata.sketches.exact import held

#: The most values that a task holds, unless that is over a quarter of its thread's memory.
HELD_BYTES = 2**28
#: Partitions with fewer rows, and reads of fewer values, cost mostly their overhead.
LEAST_ROWS, _VALUES_A_READ = 2**12, 2**17
#: About how many times the work of one read the passes are.
_COST_OF_PASSES = 3


def held_quantiles(
    data: WeightedFeed, q: Floats, method: str, nonzero: bool
) -> dict[int, Keys | None]:
    """The answers of the columns that one read suits, with None for one without values."""
    feed = data.feed
    if data.weighted or not (groups := _groups(feed)):
        return {}
    names = [data.names[group] for group in groups]
    layer = feed.map_columns("exact_columns", names, held.quantiles, q, method, nonzero)
    found = zip(groups, run.compute(layer), strict=True)
    return {
        at: own
        for group, answers in found
        if answers is not None
        for at, own in zip(group.tolist(), answers, strict=True)
    }


def _groups(feed: Feed) -> list[Ints]:
    """The columns of each task, or no task if passes would be quicker."""
    source = feed.source
    # Every task would be sent all the data that is in the client's memory.
    if not source or not source.column_reads or (source.index is None and run.current_client()):
        return []
    n_rows, reads = sum(feed.row_counts()), source.column_reads
    threads, memory = run.capacity()
    budget = min(HELD_BYTES, memory / 4)
    declared = types.of_dtypes(feed.schema.dtypes)
    # A value and its null flag.
    sizes = n_rows * np.array([5 if types.is_narrow(own) else 9 for own in declared], np.int64)
    columns = np.flatnonzero((declared != types.NULL) & (sizes <= budget))
    if not len(columns) or n_rows < LEAST_ROWS * feed.npartitions:
        return []
    # Two groups make no more reads than two passes do.
    most = max(2, n_rows * len(columns) // (reads * _VALUES_A_READ))
    least = math.ceil(len(columns) / (budget // sizes[columns].max()))
    n_groups = min(math.ceil(least / threads) * threads, most, len(columns))
    if n_groups < least or _COST_OF_PASSES * n_groups < min(threads, feed.npartitions):
        return []
    # Neighbouring columns tend to cost alike, so tasks take them in turn.
    return [columns[first::n_groups] for first in range(n_groups)]
