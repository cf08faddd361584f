"""Quickselect for many weighted ranks at once."""

import numpy as np

from dask_strata.columns.ragged import Floats
from dask_strata.columns.types import HIGHEST, Keys
from dask_strata.sketches.cpu.jit import kernel


@kernel
def _partition(keys: Keys, weights: Floats, pivot: int) -> tuple[int, float]:
    """Move the keys up to `pivot` to the front, with no branch. Returns their count and weight."""
    front = np.uint64(0)
    if len(weights) == 0:
        for i in range(len(keys)):
            key = keys[i]
            keys[i], keys[front] = keys[front], key
            front += np.uint64(key <= pivot)
        return np.int64(front), float(front)  # type: ignore[return-value]
    passed = 0.0
    for i in range(len(keys)):
        key, weight = keys[i], weights[i]
        keys[i], keys[front] = keys[front], key
        weights[i], weights[front] = weights[front], weight
        passed += weight * (key <= pivot)
        front += np.uint64(key <= pivot)
    return np.int64(front), passed  # type: ignore[return-value]


@kernel
def select(keys: Keys, weights: Floats, ranks: Floats, found: Keys) -> None:
    """Write the first key, in order, whose weight reaches each of the ascending `ranks`.

    Every step halves the range of the keys, so no input takes more than 64 levels.
    """
    pending = [(0, len(keys), 0, len(ranks), 0.0)]
    while pending:
        start, stop, first, last, passed = pending.pop()
        own = keys[start:stop]
        low, high = HIGHEST, -HIGHEST - 1
        for i in range(len(own)):
            low, high = min(low, own[i]), max(high, own[i])
        if low >= high:
            for target in range(first, last):
                found[target] = low
            continue
        size, weight = _partition(own, weights[start:stop], (low & high) + ((low ^ high) >> 1))
        middle = first
        while middle < last and ranks[middle] <= passed + weight:
            middle += 1
        if first < middle:
            pending.append((start, start + size, first, middle, passed))
        if middle < last:
            pending.append((start + size, stop, middle, last, passed + weight))
