"""Which exact quantiles decide a column's bins.

Starting from nothing but the column's ends, every rank that is asked for follows from exact answers
alone. So the entries, and the edges made from them, do not depend on the partitioning.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from dask_strata.columns.ragged import Ints, Ragged, offsets_of
from dask_strata.columns.types import Keys
from dask_strata.sketches.exact.brackets import MOST_CUTS, just_under, request_of
from dask_strata.sketches.exact.changes import ExpectedTally
from dask_strata.sketches.exact.segmented import HOST, places_in, union
from dask_strata.sketches.exact.tally import Request, Tally
from dask_strata.sketches.merging import precision
from dask_strata.sketches.summary import ENTRY_DTYPES, Summary
from dask_strata.sketches.table import TableSummary

#: Weights closer than this share count as equal: their last digits depend on the partitioning.
_TIE = 1e-9
TallyOf = Callable[[Ints, Request], Tally]


def searched(
    summary: TableSummary, n_bins: int, keys_at: Callable[[Ragged], Keys], tally_of: TallyOf
) -> TableSummary:
    """With exact entries. Both functions read the data."""
    numbers, total = np.arange(len(summary.names)), summary.total
    known = Summary.empty(len(numbers), ENTRY_DTYPES)
    # A column with few values is exact, and so the same, under every partitioning.
    is_open = (summary.entries.lengths > precision(summary.eps, 1).exact) | (summary.rank_error > 0)
    even = np.append(np.arange(n_bins), np.inf) * total[is_open, None] / n_bins
    ranks = Ragged(offsets_of(is_open * (n_bins + 1)), (even.ravel(),))
    while ranks.size:
        ties = np.repeat(total * _TIE * summary.weighted, ranks.lengths)
        keys = union([known, ranks.with_first(keys_at(ranks.with_first(ranks.arrays[0] - ties)))])
        # A column without a new key is done.
        is_open = keys.lengths > known.lengths
        batches = np.where(is_open, np.cumsum(2 * keys.lengths * is_open) // MOST_CUTS, -1)
        parts = [
            (columns, _entries(summary, columns, keys.take(columns), tally_of))
            for columns in (numbers[batches == batch] for batch in np.unique(batches[is_open]))
        ]
        if not parts:
            break
        ranks = HOST.further_ranks(HOST.gather(len(numbers), parts), summary.weighted, n_bins)
        known = HOST.gather(len(numbers), [(np.where(is_open, -1, numbers), known), *parts])
    others = np.where(known.lengths > 0, -1, numbers), summary.entries
    return replace(summary, entries=HOST.gather(len(numbers), [others, (numbers, known)]))


def _entries(summary: TableSummary, columns: Ints, keys: Ragged, tally_of: TallyOf) -> Summary:
    """The weight under each key and up to it, from a tally in which each has a slot of its own."""
    request = request_of(summary, columns, [keys, keys.with_first(just_under(keys.arrays[0]))])
    ExpectedTally.of(summary, columns, request).check(tally := tally_of(columns, request))
    cuts, offsets = request.cuts.segments, tally.totals.offsets
    passed = HOST.running_sums(offsets, tally.totals.arrays[1])
    slots = places_in(cuts.offsets, cuts.arrays[0], keys)
    at = np.repeat(offsets[:-1], keys.lengths) + slots
    return Summary(keys.offsets, (*keys.arrays, np.where(slots > 0, passed[at - 1], 0), passed[at]))
