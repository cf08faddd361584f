"""Kernels that place values among a column's sorted cuts."""

from typing import Any

import numpy as np

from dask_strata.columns.ragged import Flags, Floats, Ints
from dask_strata.columns.types import HIGHEST, Keys
from dask_strata.sketches.cpu.counting import add_all
from dask_strata.sketches.cpu.grid import locate
from dask_strata.sketches.cpu.jit import kernel

#: Buckets for each cut, so that few hold more than one.
_BUCKETS_A_CUT = 16
# Keys are placed a stretch at a time, which stays in cache between the steps.
_STRETCH = 2**15


@kernel
def _bisect(cuts: Keys, key: int, low: int, high: int) -> int:
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if cuts[middle] < key else (low, middle)
    return low


@kernel
def search_columns(keys: Keys, offsets: Ints, cuts: Keys, cut_offsets: Ints, slots: Any) -> None:
    """Write, as uint32, how many of its column's cuts lie below each key."""
    for column in range(len(offsets) - 1):
        start, stop = offsets[column], offsets[column + 1]
        own = cuts[cut_offsets[column] : cut_offsets[column + 1]]
        if len(own) < 2 or stop - start < 512 + 2 * len(own):
            for i in range(start, stop):
                slots[i] = _bisect(own, keys[i], np.int64(0), len(own))
            continue
        about = _BUCKETS_A_CUT * len(own)
        homes, padded = np.empty(len(own), np.uint32), np.full(len(own) + 1, HIGHEST, np.int64)
        first = np.zeros(locate(own, about, own, homes) + 1, np.uint32)
        for i in range(len(own)):
            padded[i] = own[i]
            first[homes[i] + 1] += 1
        for bucket in range(1, len(first)):
            first[bucket] += first[bucket - 1]
        stretch = max(_STRETCH, 32 * len(own))
        for begin in range(start, stop, stretch):
            some, found = keys[begin : min(begin + stretch, stop)], slots[begin:stop]
            locate(own, about, some, found)
            for i in range(len(some)):
                bucket, key = found[i], some[i]
                slot = np.uint32(first[bucket] + np.uint32(padded[first[bucket]] < key))
                if padded[slot] < key:
                    slot = np.uint32(_bisect(own, key, np.int64(slot), np.int64(first[bucket + 1])))
                found[i] = slot


@kernel
def tally_columns(
    keys: Keys, weights: Floats, offsets: Ints, slots: Any, table: Ints, collect: Flags,
    slot_offsets: Ints, out_offsets: Ints, out_keys: Keys, out_weights: Floats,
) -> None:  # fmt: skip
    """Count keys into their slots' rows of `table`, and copy those that are to be collected."""
    end = np.uint64(0)
    for column in range(len(offsets) - 1):
        start, stop = offsets[column], offsets[column + 1]
        own, own_weights, own_slots = keys[start:stop], weights[start:stop], slots[start:stop]
        add_all(table[slot_offsets[column] :], own_slots, own, own_weights)
        flags = collect[slot_offsets[column] :]
        for i in range(len(own)):
            out_keys[end] = own[i]
            if len(own_weights):
                out_weights[end] = own_weights[i]
            end += np.uint64(flags[own_slots[i]])
        out_offsets[column + 1] = end
