"""Exact entries of raw values that repeat: whole numbers by address, and others in a hash table.

A sample suggests the way. Each gives up, with a size of -1, as soon as the values belie it.
"""

from typing import Any

import numpy as np

from dask_strata.columns.ragged import Floats, Ints
from dask_strata.columns.types import Keys
from dask_strata.sketches.cpu import addressing
from dask_strata.sketches.cpu.counting import write_sorted
from dask_strata.sketches.cpu.jit import kernel
from dask_strata.sketches.cpu.raw import GOLDEN, Raw, cut, is_missing, keys_at, length, sample
from dask_strata.sketches.cpu.sorting import sort_segments

ADDRESSED_FROM, _HASHED_FROM, LONGEST = 512, 4096, 2**32 - 1
_SLOT_BITS = 13
Entries = tuple[Keys, Floats, Floats]


@kernel
def _by_address(raw: Raw, window: addressing.Window, skip: bool, out: Entries) -> tuple[int, int]:
    counts, strays = addressing.new_counts(window), np.empty(length(raw) // 8, np.int64)
    n_strays = addressing.count_by_address(raw, window, counts, strays)
    if n_strays < 0:
        return -1, 0
    sort_segments(strays, np.empty(0), np.array([0, n_strays]))
    keys, rows, missing = addressing.counted_keys(raw, window, counts)
    end, passed, i, stray = 0, 0.0, 0, 0
    while i < len(keys) or stray < n_strays:
        if stray == n_strays or (i < len(keys) and keys[i] < strays[stray]):
            key, weight, i = keys[i], rows[i], i + 1
        else:
            key, weight, stray = strays[stray], 1, stray + 1
        if not (skip and key == raw.zero):
            if end == 0 or out[0][end - 1] != key:
                out[0][end], out[1][end], end = key, passed, end + 1
            out[2][end - 1] = passed = passed + weight
    return end, missing


@kernel
def _hash_values(values: Any, nulls: Any, counts: Any, slots: Any, rows: Any) -> int:
    """Count each value in its slot. Writes the slot and first row of each distinct value.

    Returns their number, or -1 if they do not fit, or if they collide more than chance would.
    """
    table, end, probes = np.empty(len(counts), values.dtype), 0, 0
    shift, mask = np.uint64(64 - _SLOT_BITS), np.uint64(len(counts) - 1)
    for i in range(len(values)):
        if len(nulls) and nulls[i]:
            continue
        word = np.uint64(values[i])
        slot = (word ^ word >> np.uint64(32)) * GOLDEN >> shift
        while counts[slot] and table[slot] != values[i]:
            slot, probes = (slot + np.uint64(1)) & mask, probes + 1
        if not counts[slot]:
            if end == len(rows) or probes > 2 * len(values):
                return -1
            table[slot], slots[end], rows[end], end = values[i], slot, i, end + 1
        counts[slot] += np.uint32(1)
    return end


@kernel
def _by_hashing(raw: Raw, skip: bool, out: Entries) -> tuple[int, int]:
    counts = np.zeros(1 << _SLOT_BITS, np.uint32)
    slots = np.empty(min(len(counts), length(raw)) // 4, np.uint32)
    rows = np.empty_like(slots)
    if len(raw.narrow):
        size = _hash_values(raw.narrow, raw.nulls, counts, slots, rows)
    else:
        size = _hash_values(raw.wide, raw.nulls, counts, slots, rows)
    if size < 0:
        return -1, 0
    keys, weights, end, present = np.empty(size, np.int64), np.empty(size), 0, 0
    keys_at(raw, rows[:size], keys)
    for i in range(size):
        if not is_missing(raw, keys[i]):
            keys[end], weights[end], present = keys[i], counts[slots[i]], present + counts[slots[i]]
            end += not (skip and keys[i] == raw.zero)
    sort_segments(keys, weights, np.array([0, end]))
    return write_sorted(keys[:end], weights[:end], 0.0, np.int64(0), out)[1], length(raw) - present


@kernel
def count_repeats(raw: Raw, skip: bool, out: Entries) -> tuple[int, int]:
    """Returns the number of entries and of missing values. Zeros get no entry if `skip`."""
    if not ADDRESSED_FROM <= length(raw) <= LONGEST:
        return -1, 0
    keys = sample(raw, 64, True)
    window = addressing.window_of(raw, keys, length(raw))
    size, missing = _by_address(raw, window, skip, out) if window[1] else (-1, 0)
    others, repeated = 0, 0
    for i in range(len(keys)):
        others += keys[i] != raw.zero
        repeated += i > 0 and keys[i] != raw.zero and keys[i] == keys[i - 1]
    if size < 0 and length(raw) >= _HASHED_FROM and repeated >= others // 8:
        size, missing = _by_hashing(raw, skip, out)
    return size, missing


@kernel
def count_repeated(
    whole: Raw, offsets: Ints, skip: bool, counted: Any, out_offsets: Ints, out: Entries
) -> None:
    """Write the entries of the segments that have at most one for four values, and flag those."""
    for segment in range(len(counted)):
        raw, end = cut(whole, offsets[segment], offsets[segment + 1]), out_offsets[segment]
        size, _ = count_repeats(raw, skip, (out[0][end:], out[1][end:], out[2][end:]))
        counted[segment] = 0 <= 4 * size <= length(raw)
        out_offsets[segment + 1] = end + size * counted[segment]
