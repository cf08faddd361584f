"""The summary of a table: a `Summary`, the names and types of its columns, and their counts."""

import sys
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
import pandas as pd

from dask_strata.columns.blocks import Block
from dask_strata.columns.ragged import Flags, Floats, Ints, Ragged
from dask_strata.columns.types import Keys, Types
from dask_strata.sketches.backends import kernels_holding
from dask_strata.sketches.moments import Moments, rows_of
from dask_strata.sketches.results import Labels, check_answers
from dask_strata.sketches.summary import ENTRY_DTYPES, ULP, Summary, borders, ranks_of


@dataclass(frozen=True, eq=False)
class TableSummary:
    names: pd.Index
    types: Types
    entries: Summary
    count: Ints
    missing: Ints
    n_rows: int
    eps: float
    #: Whether zeros were left out.
    nonzero: bool = False
    #: How many partitions went in, which decides how much of `eps` may be spent.
    leaves: int = 0
    weighted: bool = False
    #: A bound on the rounding in any rank, as a share of its segment's weight.
    rounding: float = 0.0
    #: None if they were not kept, for these rows or for some of them.
    moments: Moments | None = None
    #: All the rows are one group, which has no keys.
    by: ClassVar[tuple[()]] = ()
    n_groups: ClassVar[int] = 1

    @classmethod
    def empty(cls, eps: float, *, nonzero: bool = False) -> Self:
        none = np.empty(0, np.int64)
        entries = Summary.empty(0, ENTRY_DTYPES)
        columns = pd.Index([]), np.empty(0, object), entries, none, none
        return cls(*columns, 0, eps, nonzero, moments=Moments.empty())

    def __sizeof__(self) -> int:
        return sys.getsizeof(self.entries) + sys.getsizeof(self.moments) + 32 * len(self.count)

    @property
    def on_gpu(self) -> bool:
        return self.entries.on_gpu

    def on_host(self) -> Self:
        """On a GPU, a summary can only be merged. All else needs it here."""
        return replace(self, entries=self.entries.on_host()) if self.on_gpu else self

    def take(self, columns: Ints) -> Self:
        return replace(
            self,
            names=self.names.take(columns),
            types=self.types[columns],
            entries=self.entries.take(columns),
            count=self.count[columns],
            missing=self.missing[columns],
            moments=self.moments and self.moments.take(columns),
        )

    @property
    def by_column(self) -> list[Ragged]:
        return [self.entries]

    def with_keys(self, types: Types, keys: list[Keys]) -> Self:
        moments = self.moments and self.moments.retyped(self.types, types, 1)
        return replace(self, types=types, entries=self.entries.with_first(keys[0]), moments=moments)

    @property
    def labels(self) -> Labels:
        return Labels(self.names, self.types)

    @property
    def has_values(self) -> Flags:
        return self.entries.lengths > 0

    @property
    def total(self) -> Floats:
        return self.entries.total

    @property
    def all_moments(self) -> Floats:
        """A row for each segment, which is NaN if they were not kept."""
        return rows_of(self.moments, len(self.count))

    @cached_property
    def rank_error(self) -> Floats:
        """The error that the entries prove, as a share of each segment's weight."""
        error = self.entries.widest_gap / 2
        return np.where(error > 0, error + self.rounding + 4 * ULP, 0.0)

    def quantiles(self, q: Floats) -> tuple[Keys, Floats]:
        """Segments by quantiles: the keys, and their proven errors. Zeros, if it has no values.

        `q` may have a row for each segment.
        """
        check_answers(1, len(self.names), q.shape[-1])
        entries = self.entries.rescaled()
        total = entries.total[:, None]
        ranks = ranks_of(q, total, weighted=self.weighted)
        keys, missed = kernels_holding(entries).query(entries, ranks)
        return keys, proven_errors(missed, total, q, self.rank_error, self.rounding, self.weighted)

    def shares(self, keys: Ragged) -> Floats:
        """For each of a segment's `keys`, the share of its weight up to and on it, or NaN."""
        entries = self.entries.rescaled()
        passed = np.append(0.0, borders(*entries.arrays[1:]))
        reached = keys_up_to(entries, keys)
        places = np.where(reached > 0, np.repeat(entries.offsets[:-1], keys.lengths) + reached, 0)
        with np.errstate(invalid="ignore"):
            return np.asarray(passed[places] / np.repeat(entries.total, keys.lengths))


def proven_errors(
    missed: Floats, total: Floats, q: Floats, rank_error: Floats, rounding: float, weighted: bool
) -> Floats:
    """The weight by which each answer `missed`, as a share and with its rounding."""
    inexact = (missed > 0) | (weighted & (rank_error > 0)[:, None] & (q % 1 > 0))
    error = missed / np.where(total > 0, total, 1) + rounding + 4 * ULP
    return np.where(inexact, np.minimum(error, rank_error[:, None]), 0.0)


def keys_up_to(ordered: Ragged, keys: Ragged) -> Ints:
    """For each of a segment's `keys`, how many of its `ordered` keys are no greater."""
    # Those up to a key are those below the next one, unless there is none.
    after = keys.arrays[0] + 1
    block = Block(np.arange(len(keys)), "int64", after, keys.offsets, 0)
    below = kernels_holding(ordered).search(block, ordered)
    return np.where(after < keys.arrays[0], np.repeat(ordered.lengths, keys.lengths), below)
