"""A summary of many columns, and the questions that it answers.

Each column has sorted entries, from its minimum to its maximum. An entry is an observed value's
key, an upper bound `below` on the weight under it, and a lower bound `upto` on the weight under and
on it. No rank is further than half the largest gap, `below[i + 1] - upto[i]`, from an entry that is
proven to serve it.
"""

import sys
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from dask_strata.columns.ragged import Flags, Floats, Ints, Ragged
from dask_strata.columns.types import Keys, Types

ENTRY_DTYPES = (np.int64, np.float64, np.float64)
#: The relative error of one sum or product in float64, twice over.
ULP = 2.0**-52


@dataclass(frozen=True, eq=False)
class TableSummary:
    names: pd.Index
    types: Types
    entries: Ragged
    count: Ints
    missing: Ints
    n_rows: int
    eps: float
    #: Whether zeros were left out.
    nonzero: bool = False
    #: How many partitions went in, which decides how much of `eps` may be spent.
    leaves: int = 0
    weighted: bool = False
    #: A bound on the rounding in any rank, as a share of its column's weight.
    rounding: float = 0.0

    @classmethod
    def empty(cls, eps: float, *, nonzero: bool = False) -> Self:
        none = np.empty(0, np.int64)
        entries = Ragged.of_runs([], ENTRY_DTYPES)
        return cls(pd.Index([]), np.empty(0, object), entries, none, none, 0, eps, nonzero)

    def __sizeof__(self) -> int:
        return sys.getsizeof(self.entries) + 32 * len(self.names)

    def take(self, columns: Ints) -> Self:
        return replace(
            self,
            names=self.names.take(columns),
            types=self.types[columns],
            entries=self.entries.take(columns),
            count=self.count[columns],
            missing=self.missing[columns],
        )

    @property
    def has_values(self) -> Flags:
        return self.entries.lengths > 0

    @cached_property
    def total(self) -> Floats:
        """Each column's weight."""
        return self.entries.ends(self.entries.arrays[2], last=True)

    @cached_property
    def rank_error(self) -> Floats:
        """The error that the entries prove, as a share of each column's weight."""
        _, below, upto = self.entries.arrays
        filled = self.has_values
        # A column's first `below` is 0, so the step from one column to the next is no gap.
        gaps = np.maximum(np.append(below[1:], 0.0) - upto, 0.0)
        error = np.zeros(len(filled))
        error[filled] = np.maximum.reduceat(gaps, self.entries.offsets[:-1][filled])
        error[filled] /= 2 * self.total[filled]
        return np.where(error > 0, error + self.rounding + 4 * ULP, 0.0)

    def quantile_keys(self, q: Floats) -> Keys:
        """Columns by quantiles. A column without values gets zeros."""
        found = np.zeros((len(self.names), len(q)), np.int64)
        for column in np.flatnonzero(self.has_values):
            keys, below, upto = self.entries[column]
            ranks = ranks_of(q, upto[-1], weighted=self.weighted)
            found[column] = keys[np.searchsorted(borders(below, upto)[:-1], ranks)]
        return found

    def shares(self, column: int, keys: Keys) -> Floats:
        """The share of a column's weight at or below each key, within its `rank_error`."""
        own, below, upto = self.entries[column]
        passed = np.append(0.0, borders(below, upto))
        return np.asarray(passed[np.searchsorted(own, keys, "right")] / upto[-1])


def borders(below: Floats, upto: Floats) -> Floats:
    """The rank up to which each entry of a column is the best answer: the middle of its gap."""
    return np.append(upto[:-1] + (below[1:] - upto[:-1]) / 2, upto[-1])


def ranks_of(q: Floats, total: float, *, weighted: bool) -> Floats:
    """The weight that must be reached for each quantile.

    NumPy's `inverted_cdf` multiplies `q` without weights, and divides the weights with them. The
    two round differently, and this follows each. Quantile 1 is the maximum, however light.
    """
    ranks = q * total
    if weighted:
        ranks = np.nextafter(ranks, np.inf)
        for _ in range(4):
            lower = np.nextafter(ranks, 0)
            ranks = np.where(lower / total >= q, lower, ranks)
    return np.where(q == 1, np.inf, ranks)
