"""Uniting the groups of one summary into coarser ones. A union of exact groups forgets nothing."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dask_strata.columns.ragged import Ints, Ragged, offsets_of
from dask_strata.errors import InvalidValueError, UnknownColumnError, listing
from dask_strata.sketches import merging
from dask_strata.sketches.groups import keys as group_keys
from dask_strata.sketches.groups.extents import check_nested, extents
from dask_strata.sketches.groups.keys import GroupKey, as_times
from dask_strata.sketches.groups.summary import GroupSummary, RowCounts
from dask_strata.sketches.kernels import LOSSLESS, Kernels, Precision
from dask_strata.sketches.moments import Moments
from dask_strata.sketches.summary import ENTRY_DTYPES, ULP, Summary
from dask_strata.sketches.table import TableSummary

#: So many segments are merged at once.
_FAN_IN = 32
#: To leave room for its prune, each such round counts as so many times the leaves.
_ROUND = 4
#: The schedule of groups rises no further.
_MOST_LEAVES = 2**28


def key_position(by: Sequence[GroupKey], name: object) -> int:
    if name not in (names := [key.name for key in by]):
        raise UnknownColumnError(
            f"{name!r} is not a key of the sketch, which is by {listing(names) or 'no key'}. "
            "To group or filter by another column, sketch the rows again."
        )
    return names.index(name)


def as_entries(summary: GroupSummary, kernels: Kernels) -> Summary:
    """Every segment of a settled summary as entries, with nothing forgotten."""
    numbers = np.arange(len(summary.values))
    entries = summary.entries or Summary.empty(len(numbers), ENTRY_DTYPES)
    if not summary.values.size:
        return entries
    counted = kernels.count(summary.values.moved(np.copy), LOSSLESS)
    return kernels.gather(len(numbers), [(numbers, entries), (numbers, counted)])


def rolled_up(
    summary: GroupSummary | TableSummary, by: Sequence[GroupKey], kernels: Kernels
) -> GroupSummary | TableSummary:
    """A settled summary by some of its keys, of which times may have longer buckets."""
    positions = [key_position(summary.by, key.name) for key in by]
    if isinstance(summary, TableSummary):
        return summary
    if not by:
        whole = _united(summary, np.zeros(summary.n_groups, np.int64), 1, kernels, all_counted=True)
        # A table's schedule has half the pace.
        return TableSummary(
            whole.names, whole.types, as_entries(whole, kernels), whole.count, whole.missing,
            whole.n_rows, whole.eps, whole.nonzero, whole.leaves**2, whole.weighted, whole.rounding,
            whole.moments,
        )  # fmt: skip
    by, columns = zip(
        *(_coarser(summary, *each) for each in zip(positions, by, strict=True)), strict=True
    )
    found = group_keys.numbered(columns)
    order = group_keys.sorted_index(by, found.keys)[0]
    whole = _united(summary, found.groups(order).astype(np.int64), len(order), kernels)
    return replace(whole, by=by, keys=[column.take(order) for column in found.keys])


def _coarser(summary: GroupSummary, at: int, wanted: GroupKey) -> tuple[GroupKey, pa.Array]:
    """The key that is `wanted`, and its value for each of the summary's groups."""
    key, column, period = summary.by[at], summary.keys[at], wanted.period
    if period is None or (key.period and replace(key.period, start=None) == period):
        return key, column
    if column.null_count == len(column):
        return wanted, column
    times = as_times(key.name, column).dictionary_encode()
    labels = firsts = times.dictionary
    if key.period is not None:
        firsts = pa.array(extents(key.period, labels)[0], labels.type)
    if period.needs_start(zoned=bool(getattr(labels.type, "tz", None))):
        if key.period is not None and key.period.origin != period.origin == "start":
            raise InvalidValueError(
                "Buckets cannot count from origin='start', since the sketch has only buckets of "
                f"{key.name!r}, and not its earliest time. Give a time as the origin."
            )
        period = period.starting(pc.min(firsts).as_py())
    coarse = GroupKey(key.name, period, timed=key.timed)
    if key.period is None:
        coarse = coarse.having(labels)
    else:
        check_nested(key.name, key.period, period, labels)
    return coarse, period.labels(firsts).take(times.indices)


