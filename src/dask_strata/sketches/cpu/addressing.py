"""Counting whole numbers of a narrow range by address, also where they are stored as floats.

A sample places a window, and is never trusted: a value outside it, or with a fraction, is a stray.
"""

from typing import Any

import numpy as np

from dask_strata.columns.ragged import Ints
from dask_strata.columns.types import HIGHEST, Keys
from dask_strata.sketches.cpu.jit import kernel
from dask_strata.sketches.cpu.raw import TILE, Raw, cut, key_of_float, keys_at, length

_WIDEST = 2**17
#: The lowest value and the number of values, and the log of how many counters each one has.
Window = tuple[int, int, int]


@kernel
def window_of(raw: Raw, keys: Keys, n_rows: int) -> Window:
    """A window for the sorted sample `keys`, of size 0 if they do not suit one."""
    numbers = np.zeros(max(len(keys), 1))
    for i in range(len(keys)):
        magnitude = np.int64(abs(keys[i]) & HIGHEST).view(np.float64)
        numbers[i] = (magnitude if keys[i] >= 0 else -magnitude) if raw.is_float else keys[i]
        if numbers[i] != np.floor(numbers[i]):
            return 0, 0, 0
    most = min(_WIDEST, 2 * n_rows)
    spare = len(keys) // 32 * (numbers[-1] - numbers[0] >= most / 2)
    low, high = numbers[spare], numbers[len(numbers) - 1 - spare]
    limit = 2.0**30 if len(raw.narrow) else 2.0**52
    if not (high - low < most / 2 and -limit < low and high < limit):
        return 0, 0, 0
    span = int(high - low)
    size = min(16 * span + 256, most)
    # Equal neighbours would wait for each other's counter.
    return int(low) - (size - span) // 4, size, 2 if span < 64 and n_rows >= 2**14 else 0


@kernel
def _whole_addresses(values: Any, low: int, size: int, out: Any) -> None:
    own = values.dtype.type
    for i in range(len(values)):
        step = own(values[i] - own(low))
        out[i] = np.uint32(step) if (step >= 0) & (step < own(size)) else np.uint32(size)


@kernel
def _float_addresses(values: Any, low: int, size: int, out: Any) -> None:
    first, top = float(low), float(size)
    for i in range(len(values)):
        value = np.float64(values[i])
        step = value - first
        address = np.int32(step if (step >= 0) & (step < top) else top)
        stray = top + 1 if value != value else top
        out[i] = address if address + first == value else np.int32(stray)


@kernel
def count_by_address(raw: Raw, window: Window, counts: Any, strays: Keys) -> int:
    """Add to `counts`, whose last two addresses are for strays and for missing values.

    Writes the keys of the strays. Returns their number, or -1 if they do not fit.
    """
    low, size, lanes = window
    addresses, rows, end = np.empty(TILE, np.uint32), np.empty(TILE + 1, np.uint32), 0
    shift, mask, stray = np.uint32(lanes), np.uint32((1 << lanes) - 1), np.uint32(size)
    for start in range(0, length(raw), TILE):
        tile = cut(raw, start, start + TILE)
        own = addresses[: length(tile)]
        if raw.is_float and len(tile.narrow):
            _float_addresses(tile.narrow.view(np.float32), low, size, own)
        elif raw.is_float:
            _float_addresses(tile.wide.view(np.float64), low, size, own)
        elif len(tile.narrow):
            _whole_addresses(tile.narrow, low, size, own)
        else:
            _whole_addresses(tile.wide, low, size, own)
        for i in range(len(tile.nulls)):
            own[i] = np.uint32(size + 1) if tile.nulls[i] else own[i]
        differ, any_stray = np.uint32(0), False
        for i in range(len(own)):
            differ = np.uint32(differ | (own[i] ^ own[0]))
            any_stray |= own[i] == stray
        if any_stray:
            found = np.uint64(0)
            for i in range(len(own)):
                rows[found] = i
                found += np.uint64(own[i] == stray)
            if end + np.int64(found) > len(strays):
                return -1
            keys_at(tile, rows[:found], strays[end:])
            end += np.int64(found)  # type: ignore[assignment]
        if not differ:
            counts[own[0] << shift] += len(own)
            continue
        for i in range(len(own) * (lanes > 0)):
            own[i] = np.uint32(own[i] << shift) | np.uint32(np.uint32(i) & mask)
        for i in range(len(own)):
            counts[own[i]] += np.uint32(1)
    return end


@kernel
def new_counts(window: Window) -> Any:
    return np.zeros((window[1] + 2) << window[2], np.uint32)


@kernel
def counted_keys(raw: Raw, window: Window, counts: Any) -> tuple[Keys, Ints, int]:
    """The keys that the window holds, how often it holds each, and the missing values."""
    low, size, lanes = window
    keys, rows, end = np.empty(size + 2, np.int64), np.empty(size + 2, np.int64), 0
    for address in range(size + 2):
        total = 0
        for lane in range(1 << lanes):
            total += counts[(address << lanes) + lane]
        keys[end], rows[end] = low + address, total
        end += (total > 0) & (address < size)
    for i in range(end * raw.is_float):
        keys[i] = key_of_float(float(keys[i]))
    return keys[:end], rows[:end], rows[end]
