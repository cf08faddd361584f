"""Which encoded row goes to which worker rank and bucket, and which are held out.

Ranks get equal shares of the rows. A step draws on every rank, so it is enough that each rank mixes
its own rows, and most partitions travel whole. Every choice follows from the seed and the
partition's number, so a partition is dealt alike on any worker, and held out alike in any gang.
"""

import heapq
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dask_strata.learning.data.rows import Rows
from dask_strata.learning.data.spool import Parcel

_BUCKET_BYTES = 2**24

#: The worker ranks that a partition's rows go to, and the share that each gets.
Route = dict[int, float]


def routes(rows: Mapping[int, int], n_ranks: int) -> dict[int, Route]:
    """Routes for partitions with these numbers of rows. At most `n_ranks` of them are split."""
    fair = -(-sum(rows.values()) // n_ranks)
    loads = [(0, rank) for rank in range(n_ranks)]
    found: dict[int, Route] = {}
    for partition, count in rows.items():
        left = count
        while left:
            load, rank = loads[0]
            taken = min(left, fair - load)
            found.setdefault(partition, {})[rank] = taken / count
            heapq.heapreplace(loads, (load + taken, rank))
            left -= taken
    return found


def count_buckets(rank_bytes: float, budget: int) -> int:
    """How many buckets a rank needs for each to be small beside its memory budget."""
    return int(rank_bytes // min(_BUCKET_BYTES, max(budget // 8, 2**12))) + 1


@dataclass(frozen=True, eq=False)
class Holdout:
    """A random share of the rows for validation, which takes no class's last training row."""

    rate: float
    #: For each class, whether any of its rows may be taken.
    eligible: NDArray[np.bool_]
    #: For each class, the partition that keeps one of its rows for training.
    homes: NDArray[np.int32]

    def choose(
        self, labels: NDArray[np.int32], partition: int, rng: np.random.Generator
    ) -> NDArray[np.bool_]:
        chosen: NDArray[np.bool_] = (rng.random(len(labels)) < self.rate) & self.eligible[labels]
        at_home = np.flatnonzero(self.homes[labels] == partition)
        chosen[at_home[np.unique(labels[at_home], return_index=True)[1]]] = False
        return chosen


@dataclass(frozen=True, eq=False)
class Dealer:
    """Cuts a partition's rows into parcels. With no `holdout`, they are all validation rows."""

    routes: Mapping[int, Route]
    n_buckets: int
    holdout: Holdout | None
    seed: int

    def deal(self, rows: Rows, partition: int) -> dict[int, tuple[Parcel, Parcel]]:
        """The parcels of training and of validation rows, for each rank on the route."""
        rng = np.random.default_rng([self.seed, partition])
        assert rows.labels is not None
        usable = np.ones(len(rows), bool) if rows.weights is None else rows.weights > 0
        held_out = np.ones(len(rows), bool)
        if self.holdout is not None:
            # A fit that resumes keeps the classes of the sample that it began with.
            usable &= rows.labels >= 0
            held_out[usable] = self.holdout.choose(rows.labels[usable], partition, rng)
        route = self.routes[partition]
        training = self._parcels(rows, np.flatnonzero(usable & ~held_out), partition, rng)
        validation = self._parcels(rows, np.flatnonzero(usable & held_out), partition, rng)
        return dict(zip(route, zip(training, validation, strict=True), strict=True))

    def _parcels(
        self, rows: Rows, chosen: NDArray[np.intp], partition: int, rng: np.random.Generator
    ) -> list[Parcel]:
        shares = list(self.routes[partition].values())
        if len(shares) > 1:
            rng.shuffle(chosen)
        cuts = np.rint(np.cumsum(shares[:-1]) * len(chosen)).astype(np.intp)
        return [
            Parcel(
                partition,
                rows.take(part),
                rng.integers(self.n_buckets, size=len(part), dtype=np.int32),
                self.n_buckets,
            )
            for part in np.split(chosen, cuts)
        ]
