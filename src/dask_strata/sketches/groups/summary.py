"""The summary of a table by group. Column `c` of group `g` is the segment `c * n_groups + g`.

A segment keeps its values themselves while they take less room than entries would. While summaries
are being merged, it may have both. Once they are *settled*, it has either entries or sorted values.
"""

import sys
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_strata.columns.ragged import Flags, Floats, Ints, Ragged
from dask_strata.columns.types import Keys, Types
from dask_strata.sketches.backends import kernels_holding
from dask_strata.sketches.groups import keys as group_keys
from dask_strata.sketches.groups.keys import GroupKey, KeyColumns
from dask_strata.sketches.host import families_of
from dask_strata.sketches.moments import Moments, rows_of
from dask_strata.sketches.results import Labels, check_answers
from dask_strata.sketches.summary import ENTRY_DTYPES, Summary, ranks_of
from dask_strata.sketches.table import TableSummary, keys_up_to

#: A sketch counts as so many quantiles.
SKETCH_ANSWERS = 5


class RowCounts(NamedTuple):
    """The rows of each group, and for each segment those that count and those that are missing."""

    rows: Ints
    count: Ints  # type: ignore[assignment]
    missing: Ints


@dataclass(frozen=True, eq=False)
class GroupSummary:
    by: tuple[GroupKey, ...]
    keys: KeyColumns
    names: pd.Index
    types: Types
    #: Keys, and then their weights unless each is one row. A sparse column's zeros are one value.
    values: Ragged
    #: None where no segment has entries, and where each row gave every column a value. With a
    #: group for every few rows, these would take several times the room of the values.
    entries: Summary | None
    counts: RowCounts | None
    #: As in `TableSummary`.
    n_rows: int
    eps: float
    nonzero: bool = False
    leaves: int = 0
    weighted: bool = False
    rounding: float = 0.0
    #: Of the rows that `entries` stand for, since values tell their own. None if they are not kept.
    moments: Moments | None = None

    @classmethod
    def empty(cls, by: tuple[GroupKey, ...], eps: float, nonzero: bool) -> Self:
        keys, values = [pa.nulls(0) for _ in by], Ragged.empty(0, [np.int64])
        columns = pd.Index([]), np.empty(0, object), values, None, None
        return cls(by, keys, *columns, 0, eps, nonzero, moments=Moments.empty())

    def __sizeof__(self) -> int:
        arrays = sum(array.nbytes for array in (*self.keys, *(self.counts or ())))
        return sum(map(sys.getsizeof, (self.values, self.entries, self.moments))) + int(arrays)

    @property
    def on_gpu(self) -> bool:
        return self.values.on_gpu or (self.entries is not None and self.entries.on_gpu)

    def on_host(self) -> Self:
        entries = None if self.entries is None else self.entries.on_host()
        return replace(self, values=self.values.on_host(), entries=entries)

    @property
    def n_groups(self) -> int:
        return len(self.keys[0])

    @property
    def row_counts(self) -> RowCounts:
        if self.counts is not None:
            return self.counts
        lengths = self.values.lengths
        return RowCounts(lengths[: self.n_groups], lengths, np.zeros_like(lengths))

    def segments(self, columns: Ints, groups: Ints | None = None) -> Ints:
        groups = np.arange(self.n_groups) if groups is None else groups
        return np.asarray((columns[:, None] * self.n_groups + groups).ravel())

    def take(self, columns: Ints, groups: Ints | None = None) -> Self:
        """Some columns, of all groups or of some."""
        chosen, (rows, count, missing) = self.segments(columns, groups), self.row_counts
        kernels, keys = kernels_holding(*self.by_column), self.keys
        if groups is not None:
            rows, keys = rows[groups], [column.take(groups) for column in keys]
        counts = RowCounts(rows, count[chosen], missing[chosen])
        return replace(
            self, keys=keys, names=self.names.take(columns), types=self.types[columns],
            values=kernels.take(self.values, chosen),
            entries=self.entries and kernels.take(self.entries, chosen),
            counts=None if self.counts is None and len(columns) else counts,
            moments=self.moments and self.moments.take(chosen),
        )  # fmt: skip

    def between(self, first: int, stop: int) -> Self:
        """Some neighbouring groups. The values of a single column share its memory."""
        if len(self.names) != 1 or self.entries is not None:
            return self.take(np.arange(len(self.names)), np.arange(first, stop))
        counts = self.counts and RowCounts(*(array[first:stop] for array in self.counts))
        # The pickle of an Arrow slice holds the whole array, so the keys are copied.
        keys = [pa.concat_arrays([column[first:stop]]) for column in self.keys]
        return replace(self, keys=keys, values=self.values.between(first, stop), counts=counts)

    @property
    def by_column(self) -> list[Ragged]:
        ends = np.arange(len(self.names) + 1) * self.n_groups
        return [
            Ragged(segments.offsets[ends], segments.arrays)
            for segments in (self.values, self.entries)
            if segments is not None
        ]

    def with_keys(self, types: Types, keys: list[Keys]) -> Self:
        entries = self.entries and self.entries.with_first(keys[1])
        moments = self.moments and self.moments.retyped(self.types, types, self.n_groups)
        values = self.values.with_first(keys[0])
        return replace(self, types=types, values=values, entries=entries, moments=moments)

    def moments_with(self, values: Ragged) -> Moments | None:
        """Its moments, pooled with those of some values of its segments."""
        if self.moments is None or not values.size:
            return self.moments
        filled = np.flatnonzero(values.lengths)
        own = Ragged(np.append(values.offsets[filled], values.size), values.arrays)
        rows = kernels_holding(own).measure(own, families_of(self.types)[filled // self.n_groups])
        return Moments.pooled([(self.moments.segments, self.moments.rows), (filled, rows)])

    @cached_property
    def all_moments(self) -> Floats:
        """A row for each segment, its values included, which is NaN if they were not kept."""
        return rows_of(self.moments_with(self.values), len(self.values))

    # What follows is for a settled summary, whose groups are in order.

    @cached_property
    def index(self) -> pd.MultiIndex:
        return group_keys.sorted_index(self.by, self.keys)[1]

    @property
    def labels(self) -> Labels:
        return Labels(self.names, self.types, self.index)

    @cached_property
    def _counted(self) -> TableSummary:
        """The segments that have entries. The others are empty there."""
        _, count, missing = self.row_counts
        entries = self.entries or Summary.empty(len(self.values), ENTRY_DTYPES)
        return TableSummary(
            self.names, self.types, entries, count, missing, self.n_rows, self.eps, self.nonzero,
            self.leaves, self.weighted, self.rounding,
        )  # fmt: skip

    @property
    def count(self) -> Ints:
        return self._counted.count

    @property
    def missing(self) -> Ints:
        return self._counted.missing

    @property
    def total(self) -> Floats:
        return self._counted.total + self.values.lengths

    @property
    def has_values(self) -> Flags:
        return self.total > 0

    @property
    def rank_error(self) -> Floats:
        return self._counted.rank_error

    def quantiles(self, q: Floats) -> tuple[Keys, Floats]:
        """Segments by quantiles: the keys, and their proven errors."""
        check_answers(self.n_groups, len(self.names), q.shape[-1])
        shape, lengths = (len(self.values), q.shape[-1]), self.values.lengths[:, None]
        keys, errors = np.zeros(shape, np.int64), np.zeros(shape)
        if self.entries is not None:
            keys, errors = self._counted.quantiles(q)
        if self.values.size:
            ranks = np.ceil(ranks_of(q, lengths, weighted=self.weighted)).clip(1, lengths)
            places = self.values.offsets[:-1, None] + ranks.astype(np.int64) - 1
            keys = np.where(lengths > 0, self.values.arrays[0][places], keys)
        return keys, errors

    def shares(self, keys: Ragged) -> Floats:
        lengths = np.repeat(self.values.lengths, keys.lengths)
        kept = keys_up_to(self.values, keys) / np.maximum(lengths, 1)
        return np.where(lengths > 0, kept, self._counted.shares(keys))
