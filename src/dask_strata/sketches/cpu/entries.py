"""Kernels that merge, prune and query the entries of summaries."""

import numpy as np

from dask_strata.columns.ragged import Floats, Ints
from dask_strata.columns.types import Keys
from dask_strata.sketches.cpu.jit import kernel
from dask_strata.sketches.summary import NEGLIGIBLE, TAIL

#: How many values may be set aside as heavy: enough for the usual number of bins.
HEAVY_VALUES = 256


@kernel
def light_weight(on: Floats, total: float) -> float:
    """`total` less the weight of the heavy values, from the weight known to sit `on` each.

    Gaps are measured against this, so that a column of mostly zeros keeps enough entries to bin
    the rest.
    """
    light = total
    for _ in range(8):
        heavy, weight = 0, 0.0
        for each in on:
            if each * HEAVY_VALUES >= light:
                heavy += 1
                weight += each
        rest = max(total - weight, total * 1e-6)
        if heavy > HEAVY_VALUES or rest > 0.98 * light:
            break
        light = rest
    return light


@kernel
def prune(
    keys: Keys, below: Floats, upto: Floats, offsets: Ints, gap: float, exact: int, most: int
) -> None:
    """Drop entries in place while no gap grows past its share. First and last entries stay."""
    end = start = 0
    # Towards the top, a gap also shortens the tail that it is measured against.
    rising, falling = TAIL * gap, TAIL * gap / (1 + TAIL * gap)
    for segment in range(len(offsets) - 1):
        first, stop = end, offsets[segment + 1]
        allowed, total, excess = -np.inf, 0.0, 0.0
        if stop - start > exact:
            on, total = np.empty(stop - start), upto[stop - 1]
            for i in range(start, stop):
                on[i - start] = upto[i] - below[i]
            allowed, excess = gap * light_weight(on, total), NEGLIGIBLE * total
            # Sketches were once stored with wider gaps in their tails. Nothing could ever be
            # dropped beside such a gap, unless the others may exceed the rule by as much.
            for i in range(start, stop - 1):
                beyond = min(upto[i], total - below[i + 1])
                excess = max(excess, below[i + 1] - upto[i] - rising * beyond)
        for _ in range(2):
            end, reach, lessened = first, -np.inf, excess / (1 + rising)
            for i in range(start, stop):
                keep = i == start or i == stop - 1 or below[i + 1] > reach
                keys[end], below[end], upto[end] = keys[i], below[i], upto[i]
                tail = min(rising * upto[i] + excess, falling * (total - upto[i]) + lessened)
                reach = upto[i] + min(allowed, tail) if keep else reach
                end += keep
            if end - first <= most:
                break
            start, stop, allowed = first, end, gap * total
        start, offsets[segment + 1] = offsets[segment + 1], end


@kernel
def merge(
    a_offsets: Ints, a_keys: Keys, a_below: Floats, a_upto: Floats,
    b_offsets: Ints, b_keys: Keys, b_below: Floats, b_upto: Floats,
    offsets: Ints, keys: Keys, below: Floats, upto: Floats,
) -> None:  # fmt: skip
    """Unite two summaries, segment by segment. Every gap is at most one of each, added."""
    end = 0
    for segment in range(len(offsets) - 1):
        a, a_stop = a_offsets[segment], a_offsets[segment + 1]
        b, b_stop = b_offsets[segment], b_offsets[segment + 1]
        a_passed = b_passed = 0.0
        while a < a_stop and b < b_stop:
            take_a, take_b = a_keys[a] <= b_keys[b], b_keys[b] <= a_keys[a]
            a_passed = max(a_passed, a_upto[a] * take_a)
            b_passed = max(b_passed, b_upto[b] * take_b)
            keys[end] = min(a_keys[a], b_keys[b])
            below[end], upto[end] = a_below[a] + b_below[b], a_passed + b_passed
            a, b, end = a + take_a, b + take_b, end + 1
        for i in range(a, a_stop):
            keys[end], below[end] = a_keys[i], a_below[i] + b_passed
            upto[end], end = a_upto[i] + b_passed, end + 1
        for i in range(b, b_stop):
            keys[end], below[end] = b_keys[i], b_below[i] + a_passed
            upto[end], end = b_upto[i] + a_passed, end + 1
        offsets[segment + 1] = end


@kernel
def query(
    offsets: Ints, keys: Keys, below: Floats, upto: Floats, ranks: Floats, found: Keys,
    missed: Floats,
) -> None:  # fmt: skip
    """For each rank, take the first entry whose gap's middle reaches it."""
    for segment in range(len(offsets) - 1):
        for target in range(ranks.shape[1] * (offsets[segment] < offsets[segment + 1])):
            rank, i, last = ranks[segment, target], offsets[segment], offsets[segment + 1] - 1
            while i < last:
                middle = (i + last) >> 1
                short = upto[middle] + (below[middle + 1] - upto[middle]) / 2 < rank
                i, last = (middle + 1, last) if short else (i, middle)
            found[segment, target] = keys[i]
            rank = min(rank, upto[offsets[segment + 1] - 1])
            missed[segment, target] = max(below[i] - rank, rank - upto[i], 0.0)
