"""Sorting and selecting by buckets of equal ranges of keys, which takes few unforeseen branches.

Every round narrows the range of the keys, so no input takes more than a few. Weights may be empty.
"""

import numpy as np

from dask_strata.columns.ragged import Floats, Ints
from dask_strata.columns.types import HIGHEST, LOWEST, Keys
from dask_strata.sketches.cpu.jit import kernel

#: Up to so many keys are sorted by insertion, and so many are sorted rather than selected from.
_INSERTED, _SORTED = 16, 96
_MOST_BUCKETS = 2**12


@kernel
def _buckets(keys: Keys, about: int) -> tuple[int, int, int]:
    """The lowest key, a shift that makes at most `about` buckets, and their number."""
    low, high = HIGHEST, LOWEST
    for i in range(len(keys)):
        low, high = min(low, keys[i]), max(high, keys[i])
    span, shift, step = np.uint64(high - low), np.uint64(0), np.uint64(32)
    while step:
        shift += step * np.uint64(span >> (shift + step - np.uint64(1)) >= np.uint64(about))
        step >>= np.uint64(1)
    return low, shift, np.int64(span >> shift) + 1  # type: ignore[return-value]


@kernel
def sort_segments(keys: Keys, weights: Floats, offsets: Ints) -> None:
    """Sort each segment in place. Equal keys keep their order."""
    longest, weighted = 0, len(weights) > 0
    for segment in range(len(offsets) - 1):
        longest = max(longest, offsets[segment + 1] - offsets[segment])
    spare, spare_weights = np.empty(longest, np.int64), np.empty(longest * weighted)
    ends = np.empty(min(2 * longest, _MOST_BUCKETS) + 1, np.uint64)
    pending = np.empty((longest // _INSERTED + 1, 2), np.int64)
    for segment in range(len(offsets) - 1):
        first, last = offsets[segment], offsets[segment + 1]
        pending[0, 0], pending[0, 1], waiting = first, last, np.int64(last - first > _INSERTED)
        while waiting:
            waiting -= 1
            start, stop = pending[waiting, 0], pending[waiting, 1]
            own, own_weights = keys[start:stop], weights[start:stop]
            low, shift, size = _buckets(own, min(2 * len(own), _MOST_BUCKETS))
            if size == 1:
                continue
            for bucket in range(size + 1):
                ends[bucket] = 0
            for i in range(len(own)):
                spare[i] = own[i]
                ends[(np.uint64(own[i] - low) >> shift) + np.uint64(1)] += np.uint64(1)
            passed = np.uint64(0)
            for bucket in range(size):
                if ends[bucket + 1] > _INSERTED:
                    pending[waiting, 0] = start + np.int64(passed)
                    pending[waiting, 1] = start + np.int64(passed + ends[bucket + 1])
                    waiting += 1
                passed += ends[bucket + 1]
                ends[bucket + 1] = passed
            for i in range(len(own_weights)):
                spare_weights[i] = own_weights[i]
            for i in range(len(own)):
                home = np.uint64(spare[i] - low) >> shift
                own[ends[home]] = spare[i]
                if weighted:
                    own_weights[ends[home]] = spare_weights[i]
                ends[home] += np.uint64(1)
        # What is still out of order lies within a few places of its own.
        one = np.uint64(1)
        for at in range(np.uint64(first) + one, np.uint64(last)):
            key, place = keys[at], np.uint64(at)
            weight = weights[at] if weighted else 0.0
            while place > np.uint64(first) and keys[place - one] > key:
                keys[place] = keys[place - one]
                if weighted:
                    weights[place] = weights[place - one]
                place -= one
            keys[place] = key
            if weighted:
                weights[place] = weight


@kernel
def count_distinct(keys: Keys, offsets: Ints, distinct: Ints) -> None:
    """Of each sorted segment."""
    for segment in range(len(distinct)):
        own = keys[offsets[segment] : offsets[segment + 1]]
        found = min(len(own), 1)
        for i in range(len(own) - 1):
            found += own[i] != own[i + 1]
        distinct[segment] = found


@kernel
def _narrowed(keys: Keys, weights: Floats, ranks: Floats) -> tuple[Keys, Floats, Ints, Floats]:
    """The keys of the buckets that hold a rank, their weights, and each rank's bucket among them.

    Ranks come back as ranks within their bucket. A bucket of one key keeps a single copy of it.
    """
    low, shift, size = _buckets(keys, min(len(keys) // 2, _MOST_BUCKETS))
    rows, passed = np.zeros(size, np.int64), np.zeros(size + 1)
    for i in range(len(keys)):
        rows[np.uint64(keys[i] - low) >> shift] += 1
    for i in range(len(weights)):
        passed[(np.uint64(keys[i] - low) >> shift) + np.uint64(1)] += weights[i]
    for bucket in range(size):
        passed[bucket + 1] += passed[bucket] + (0 if len(weights) else rows[bucket])
    cursor, end = np.full(size, -1, np.int64), 0
    homes, inside = np.empty((len(ranks), 2), np.int64), np.empty(len(ranks))
    for target in range(len(ranks)):
        bucket, last = 0, size - 1
        while bucket < last:
            middle = (bucket + last) >> 1
            short = passed[middle + 1] < ranks[target]
            bucket, last = (middle + 1, last) if short else (bucket, middle)
        while rows[bucket] == 0:
            bucket += 1
        length = rows[bucket] if shift else 1
        if cursor[bucket] < 0:
            cursor[bucket], end = end, end + length
        homes[target, 0], homes[target, 1] = cursor[bucket], cursor[bucket] + length
        inside[target] = ranks[target] - passed[bucket]
    kept, kept_weights = np.empty(end, np.int64), np.zeros(end * (len(weights) > 0))
    for bucket in range(size * (shift == 0)):
        if cursor[bucket] >= 0:
            kept[cursor[bucket]] = low + bucket
    for i in range(len(keys) * (shift > 0)):
        home = np.uint64(keys[i] - low) >> shift
        if cursor[home] >= 0:
            kept[cursor[home]] = keys[i]
            if len(weights):
                kept_weights[cursor[home]] = weights[i]
            cursor[home] += 1
    return kept, kept_weights, homes, inside


@kernel
def _pick(keys: Keys, weights: Floats, ranks: Floats, found: Keys) -> None:
    """Select from sorted keys."""
    for target in range(len(ranks)):
        place, passed = 0, weights[0] if len(weights) else 0.0
        if not len(weights):
            place = int(np.ceil(min(max(ranks[target], 1.0), len(keys)))) - 1
        while place < len(weights) - 1 and passed < ranks[target]:
            place, passed = place + 1, passed + weights[place + 1]
        found[target] = keys[place]


@kernel
def select(
    keys: Keys, weights: Floats, offsets: Ints, ranks: Floats, rank_offsets: Ints, found: Keys
) -> None:
    """Write the first key, in order, whose weight reaches each of its segment's ranks.

    The keys of a segment may be reordered. One without keys writes nothing.
    """
    start = 0
    for segment in range(len(offsets)):
        # Neighbouring short segments are sorted in one call.
        if segment == len(offsets) - 1 or offsets[segment + 1] - offsets[segment] > _SORTED:
            sort_segments(keys, weights, offsets[start : segment + 1])
            start = segment + 1
    for segment in range(len(offsets) - 1):
        own = slice(offsets[segment], offsets[segment + 1])
        asked = slice(rank_offsets[segment], rank_offsets[segment + 1])
        if own.stop - own.start <= _SORTED:
            if own.stop > own.start:
                _pick(keys[own], weights[own], ranks[asked], found[asked])
            continue
        pending = [(keys[own], weights[own], ranks[asked], found[asked])]
        while pending:
            some, some_weights, wanted, out = pending.pop()
            if len(some) <= _SORTED:
                sort_segments(some, some_weights, np.array([0, len(some)]))
                _pick(some, some_weights, wanted, out)
                continue
            some, some_weights, homes, wanted = _narrowed(some, some_weights, wanted)
            first = 0
            for last in range(1, len(wanted) + 1):
                if last == len(wanted) or homes[last, 0] != homes[first, 0]:
                    home, alike = slice(homes[first, 0], homes[first, 1]), slice(first, last)
                    pending.append((some[home], some_weights[home], wanted[alike], out[alike]))
                    first = last
