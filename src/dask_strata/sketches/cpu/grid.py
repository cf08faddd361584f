"""A map from keys to buckets that never decreases, and fills them about evenly.

The range of a sample is cut into equal cells, and each cell gets buckets in proportion to its share
of the sample. A poor sample costs time later, and never correctness.
"""

from typing import Any

import numpy as np

from dask_strata.columns.types import HIGHEST, LOWEST, Keys
from dask_strata.sketches.cpu.jit import kernel

CELLS = 512
#: Buckets that a cell has even where the sample has nothing, as a share of those that follow it.
_SPARE = 0.4
_FINE_BITS = 16
_FINE = 1 << _FINE_BITS
#: The origin, the size of the dead zone, the scale and the shift.
Axis = tuple[int, int, float, float]


@kernel
def place(keys: Keys, axis: Axis, places: Any) -> None:
    """Each key's place along the cells, in fixed point.

    Half of all floats lie close to zero, so a dead zone around the origin is cut out. The origin
    itself is often a heavy value, and gets a cell of its own.
    """
    origin, dead, scale, shift = axis
    low = 0 if origin > 0 else LOWEST
    high = -1 if origin < 0 else HIGHEST
    for i in range(len(keys)):
        distance = min(max(keys[i], low), high) - origin
        at = float(distance - min(max(distance, -dead), dead)) * scale + shift
        at += 1.5 * _FINE if distance > 0 else 0.0
        at -= 1.5 * _FINE if distance < 0 else 0.0
        places[i] = np.int32(min(max(at, 0.0), CELLS * _FINE - 1.0))


@kernel
def axis_of(sample: Keys) -> Axis:
    low, high, nearest, dead = HIGHEST, LOWEST, HIGHEST, HIGHEST
    for key in sample:
        low, high = min(low, key), max(high, key)
        # The second nearest to zero, because a cut often stands right beside it.
        size = abs(max(key, -HIGHEST)) if key != 0 else HIGHEST
        nearest, dead = min(nearest, size), min(dead, max(nearest, size))
    origin = min(max(0, low), high)
    dead = dead if origin == 0 and dead != HIGHEST else 0
    left = max(-float(low - origin) - dead, 0.0)
    right = max(float(high - origin) - dead, 0.0)
    # The sample stops short of the data's ends, on the outside and towards zero.
    margin = (left + right) / 16 + 1.0
    dead = max(dead - int(margin), 0)
    left += margin * (2 if low < origin else 1)
    right += margin * (2 if high > origin else 1)
    scale = (CELLS - 4) * _FINE / (left + right)
    return origin, dead, scale, left * scale + 2 * _FINE


@kernel
def locate(sample: Keys, about: int, keys: Keys, buckets: Any) -> int:
    """Write each key's bucket as uint32, and return the number of buckets.

    `about` of them follow the sample. The same sample always gives the same map.
    """
    axis = axis_of(sample)
    origin, places = axis[0], np.empty(len(sample), np.uint32)
    place(sample, axis, places)
    first = np.zeros(CELLS + 1, np.int64)
    spread = 1
    for i in range(len(sample)):
        first[(places[i] >> _FINE_BITS) + 1] += sample[i] != origin
        spread += sample[i] != origin
    spare = 1 + int(about * _SPARE / CELLS)
    for cell in range(CELLS):
        first[cell + 1] = first[cell] + spare + first[cell + 1] * about // spread

    place(keys, axis, buckets)
    for i in range(len(keys)):
        cell, inside = buckets[i] >> np.uint32(_FINE_BITS), np.int64(buckets[i]) & (_FINE - 1)
        start = first[cell]
        buckets[i] = start + (inside * (first[cell + np.uint32(1)] - start) >> _FINE_BITS)
    return int(first[CELLS])
