"""Which exact quantiles decide a column's bins.

Starting from nothing but the column's ends, every rank that is asked for follows from exact answers
alone. So the entries, and the edges made from them, do not depend on the partitioning.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from dask_strata.columns import types
from dask_strata.columns.ragged import Flags, Floats, Ints
from dask_strata.columns.types import Keys
from dask_strata.sketches.backends import kernels_for
from dask_strata.sketches.exact.brackets import MOST_CUTS, request_of
from dask_strata.sketches.exact.changes import ExpectedTally
from dask_strata.sketches.exact.tally import Request, Tally, with_zero
from dask_strata.sketches.merging import precision
from dask_strata.sketches.summary import ENTRY_DTYPES, Summary
from dask_strata.sketches.table import TableSummary
from dask_strata.sketches.transforms.spacing import Column, tie


class Search:
    """Ask `wanted_ranks`, find their keys, and `learn` the tally of each of their `requests`."""

    def __init__(self, summary: TableSummary, n_bins: int) -> None:
        self._summary, self._n_bins = summary, n_bins
        self._keys: dict[int, Keys] = {}
        self._known: dict[int, Column] = {}
        # A column with few values is exact, and so the same, under every partitioning.
        many = summary.entries.lengths > precision(summary.eps, 1).exact
        self._open = set(np.flatnonzero(many | (summary.rank_error > 0)).tolist())

    def wanted_ranks(self) -> dict[int, Floats]:
        wanted = {}
        for column in sorted(self._open):
            total = self._summary.total[column]
            if column in self._known:
                ranks = further_ranks(self._known[column], self._n_bins)
            else:
                ranks = np.append(np.arange(self._n_bins) * total / self._n_bins, np.inf)
            if len(ranks):
                wanted[column] = ranks - tie(total, weighted=self._summary.weighted)
        return wanted

    def requests(self, found: Mapping[int, Keys]) -> Iterator[tuple[Ints, Request]]:
        """Requests that give each key a slot of its own, each behind the numbers of its columns.

        A column without a new key is done.
        """
        asked: dict[int, tuple[Keys, Flags, int]] = {}
        self._open, size = set(), 0
        for column, new in found.items():
            old = self._keys.get(column, new[:0])
            keys = self._keys[column] = np.union1d(old, new)
            if len(keys) == len(old):
                continue
            self._open.add(column)
            around = np.append(keys, np.maximum(keys, types.LOWEST + 1) - 1)
            cuts, zero = with_zero(around, self._summary.types[column])
            asked[column] = cuts, np.zeros(len(cuts) + 1, bool), zero
            size += len(cuts)
            if size >= MOST_CUTS:
                yield np.array(list(asked)), request_of(self._summary, asked)
                asked, size = {}, 0
        if asked:
            yield np.array(list(asked)), request_of(self._summary, asked)

    def learn(self, columns: Ints, request: Request, tally: Tally) -> None:
        ExpectedTally.of(self._summary, columns, request).check(tally)
        for i, column in enumerate(columns.tolist()):
            keys = self._keys[column]
            passed = np.append(0.0, np.cumsum(tally.totals[i][1]))
            slots = np.searchsorted(request.cuts.segments[i][0], keys)
            weighted = self._summary.weighted
            self._known[column] = Column(keys, passed[slots], passed[slots + 1], weighted)

    def summary(self) -> TableSummary:
        entries, known = self._summary.entries, np.array(list(self._known), np.int64)
        found = Summary.of_segments([own[:3] for own in self._known.values()], ENTRY_DTYPES)
        others = np.arange(len(entries))
        others[known] = -1
        parts = [(others, entries), (known, found)]
        return replace(self._summary, entries=kernels_for("cpu").gather(len(entries), parts))


def further_ranks(column: Column, n_bins: int) -> Floats:
    """The ranks that the exact entries of `column` do not answer yet."""
    light, cuts = kernels_for("cpu").deciding_ranks(*column[1:], n_bins)
    ranks = _unanswered(column, light)
    if not len(ranks):
        ranks = _unanswered(column, np.unique(cuts))
    if not len(ranks) and len(column.keys) <= n_bins:
        # Ties have left too few entries to fill the bins, so look into the gaps.
        gaps = column.below[1:] - column.upto[:-1]
        ranks = (column.upto[:-1] + gaps / 2)[gaps > 4 * column.tie]
    return ranks


def _unanswered(column: Column, ranks: Floats) -> Floats:
    reached = np.searchsorted(column.upto[:-1], ranks - column.tie)
    return np.asarray(ranks[(reached > 0) & (column.below[reached] >= ranks - column.tie)])
