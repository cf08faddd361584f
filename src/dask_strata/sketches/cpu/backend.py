"""The kernel interface on the CPU. One thread sums a block's weights, always in the rows' order."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from dask_strata.columns import types
from dask_strata.columns.blocks import Block
from dask_strata.columns.ragged import Flags, Floats, Ints, Ragged, offsets_of
from dask_strata.columns.types import Keys
from dask_strata.device import to_host
from dask_strata.sketches.cpu import (
    counting,
    entries,
    grouping,
    keys,
    searching,
    sorting,
    unweighted,
)
from dask_strata.sketches.cpu.jit import frozen
from dask_strata.sketches.cpu.raw import raw_of
from dask_strata.sketches.cpu.repeats import ADDRESSED_FROM
from dask_strata.sketches.cpu.scratch import scratch
from dask_strata.sketches.kernels import Counted, Dealt, Precision, Runs, Slots
from dask_strata.sketches.levels import interpolate
from dask_strata.sketches.summary import ENTRY_DTYPES, Summary

_NO_FLAGS, _NO_WEIGHTS = np.empty(0, bool), np.empty(0)
#: Choosing a way for each segment costs more than it saves on shorter ones. Most of a sparse
#: block's are far shorter than its longest. Every way counts so few values exactly.
_SHORT, _SHORT_SPARSE = ADDRESSED_FROM, counting.COUNTED_FROM


class CpuKernels:
    def put(self, array: Any) -> Any:
        return to_host(array)

    def summarise(self, block: Block, weights: Any, nonzero: bool, precision: Precision) -> Counted:
        longest = np.diff(block.offsets).max(initial=0)
        if weights is not None or longest < (_SHORT if block.rows is None else _SHORT_SPARSE):
            present, count, missing = _present(block, weights, nonzero)
            return Counted(self.count(present, precision), count, missing)
        raw = raw_of(to_host(block.values), to_host(block.nulls), types.zero_key(block.type))
        found, missing = room_for(block.offsets), np.empty(len(block.offsets) - 1, np.int64)
        unweighted.count_raw(
            raw, frozen(block.offsets), nonzero, precision.gap, precision.exact, missing,
            found.offsets, *found.arrays,
        )  # fmt: skip
        entries = self.prune(found, precision)
        count = entries.total.astype(np.int64) if nonzero else np.diff(block.offsets) - missing
        return Counted(entries, count, missing)

    def count(self, values: Ragged, precision: Precision) -> Summary:
        if len(values.arrays) == 1:
            block = Block(np.empty(0, np.int64), "int64", values.arrays[0], values.offsets, 0)
            return self.summarise(block, None, False, precision).entries
        found = room_for(values.offsets)
        counting.count_segments(
            *_weighed(values), precision.gap, precision.exact, found.offsets, *found.arrays
        )
        return self.prune(found, precision)

    def merge(self, a: Summary, b: Summary) -> Summary:
        room = tuple(np.empty(a.size + b.size, dtype) for dtype in ENTRY_DTYPES)
        offsets = np.zeros(len(a) + 1, np.int64)
        entries.merge(*map(frozen, (a.offsets, *a.arrays, b.offsets, *b.arrays)), offsets, *room)
        return Summary(offsets, tuple(array[: offsets[-1]] for array in room))

    def combine(self, summaries: Sequence[Summary], precision: Precision) -> Summary:
        while len(summaries) > 1:
            pairs = (summaries[i : i + 2] for i in range(0, len(summaries), 2))
            summaries = [reduce(self.merge, pair) for pair in pairs]
        return self.prune(summaries[0], precision)

    def totals(self, values: Ragged) -> Floats:
        total, filled = values.lengths.astype(np.float64), values.lengths > 0
        if len(values.arrays) > 1:
            with np.errstate(over="ignore"):
                total[filled] = np.add.reduceat(values.arrays[1], values.offsets[:-1][filled])
        return total

    def prune(self, spent: Summary, precision: Precision) -> Summary:
        entries.prune(*spent.arrays, spent.offsets, *precision)
        return Summary(spent.offsets, tuple(array[: spent.size].copy() for array in spent.arrays))

    def query(self, summary: Summary, ranks: Floats) -> tuple[Keys, Floats]:
        found, missed = np.zeros(ranks.shape, np.int64), np.zeros(ranks.shape)
        entries.query(*map(frozen, (summary.offsets, *summary.arrays, ranks)), found, missed)
        return found, missed

    def select(self, values: Ragged, ranks: Ragged) -> Keys:
        found = np.zeros(ranks.size, np.int64)
        sorting.select(*_weighed(values), ranks.arrays[0], ranks.offsets, found)
        return found

    def sort(self, values: Ragged) -> Ints:
        distinct = np.zeros(len(values), np.int64)
        sorting.sort_segments(*_weighed(values))
        sorting.count_distinct(values.arrays[0], values.offsets, distinct)
        return distinct

    def deal(self, block: Block, weights: Any, nonzero: bool, groups: Any, rows: Ints) -> Dealt:
        (all_keys, nulls), width, sparse = (
            _keys(block),
            len(block.positions),
            block.rows is not None,
        )
        if weights is None and not sparse:
            zeros = all_keys == types.zero_key(block.type) if nonzero else None
            return _dealt_columns(all_keys, nulls, zeros, groups, np.tile(rows, (width, 1)))
        add_zeros, sizes = sparse and not nonzero, np.zeros((3, width, len(rows)), np.int64)
        room, has_weights = (
            len(all_keys) + add_zeros * sizes[0].size,
            add_zeros or weights is not None,
        )
        arrays = np.empty(room, np.int64), np.empty(room * has_weights)
        grouping.deal(
            all_keys, frozen(_NO_FLAGS if nulls is None else nulls),
            frozen(_NO_WEIGHTS if weights is None else to_host(weights)),
            np.array(to_host(block.rows) if sparse else [], np.int64), block.offsets, groups,
            nonzero, types.zero_key(block.type), add_zeros, sizes, *arrays,
        )  # fmt: skip
        offsets = offsets_of(sizes[0].ravel())
        kept = tuple(array[: offsets[-1]] for array in arrays[: 1 + has_weights])
        return Dealt(Ragged(offsets, kept), sizes[1], sizes[2])

    def gather(self, n_segments: int, parts: Sequence[tuple[Ints, Runs]]) -> Runs:
        lengths = np.zeros(n_segments, np.int64)
        for positions, part in parts:
            grouping.add_lengths(frozen(part.offsets), frozen(positions), lengths)
        offsets, arrays = offsets_of(lengths), []
        for i in range(max(len(part.arrays) for _, part in parts)):
            out, cursors = np.empty(offsets[-1], np.int64), offsets[:-1].copy()
            for positions, part in parts:
                items = part.arrays[i] if i < len(part.arrays) else np.ones(part.size)
                given = items.view(np.int64), part.offsets, positions
                grouping.copy_runs(*map(frozen, given), cursors, out)
            arrays.append(out.view(ENTRY_DTYPES[i]))
        return type(parts[0][1])(offsets, tuple(arrays))

    def take(self, runs: Runs, segments: Ints) -> Runs:
        positions = np.full(len(runs), -1)
        positions[segments] = np.arange(len(segments))
        return self.gather(len(segments), [(positions, runs)])

    def unstored(self, block: Block, weights: Any) -> tuple[Ints, Floats]:
        count, weight = np.empty(len(block.positions), np.int64), np.empty(len(block.positions))
        rows = to_host(block.rows).astype(np.int64)
        keys.weigh_unstored(rows, block.offsets, frozen(weights), count, weight)
        return count, weight

    def search(self, block: Block, cuts: Ragged) -> Any:
        all_keys, nulls = _keys(block)
        slots = np.empty(len(all_keys), np.int32)
        _search(all_keys, block.offsets, cuts, slots.view(np.uint32))
        if nulls is not None:
            slots |= -nulls.view(np.int8)
        return slots

    def levels(self, block: Block, knots: Ragged) -> Any:
        return interpolate(block, knots, block.shaped(self.search(block, knots)))

    def tally(self, block: Block, weights: Any, cuts: Ragged, collect: Flags) -> Slots:
        present, _, _ = _present(block, weights, nonzero=False)
        own_keys, own_weights = present.arrays
        slot_offsets, offsets = offsets_of(cuts.lengths + 1), np.zeros(len(cuts) + 1, np.int64)
        table = counting.new_table(len(collect))
        out = scratch("entries", present.size, np.int64), scratch("below", present.size, float)
        slots = scratch("buckets", present.size, np.uint32)
        _search(own_keys, present.offsets, cuts, slots)
        searching.tally_columns(
            own_keys, own_weights, present.offsets, slots, table, frozen(collect), slot_offsets,
            offsets, *out,
        )  # fmt: skip
        rows, bits, low, high = table.T
        weight = rows.astype(np.float64) if weights is None else bits.view(np.float64)
        collected = tuple(each[: offsets[-1]].copy() for each in out[: 1 + (weights is not None)])
        return Slots(Ragged(slot_offsets, (rows, weight, low, high)), Ragged(offsets, collected))


def compile_kernels() -> None:
    """Compile what a sketch and a search need, or load it from the disk cache."""
    values, kernels, rule = np.array([0.0, np.nan]), CpuKernels(), Precision(0.1, 1, 1)
    for dtype in "float32", "float64":
        block = Block(np.zeros(1, np.int64), dtype, values.astype(dtype), np.array([0, 2]), 2)
        found = kernels.summarise(block, None, False, rule).entries
        kernels.search(block, kernels.merge(found, found))


def _dealt_columns(all_keys: Keys, nulls: Any, zeros: Any, groups: Any, rows: Ints) -> Dealt:
    """`rows` is for columns by groups, and is overwritten."""

    def flagged(flags: Flags) -> Ints:
        counts = np.zeros_like(rows)
        grouping.count_flags(frozen(flags), groups, counts)
        return counts

    left_out, missing = _NO_FLAGS, None
    if nulls is not None or zeros is not None:
        missing = flagged(_NO_FLAGS if nulls is None else nulls)
        left_out = nulls if zeros is None else zeros if nulls is None else nulls | zeros
        rows -= missing if zeros is None else flagged(left_out)
    offsets = offsets_of(rows.ravel())
    out, cursors = np.empty(offsets[-1], np.int64), offsets[:-1].astype(np.uint64)
    grouping.deal_columns(all_keys, frozen(left_out), groups, cursors.reshape(rows.shape), out)
    return Dealt(Ragged(offsets, (out,)), None if missing is None else rows, missing)


def room_for(offsets: Ints) -> Summary:
    """For as many entries as there are values."""
    room = map(scratch, ("entries", "below", "upto"), [int(offsets[-1])] * 3, ENTRY_DTYPES)
    return Summary(np.zeros(len(offsets), np.int64), tuple(room))


def _weighed(values: Ragged) -> tuple[Keys, Floats, Ints]:
    return (*(*values.arrays, _NO_WEIGHTS)[:2], values.offsets)  # type: ignore[return-value]


def _keys(block: Block) -> tuple[Keys, Flags | None]:
    """Each value's key, and which are missing, if any."""
    values, nulls = to_host(block.values), to_host(block.nulls)
    all_keys = scratch("keys", len(values), np.int64)
    if values.dtype.kind != "f":
        all_keys[:] = values
    elif keys.float_keys(frozen(values), all_keys):
        nulls = np.isnan(values) if nulls is None else nulls | np.isnan(values)
    return all_keys, nulls


