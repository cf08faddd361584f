"""The graph of a sketch: one leaf a partition, and then a tree of merges."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import pandas as pd

from dask_strata.columns import types
from dask_strata.columns.types import Types
from dask_strata.graphs import run
from dask_strata.graphs.io.feeds import Feed
from dask_strata.graphs.layers import Layer, tree
from dask_strata.partition import Partition
from dask_strata.sketches.leaf import read_weights, summarise
from dask_strata.sketches.merging import combine
from dask_strata.sketches.table import TableSummary

#: With so many partitions, and so many for each thread, the scheduler's work outweighs theirs if
#: they are small, and eight large ones to a task still keep every thread busy. Small files share
#: partitions from the time they are opened.
MANY_PARTITIONS, _MANY_A_THREAD = 4096, 128


@dataclass(frozen=True, eq=False)
class WeightedFeed:
    """A feed of the columns to summarise, and then of their weights if `weighted`."""

    feed: Feed
    weighted: bool

    @property
    def names(self) -> pd.Index:
        return self.feed.schema.names[: len(self.feed.schema) - self.weighted]

    @property
    def weights(self) -> tuple[int, Hashable] | None:
        """The position and the name of the weights."""
        return (len(self.feed.schema) - 1, self.feed.schema.names[-1]) if self.weighted else None

    @property
    def for_counting(self) -> Feed:
        """The feed for tasks that count the columns. A weight needs its row."""
        return self.feed.counting(0 if self.weighted else len(self.names))

    def only(self, names: pd.Index) -> "WeightedFeed":
        """Some of the columns, and the weights."""
        chosen = self.feed.selection.schema.names
        return WeightedFeed(self.feed.select([*names, *chosen[len(self.names) :]]), self.weighted)


def _leaf(
    partition: Partition,
    names: pd.Index,
    declared: Types,
    weights: tuple[int, Hashable] | None,
    eps: float,
    nonzero: bool,
    moments: bool,
) -> TableSummary:
    values = weights and read_weights(partition, *weights)
    return summarise(
        partition, names, declared, eps, weights=values, nonzero=nonzero, moments=moments
    )


def summary_graph(
    data: WeightedFeed, eps: float, *, nonzero: bool = False, moments: bool = True
) -> Layer:
    names = data.names
    declared = types.of_dtypes(data.feed.schema.dtypes[: len(names)])
    leaves = data.for_counting.map(
        "sketch_leaf", _leaf, names, declared, data.weights, eps, nonzero, moments, in_order=True
    )
    is_long = not data.feed.source and leaves.size >= MANY_PARTITIONS
    fused = is_long and leaves.size >= _MANY_A_THREAD * run.capacity()[0]
    return tree(leaves, "sketch_merge", combine, root=_root, fused=fused)


def _root(summaries: Sequence[TableSummary]) -> TableSummary:
    return combine(summaries).on_host()
