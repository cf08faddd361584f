"""A value's level from 0 to 1, linear between knots, on the host. `cuda/values.cu` does the same.

Knots are ascending keys, and then the levels at which each starts and ends.
"""

from typing import Any

import numpy as np

from dask_strata.columns import types
from dask_strata.columns.blocks import Block
from dask_strata.columns.ragged import Ragged, offsets_of
from dask_strata.device import array_module, to_host

_LARGEST = float(np.finfo(np.float64).max)


def distance(high: Any, low: Any) -> Any:
    """`high - low` as float64. Whole numbers are subtracted first, and so lose no digits."""
    xp, difference = array_module(high), high - low
    return difference if low.dtype.kind == "f" else difference.view(xp.uint64).astype(xp.float64)


def interpolate(block: Block, knots: Ragged, slots: Any) -> Any:
    """`slots` has the number of knots below each value, or -1 if it is missing."""
    values = block.shaped(to_host(block.values))
    first, left, right, base, rise, width, on = _lines(knots, block.type)
    # Missing values, in slot -1, fall on the blank line that stands before each column's own.
    line = slots + block.spread(first + 1, np)
    finite = (
        np.clip(values.astype(np.float64), -_LARGEST, _LARGEST)
        if left.dtype.kind == "f"
        else values
    )
    levels = base[line] + distance(finite, left[line]) / width[line] * rise[line]
    return np.where(values == right[line], on[line], levels)


def _lines(knots: Ragged, type_: str) -> tuple[Any, ...]:
    """Each column's first line, and then for each line what `interpolate` needs."""
    keys, starts, ends = knots.arrays
    raw, filled = types.raw_of(keys, type_), knots.lengths > 0
    offsets = offsets_of(knots.lengths + 2)
    left, right = (np.zeros(offsets[-1], raw.dtype) for _ in range(2))
    base, on = (np.full(offsets[-1], np.nan) for _ in range(2))
    rise, width = np.zeros(offsets[-1]), np.ones(offsets[-1])
    # The line of each knot leads up to it. One more follows the last knot.
    own = np.arange(len(keys)) + np.repeat(2 * np.arange(len(knots)) + 1, knots.lengths)
    lowest, beyond = offsets[:-1][filled] + 1, offsets[1:][filled] - 1
    before = np.roll(raw, 1)
    with np.errstate(all="ignore"):
        apart = distance(raw, before)
    sloped = np.isfinite(apart) & (apart > 0)
    left[own], right[own] = np.where(sloped, before, 0), raw
    base[own] = np.where(np.isneginf(before), starts, np.roll(ends, 1))
    rise[own], width[own] = np.where(sloped, starts - base[own], 0), np.where(sloped, apart, 1)
    on[own] = (starts + ends) / 2
    base[beyond] = on[beyond] = on[beyond - 1] = 1
    base[lowest] = on[lowest] = rise[lowest] = left[lowest] = 0
    width[lowest] = 1
    return offsets[:-1], left, right, base, rise, width, on
