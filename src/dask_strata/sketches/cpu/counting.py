"""Counting any keys, with weights or without, into entries with exact ranks.

Short segments are sorted. For the others, one pass finds each bucket's weight and its lowest and
highest key, which are observed values whose ranks follow from the sums. A bucket that hides too
much between them is split, and counted again. In the tails, its values are sorted.
"""

from typing import Any

import numpy as np

from dask_strata.columns.ragged import Flags, Floats, Ints
from dask_strata.columns.types import HIGHEST, LOWEST, Keys
from dask_strata.sketches.cpu.entries import light_weight
from dask_strata.sketches.cpu.grid import locate
from dask_strata.sketches.cpu.jit import kernel
from dask_strata.sketches.cpu.sorting import sort_segments
from dask_strata.sketches.summary import NEGLIGIBLE, TAIL

# A table has one row a bucket. WEIGHT holds the bits of a float64, and is 0 without weights.
ROWS, WEIGHT, LOW, HIGH = range(4)
SAMPLE = 4096
#: Segments shorter than the first are sorted, and so are those shorter than the second that have
#: more than a few distinct keys.
_HASHED_FROM, COUNTED_FROM = 256, 8192
#: Up to this many distinct keys are counted in a hash table.
_FEW, _HASH_BITS = 100, 11
_GOLDEN = 0x9E3779B97F4A7C15


@kernel
def new_table(size: int) -> Ints:
    table = np.empty((size, 4), np.int64)
    for bucket in range(size):
        table[bucket, ROWS] = table[bucket, WEIGHT] = 0
        table[bucket, LOW], table[bucket, HIGH] = HIGHEST, LOWEST
    return table


@kernel
def add_all(table: Ints, buckets: Any, keys: Keys, weights: Floats) -> None:
    """Count each key in its bucket. `weights` may be empty."""
    for i in range(len(keys)):
        bucket, key = buckets[i], keys[i]
        table[bucket, ROWS] += 1
        table[bucket, LOW] = min(table[bucket, LOW], key)
        table[bucket, HIGH] = max(table[bucket, HIGH], key)
    for i in range(len(weights)):
        weight = np.int64(table[buckets[i], WEIGHT]).view(np.float64) + weights[i]
        table[buckets[i], WEIGHT] = np.float64(weight).view(np.int64)


@kernel
def _weight(table: Ints, bucket: int, weighted: bool) -> float:
    if weighted:
        return float(np.int64(table[bucket, WEIGHT]).view(np.float64))
    return float(table[bucket, ROWS])


@kernel
def _plan(table: Ints, weighted: bool, gap: float, exact: int, about: int) -> tuple[Ints, Ints]:
    """Each bucket's first row in the next table, and the shift that splits it, or -1."""
    on, hidden = np.zeros(len(table)), np.zeros(len(table))
    total, distinct = 0.0, 0
    for bucket in range(len(table)):
        weight, mixed = _weight(table, bucket, weighted), table[bucket, LOW] < table[bucket, HIGH]
        total += weight
        distinct += (table[bucket, ROWS] > 0) + mixed
        on[bucket] = 0.0 if mixed else weight
        hidden[bucket] = weight - (0 if weighted else 2) if mixed else 0.0
    # Only the share of the total is promised. Coming within twice the light share saves a pass.
    allowed = 0.0 if distinct <= exact else gap * min(total, 2 * light_weight(on, total))
    excess = 0.0
    for each in hidden:
        excess += each if each > allowed else 0.0
    first, shifts = np.zeros(len(table) + 1, np.int64), np.full(len(table), -1, np.int64)
    for bucket in range(len(table) if excess > 0 else 0):
        width = min(table[bucket, ROWS], 1)
        if hidden[bucket] > allowed:
            most = min(2 * table[bucket, ROWS], 16 + int(about * (hidden[bucket] / excess)))
            span, shift = np.uint64(table[bucket, HIGH] - table[bucket, LOW]), 0
            while span >= np.uint64(most):
                span, shift = span >> np.uint64(1), shift + 1
            width, shifts[bucket] = np.int64(span) + 1, shift
        first[bucket + 1] = first[bucket] + width
    return first, shifts


