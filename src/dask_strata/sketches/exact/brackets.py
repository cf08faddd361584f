"""Exact quantiles: brackets around each wanted rank, narrowed pass by pass.

Both ends of a bracket are observed values, and the answer lies from one to the other. A pass either
collects all that is inside the brackets, if that fits the budget, or counts it into finer slots.
The brackets of all columns lie end to end, since a column may be one group of very many.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dask_strata.columns import types
from dask_strata.columns.ragged import Floats, Ints, Ragged, offsets_of
from dask_strata.columns.types import Keys
from dask_strata.sketches.backends import kernels_holding
from dask_strata.sketches.cuts import Cuts
from dask_strata.sketches.exact.changes import ExpectedTally
from dask_strata.sketches.exact.segmented import HOST, by_owner, chosen, places_in, union
from dask_strata.sketches.exact.tally import Request, Tally
from dask_strata.sketches.table import TableSummary

#: The most that one pass collects, over all columns and partitions.
COLLECTED_BYTES = 2**28
#: The most cuts of one pass. A task's tally takes 32 bytes for each.
MOST_CUTS = 2**19
#: Brackets that are this few rows apart are collected as one, which is cheaper than two more cuts.
_NEAR_ROWS = 8
#: Brackets with fewer rows than this are not worth a pass of narrowing.
_SMALL_ROWS = 256
#: About so many collected values are put together at once, so as not to hold two copies of all.
_GATHERED = 2**22


class Brackets(NamedTuple):
    """Ranks, and what is known of the first value to reach each. In a column, all of it ascends."""

    #: Each one's place among the ranks that were asked for, and its column. Both ascend.
    places: Ints
    columns: Ints
    ranks: Floats
    low: Keys
    high: Keys
    #: At least this many rows lie up to and on `low`, and at most this many under `high`.
    rows_from: Floats
    rows_to: Floats

    @classmethod
    def around(cls, summary: TableSummary, wanted: Ragged) -> "Brackets":
        """`wanted` has the ranks of each of the summary's columns."""
        entries, columns = summary.entries, np.repeat(np.arange(len(wanted)), wanted.lengths)
        (keys, below, upto), ranks, offsets = entries.arrays, wanted.arrays[0], entries.offsets
        slack = (summary.rounding * entries.total * (summary.rank_error > 0))[columns]
        first = (places_in(offsets, below, wanted.with_first(ranks - slack)) - 1).clip(0)
        last = places_in(offsets, upto, wanted.with_first(np.where(ranks > 0, ranks + slack, 0)))
        last = np.minimum(last, entries.lengths[columns] - 1)
        first = np.where(slack > 0, np.minimum(first, last), first)
        first, last = offsets[columns] + first, offsets[columns] + np.maximum(first, last)
        rows = upto[first], below[last]
        if summary.weighted:
            rows = np.zeros(len(ranks)), summary.count[columns].astype(np.float64)
        return cls(np.arange(len(ranks)), columns, ranks, keys[first], keys[last], *rows)

    def take(self, which: Any) -> "Brackets":
        return Brackets._make(own[which] for own in self)

    @property
    def owners(self) -> Ints:
        """Each one's column, counting only those that have brackets."""
        return np.cumsum(np.diff(self.columns, prepend=-1) > 0) - 1


