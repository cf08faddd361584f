"""Rolling windows over a summary's time key. Each stands where the group that ends it stood."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from dask_strata.columns.ragged import Flags, Floats, Ints, Ragged
from dask_strata.columns.types import Keys, Types
from dask_strata.device import Device
from dask_strata.errors import InvalidTypeError, InvalidValueError, listing
from dask_strata.sketches import merging
from dask_strata.sketches.backends import kernels_for
from dask_strata.sketches.groups import keys as group_keys
from dask_strata.sketches.groups.extents import checked_window, window_starts
from dask_strata.sketches.groups.keys import as_times
from dask_strata.sketches.groups.rollup import as_entries
from dask_strata.sketches.groups.summary import GroupSummary
from dask_strata.sketches.results import Labels, check_answers
from dask_strata.sketches.summary import ULP, Summary, ranks_of
from dask_strata.sketches.table import TableSummary, proven_errors

#: No sum of weights here is more than so many additions deep.
_DEPTH = 256


def time_key(summary: GroupSummary | TableSummary) -> int:
    """The position of the one key that has time buckets, or else of the one that holds times."""
    found = [at for at, key in enumerate(summary.by) if key.period]
    if isinstance(summary, GroupSummary) and not found:
        blank_texts: list[int] = []  # A filter may have left nothing by which to tell.
        for at, (key, column) in enumerate(zip(summary.by, summary.keys, strict=True)):
            with suppress(InvalidTypeError):
                if as_times(key.name, column).type != pa.null():
                    is_time = pa.types.is_temporal(column.type) or column.null_count < len(column)
                    (found if is_time else blank_texts).append(at)
        found = found or blank_texts[: None if summary.n_groups else 1]
    if len(found) != 1:
        advice = "Roll it up to one." if found else "Make it with by=pd.Grouper(key=..., freq=...)."
        raise InvalidValueError(
            "A rolling window needs one time key, but the sketch is by "
            f"{listing(key.name for key in summary.by) or 'no key'}. {advice}"
        )
    return found[0]


@dataclass(frozen=True, eq=False)
class Windows:
    """It answers as a settled summary does. Its segments are those of `buckets`."""

    buckets: GroupSummary
    #: The segments, one series after another, each in the order of time.
    order: Ints
    #: In that order, where each one's window starts.
    starts: Ints
    device: Device

    @classmethod
    def of(cls, summary: GroupSummary | TableSummary, window: Any, device: Device) -> Self:
        """Rows without a time are in no window."""
        at, columns = time_key(summary), np.arange(len(summary.names))
        assert isinstance(summary, GroupSummary)
        key = summary.by[at]
        window = checked_window(key.name, key.period, window)
        if summary.keys[at].null_count:
            summary = summary.take(columns, np.flatnonzero(summary.keys[at].is_valid()))
        if not summary.n_groups:
            return cls(summary, np.empty(0, np.int64), np.empty(0, np.int64), device)
        times = as_times(key.name, summary.keys[at])
        times = times.cast(pa.timestamp("s")) if pa.types.is_date(times.type) else times
        distinct, steps = np.unique(times.view(pa.int64()), return_inverse=True)
        earliest = window_starts(key.period, pa.array(distinct, times.type), window)[steps]
        others = [column for i, column in enumerate(summary.keys) if i != at]
        series = group_keys.numbered(others).groups() if others else 0
        series = np.int64(len(distinct)) * series
        order = np.argsort(series + steps, kind="stable")
        if not np.diff((series + steps)[order]).all():
            raise InvalidValueError(
                f"The key {key.name!r} spells one time in two ways. Roll it up."
            )
        starts = (series + steps)[order].searchsorted((series + earliest)[order])
        return cls(
            summary, summary.segments(columns, order), summary.segments(columns, starts), device
        )

    @property
    def names(self) -> pd.Index:
        return self.buckets.names

    @property
    def types(self) -> Types:
        return self.buckets.types

    @property
    def n_groups(self) -> int:
        return self.buckets.n_groups

    @property
    def weighted(self) -> bool:
        return self.buckets.weighted

    @property
    def labels(self) -> Labels:
        return self.buckets.labels

    @property
    def count(self) -> Ints:
        return self._sums(self.buckets.count)

    @property
    def missing(self) -> Ints:
        return self._sums(self.buckets.missing)

    @cached_property
    def total(self) -> Floats:
        total: Floats = self._sums(self.buckets.total)
        merging.check_totals(self.names, total)
        return total

    @property
    def has_values(self) -> Flags:
        return self.total > 0

    @cached_property
    def rank_error(self) -> Floats:
        """A window's gap is at most the widest of each of its buckets, added."""
        missed = self._sums(self.buckets.rank_error * np.ldexp(self.buckets.total, self._scale))
        total = np.ldexp(self.total, self._scale)
        return np.where(missed > 0, missed / np.where(total > 0, total, 1) + _DEPTH * ULP, 0.0)

    @cached_property
    def all_moments(self) -> Floats:
        rows, stops = self.buckets.all_moments[self.order], np.arange(1, len(self.order) + 1)
        return kernels_for(self.device).pool(rows, self.starts, stops)[self._places]

    def quantiles(self, q: Floats) -> tuple[Keys, Floats]:
        check_answers(self.n_groups, len(self.names), q.shape[-1])
        total = np.ldexp(self.total, self._scale)[:, None]
        ranks = ranks_of(q, total, weighted=self.weighted)
        keys, missed, _ = self._slid(ranks, np.empty((len(ranks), 0), np.int64))
        rounding = self.buckets.rounding + self.weighted * _DEPTH * ULP
        return keys, proven_errors(missed, total, q, self.rank_error, rounding, self.weighted)

    def shares(self, keys: Ragged) -> Floats:
        """Each segment has equally many `keys`."""
        points = keys.arrays[0].reshape(len(keys), keys.size // max(len(keys), 1))
        return np.asarray(self._slid(np.empty((len(keys), 0)), points)[2].ravel())

    def _slid(self, ranks: Floats, points: Keys) -> list[Any]:
        kernels = kernels_for(self.device)
        found = kernels.slide(self._entries, self.starts, ranks[self.order], points[self.order])
        return [each[self._places] for each in found]

    @cached_property
    def _places(self) -> Ints:
        return np.argsort(self.order, kind="stable")

    @cached_property
    def _scale(self) -> int:
        """The power of two that takes weights clear of both ends of float64."""
        return (960 - int(np.frexp(self.total.max(initial=0))[1])) * self.weighted

    @cached_property
    def _entries(self) -> Summary:
        kernels = kernels_for(self.device)
        entries = as_entries(self.buckets, kernels)
        if self._scale:
            keys, *bounds = entries.on_host().arrays
            entries = Summary(entries.offsets, (keys, *(np.ldexp(b, self._scale) for b in bounds)))
        return entries if (np.diff(self.order) == 1).all() else kernels.take(entries, self.order)

    def _sums(self, items: NDArray[Any]) -> NDArray[Any]:
        """From sums of 1, 2, 4, ... neighbours. A difference of running sums would cancel."""
        spans, sums, at = items[self.order], np.zeros_like(items), self.starts.copy()
        lengths = np.arange(1, len(at) + 1) - at
        with np.errstate(over="ignore"):
            for bit in range(int(lengths.max(initial=0)).bit_length()):
                chosen = np.flatnonzero(lengths >> bit & 1)
                sums[chosen] += spans[at[chosen]]
                at[chosen] += 1 << bit
                spans = spans[: -(1 << bit)] + spans[1 << bit :]
        return sums.take(self._places)
