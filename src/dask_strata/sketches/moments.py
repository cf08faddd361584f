"""What sums, means and standard deviations come from, and how it merges.

A segment's moments are a row of four floats: its weight; the weighted sum of its raw values, as the
sum of two floats; and the weighted sum of their squared distances from the mean. With 106 bits, a
sum of whole numbers is exact, and two means can be subtracted however far from zero they lie. So
merging only adds squares, and nothing cancels. A row of zeros stands for no values.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from dask_strata.columns import types
from dask_strata.columns.ragged import Floats, Ints
from dask_strata.columns.types import Types
from dask_strata.sketches.host import HostKernels

WEIGHT, SUM, SUM_REST, SQUARES = range(4)


@dataclass(frozen=True, eq=False)
class Moments:
    """Those of some segments, on the host. Most of a million small groups need none."""

    #: Ascending.
    segments: Ints
    rows: Floats

    @classmethod
    def empty(cls) -> Self:
        return cls(np.empty(0, np.int64), np.empty((0, 4)))

    @classmethod
    def pooled(cls, parts: Sequence[tuple[Ints, Floats]]) -> Self:
        """From rows and the segment of each, which may repeat, or be -1 for none."""
        if not parts:
            return cls.empty()
        segments, rows = (np.concatenate(each) for each in zip(*parts, strict=True))
        order = np.flatnonzero((segments >= 0) & (rows[:, WEIGHT] > 0))
        order = order[segments[order].argsort(kind="stable")]
        segments, rows = segments[order].astype(np.int64), rows.take(order, axis=0)
        if (firsts := segments[1:] != segments[:-1]).all():
            return cls(segments, rows)
        ends = np.flatnonzero(np.concatenate([[True], firsts, [True]]))
        return cls(segments[ends[:-1]], HostKernels().pool(rows, ends[:-1], ends[1:]))

    def __sizeof__(self) -> int:
        return self.segments.nbytes + self.rows.nbytes

    def take(self, segments: Ints) -> Self:
        if not len(self.segments):
            return self
        places = self.segments.searchsorted(segments).clip(max=len(self.segments) - 1)
        found = np.flatnonzero(self.segments[places] == segments)
        return type(self)(found, self.rows[places[found]])

    def retyped(self, before: Types, after: Types, n_groups: int) -> Self:
        """In the steps of each column's wider type."""
        times, over = np.ones((2, len(before)))
        for source, target, columns in types.by_type(before, after):
            old, new = types.step(source), types.step(target)
            times[columns], over[columns] = max(old // new, 1), max(new // old, 1)
        own = self.segments // max(n_groups, 1)
        return type(self)(self.segments, HostKernels().scale(self.rows, times[own], over[own]))


def placed_moments(parts: Sequence[tuple[Ints, Moments | None]]) -> Moments | None:
    """Each part's segments at its positions, which may repeat or be -1. None if any part is."""
    known = [(positions[own.segments], own.rows) for positions, own in parts if own is not None]
    return Moments.pooled(known) if len(known) == len(parts) else None


def rows_of(moments: Moments | None, n_segments: int) -> Floats:
    """A row for every segment, which is NaN if moments were not kept."""
    if moments is None:
        return np.full((n_segments, 4), np.nan)
    rows = np.zeros((n_segments, 4))
    rows[moments.segments] = moments.rows
    return rows