def next_pass(summary: TableSummary, brackets: Brackets) -> tuple[int, Ints, Request]:
    """How many of these open brackets the next pass serves, their columns, and what it asks."""
    (_, columns, _, low, high, rows_from, rows_to), owners = brackets, brackets.owners
    # Brackets are joined into windows that do not overlap, and those that are equal are cut once.
    leads = np.diff(owners, prepend=-1) > 0
    apart = (rows_from[1:] - rows_to[:-1] > _NEAR_ROWS) & (low[1:] >= high[:-1])
    first = leads | np.append(True, apart)
    last = np.roll(first, -1)
    differs = leads | np.append(True, (low[1:] != low[:-1]) | (high[1:] != high[:-1]))

    most_rows = COLLECTED_BYTES // (16 if summary.weighted else 8)
    rows = np.bincount(owners[first], rows_to[last] - rows_from[first])
    excess = rows.sum() / most_rows
    fits = (rows <= most_rows) & ((excess <= 1) | (rows <= _SMALL_ROWS * np.bincount(owners)))
    collects = (fits & (np.cumsum(rows * fits) <= most_rows))[owners]
    pieces = max(8, min(int(3 * excess), MOST_CUTS // len(owners) - 1))

    # Only the first bracket of a window costs cuts, so a window is served whole or not at all.
    n_cuts = np.cumsum(2 * leads + np.where(collects, 2 * first, (pieces + 1) * differs))
    n = int(np.searchsorted(n_cuts, max(MOST_CUTS, n_cuts[0]), "right"))
    columns, cut = columns[:n][leads[:n]], np.flatnonzero((differs & ~collects)[:n])
    starts, stops = (np.flatnonzero((ends & collects)[:n]) for ends in (first, last))
    lows = by_owner(owners[starts], len(columns), low[starts])
    tops = lows.with_first(high[stops] - 1)
    finer = _finer_cuts(low[cut], high[cut], pieces)
    parts = [lows, tops, by_owner(owners[cut].repeat(pieces + 1), len(columns), finer)]
    request = request_of(summary, columns, parts)

    cuts, collect = request.cuts.segments, request.collect
    opened, closed = (places_in(own.offsets, own.arrays[0], cuts) for own in (lows, tops))
    collect.arrays[0][:] = np.insert(opened > closed, cuts.offsets[1:], False)
    collect.arrays[0][collect.offsets[:-1] + request.zero_slots] = False
    return n, columns, request


def _finer_cuts(low: Keys, high: Keys, pieces: int) -> Keys:
    """For each bracket, `pieces + 1` cuts that divide it into equal ranges of keys."""
    step = (high - 1 - low).view(np.uint64) // np.uint64(pieces)
    inner = low[:, None] + (step[:, None] * np.arange(pieces, dtype=np.uint64)).view(np.int64)
    # In a range of few keys the step is 0, and each key gets a cut.
    inner = np.minimum(inner + (step == 0)[:, None] * np.arange(pieces), high[:, None] - 1)
    return np.column_stack([inner, high - 1]).ravel()


def request_of(summary: TableSummary, columns: Ints, cuts: Sequence[Ragged]) -> Request:
    """It has these cuts and those that set zero apart, and collects nothing."""
    kinds, zeros = summary.types[columns], np.empty((len(columns), 1), np.int64)
    for type_, own in types.by_type(kinds):
        zeros[own] = types.zero_key(type_)
    keys = union([*cuts, Ragged.of_rows(np.hstack([just_under(zeros), zeros]))])
    return Request(
        Cuts(summary.names.take(columns), kinds, keys),
        Ragged(offsets_of(keys.lengths + 1), (np.zeros(keys.size + len(keys), bool),)),
        places_in(keys.offsets, keys.arrays[0], Ragged.of_rows(zeros)),
        summary.nonzero,
    )


def just_under(keys: Keys) -> Keys:
    """The cuts that, with these keys themselves, give each a slot of its own."""
    return np.maximum(keys, types.LOWEST + 1) - 1


def advance(tally: Tally, request: Request, brackets: Brackets, known: ExpectedTally) -> Brackets:
    """The brackets that a pass served, after it."""
    known.check(tally)
    totals, owners = tally.totals, brackets.owners
    slots = Ragged(totals.offsets, (*totals.arrays, *request.collect.arrays))
    slots = chosen(slots, totals.arrays[0] > 0)
    offsets, (rows, weight, lowest, highest, collect) = slots.offsets, slots.arrays
    wanted = by_owner(owners, len(slots), brackets.ranks)
    slot = offsets[owners] + places_in(offsets, HOST.running_sums(offsets, weight), wanted)
    slot = np.minimum(slot, offsets[owners + 1] - 1)
    low, high = (np.clip(ends[slot], brackets.low, brackets.high) for ends in (lowest, highest))
    if (held := collect[slot] & (low < high)).any():
        ranks = brackets.ranks - HOST.running_sums(offsets, weight * ~collect)[slot]
        found = _selected(tally, chosen(wanted.with_first(ranks), held))
        low[held] = high[held] = np.clip(found, low[held], high[held])
    upto = HOST.running_sums(offsets, rows.astype(np.float64))[slot]
    return brackets._replace(low=low, high=high, rows_from=upto - rows[slot], rows_to=upto)


def _selected(tally: Tally, ranks: Ragged) -> Keys:
    kernels, sizes = kernels_holding(*(own for _, own in tally.collected)), np.zeros(len(ranks))
    for positions, values in tally.collected:
        sizes[positions] += values.lengths
    batches, found = np.where(ranks.lengths > 0, sizes.cumsum() // _GATHERED, -1), []
    for batch in np.unique(batches[batches >= 0]):
        parts = [(np.where(batches[at] == batch, at, -1), own) for at, own in tally.collected]
        wanted = chosen(ranks, np.repeat(batches == batch, ranks.lengths))
        found.append(kernels.select(kernels.gather(len(ranks), parts), wanted))
    return np.concatenate(found)
