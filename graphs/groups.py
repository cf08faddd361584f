"""The graph of a sketch by group: leaves, a tree for each range of groups, and their union."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from operator import getitem
from typing import Any

from dask_strata.graphs import run
from dask_strata.graphs.io.feeds import Feed
from dask_strata.graphs.io.shuffling import transposed
from dask_strata.graphs.layers import FAN_IN, Layer, cut, then, tree
from dask_strata.partition import Partition
from dask_strata.sketches.groups import merging
from dask_strata.sketches.groups.leaf import Grouping, split
from dask_strata.sketches.groups.summary import GroupSummary
from dask_strata.sketches.leaf import read_weights

#: A task takes each range from each result, so past this many, results are merged before that.
_MOST_SPLIT = 512
_MOST_RANGES = 32
#: Merging so many results mostly puts their values side by side. Larger merges are of large
#: summaries, and so take them in turn.
_SIDE_BY_SIDE = 4 * FAN_IN


@dataclass(frozen=True, eq=False)
class GroupedFeed:
    """A feed of the columns to summarise, of their keys, and then of weights if `weighted`."""

    feed: Feed
    grouping: Grouping
    weighted: bool

    def leaves(self, stage: str, n_ranges: int, finish: Any = list, *args: Any) -> Layer:
        """A layer of `finish(the partition's summary in each range, *args)`."""
        schema = self.feed.schema
        weights = (len(schema) - 1, schema.names[-1]) if self.weighted else None
        return self.feed.map(
            stage, _leaf, self.grouping, weights, n_ranges, finish, args, in_order=True
        )


def _leaf(
    partition: Partition,
    grouping: Grouping,
    weights: tuple[int, Hashable] | None,
    n_ranges: int,
    finish: Any,
    args: tuple[Any, ...],
) -> Any:
    values = weights and read_weights(partition, *weights)
    return finish(grouping.ranges(partition, values, n_ranges), *args)


def summary_graph(data: GroupedFeed, *, moments: bool = True) -> Layer:
    """How many ranges there are changes no answer, since each group's merges stay the same."""
    data = replace(data, grouping=replace(data.grouping, moments=moments))
    n_leaves = data.feed.npartitions
    n_ranges = max(1, min(2 * run.capacity()[0], _MOST_RANGES, n_leaves))
    if n_leaves <= _MOST_SPLIT:
        ranges = data.leaves("sketch_leaf", n_ranges)
    else:
        leaves, size = data.leaves("sketch_leaf", 1, getitem, 0), FAN_IN
        while n_leaves > size * _MOST_SPLIT:
            size *= FAN_IN
        merged = tree(leaves, "sketch_bundle", merging.combine, parts=leaves.parts(size))
        ranges = then(merged, "sketch_split", split, n_ranges)
    pieces = transposed(ranges, "sketch_range", n_ranges)
    parts = [part for own in pieces.parts(ranges.size) for part in cut(own, _SIDE_BY_SIDE)]
    merged = tree(pieces, "sketch_merge", merging.combine, n_ranges, parts=parts, root=_counted)
    parts = merged.parts(merged.size // n_ranges)
    settled = tree(
        merged, "sketch_settle", _counted, n_ranges, parts=parts, root=_settled, in_turn=True
    )
    return tree(settled, "sketch_join", merging.in_key_order, fan_in=n_ranges)


def _counted(summaries: Sequence[GroupSummary], n_ranges: int) -> GroupSummary:
    return merging.combine(summaries, n_ranges, last=True)


def _settled(summaries: Sequence[GroupSummary], n_ranges: int) -> GroupSummary:
    return merging.settled(_counted(summaries, n_ranges))


def summary_of(data: GroupedFeed) -> GroupSummary:
    """For quantiles alone: it has no moments."""
    summary: GroupSummary = run.compute(summary_graph(data, moments=False))[0]
    return summary
