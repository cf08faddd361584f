"""Which times a bucket holds. That decides what nests in other buckets, and what a window has."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.tseries import offsets
from pandas.tseries.frequencies import to_offset

from dask_strata.columns import types
from dask_strata.columns.ragged import Ints
from dask_strata.errors import InvalidValueError
from dask_strata.sketches.groups.periods import (
    DAY,
    SOME_DAY,
    Period,
    in_zone,
    local_ticks,
    ticks_a_day,
    ticks_of,
    zone_of,
)

#: Seconds, over three years. Whether buckets nest must not depend on which of them have rows.
_TRIALS = 10**9 + np.arange(220) * 5 * 86_400
#: Zones have no rules outside the years 1 to 9999.
_PYTHONS_DAYS = -719_162, 2_932_896


def _unit(times: pa.Array) -> int:
    return types.step(f"duration[{times.type.unit}]")


def extents(period: Period, labels: pa.Array) -> tuple[Ints, Ints]:
    """The first and the last tick of each bucket. No label is missing."""
    ticks, unit = ticks_of(labels), _unit(labels)
    if period.step is not None:
        step = period.step.value // unit
        first = ticks - step * period.label_right + period.closed_right
        return first, np.minimum(first, types.HIGHEST - step + 1) + (step - 1)
    # A bucket of the calendar begins on a day's first tick, or just after it.
    zone, day = zone_of(labels), ticks_a_day(labels.type)
    shift = period.first_day(zone, unit)[1]
    reach = (SOME_DAY + 2 * to_offset(period.freq) - SOME_DAY).days + 7
    days = np.unique((local_ticks(labels) - shift) // day)
    most = types.HIGHEST // day - 2
    days = np.unique((days[:, None] + np.arange(-reach, reach + 1)).clip(-most, most))
    days = np.unique(days.clip(*_PYTHONS_DAYS)) if zone else days
    wall = pd.DatetimeIndex((days * day + shift).astype(f"M8[{labels.type.unit}]"))
    starts = np.unique(in_zone(wall, zone).asi8[:, None] + np.arange(2))
    found = ticks_of(period.labels(pa.array(starts, labels.type)))
    after = np.append(starts[1:] - 1, types.HIGHEST)
    return starts[found.searchsorted(ticks)], after[found.searchsorted(ticks, "right") - 1]


def check_nested(name: Hashable, fine: Period, coarse: Period, labels: pa.Array) -> None:
    """Refuse unless each `fine` bucket lies in one `coarse` one. `labels` are some of the first."""
    if fine.step is None:
        trials = pa.array(_TRIALS, pa.timestamp("s", labels.type.tz)).cast(labels.type)
        labels = pa.concat_arrays([labels, fine.labels(trials).unique()])
    freq = to_offset(coarse.freq)
    length = coarse.step or DAY * (freq.n if isinstance(freq, offsets.Day) else 1)
    first, last = (coarse.labels(pa.array(ends, labels.type)) for ends in extents(fine, labels))
    if (fine.step is not None and length % fine.step) or not first.equals(last):
        raise InvalidValueError(
            f"The buckets of {name!r}, of {fine.freq}, do not nest in those of {coarse.freq}: some "
            "would be cut. Choose buckets that hold them whole, with the same origin and closed "
            "side, or sketch the rows again."
        )


def window_starts(period: Period | None, times: pa.Array, window: Any) -> Ints:
    """For each of the distinct, ascending `times`, the first in the window that ends with it.

    Buckets of the calendar are counted on the local clock, so a week has seven days all year.
    """
    unit, length = _unit(times), _length(window)
    if period is None or period.step is not None:
        ticks, span = ticks_of(times), -(-length // unit) - 1
        return np.asarray(ticks.searchsorted(np.maximum(ticks, types.LOWEST + span) - span))
    wall = pd.DatetimeIndex((local_ticks(times) // (10**9 // unit)).view("M8[s]"))
    before = (wall - window).as_unit("s").asi8 if not length else wall.asi8 - length // 10**9
    # Where the clocks skip midnight, a day's label is an hour late.
    return np.asarray(wall.asi8.searchsorted(before + 43_200))


def checked_window(name: Hashable, period: Period | None, given: Any) -> Any:
    """`given` as an offset of pandas, if it is a whole number of buckets."""
    try:
        window = to_offset(given)
        length = _length(window)
    except (TypeError, ValueError, OverflowError):
        window = None
    if window is None or window.n < 1 or length > types.HIGHEST:
        raise InvalidValueError(
            f"window must be a length of up to 292 years, such as '24h' or '7D', not {given!r}."
        )
    if period is None:
        is_whole, hint = length > 0, "Give a fixed length, such as '30D', or roll it up first."
    else:
        freq = to_offset(period.freq)
        is_whole = length > 0 and not length % _length(freq) if _length(freq) else False
        is_whole |= window.base == freq.base and not window.n % freq.n
        hint = f"Give a whole number of them, such as {(3 * freq).freqstr!r}."
    if not is_whole:
        buckets = f"buckets of {period.freq}" if period else "times"
        raise InvalidValueError(
            f"A window of {given!r} does not suit {name!r}, which has {buckets}. {hint}"
        )
    return window


def _length(offset: Any) -> int:
    """In nanoseconds on the local clock, or 0 if that varies."""
    if isinstance(offset, offsets.Day | offsets.Week):
        return int((DAY * (offset.n * (7 if isinstance(offset, offsets.Week) else 1))).value)
    return int(offset.nanos) if isinstance(offset, offsets.Tick) else 0
