"""The kernel interface on the CPU. One thread sums a block's weights, always in the rows' order."""

from typing import Any

import numpy as np

from dask_strata.columns import types
from dask_strata.columns.blocks import Block
from dask_strata.columns.ragged import Flags, Floats, Ints, Ragged, offsets_of
from dask_strata.columns.types import Keys
from dask_strata.device import to_host
from dask_strata.sketches.cpu import counting, entries, keys, searching, selecting
from dask_strata.sketches.cpu.jit import frozen
from dask_strata.sketches.cpu.scratch import scratch
from dask_strata.sketches.kernels import Counted, Precision, Slots

_NO_FLAGS, _NO_WEIGHTS = np.empty(0, bool), np.empty(0)


class CpuKernels:
    def put(self, array: Any) -> Any:
        return to_host(array)

    def summarise(self, block: Block, weights: Any, nonzero: bool, precision: Precision) -> Counted:
        present, count, missing = _present(block, weights, nonzero)
        size = present.size
        room = (
            scratch("entries", size, np.int64),
            *(scratch(n, size, float) for n in ("below", "upto")),
        )
        found = Ragged(np.zeros_like(present.offsets), room)
        counting.count_columns(
            *present.arrays, present.offsets, precision.gap, precision.exact,
            scratch("buckets", size, np.uint32), found.offsets, *found.arrays,
        )  # fmt: skip
        return Counted(prune(found, precision), count, missing)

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
    block = Block(np.zeros(1, np.int64), "float64", values, np.array([0, 2]), 2)
    found = kernels.summarise(block, None, False, rule).entries
    kernels.search(block, merge(found, found))


def merge(a: Ragged, b: Ragged) -> Ragged:
    """The entries of both summaries' data, with nothing dropped."""
    room = tuple(np.empty(a.size + b.size, array.dtype) for array in a.arrays)
    both = Ragged(np.zeros_like(a.offsets), room)
    inputs = map(frozen, (a.offsets, *a.arrays, b.offsets, *b.arrays))
    entries.merge(*inputs, both.offsets, *both.arrays)
    return Ragged(both.offsets, tuple(array[: both.size] for array in both.arrays))


def prune(spent: Ragged, precision: Precision) -> Ragged:
    """As few of the entries as `precision` needs. `spent` is overwritten."""
    entries.prune(*spent.arrays, spent.offsets, *precision)
    return Ragged(spent.offsets, tuple(array[: spent.size].copy() for array in spent.arrays))


def select(own_keys: Keys, weights: Floats | None, ranks: Floats) -> Keys:
    """The first key, in order, to reach each of the ascending `ranks`. The inputs are shuffled."""
    found = np.empty(len(ranks), np.int64)
    selecting.select(own_keys, _NO_WEIGHTS if weights is None else weights, ranks, found)
    return found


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