def _united(
    summary: GroupSummary, groups: Ints, height: int, kernels: Kernels, *, all_counted: bool = False
) -> GroupSummary:
    """With `height` groups, among which each old one has its number. The keys are left to mend."""
    width, size = len(summary.names), len(summary.names) * height
    targets = (np.arange(width)[:, None] * height + groups).ravel()
    rows, count, missing = summary.row_counts
    counts = RowCounts(
        _sums(rows, groups, height), _sums(count, targets, size), _sums(missing, targets, size)
    )
    merging.check_totals(summary.names, _sums(summary.total, targets, size))
    entries = summary.entries or Summary.empty(len(targets), ENTRY_DTYPES)
    is_exact = _sums(summary.rank_error, targets, size) == 0

    side_by_side = kernels.take(summary.values, np.argsort(targets, kind="stable"))
    values = Ragged(offsets_of(_sums(summary.values.lengths, targets, size)), side_by_side.arrays)
    is_counted = (3 * kernels.sort(values) < values.lengths) | all_counted
    is_counted |= _sums(entries.lengths, targets, size) > 0
    counted = np.where(is_counted[targets], targets, -1)
    moments = summary.moments and Moments.pooled([(counted, summary.all_moments)])
    if len(chosen := np.flatnonzero(is_counted & (values.lengths > 0))):
        # Those values become further segments, behind the old ones.
        added = kernels.count(kernels.take(values, chosen), LOSSLESS)
        values = kernels.gather(size, [(np.where(is_counted, -1, np.arange(size)), values)])
        old, new = np.split(np.arange(len(targets) + len(chosen)), [len(targets)])
        targets = np.append(targets, chosen)
        entries = kernels.gather(len(targets), [(old, entries), (new, added)])

    most, leaves = _sums(entries.lengths > 0, targets, size).max(initial=0), summary.leaves
    rules: list[Precision] = []
    while most > _FAN_IN ** len(rules) or not rules:
        leaves = max(min(leaves * _ROUND, _MOST_LEAVES), leaves)
        rules.append(merging.precision(summary.eps, leaves**2))
    parts = [
        _merged(entries, np.where(among[targets], targets, -1), own, kernels)
        for among, own in ((is_exact, [LOSSLESS] * len(rules)), (~is_exact, rules))
        if entries.lengths[among[targets]].any()
    ]
    return replace(
        summary, values=values.on_host(), counts=counts, moments=moments,
        entries=kernels.gather(size, parts).on_host() if parts else None,
        leaves=summary.leaves if is_exact.all() else leaves,
        rounding=summary.rounding + summary.weighted * 2 * _FAN_IN * len(rules) * ULP,
    )  # fmt: skip


def _sums(items: Any, targets: Ints, size: int) -> Any:
    sums = np.zeros(size, np.promote_types(items.dtype, np.int64))
    with np.errstate(over="ignore"):
        np.add.at(sums, targets, items.astype(sums.dtype, copy=False))
    return sums


def _merged(
    entries: Summary, targets: Ints, rules: Sequence[Precision], kernels: Kernels
) -> tuple[Ints, Summary]:
    """The union of the segments of each target but -1, and each one's target. A rule is a round."""
    targets = np.where(entries.lengths > 0, targets, -1)
    for rule in rules:
        order = np.argsort(targets, kind="stable")[np.count_nonzero(targets < 0) :]
        ordered = targets[order]
        turns = (np.arange(len(order)) - ordered.searchsorted(ordered)) % _FAN_IN
        unions, targets = np.cumsum(turns == 0) - 1, ordered[turns == 0]
        sides = []
        for turn in range(turns.max() + 1):
            positions = np.full(len(entries), -1)
            positions[order[turns == turn]] = unions[turns == turn]
            sides.append(kernels.gather(len(targets), [(positions, entries)]))
        entries = kernels.combine(sides, rule)
    return targets, entries