def _present(block: Block, weights: Any, nonzero: bool) -> tuple[Ragged, Ints, Ints]:
    """The keys and weights that make entries, and each column's counted and missing values."""
    all_keys, nulls = _keys(block)
    lengths = np.diff(block.offsets)
    if nulls is None and weights is None and not nonzero:
        return Ragged(block.offsets, (all_keys, _NO_WEIGHTS)), lengths, np.zeros_like(lengths)
    if weights is None:
        weights = _NO_WEIGHTS
    elif block.rows is not None:
        weights = weights[to_host(block.rows)]
    elif len(lengths) > 1:
        weights = np.tile(weights, len(lengths))
    kept = scratch("kept", len(all_keys), np.int64), scratch("weights", len(weights), float)
    sizes = np.empty((3, len(lengths)), np.int64)
    keys.keep_present(
        all_keys, frozen(_NO_FLAGS if nulls is None else nulls), frozen(weights), block.offsets,
        nonzero, types.zero_key(block.type), *kept, sizes,
    )  # fmt: skip
    offsets = offsets_of(sizes[0])
    return Ragged(offsets, tuple(each[: offsets[-1]] for each in kept)), sizes[1], sizes[2]


def _search(all_keys: Keys, offsets: Ints, cuts: Ragged, slots: Any) -> None:
    # Cuts pass through the same kernels as keys, so they must be writable like them.
    searching.search_columns(all_keys, offsets, cuts.arrays[0].copy(), frozen(cuts.offsets), slots)
