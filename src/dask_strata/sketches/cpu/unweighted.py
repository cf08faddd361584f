"""Counting raw values that have no weights, each segment in the quickest way that suits it.

Values that repeat are counted by `repeats`. Others are spread over buckets so fine that any one
value of a bucket can stand for it, and only the fullest buckets and the tails are sorted. What
suits neither goes to `counting`, which serves all values.
"""

from typing import Any

import numpy as np

from dask_strata.columns.ragged import Floats, Ints
from dask_strata.columns.types import Keys
from dask_strata.sketches.cpu import spreading
from dask_strata.sketches.cpu.counting import COUNTED_FROM, count_segments, write_sorted
from dask_strata.sketches.cpu.jit import kernel
from dask_strata.sketches.cpu.raw import Raw, cut, keys_at, length, present, sample
from dask_strata.sketches.cpu.repeats import LONGEST, Entries, count_repeats
from dask_strata.sketches.cpu.sorting import sort_segments
from dask_strata.sketches.cpu.spreading import LANES
from dask_strata.sketches.summary import TAIL


@kernel
def _opened(table: Any, total: int, gap: float) -> tuple[Any, int, int]:
    """The buckets that are too full to stand as one value, their values, and all filled buckets.

    A gap spans two neighbours, so each has half of it, and in the tails a little less.
    """
    opened, half, tail = (
        np.zeros(len(table), np.bool_),
        gap * total / 2,
        (1 + TAIL * gap) ** 0.5 - 1,
    )
    passed, size, filled = 0, 0, 0
    for bucket in range(len(table) - 2 * LANES):
        rows: Any = np.int64(table[bucket, 0])
        opened[bucket] = rows - 1 > min(half, tail * min(passed, total - passed - rows))
        passed, size, filled = passed + rows, size + rows * opened[bucket], filled + (rows > 0)
    return opened, size, filled


@kernel
def _by_spreading(raw: Raw, skip: bool, gap: float, exact: int, out: Entries) -> tuple[int, int]:
    """Returns the number of entries and the missing values, or -1 for unsuitable values."""
    keys, n_rows, distinct = sample(raw, 1024, False), length(raw), 1
    for i in range(1, len(keys)):
        distinct += keys[i] != keys[i - 1]
    n_buckets = int(min(8 / gap, n_rows * len(keys) / 2048))
    if len(keys) < 32 or 2 * distinct < len(keys) or not 16 <= n_buckets <= spreading.MOST_BUCKETS:
        return -1, 0
    buckets, noted = np.empty(n_rows, np.uint16), np.zeros(n_buckets + 2 * LANES, np.uint64)
    spreading.count_buckets(raw, spreading.spread_of(raw, keys, n_buckets, 8.0), buckets, noted)
    table = noted.view(np.uint32).reshape(-1, 2)
    zeros, missing = 0, 0
    for lane in range(LANES):
        zeros, missing = zeros + table[n_buckets + lane, 0], missing + table[-1 - lane, 0]
    total = n_rows - zeros - missing
    opened, size, filled = _opened(table, total, gap)
    if filled <= exact or 2 * size > total:
        return -1, 0
    rows, sorted_keys, no_weights = (
        np.empty(size + 1, np.uint32),
        np.empty(size, np.int64),
        np.empty(0),
    )
    keys_at(raw, rows[: spreading.rows_in(buckets, opened, rows)], sorted_keys)
    sort_segments(sorted_keys, no_weights, np.array([0, size]))

    # An entry that `prune` would drop gives way to the next, and only the others' keys are read.
    (_, below, upto), examples = out, np.zeros(n_buckets + size, np.uint32)
    exact_at, rising, falling = (
        np.zeros(n_buckets + size, np.bool_),
        TAIL * gap,
        TAIL * gap / (1 + TAIL * gap),
    )
    end: Any = np.int64(0)
    passed, taken, reach, next_reach = 0.0, 0, -1.0, -1.0
    for bucket in range(n_buckets):
        count: Any = np.int64(table[bucket, 0])
        if opened[bucket]:
            first, some, taken = end, sorted_keys[taken : taken + count], taken + count
            passed, end = write_sorted(some, no_weights, passed, end, out)
            for i in range(first, end):
                exact_at[i] = True
            reach = next_reach = -1.0
        elif count:
            replaces = passed + count - 1 <= reach
            end -= replaces
            reach = reach if replaces else next_reach
            examples[end], below[end], upto[end] = table[bucket, 1], passed + count - 1, passed + 1
            next_reach = (
                passed + 1 + min(gap * total, rising * (passed + 1), falling * (total - passed - 1))
            )
            end, passed = end + 1, passed + count
    found = np.empty(end, np.int64)
    keys_at(raw, examples[:end], found)
    for i in range(end):
        out[0][i] = out[0][i] if exact_at[i] else found[i]
    return (end if skip or not zeros else _with_zeros(out, end, raw.zero, zeros)), missing


@kernel
def _with_zeros(out: Entries, end: int, zero: int, weight: int) -> int:
    """Merge in the entry of the zeros."""
    (keys, below, upto), at = out, end
    below[end] = upto[end - 1]
    while at and keys[at - 1] > zero:
        keys[at], below[at], upto[at] = keys[at - 1], below[at - 1] + weight, upto[at - 1] + weight
        at -= 1
    keys[at], upto[at] = zero, weight + (upto[at - 1] if at else 0.0)
    return end + 1


@kernel
def count_raw(
    whole: Raw, offsets: Ints, skip: bool, gap: float, exact: int, missing: Ints,
    out_offsets: Ints, keys: Keys, below: Floats, upto: Floats,
) -> None:  # fmt: skip
    """Write unpruned entries for each segment, without its zeros if `skip`, and count its nulls."""
    longest = 0
    for segment in range(len(missing)):
        longest = max(longest, offsets[segment + 1] - offsets[segment])
    own, no_weights = np.empty(longest, np.int64), np.empty(0)
    bounds, found = np.zeros(2, np.int64), np.zeros(2, np.int64)
    for segment in range(len(missing)):
        raw, end = cut(whole, offsets[segment], offsets[segment + 1]), out_offsets[segment]
        out = keys[end:], below[end:], upto[end:]
        size, missing[segment] = count_repeats(raw, skip, out)
        if size < 0 and COUNTED_FROM <= length(raw) <= LONGEST:
            size, missing[segment] = _by_spreading(raw, skip, gap, exact, out)
        if size < 0:
            bounds[1], missing[segment] = present(raw, skip, own)
            count_segments(own, no_weights, bounds, gap, exact, found, *out)
            size = found[1]
        out_offsets[segment + 1] = end + size
