"""The passes of exact quantiles. Each is a graph of its own, and reads the data again."""

from collections.abc import Callable, Hashable
from functools import partial

import numpy as np

from dask_strata.columns.ragged import Floats, Ints, Ragged, offsets_of
from dask_strata.columns.types import Keys
from dask_strata.graphs import run
from dask_strata.graphs.layers import Layer, then, tree
from dask_strata.graphs.sketching import WeightedFeed
from dask_strata.partition import Partition
from dask_strata.sketches.exact import bin_search, methods
from dask_strata.sketches.exact.brackets import Brackets, advance, next_pass
from dask_strata.sketches.exact.changes import ExpectedTally
from dask_strata.sketches.exact.tally import Request, Tally, combine_tallies, tally
from dask_strata.sketches.leaf import read_weights
from dask_strata.sketches.table import TableSummary

#: For some of a summary's columns and a request, a layer with the tally of each partition.
Tallies = Callable[[Ints, Request], Layer]


def _leaf(partition: Partition, request: Request, weights: tuple[int, Hashable] | None) -> Tally:
    return tally(partition, request, weights and read_weights(partition, *weights))


def tallies_of(data: WeightedFeed, _: Ints, request: Request) -> Layer:
    data = data.only(request.cuts.names)
    return data.for_counting.map("exact_leaf", _leaf, request, data.weights, in_order=True)


def _total(tallies: Layer) -> Layer:
    return tree(tallies, "exact_merge", combine_tallies, fan_in=4)


def _keys_at(tallies: Tallies, summary: TableSummary, ranks: Ragged) -> Keys:
    """The first value to reach each of a column's ascending ranks."""
    left = Brackets.around(summary, ranks)
    found = left.low
    while len((left := left.take(left.low < left.high)).ranks):
        n, columns, request = next_pass(summary, left)
        known = left.take(slice(n)), ExpectedTally.of(summary, columns, request)
        root = then(_total(tallies(columns, request)), "exact_select", advance, request, *known)
        [served] = run.compute(root)
        found[served.places] = served.low
        left = Brackets._make(map(np.append, served, left.take(slice(n, None))))
    return found


def keys_by_passes(tallies: Tallies, summary: TableSummary, q: Floats, method: str) -> Keys:
    """The keys at each row of `wanted_ranks`, for the summary's columns by quantiles."""
    wanted = methods.wanted_ranks(method, q, summary.total[:, None], weighted=summary.weighted)
    filled, ranks = summary.has_values, np.hstack([*wanted])
    places = np.flatnonzero(filled)[:, None], ranks[filled].argsort(axis=1)
    ordered = Ragged(offsets_of(filled * ranks.shape[1]), (ranks[places].ravel(),))
    found = np.zeros(ranks.shape, np.int64)
    found[places] = _keys_at(tallies, summary, ordered).reshape(places[1].shape)
    return np.stack(np.hsplit(found, len(wanted)))


def quantiles_by_passes(
    data: WeightedFeed, summary: TableSummary, q: Floats, method: str
) -> list[Keys | None]:
    """The answers for each of the summary's columns, or None for one without values."""
    found = keys_by_passes(partial(tallies_of, data), summary, q, method)
    return [
        methods.answers(method, q, total, found[:, column], type_) if total > 0 else None
        for column, (total, type_) in enumerate(zip(summary.total, summary.types, strict=True))
    ]


def summary_for_bins(data: WeightedFeed, summary: TableSummary, n_bins: int) -> TableSummary:
    """`summary` with exact entries, at ranks that do not depend on the partitioning."""
    return searched(partial(tallies_of, data), summary, n_bins)


def searched(tallies: Tallies, summary: TableSummary, n_bins: int) -> TableSummary:
    """`summary_for_bins`, whatever its columns are of."""

    def tally_of(columns: Ints, request: Request) -> Tally:
        found: Tally = run.compute(_total(tallies(columns, request)))[0]
        return found

    return bin_search.searched(summary, n_bins, partial(_keys_at, tallies, summary), tally_of)
