"""Spreading raw values evenly over many buckets, by a map that never decreases.

The range of a sample is cut into equal cells, and a cell's buckets are those that the sample's
distribution gives it. A poor sample leaves some buckets too full, which costs only time.
"""

from typing import Any, NamedTuple

import numpy as np

from dask_strata.columns.types import HIGHEST, LOWEST, Keys
from dask_strata.sketches.cpu.jit import kernel
from dask_strata.sketches.cpu.raw import TILE, Raw, cut, length

_CELL_BITS, _FINE_BITS = 12, 16
_CELLS = 1 << _CELL_BITS
#: Zeros and missing values have so many buckets each, after the others, and take turns in them.
LANES = 8
MOST_BUCKETS = 2**16 - 2 * LANES
#: The sample is trusted only in steps of so many values.
_STEP = 16


class Spread(NamedTuple):
    """A value's place is its distance from `low`, scaled by two shifts. It starts with its cell."""

    low: int
    high: int
    down: int
    up: int
    #: For each cell, its first bucket in the lower half, and its number of buckets in the upper.
    cells: Any
    n_buckets: int


@kernel
def _own_width(raw: Raw, key: int) -> int:
    """A key as `_places` makes it. That of a float32 is of its own bits."""
    if not (raw.is_float and len(raw.narrow)):
        return key
    bits = np.int64(np.float32(np.int64(abs(key)).view(np.float64)).view(np.int32))
    return bits if key >= 0 else -bits  # type: ignore[return-value]


@kernel
def spread_of(raw: Raw, sample: Keys, n_buckets: int, tails: float) -> Spread:
    """The outermost steps of the sorted `sample` get `tails` times the buckets of the others."""
    steps = max(len(sample) // _STEP, 1)
    knots, shares = np.empty(steps + 3, np.int64), np.zeros(steps + 3)
    for i in range(steps + 1):
        knots[i + 1] = _own_width(raw, sample[i * (len(sample) - 1) // steps])
    lowest, highest = (-(2**31), 2**31 - 1) if len(raw.narrow) else (LOWEST, HIGHEST)
    margin = (knots[steps] >> 3) - (knots[min(2, steps)] >> 3) + 1
    low = knots[0] = max(knots[1], lowest + margin) - margin
    high = knots[-1] = min(knots[-2], highest - margin) + margin
    down, up, span = 0, 0, np.uint64(high - low)
    while span >> np.uint64(down) >= 1 << (_CELL_BITS + _FINE_BITS):
        down += 1
    while (span >> np.uint64(down)) << np.uint64(up + 1) < 1 << (_CELL_BITS + _FINE_BITS):
        up += 1
    places = np.empty(len(knots))
    for i in range(len(knots)):
        places[i] = float(np.uint64(knots[i] - low) >> np.uint64(down)) * 2.0 ** (up - _FINE_BITS)
    for i in range(steps + 2):
        from_end = min(i, steps + 1 - i)
        shares[i + 1] = shares[i] + (max(tails / from_end**2, 1.0) if from_end else 1.0)
    cells, scale = np.empty(_CELLS + 2, np.uint32), (n_buckets - 1) / shares[-1]
    cell, first = 0, 0
    for i in range(steps + 2):
        slope = (shares[i + 1] - shares[i]) / max(places[i + 1] - places[i], 1e-9)
        while cell + 1 <= places[i + 1]:
            share = min(shares[i] + (cell + 1 - places[i]) * slope, shares[i + 1])
            after = int(share * scale)
            cells[cell], cell, first = first | (after - first) << 16, cell + 1, after
    cells[cell] = first | (n_buckets - first) << 16
    cells[_CELLS], cells[_CELLS + 1] = n_buckets | LANES << 16, n_buckets + LANES | LANES << 16
    return Spread(low, high, down, up, cells, n_buckets)


@kernel
def _places(bits: Any, infinity: int, zero: int, spread: Spread, out: Any) -> None:
    """`infinity` has the bits of that value, or is 0 for whole numbers."""
    own = bits.dtype.type
    low, high, top = own(spread.low), own(spread.high), own(np.iinfo(bits.dtype).max)
    # Shifting the distance as an unsigned number keeps the bits under the mask.
    down, up, mask = (
        own(spread.down),
        np.uint32(spread.up),
        np.uint64(top) * np.uint64(2) + np.uint64(1),
    )
    is_float, limit = infinity != 0, own(infinity) if infinity else top
    for i in range(len(bits)):
        size = own(bits[i] & top)
        key = own(-size) if is_float & (bits[i] < 0) else bits[i]
        distance = np.uint64(own(own(min(max(key, low), high)) - low)) & mask
        place = np.uint32(
            np.uint32(distance >> np.uint64(down & own(bits.itemsize * 8 - 1)))
            << (up & np.uint32(31))
        )
        lane = np.uint32(
            np.uint32(np.uint32(i) & np.uint32(LANES - 1)) << np.uint32(_FINE_BITS - 3)
        )
        place = np.uint32(lane | np.uint32(_CELLS << _FINE_BITS)) if key == own(zero) else place
        out[i] = np.uint32(lane | np.uint32(_CELLS + 1 << _FINE_BITS)) if size > limit else place


@kernel
def count_buckets(raw: Raw, spread: Spread, buckets: Any, table: Any) -> None:
    """Write each value's bucket, and count it in `table`.

    A table of uint64 also notes a row of each bucket, in the upper half of its count.
    """
    places, cells, half = np.empty(TILE, np.uint32), spread.cells, np.uint32(16)
    for start in range(0, length(raw), TILE):
        tile, own = cut(raw, start, start + TILE), buckets[start : start + TILE]
        if len(tile.narrow):
            _places(tile.narrow, 0x7F800000 * raw.is_float, raw.zero, spread, places)
        else:
            _places(tile.wide, 0x7FF0000000000000 * raw.is_float, raw.zero, spread, places)
        for i in range(len(tile.nulls)):
            places[i] = np.uint32(_CELLS + 1 << _FINE_BITS) if tile.nulls[i] else places[i]
        # Two simple loops are quicker than one that does both.
        for i in range(len(own)):
            cell = cells[places[i] >> half]
            inside = np.uint32(np.uint32(places[i] & np.uint32(0xFFFF)) * np.uint32(cell >> half))
            own[i] = np.uint16(cell + (inside >> half))
        for i in range(len(own)):
            count = np.uint64(np.uint32(table[own[i]] + np.uint32(1)))
            table[own[i]] = count | np.uint64(start + i) << np.uint64(32)


@kernel
def rows_in(buckets: Any, wanted: Any, rows: Any) -> int:
    """Write the rows whose bucket is `wanted`, and return their number. One more needs room."""
    end, whole = np.uint64(0), len(buckets) // 8
    for eighth in range(whole):
        first, found = np.uint64(8 * eighth), False
        for i in range(8):
            found |= wanted[buckets[first + np.uint64(i)]]
        if found:
            for i in range(8):
                rows[end] = first + np.uint64(i)
                end += np.uint64(wanted[buckets[first + np.uint64(i)]])
    for i in range(8 * whole, len(buckets)):
        rows[end] = i
        end += np.uint64(wanted[buckets[i]])
    return np.int64(end)  # type: ignore[return-value]
