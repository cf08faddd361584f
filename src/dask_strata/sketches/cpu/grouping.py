"""Kernels that number rows by group, and move values into the segments of their groups."""

from typing import Any

import numpy as np

from dask_strata.columns.ragged import Flags, Floats, Ints
from dask_strata.columns.types import Keys
from dask_strata.sketches.cpu.jit import kernel
from dask_strata.sketches.cpu.raw import GOLDEN

_MIX = np.uint64(0xD6E8FEB86659FD93)


@kernel
def count_codes(codes: Any, table: Any, used: Any, rows: Ints, example: Any) -> int:
    """Write the codes that are in use, their rows, and one of those rows. Returns their number.

    `table` has a zero for each code, and the others need room for one more than are in use.
    """
    for i in range(len(codes)):
        count = np.uint64(np.uint32(table[codes[i]] + np.uint64(1)))
        table[codes[i]] = count | np.uint64(i) << np.uint64(32)
    end = np.uint64(0)
    for code in range(len(table)):
        used[end], rows[end], example[end] = (
            code,
            np.uint32(table[code]),
            table[code] >> np.uint64(32),
        )
        end += np.uint64(table[code] != 0)
    return np.int64(end)  # type: ignore[return-value]


@kernel
def order_by_range(hashes: Any, kept: Flags, bounds: Ints, order: Ints) -> None:
    """Sort groups by the range of their hash, with those that are not `kept` last.

    `bounds` has a zero for each range and two more, and gets where each range ends after the first.
    """
    n_ranges = np.uint64(len(bounds) - 2)
    for i in range(len(hashes)):
        own = (hashes[i] >> np.uint64(32)) * n_ranges >> np.uint64(32)
        hashes[i] = own if kept[i] else n_ranges
        bounds[hashes[i] + np.uint64(1)] += 1
    for i in range(1, len(bounds)):
        bounds[i] += bounds[i - 1]
    cursors = bounds.astype(np.uint64)
    for i in range(len(hashes)):
        order[cursors[hashes[i]]] = i
        cursors[hashes[i]] += np.uint64(1)


@kernel
def number_codes(used: Any, order: Ints, new: Any) -> None:
    """Write the place of each used code in `order`, which if it is empty is their own."""
    for i in range(len(used)):
        new[used[np.uint64(order[i] if len(order) else i)]] = i


@kernel
def recode(codes: Any, new: Any) -> None:
    for i in range(len(codes)):
        codes[i] = new[codes[i]]


@kernel
def mix(hashes: Any, words: Any) -> None:
    """Stir one more word into each hash."""
    for i in range(len(hashes)):
        word = hashes[i] * GOLDEN + words[i]
        word = (word ^ word >> np.uint64(32)) * _MIX
        hashes[i] = (word ^ word >> np.uint64(32)) * _MIX


@kernel
def hash_texts(data: Any, offsets: Ints, words: Any) -> None:
    for i in range(len(words)):
        word = np.uint64(0)
        for byte in data[offsets[i] : offsets[i + 1]]:
            word = (word + byte + np.uint64(1)) * GOLDEN
        words[i] = word


@kernel
def count_flags(flags: Flags, groups: Any, counts: Ints) -> None:
    """Count the flagged values of whole columns, for columns by groups."""
    for column in range(len(counts) * (len(flags) > 0)):
        own, count = flags[column * len(groups) :], counts[column]
        for i in range(len(groups)):
            if own[i]:
                count[groups[i]] += 1


@kernel
def deal_columns(keys: Keys, left_out: Flags, groups: Any, cursors: Any, out: Keys) -> None:
    """Write whole columns by group. `cursors` has a row a column, with each group's first place."""
    for column in range(len(cursors)):
        start, cursor = column * len(groups), cursors[column]
        own, flags = keys[start:], left_out[start:]
        for i in range(len(groups)):
            if not (len(flags) and flags[i]):
                out[cursor[groups[i]]] = own[i]
                cursor[groups[i]] += np.uint64(1)