@kernel
def _split(
    table: Ints, first: Ints, shifts: Ints, buckets: Any, keys: Keys, weights: Floats
) -> Ints:
    """The next table. Only the keys of the buckets that split are counted again."""
    finer: Ints = new_table(first[-1])
    size = 0
    for bucket in range(len(table)):
        if shifts[bucket] >= 0:
            size += table[bucket, ROWS]
        elif table[bucket, ROWS] > 0:
            for field in range(4):
                finer[first[bucket], field] = table[bucket, field]
    moved, moved_keys = np.empty(size, np.uint32), np.empty(size, np.int64)
    moved_weights = np.empty(size if len(weights) else 0)
    size = 0
    for i in range(len(keys)):
        bucket = buckets[i]
        buckets[i] = first[bucket]
        if shifts[bucket] >= 0:
            buckets[i] += np.uint64(keys[i] - table[bucket, LOW]) >> np.uint64(shifts[bucket])
            moved[size], moved_keys[size] = buckets[i], keys[i]
            if len(weights):
                moved_weights[size] = weights[i]
            size += 1
    add_all(finer, moved, moved_keys, moved_weights)
    return finer


@kernel
def _count_few(keys: Keys, weights: Floats, hashed: Ints) -> Ints:
    """A bucket for each distinct key, or no bucket at all if there are more than a few.

    Counts, flags and codes need no grid. `hashed` is all -1, before and after.
    """
    seen, homes = np.empty(_FEW + 1, np.int64), np.empty(_FEW + 1, np.uint64)
    rows, weight, size = np.zeros(_FEW + 1, np.int64), np.zeros(_FEW + 1), 0
    for i in range(len(keys)):
        bits = np.uint64(keys[i])
        home = (bits ^ bits >> np.uint64(32)) * np.uint64(_GOLDEN) >> np.uint64(64 - _HASH_BITS)
        while hashed[home] >= 0 and seen[np.uint64(hashed[home])] != keys[i]:
            home += np.uint64(1)
        if hashed[home] < 0:
            hashed[home], seen[size], homes[size], size = size, keys[i], home, size + 1
            if size > _FEW:
                break
        rows[np.uint64(hashed[home])] += 1
        if len(weights):
            weight[np.uint64(hashed[home])] += weights[i]
    table = np.empty((size if size <= _FEW else 0, 4), np.int64)
    for i in range(size):
        hashed[homes[i]] = -1
    for i in range(len(table)):
        place = 0
        for other in range(size):
            place += seen[other] < seen[i]
        table[place, ROWS], table[place, WEIGHT] = rows[i], np.float64(weight[i]).view(np.int64)
        table[place, LOW] = table[place, HIGH] = seen[i]
    return table


@kernel
def _count_many(keys: Keys, weights: Floats, gap: float, exact: int, buckets: Any) -> Ints:
    about = min(2 * len(keys), int(2.25 / gap) + 16)
    sample = np.empty(SAMPLE, np.int64)
    for i in range(SAMPLE):
        share = float((np.uint64(i) * np.uint64(_GOLDEN)) >> np.uint64(12)) * 2.0**-52
        sample[i] = keys[int(share * len(keys))]
    table: Ints = new_table(locate(sample, about, keys, buckets))
    add_all(table, buckets, keys, weights)
    while True:
        first, shifts = _plan(table, len(weights) > 0, gap, exact, about)
        if first[-1] == 0:
            return table
        table = _split(table, first, shifts, buckets, keys, weights)


