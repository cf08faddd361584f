"""Exact quantiles by group, within a bound on memory.

Each range of groups goes to one task, which selects its answers. If the values may not fit in
memory, a first pass weighs the groups, and the ranges go through the disk. A group that is too
large for a task is left out of them, and is narrowed by passes as a column is.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from dask_strata.columns.ragged import Floats, Ints, Ragged
from dask_strata.graphs import run
from dask_strata.graphs.exact import Tallies, keys_by_passes, searched
from dask_strata.graphs.groups import GroupedFeed, summary_of
from dask_strata.graphs.io.shuffling import shuffle
from dask_strata.graphs.layers import Layer, tree
from dask_strata.sketches.exact.tally import Request, Tally
from dask_strata.sketches.groups import exact
from dask_strata.sketches.groups.exact import GroupAnswers
from dask_strata.sketches.groups.keys import KeyColumns
from dask_strata.sketches.groups.sizes import GroupSizes
from dask_strata.sketches.groups.summary import GroupSummary
from dask_strata.sketches.results import check_answers

#: The most bytes of a range, unless that is over a sixteenth of its thread's memory. Ranges aim at
#: half of that, and no group in one has more than half.
RANGE_BYTES = 2**27
#: The share of all workers' memory that values may take without going through the disk.
HELD_SHARE = 1 / 8
#: What a row may take besides its values, if it has a group to itself in its partition.
_BYTES_A_GROUP = 16
#: Up to so many columns are taken to be full, so that their keys alone weigh the groups. More may
#: be mostly empty, as those of a sparse matrix are.
_MOST_UNREAD = 16


def quantiles(data: GroupedFeed, q: Floats, method: str) -> tuple[GroupAnswers, pd.MultiIndex]:
    feed, grouping, (threads, memory) = data.feed, data.grouping, run.capacity()
    data = replace(data, feed=feed.counting(0 if data.weighted else len(grouping.names)))
    most = min(RANGE_BYTES, memory / 16) or RANGE_BYTES
    held, parts = HELD_SHARE * threads * memory, []
    row_bytes = 8 * (1 + data.weighted) * len(grouping.names) + _BYTES_A_GROUP * len(grouping.by)
    counts = feed.known_row_counts
    size = math.inf if counts is None else sum(counts) * row_bytes
    # One group may have all the rows, and its task then holds several copies of them.
    if size > min(held, memory / 4):
        sizes = _weighed(data)
        check_answers(sizes.least_groups, len(grouping.names), len(q))
        large, size = sizes.larger_than(most / 2)
        if len(large[0]):
            parts.append(_by_passes(data, large, q, method))
            data = replace(data, grouping=replace(grouping, without=large))
    n_ranges = max(math.ceil(2 * size / most), min(2 * threads, feed.npartitions), 1)
    ranges, args = data.leaves("exact_leaf", n_ranges), (q, method, n_ranges)
    parts += shuffle(ranges, n_ranges, "exact_select", exact.selected, *args, spill=size > held)
    return exact.in_key_order(grouping.by, parts)


def _weighed(data: GroupedFeed) -> GroupSizes:
    feed, grouping = data.feed, data.grouping
    unread = len(grouping.names) if len(grouping.names) <= _MOST_UNREAD else 0
    feed = feed.select(feed.selection.schema.names[unread:]).counting(
        0 if unread else feed.n_unordered
    )
    names, declared = grouping.names[unread:], grouping.declared[unread:]
    data = replace(data, feed=feed, grouping=replace(grouping, names=names, declared=declared))
    leaves = data.leaves("exact_sizes", 1, _sizes, unread)
    sizes: GroupSizes = run.compute(tree(leaves, "exact_sizes_merge", GroupSizes.combine))[0]
    return sizes


def _sizes(ranges: list[GroupSummary], unread: int) -> GroupSizes:
    return GroupSizes.of(ranges[0], unread)


def _by_passes(data: GroupedFeed, keys: KeyColumns, q: Floats, method: str) -> GroupAnswers:
    data = replace(data, feed=data.feed.counting(0), grouping=replace(data.grouping, only=keys))
    groups = summary_of(data)
    summary = exact.as_columns(groups)
    found = keys_by_passes(_tallies(data, groups), summary, q, method)
    return exact.answers(groups, found, summary.total, q, method)


def summary_for_bins(data: GroupedFeed, groups: GroupSummary, n_bins: int) -> GroupSummary:
    """With entries that do not depend on the partitioning. Values that were kept are so already."""
    if groups.entries is None:
        return groups
    counted = exact.as_columns(replace(groups, values=Ragged.empty(len(groups.values), [np.int64])))
    return replace(groups, entries=searched(_tallies(data, groups), counted, n_bins).entries)


def _tallies(data: GroupedFeed, groups: GroupSummary) -> Tallies:
    # A tally takes each value for one row, so repeats may not be counted on their pages.
    grouping = replace(data.grouping, only=groups.keys)
    data = replace(data, feed=data.feed.counting(0), grouping=grouping)

    def tallies(segments: Ints, request: Request) -> Layer:
        return data.leaves("exact_leaf", 1, _tally, groups.keys, groups.types, segments, request)

    return tallies


def _tally(ranges: list[GroupSummary], *args: Any) -> Tally:
    return exact.tally(ranges[0], *args)