@kernel
def deal(
    keys: Keys, nulls: Flags, weights: Floats, rows: Ints, offsets: Ints, groups: Any,
    skip: bool, zero: int, add_zeros: bool, sizes: Ints, out: Keys, out_weights: Floats,
) -> None:  # fmt: skip
    """Write by group the values that have weight, and are neither null nor, if `skip`, zero.

    `nulls` may be empty, and so may `weights` and `groups`' `rows`, which only a sparse block has.
    With `add_zeros`, a group's unstored rows become one zero of their weight. `sizes` gets, for
    columns by groups, the values that were written, that count, and that are null.
    """
    n_groups, end = sizes.shape[2], 0
    members, weighing = np.zeros(n_groups, np.int64), np.zeros(n_groups, np.int64)
    total, stored_in = np.zeros(n_groups), np.full(len(groups) * add_zeros, -1, np.int64)
    for row in range(len(stored_in)):
        weight = weights[row] if len(weights) else 1.0
        members[groups[row]] += 1
        weighing[groups[row]] += weight > 0
        total[groups[row]] += weight
    cursor, left, unstored = np.empty(n_groups, np.int64), weighing.copy(), total.copy()
    for column in range(len(offsets) - 1):
        start, stop = offsets[column], offsets[column + 1]
        written, counted, missing = sizes[0, column], sizes[1, column], sizes[2, column]
        for group in range(n_groups * add_zeros):
            left[group], unstored[group] = weighing[group], total[group]
        for i in range(start, stop):
            row = rows[i] if len(rows) else i - start
            group, weight = groups[row], weights[row] if len(weights) else 1.0
            null = len(nulls) > 0 and nulls[i]
            counts = (not null) & (not (skip & (keys[i] == zero)))
            missing[group] += null
            counted[group] += counts
            written[group] += counts & (weight > 0)
            if add_zeros:
                left[group] -= weight > 0
                unstored[group] -= weight
                stored_in[row] = column
        cancelled = False
        for group in range(n_groups * (add_zeros and len(weights) > 0)):
            cancelled |= (left[group] > 0) & (unstored[group] < total[group] / 2)
        if cancelled:
            # The subtraction has lost the digits that matter.
            unstored[:] = 0
            for row in range(len(weights)):
                unstored[groups[row]] += weights[row] if stored_in[row] != column else 0.0
        for group in range(n_groups):
            cursor[group], end = end, end + written[group]
            if add_zeros:
                counted[group] = members[group] - missing[group]
                if left[group] > 0:
                    out[end], out_weights[end], end = zero, unstored[group], end + 1
                    written[group] += 1
        for i in range(start, stop):
            row = rows[i] if len(rows) else i - start
            group, weight = groups[row], weights[row] if len(weights) else 1.0
            null = len(nulls) > 0 and nulls[i]
            if not (null or (skip and keys[i] == zero)) and weight > 0:
                out[cursor[group]] = keys[i]
                if len(out_weights):
                    out_weights[cursor[group]] = weight
                cursor[group] += 1


@kernel
def add_lengths(offsets: Ints, positions: Ints, lengths: Ints) -> None:
    for run in range(len(positions)):
        if positions[run] >= 0:
            lengths[positions[run]] += offsets[run + 1] - offsets[run]


@kernel
def copy_runs(items: Ints, offsets: Ints, positions: Ints, cursors: Ints, out: Ints) -> None:
    """Append each run of 8-byte `items` at the cursor of its position, unless that is -1."""
    for run in range(len(positions)):
        if positions[run] >= 0:
            start, at = np.uint64(offsets[run]), np.uint64(cursors[positions[run]])
            length = np.uint64(offsets[run + 1]) - start
            if length > 3:
                for i in range(length):
                    out[at + i] = items[start + i]
            elif length:
                # The length of a short run cannot be foreseen, and this needs no branch on it.
                half, last = length >> np.uint64(1), length - np.uint64(1)
                out[at], out[at + half] = items[start], items[start + half]
                out[at + last] = items[start + last]
            cursors[positions[run]] = at + length
