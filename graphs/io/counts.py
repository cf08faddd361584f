"""Counts of the values that are not missing, for columns that no sketch holds."""

import numpy as np
from numpy.typing import NDArray

from dask_strata.device import to_host
from dask_strata.graphs import run
from dask_strata.graphs.io.feeds import Feed
from dask_strata.graphs.layers import tree
from dask_strata.partition import Partition


def count_values(feed: Feed, names: list[str]) -> list[int]:
    if not names:
        return []
    counts = feed.select(names).map("count", _count_in, len(names), in_order=True)
    return list(run.compute(tree(counts, "count_sum", sum))[0])


def _count_in(partition: Partition, width: int) -> NDArray[np.int64]:
    counts = np.zeros(width, np.int64)
    counts[partition.frame_positions] = to_host(partition.frame.count())
    return counts
