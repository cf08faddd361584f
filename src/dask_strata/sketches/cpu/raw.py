"""Reading a segment's raw values in place, whichever of the four widths and kinds they have.

Kernels take the values' bits in one of two arrays, so that one compiled form serves all four.
Loops over a tile have no branch and stay in the values' own width, which lets them use vectors.
"""

from typing import Any, NamedTuple

import numpy as np

from dask_strata.columns.types import HIGHEST, Keys
from dask_strata.sketches.cpu.jit import frozen, kernel
from dask_strata.sketches.cpu.sorting import sort_segments

TILE = 1024
GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Raw(NamedTuple):
    """One of `narrow` and `wide` is empty, and `nulls` may be."""

    narrow: Any
    wide: Any
    nulls: Any
    is_float: bool
    #: The key of zero.
    zero: int


def raw_of(values: Any, nulls: Any, zero: int) -> Raw:
    bits = np.ascontiguousarray(values).view(f"i{values.itemsize}")
    narrow, wide = (bits, _NO_WIDE) if values.itemsize == 4 else (_NO_NARROW, bits)
    flags = _NO_FLAGS if nulls is None else frozen(nulls)
    return Raw(frozen(narrow), frozen(wide), flags, values.dtype.kind == "f", zero)


_NO_NARROW, _NO_WIDE, _NO_FLAGS = (frozen(np.empty(0, dtype)) for dtype in ("i4", "i8", bool))


@kernel
def cut(raw: Raw, start: int, stop: int) -> Raw:
    narrow, wide, nulls = raw.narrow[start:stop], raw.wide[start:stop], raw.nulls[start:stop]
    return Raw(narrow, wide, nulls, raw.is_float, raw.zero)


@kernel
def length(raw: Raw) -> int:
    return len(raw.narrow) + len(raw.wide)


@kernel
def key_of_float(value: float) -> int:
    bits = np.float64(value).view(np.int64)
    return -(bits & HIGHEST) if bits < 0 else bits  # type: ignore[return-value]


@kernel
def keys_at(raw: Raw, rows: Any, out: Keys) -> None:
    if len(raw.narrow) and raw.is_float:
        for i in range(len(rows)):
            out[i] = key_of_float(np.float64(np.int32(raw.narrow[rows[i]]).view(np.float32)))
    elif len(raw.narrow):
        for i in range(len(rows)):
            out[i] = raw.narrow[rows[i]]
    else:
        for i in range(len(rows)):
            bits = raw.wide[rows[i]]
            out[i] = -(bits & HIGHEST) if raw.is_float & (bits < 0) else bits


@kernel
def is_missing(raw: Raw, key: int) -> bool:
    """Whether a key is that of a NaN."""
    return raw.is_float & (abs(key) > 0x7FF0000000000000)


@kernel
def sample(raw: Raw, size: int, with_zeros: bool) -> Keys:
    """The sorted keys of up to `size` values from all over the segment. None is missing."""
    rows, keys, n_rows, end = np.empty(size, np.uint32), np.empty(size, np.int64), length(raw), 0
    for i in range(size):
        rows[i] = float((np.uint64(i) * GOLDEN) >> np.uint64(12)) * 2.0**-52 * n_rows
    keys_at(raw, rows, keys)
    for i in range(size):
        null = len(raw.nulls) > 0 and raw.nulls[rows[i]]
        keys[end] = key = keys[i]
        end += not (null | is_missing(raw, key) | ((key == raw.zero) & (not with_zeros)))
    sort_segments(keys, np.empty(0), np.array([0, end]))
    return keys[:end]


@kernel
def present(raw: Raw, skip_zeros: bool, out: Keys) -> tuple[int, int]:
    """Write the keys that count. Returns their number, and that of the missing ones."""
    room = min(TILE, length(raw))
    rows, keys, end, missing = np.arange(room).astype(np.uint32), np.empty(room, np.int64), 0, 0
    for start in range(0, length(raw), TILE):
        tile = cut(raw, start, start + TILE)
        keys_at(tile, rows[: length(tile)], keys)
        for i in range(length(tile)):
            null = (len(tile.nulls) > 0 and tile.nulls[i]) | is_missing(raw, keys[i])
            out[end] = keys[i]
            end += not (null | (skip_zeros & (keys[i] == raw.zero)))
            missing += null
    return end, missing
