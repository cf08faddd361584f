"""The graph of a sketch by group: leaves, a tree for each range of groups, and their union."""

from collections.abc import Hashable
from dataclasses import dataclass
from operator import getitem
from typing import Any

from dask.task_spec import List
from dask.tokenize import tokenize

from dask_strata.graphs import run
from dask_strata.graphs.io.feeds import Feed
from dask_strata.graphs.layers import FAN_IN, Layer, level, stack, then
from dask_strata.partition import Partition
from dask_strata.sketches.groups import merging
from dask_strata.sketches.groups.leaf import Grouping, split
from dask_strata.sketches.groups.summary import GroupSummary
from dask_strata.sketches.leaf import read_weights

#: A task takes each range from each result, so past this many, results are merged before that.
_MOST_SPLIT = 512
_MOST_RANGES = 32
_SECOND_FAN_IN = 4


@dataclass(frozen=True, eq=False)
class Grouped:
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


def summary_graph(data: Grouped) -> Layer:
    """How many ranges there are changes no answer, since each group's merges stay the same."""
    n_leaves = data.feed.npartitions
    n_ranges = max(1, min(2 * run.capacity()[0], _MOST_RANGES, n_leaves))
    if n_leaves <= _MOST_SPLIT:
        ranges = data.leaves("sketch_leaf", n_ranges)
    else:
        merged, number = data.leaves("sketch_leaf", 1, getitem, 0), 0
        while merged.size > _MOST_SPLIT:
            merged = level(merged, f"sketch_bundle_L{(number := number + 1)}", merging.combine)
        ranges = then(merged, "sketch_split", split, n_ranges)
    pieces = by_range(ranges, "sketch_range", n_ranges)
    settled = then(_folded(pieces, n_ranges), "sketch_settle", merging.settled)
    return level(settled, "sketch_join", merging.joined, fan_in=n_ranges)


def by_range(ranges: Layer, stage: str, n_ranges: int) -> Layer:
    """Each item of each result, range after range. Only that item then travels to its task."""
    calls = ((getitem, ranges.ref(i), r) for r in range(n_ranges) for i in range(ranges.size))
    return stack(stage, tokenize(ranges.name), calls, [ranges])


def _folded(pieces: Layer, n_ranges: int) -> Layer:
    """One summary for each range.

    The two lowest levels mostly put values side by side. Above them, a node takes in its children
    one by one: a summary of many groups is large, and so only one waits at each level.
    """
    token = tokenize(pieces.name, n_ranges)

    def merges(name: str, inputs: list[list[Any]], below: list[Layer], last: bool) -> Layer:
        calls = ((merging.combine, List(*refs), n_ranges, last) for refs in inputs)
        return stack(f"sketch_merge_{name}", token, calls, below)

    def nodes(layer: Layer, fan_in: int) -> list[list[Any]]:
        size = layer.size // n_ranges
        ranges = (range(r * size, (r + 1) * size) for r in range(n_ranges))
        return [
            [*map(layer.ref, own[i : i + fan_in])] for own in ranges for i in range(0, size, fan_in)
        ]

    layer, number = merges("L1", nodes(pieces, FAN_IN), [pieces], False), 2
    if layer.size > n_ranges:
        layer = merges("L2", nodes(layer, _SECOND_FAN_IN), [layer], True)
    while (steps := min(FAN_IN, layer.size // n_ranges) - 1) > 0:
        number, children, below = number + 1, nodes(layer, FAN_IN), layer
        folded = [own[0] for own in children]
        for step in range(1, steps + 1):
            inputs = [
                [ref, *own[step : step + 1]] for ref, own in zip(folded, children, strict=True)
            ]
            layer = merges(f"L{number}_S{step}", inputs, [layer, below], step == steps)
            folded = [*map(layer.ref, range(layer.size))]
    return layer


def summary_of(data: Grouped) -> GroupSummary:
    summary: GroupSummary = run.compute(summary_graph(data))[0]
    return summary
