"""Merging summaries by group. Values are put side by side, and counted once they are many."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from dask_strata.columns.ragged import Flags, Ints, Ragged, offsets_of
from dask_strata.sketches import merging
from dask_strata.sketches.alignment import retyped, united_columns
from dask_strata.sketches.backends import kernels_holding
from dask_strata.sketches.groups import keys as group_keys
from dask_strata.sketches.groups.keys import KeyColumns
from dask_strata.sketches.groups.summary import (
    SKETCH_ANSWERS,
    GroupSummary,
    RowCounts,
)
from dask_strata.sketches.kernels import Precision, Segments
from dask_strata.sketches.moments import placed_moments
from dask_strata.sketches.results import check_answers
from dask_strata.sketches.summary import Summary

#: So many values for each of 1/`eps` take about the room of a segment's entries. Counting has a
#: cost for each entry, so until the last merge of a node it waits for a few times as many.
_VALUES_KEPT, _VALUES_WAITING = 10, 32


def united(summaries: Sequence[GroupSummary], n_quantiles: int, n_ranges: int = 1) -> GroupSummary:
    """One summary of all their rows, which are one of `n_ranges`. No values are counted."""
    by = group_keys.united_by([each.by for each in summaries])
    found = group_keys.numbered(group_keys.joined(by, [each.keys for each in summaries]))
    n_groups = len(found.used)
    # The hash makes the ranges nearly equal, so one of them tells of all.
    likely = n_ranges * max(n_groups - 6 * n_groups**0.5, 0)
    check_answers(max(n_groups, likely), max(len(each.names) for each in summaries), n_quantiles)
    whole = _placed(summaries, found.groups(), found.keys)
    return replace(whole, by=by, **merging.settings_of(summaries))


def _placed(summaries: Sequence[GroupSummary], groups: Ints, keys: KeyColumns) -> GroupSummary:
    """The summaries in one, whose groups have `keys`. `groups` has each group's new number."""
    names, types, columns = united_columns(summaries)
    summaries = [retyped(each, types[own]) for each, own in zip(summaries, columns, strict=True)]
    height, width = len(keys[0]), len(names)
    ends = offsets_of([each.n_groups for each in summaries])
    places = np.split(groups.astype(np.int64), ends[1:-1])
    segments = [
        at if width == len(own) == 1 else (own[:, None] * height + at).ravel()
        for own, at in zip(columns, places, strict=True)
    ]
    kernels, entries, counts = kernels_holding(*(each.values for each in summaries)), None, None
    parts = list(zip(segments, summaries, strict=True))
    values = kernels.gather(width * height, [(at, each.values) for at, each in parts])
    if counted := [(at, each.entries) for at, each in parts if each.entries is not None]:
        settings = merging.settings_of(summaries)
        rule = _merge_precision(settings["eps"], settings["leaves"])
        entries = _merged(names, width * height, counted, rule)
    if any(each.n_groups and (each.counts or len(each.names) < width) for each in summaries):
        rows, count, present = (np.zeros(height * n, np.int64) for n in (1, width, width))
        for (at, each), own in zip(parts, places, strict=True):
            added = each.row_counts
            rows[own] += added.rows
            count[at] += added.count
            present[at] += np.tile(added.rows, len(each.names)) - added.missing
        counts = RowCounts(rows, count, np.tile(rows, width) - present)
    return replace(
        summaries[0], keys=keys, names=names, types=types, values=values, entries=entries,
        counts=counts, moments=placed_moments([(at, each.moments) for at, each in parts]),
    )  # fmt: skip


def combine(
    summaries: Sequence[GroupSummary], n_ranges: int = 1, last: bool = False
) -> GroupSummary:
    """One summary of all their rows, in which segments of many values are counted."""
    whole = summaries[0] if len(summaries) == 1 else united(summaries, SKETCH_ANSWERS, n_ranges)
    return counted(
        whole, whole.values.lengths > (_VALUES_KEPT if last else _VALUES_WAITING) / whole.eps
    )


