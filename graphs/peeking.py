"""The lengths of vectors, which a fit needs before its first pass. Few partitions are read."""

from collections.abc import Hashable

import pandas as pd

from dask_strata.graphs import run
from dask_strata.graphs.io.feeds import Feed
from dask_strata.graphs.layers import stack
from dask_strata.learning.data.vectors import usual_lengths


def vector_lengths(feed: Feed, names: pd.Index) -> dict[Hashable, int]:
    """The length of each of these columns that holds vectors, in the first partition with any."""
    found: dict[Hashable, int] = {}
    start = 0
    while len(names) and start < feed.npartitions:
        reads = feed.select(names).map("sketch_peek", usual_lengths, len(names))
        wave = range(start, min(4 * start + 1, feed.npartitions))
        calls = ((list, reads.ref(i)) for i in wave)
        for own in run.compute(stack("sketch_peeked", f"{start}{reads.name}", calls, [reads])):
            found = {n: k for n, k in zip(names, own, strict=True) if k is not None} | found
        names, start = names[[name not in found for name in names]], wave.stop
    return {name: length for name, length in found.items() if length}
