"""The time buckets of a `pandas.Grouper`, found for each partition on its own.

pandas counts buckets such as "7h" or "2W" from the data's first day. Those need that day as their
`start`, which then stays, so that all partitions and later rows share one set of buckets.
"""

from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.tseries import offsets
from pandas.tseries.frequencies import to_offset

from dask_strata.columns import types
from dask_strata.columns.blocks import arrow_block
from dask_strata.errors import InvalidValueError, listing

_HOUR, DAY = pd.Timedelta(hours=1), pd.Timedelta(days=1)
_FAR_DAYS, _LONGEST_HOP = 3650, 36_500
SOME_DAY = pd.Timestamp("2000-01-03").as_unit("s")
_UTC = ("+00:00", "Etc/UTC")


@dataclass(frozen=True)
class Period:
    freq: str
    #: Whether a bucket includes its right end, and whether it is named after that end.
    closed_right: bool
    label_right: bool
    #: "start_day" or "start" of the data, "epoch", or a time. `offset` shifts it, in nanoseconds.
    origin: str
    offset: int
    #: The data's earliest time, if the buckets depend on it.
    start: str | None = None

    @classmethod
    def of(cls, grouper: Any) -> Self:
        freq, origin, shift = grouper.freq, grouper.origin, pd.Timedelta(grouper.offset or 0)
        if origin in ("end", "end_day"):
            raise InvalidValueError(f"Buckets cannot count from origin={origin!r}. Give a time.")
        if freq.n < 1 or isinstance(freq, offsets.BusinessHour) or not _is_named(freq):
            raise InvalidValueError(f"The frequency {freq!r} cannot be grouped by.")
        sides = grouper.closed == "right", grouper.label == "right"
        return cls(freq.freqstr, *sides, str(origin), shift.value)

    @property
    def step(self) -> pd.Timedelta | None:
        """The length of a bucket, unless the calendar decides it."""
        freq = to_offset(self.freq)
        is_fixed = isinstance(freq, offsets.Tick) and not isinstance(freq, offsets.Day)
        return pd.Timedelta(freq) if is_fixed else None

    def needs_start(self, *, zoned: bool) -> bool:
        if self.start is not None:
            return False
        if (step := self.step) is None:
            shifts = self.origin == "start" and isinstance(to_offset(self.freq), offsets.Tick)
            return shifts or (to_offset(self.freq).n > 1 and not self._has_own_origin)
        if self.origin == "start_day":
            return bool((_HOUR if zoned else DAY) % step)
        return self.origin == "start"

    @property
    def _has_own_origin(self) -> bool:
        """Whether pandas heeds an origin that does not depend on the data."""
        return isinstance(to_offset(self.freq), offsets.Tick) and not self.origin.startswith(
            "start"
        )

    def starting(self, earliest: Any) -> Self:
        """With its `start`, as the clock of the data's zone showed it."""
        return self if pd.isna(earliest) else replace(self, start=str(pd.Timestamp(earliest)))

    def agrees_with(self, other: "Period") -> bool:
        """Whether the two make the same buckets."""
        if replace(self, start=None) != replace(other, start=None):
            return False
        if self.start is None or other.start is None:
            return True
        times = pa.array([pd.Timestamp(other.start)])
        return bool(self.labels(times).equals(other.labels(times)))

    def labels(self, times: pa.Array) -> pa.Array:
        """The bucket of each timestamp or date."""
        if pa.types.is_date(times.type):
            times = times.cast(pa.timestamp("s"))
        if times.null_count == len(times):
            return times
        step = self.step
        kind, unit = times.type, types.step(f"duration[{times.type.unit}]")
        if step is not None and (step.value % unit or self.offset % unit):
            kind, unit = pa.timestamp("ns", kind.tz), 1
            times = times.cast(kind)
        nulls = arrow_block([times], np.zeros(1, np.int64)).nulls
        known = times if nulls is None else times.filter(~nulls)
        found = np.zeros(len(times), np.int64)
        found[slice(None) if nulls is None else ~nulls] = self._buckets(known, unit)
        return pa.array(found, kind, mask=nulls)

    def _buckets(self, times: pa.Array, unit: int) -> Any:
        step, ticks = self.step, ticks_of(times)
        ends = [ticks.argmin(), ticks.argmax()]
        with suppress(pd.errors.OutOfBoundsDatetime, OverflowError):
            found = (
                self._by_calendar(times, unit)
                if step is None
                else self._by_step(times, step.value // unit, unit)
            )
            # A label beyond one end of the type wraps round to the other.
            if (np.abs(found[ends].astype(float) - ticks[ends]) < 2.0**63).all():
                return found
        first, last = np.datetime_as_string(ticks[ends].view(f"M8[{times.type.unit}]"), "D")
        raise InvalidValueError(
            f"Times from {first} to {last} have buckets of {self.freq} that {times.type} cannot "
            "hold. Filter out the rows at that end, or convert the column to a coarser unit."
        )

    def _origin(self, zone: Any) -> pd.Timestamp:
        """A time at which a bucket begins."""
        first = in_zone(pd.Timestamp(self.start or "1970-01-01"), zone)
        named = {"start": first, "epoch": pd.Timestamp("1970-01-01")}
        named["start_day"] = first.tz_localize(None).normalize()
        origin = named[self.origin] if self.origin in named else pd.Timestamp(self.origin)
        shift = pd.Timedelta(self.offset)
        # Nanoseconds do not reach the year 1, which often stands for an unknown date.
        return in_zone(origin, zone) + (shift if self.offset % 1000 else shift.as_unit("us"))

    def _by_step(self, times: pa.Array, step: int, unit: int) -> Any:
        ticks = clock = ticks_of(times)
        zone = times.type.tz
        if zone and self.origin == "start_day" and self.start is None:
            # Such buckets divide an hour, and follow the local clock.
            clock, zone = local_ticks(times), None
        origin = self._origin(zone and zone_of(times))
        past = (clock - _nanoseconds(origin) // unit % step - self.closed_right) % step
        return ticks - past - self.closed_right + step * self.label_right

    def first_day(self, zone: Any, unit: int) -> tuple[pd.Timestamp, int]:
        """The local time from which the calendar counts, and the ticks at which a day begins."""
        if not isinstance(to_offset(self.freq), offsets.Tick):
            return pd.Timestamp(self.start or "1970-01-01").tz_localize(None), 0
        first = self._origin(zone).tz_localize(None)
        return first, (first - first.normalize()).value // unit

    def _by_calendar(self, times: pa.Array, unit: int) -> Any:
        """pandas finds the buckets of the distinct midnights and days, on the local clock."""
        freq, zone = to_offset(self.freq), zone_of(times)
        first, shift = self.first_day(zone, unit)
        days, rest = np.divmod(local_ticks(times) - shift, DAY.value // unit)
        codes, halves = pd.factorize(2 * days + (rest > 0), sort=True)
        moments = pd.DatetimeIndex((halves * 43_200).astype("M8[s]"))
        anchor = first.normalize().as_unit("s")
        if anchor != first and not isinstance(freq, offsets.Tick):
            anchor += pd.Timedelta(hours=12).as_unit("s")
        # pandas makes every bucket in between, which takes seconds up to a date in the year 9999.
        cuts = np.flatnonzero(np.diff(halves) > 2 * _FAR_DAYS) + 1
        parts = []
        for start, stop in pairwise([0, *cuts, len(moments)]):
            near = moments[start:stop]
            if freq.n > 1:
                # One more time stands in a bucket before the others, from which pandas counts.
                near = near.insert(0, self._moved_before(anchor, near[0], freq))
            parts.append(self._calendar_labels(near, freq)[start - stop :])
        labels = parts[0].append(parts[1:]).as_unit("s")
        wall = pd.DatetimeIndex(
            (labels.asi8 * (10**9 // unit) + shift).astype(f"M8[{times.type.unit}]")
        )
        return in_zone(wall, zone).asi8[codes]

    def _moved_before(self, anchor: pd.Timestamp, limit: pd.Timestamp, freq: Any) -> pd.Timestamp:
        """A time that is whole buckets from `anchor`, and neither after `limit` nor long before."""
        if anchor <= limit and (limit - anchor).days <= _FAR_DAYS:
            return anchor
        if not isinstance(freq, offsets.Tick):
            [anchor] = self._calendar_labels(pd.DatetimeIndex([anchor], dtype="M8[s]"), freq)
        # A bucket's usual length tells how many to step over. Half that many never go too far.
        length = (SOME_DAY + 8 * freq.base - SOME_DAY).days / 8 * freq.n
        while not 0 <= (days := (limit - anchor).days) <= 4 * length:
            # pandas cannot add more than 292 years at once.
            steps = max(int(min(abs(days) / 2, _LONGEST_HOP) / length), 1)
            anchor += (steps if days > 0 else -steps) * freq
        return anchor

    def _calendar_labels(self, ascending: pd.DatetimeIndex, freq: Any) -> pd.DatetimeIndex:
        closed, label = (("left", "right")[side] for side in (self.closed_right, self.label_right))
        grouper = pd.Grouper(freq=freq, closed=closed, label=label)
        sizes = pd.Series(0, ascending).groupby(grouper).size()
        return sizes.index.repeat(sizes.to_numpy())


def check_one_zone(name: Hashable, kinds: Iterable[pa.DataType]) -> None:
    """Buckets follow the clock of their zone, so those of two zones would overlap."""
    zones = {"UTC" if kind.tz in _UTC else kind.tz for kind in kinds if kind.tz}
    if len(zones) > 1:
        raise InvalidValueError(
            f"The times of {name!r} are in the zones {listing(sorted(zones))}, which would give "
            "different time buckets. Convert them to one zone."
        )


def _is_named(freq: Any) -> bool:
    """Whether its name stands for it, as it does not for a calendar of holidays."""
    try:
        return bool(to_offset(freq.freqstr) == freq)
    except ValueError:
        return False


def ticks_of(times: pa.Array) -> Any:
    return times.view(pa.int64()).to_numpy()


def ticks_a_day(kind: pa.DataType) -> int:
    return int(DAY.value) // types.step(f"duration[{kind.unit}]")


def are_dates(times: pa.Array) -> bool:
    """Whether they are dates, or midnights, as pandas keeps dates. With a zone, those of UTC."""
    if pa.types.is_date(times.type):
        return True
    return not (ticks_of(times.drop_null()) % ticks_a_day(times.type)).any()


def zone_of(times: pa.Array) -> Any:
    """The zone that results show, or None. Arrow's own rules may be of another release."""
    return times.type.tz and times.type.to_pandas_dtype().tz


def local_ticks(times: pa.Array) -> Any:
    """As the clock of their zone shows them."""
    ticks, second = ticks_of(times), 10**9 // types.step(f"duration[{times.type.unit}]")
    if not times.type.tz or times.type.tz in ("UTC", *_UTC):
        return ticks
    codes, minutes = pd.factorize(ticks // (60 * second))
    moments = pd.DatetimeIndex((minutes * 60).view("M8[s]")).tz_localize("UTC")
    wall = moments.tz_convert(zone_of(times)).tz_localize(None)
    if max(-wall.asi8.min(), wall.asi8.max() + 60) > types.HIGHEST // second:
        raise OverflowError
    return ticks + ((wall.asi8 - moments.asi8) * second)[codes]


def _nanoseconds(moment: pd.Timestamp) -> int:
    return int(moment.asm8.view(np.int64)) * types.step(f"duration[{moment.unit}]")


def in_zone(moments: Any, zone: Any) -> Any:
    """A time that a change of the clocks skips or repeats is the first one that there is."""
    if moments.tz is not None:
        return moments.tz_convert(zone) if zone else moments.tz_localize(None)
    first = np.ones(len(moments), bool) if isinstance(moments, pd.Index) else True
    return moments.tz_localize(zone or None, ambiguous=first, nonexistent="shift_forward")
