"""Kernels that turn a block's values into keys, and leave out those that do not count."""

from typing import Any

import numpy as np

from dask_strata.columns.ragged import Flags, Floats, Ints
from dask_strata.columns.types import HIGHEST, Keys
from dask_strata.sketches.cpu.jit import kernel


@kernel
def float_keys(values: Any, keys: Keys) -> bool:
    """Write `types.keys_of(values)` in one pass. Returns whether any is NaN."""
    any_nan = False
    for i in range(len(values)):
        value = np.float64(values[i])
        bits = np.float64(value).view(np.int64)
        keys[i] = -(bits & HIGHEST) if bits < 0 else bits
        any_nan |= bool(value != value)
    return any_nan


@kernel
def keep_present(
    keys: Keys, nulls: Flags, weights: Floats, offsets: Ints, skip: bool, skipped_key: int,
    kept_keys: Keys, kept_weights: Floats, sizes: Ints,
) -> None:  # fmt: skip
    """Copy the values that have weight and are neither null nor, if `skip`, the skipped key.

    `nulls` and `weights` may be empty. `sizes` gets each column's kept, counted and null values.
    """
    has_nulls, weighted = len(nulls) > 0, len(weights) > 0
    end = 0
    for column in range(len(offsets) - 1):
        start, counted, missing = end, 0, 0
        for i in range(offsets[column], offsets[column + 1]):
            null = has_nulls and nulls[i]
            keep = (not null) & (not (skip & (keys[i] == skipped_key)))
            missing += null
            counted += keep
            kept_keys[end] = keys[i]
            if weighted:
                kept_weights[end] = weights[i]
                keep &= weights[i] > 0
            end += keep
        sizes[0, column], sizes[1, column], sizes[2, column] = end - start, counted, missing


@kernel
def weigh_unstored(rows: Ints, offsets: Ints, weights: Floats, count: Ints, weight: Floats) -> None:
    """For each sparse column, the number and the weight of its unstored rows that have weight."""
    total, positive = 0.0, 0
    for row in range(len(weights)):
        total += weights[row]
        positive += weights[row] > 0
    stored_in = np.full(len(weights), -1, np.int64)
    for column in range(len(offsets) - 1):
        count[column], stored = positive, 0.0
        for i in range(offsets[column], offsets[column + 1]):
            stored_in[rows[i]] = column
            stored += weights[rows[i]]
            count[column] -= weights[rows[i]] > 0
        weight[column] = total - stored
        if stored > total / 2:
            # The subtraction would lose the digits that matter.
            weight[column] = 0.0
            for row in range(len(weights)):
                weight[column] += weights[row] if stored_in[row] != column else 0.0