@kernel
def write_sorted(
    keys: Keys, weights: Floats, passed: float, end: int, out: tuple[Keys, Floats, Floats]
) -> tuple[float, int]:
    """Append an entry for each distinct key. Returns the weight passed, and the new end."""
    for i in range(len(keys)):
        if i == 0 or keys[i] != keys[i - 1]:
            out[0][end], out[1][end], end = keys[i], passed, end + 1
        passed += weights[i] if len(weights) else 1.0
        out[2][end - 1] = passed
    return passed, end


@kernel
def _tails(
    table: Ints, buckets: Any, keys: Keys, weights: Floats, gap: float
) -> tuple[Flags, Keys, Floats]:
    """Which buckets hide too much for their distance from an end, and their values, sorted."""
    weighted, total, passed, size = len(weights) > 0, 0.0, 0.0, 0
    for bucket in range(len(table)):
        total += _weight(table, bucket, weighted)
    opened = np.zeros(len(table), np.bool_)
    for bucket in range(len(table)):
        weight = _weight(table, bucket, weighted)
        allowed = TAIL * gap * min(passed, total - passed - weight) + NEGLIGIBLE * total
        mixed = table[bucket, LOW] < table[bucket, HIGH]
        opened[bucket] = mixed & (weight - (0 if weighted else 2) > allowed)
        passed, size = passed + weight, size + table[bucket, ROWS] * opened[bucket]
    rows, end = np.empty(size + 1, np.uint64), np.uint64(0)
    for i in range(len(keys) * (size > 0)):
        rows[end] = i
        end += np.uint64(opened[buckets[i]])
    some, some_weights = np.empty(size, np.int64), np.empty(size * weighted)
    for i in range(size):
        some[i] = keys[rows[i]]
    for i in range(len(some_weights)):
        some_weights[i] = weights[rows[i]]
    sort_segments(some, some_weights, np.array([0, size]))
    return opened, some, some_weights


@kernel
def count_segments(
    keys: Keys, weights: Floats, offsets: Ints, gap: float, exact: int,
    out_offsets: Ints, out_keys: Keys, below: Floats, upto: Floats,
) -> None:  # fmt: skip
    """Write unpruned entries for each segment. `weights` may be empty."""
    weighted, out = len(weights) > 0, (out_keys, below, upto)
    # Without weights, the rows that hold a bucket's lowest and highest key are known to weigh 1.
    unit = 0.0 if weighted else 1.0
    may_hash = offsets[-1] - offsets[0] >= _HASHED_FROM
    hashed, end = np.full(may_hash * ((1 << _HASH_BITS) + _FEW + 1), -1, np.int64), np.int64(0)
    no_table, none_opened = new_table(0), np.zeros(_FEW, np.bool_)
    for segment in range(len(offsets) - 1):
        start, stop = offsets[segment], offsets[segment + 1]
        own, own_weights, opened = keys[start:stop], weights[start:stop], none_opened
        table = _count_few(own, own_weights, hashed) if len(own) >= _HASHED_FROM else no_table
        passed, taken = 0.0, 0
        if len(table) == 0 and len(own) >= COUNTED_FROM:
            buckets = np.empty(len(own), np.uint32)
            table = _count_many(own, own_weights, gap, exact, buckets)
            opened, own, own_weights = _tails(table, buckets, own, own_weights, gap)
        elif len(table) == 0:
            sort_segments(keys, weights, offsets[segment : segment + 2])
            _, end = write_sorted(own, own_weights, passed, end, out)
        for bucket in range(len(table)):
            if opened[bucket]:
                some = slice(taken, taken + table[bucket, ROWS])
                passed, end = write_sorted(own[some], own_weights[some], passed, end, out)
                taken = some.stop
                continue
            after = passed + _weight(table, bucket, weighted)
            if table[bucket, LOW] < table[bucket, HIGH]:
                out_keys[end], below[end], upto[end] = table[bucket, LOW], passed, passed + unit
                passed, end = after - unit, end + 1
            if table[bucket, ROWS] > 0:
                out_keys[end], below[end], upto[end] = table[bucket, HIGH], passed, after
                end += 1
            passed = after
        out_offsets[segment + 1] = end