def counted(summary: GroupSummary, chosen: Flags) -> GroupSummary:
    """With the values of the `chosen` segments turned into entries."""
    values, kernels = summary.values, kernels_holding(summary.values)
    filled = values.lengths > 0
    if not (chosen & filled).any():
        return summary
    kept, values = _only(~chosen, values), _only(chosen, values)
    moments = summary.moments_with(values)
    entries: Summary = kernels.count(values, merging.precision(summary.eps, 1))
    if summary.entries is not None:
        numbers, rule = np.arange(len(values)), _merge_precision(summary.eps, summary.leaves)
        entries = _merged(
            summary.names, len(values), [(numbers, summary.entries), (numbers, entries)], rule
        )
    merging.check_totals(summary.names, entries.total)
    # Values of several partitions were summed as those of one.
    longest = int(values.lengths.max()) * summary.weighted
    rounding = max(summary.rounding, merging.rounding_of(longest, summary.eps) if longest else 0)
    return replace(
        summary, values=kept, entries=entries, counts=summary.row_counts, rounding=rounding,
        moments=moments,
    )  # fmt: skip


def _merge_precision(eps: float, leaves: int) -> Precision:
    """The schedule at twice its pace, which leaves fewer entries. They are most of the cost."""
    return merging.precision(eps, leaves**2)


def _only(chosen: Flags, segments: Segments, positions: Ints | None = None) -> Segments:
    """The segments at their `positions`, by default their own, in the `chosen` segments alone."""
    numbers = np.arange(len(segments))
    positions = numbers if positions is None else positions
    moved = np.where(chosen[positions], positions, -1)
    if len(chosen) == len(segments) and (moved == numbers)[segments.lengths > 0].all():
        return segments
    return kernels_holding(segments).gather(len(chosen), [(moved, segments)])


def _merged(
    names: pd.Index, size: int, parts: list[tuple[Ints, Summary]], rule: Precision
) -> Summary:
    """The entries of all parts at their positions among `size` segments.

    Only those that several parts have are pruned. So no segment changes for the sake of another,
    which might have been in another range.
    """
    kernels, holders = kernels_holding(*(own for _, own in parts)), np.zeros(size, np.int32)
    for positions, entries in parts:
        holders[positions] += entries.lengths > 0
    if len(parts) == 1:
        return _only(holders > 0, parts[0][1], parts[0][0])
    if not (shared := holders > 1).any():
        return kernels.gather(size, parts)
    placed = [_only(shared, entries, positions) for positions, entries in parts]
    merging.check_totals(names, *(each.total for each in placed))
    merged = merging.merged(placed, rule)
    rest = [(np.where(shared[positions], -1, positions), entries) for positions, entries in parts]
    return (
        kernels.gather(size, [(np.arange(size), merged), *rest]) if (holders == 1).any() else merged
    )


def settled(summary: GroupSummary) -> GroupSummary:
    """With either entries or sorted values in each segment, whichever takes less room.

    It comes back on the host.
    """
    values = summary.values
    if len(values.arrays) > 1:
        summary = counted(summary, np.ones(len(values), bool))
        return replace(summary, values=Ragged.empty(len(values), [np.int64])).on_host()
    has_entries = summary.entries is not None and summary.entries.lengths > 0
    summary = counted(summary, (values.lengths > _VALUES_KEPT / summary.eps) | has_entries)
    distinct = kernels_holding(values).sort(summary.values)
    return counted(summary, 3 * distinct < summary.values.lengths).on_host()


def in_key_order(ranges: Sequence[GroupSummary]) -> GroupSummary:
    """The settled ranges of the same rows as one summary, with its groups in order."""
    by = ranges[0].by
    keys = group_keys.joined(by, [each.keys for each in ranges])
    check_answers(len(keys[0]), len(ranges[0].names), SKETCH_ANSWERS)
    order, index = group_keys.sorted_index(by, keys)
    groups = np.empty_like(order)
    groups[order] = np.arange(len(order))
    whole = _placed(ranges, groups, [column.take(order) for column in keys])
    whole = replace(whole, rounding=max(each.rounding for each in ranges))
    vars(whole)["index"] = index
    return whole


def finished(summaries: Sequence[GroupSummary]) -> GroupSummary:
    """One summary of all their rows, which can answer questions."""
    return summaries[0] if len(summaries) == 1 else in_key_order([settled(combine(summaries))])
