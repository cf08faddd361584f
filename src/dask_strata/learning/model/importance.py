"""How much a model's score falls when one feature is permuted among a sample of the rows.

The sample is drawn from all partitions, so their order does not matter. Each feature is encoded
apart from the others, so its codes are permuted in place of its values. Only rows that a
permutation changes are scored again, which for a sparse feature are few.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array

from dask_strata.columns.ragged import Floats, Ints, offsets_of
from dask_strata.learning.data.encoding import Encoder
from dask_strata.learning.data.features import (
    CATEGORICAL,
    NUMERIC,
    SPARSE,
    TEXT,
    VECTOR,
    FeatureLayout,
)
from dask_strata.learning.data.rows import Rows
from dask_strata.learning.data.target import read_target
from dask_strata.learning.model.fitted import Model
from dask_strata.learning.model.regression import estimates_of
from dask_strata.partition import Partition

if TYPE_CHECKING:
    from dask_strata.learning.model.scoring import Scorer

_MOST_BYTES = 2**26
_FEWEST_ROWS_AT_ONCE = 2048


@dataclass(frozen=True, eq=False)
class Sample:
    """The rows with a label and any weight that drew the lowest lots, in that order."""

    rows: Rows
    #: Each row's class number or target.
    truth: Any
    weights: Floats
    lots: Floats
    read: int
    unlabelled: int

    def __sizeof__(self) -> int:
        return self.rows.nbytes + 3 * self.lots.nbytes

    @classmethod
    def of(
        cls, partition: Partition, encoder: Encoder, layout: FeatureLayout, most: int, seed: int
    ) -> Self:
        assert layout.label is not None
        rows = encoder.encode(partition, replace(layout, weight=None))
        truth: Any
        if encoder.target is None:
            labelled, truth = layout.labels(partition)[0] >= 0, rows.labels
        else:
            target = read_target(partition, *layout.label)
            truth = target[labelled := ~np.isnan(target)]
        weights = layout.weights(partition)
        weights = np.ones(len(rows)) if weights is None else weights[labelled]
        lots = np.random.default_rng([seed, 0, partition.number]).random(len(rows))
        whole = cls(rows, truth, weights, lots, partition.n_rows, partition.n_rows - len(rows))
        return whole._lowest(most)

    @classmethod
    def merge(cls, parts: Sequence[Self], most: int) -> Self:
        return cls(
            Rows.concat([part.rows for part in parts]),
            np.concatenate([part.truth for part in parts]),
            np.concatenate([part.weights for part in parts]),
            np.concatenate([part.lots for part in parts]),
            sum(part.read for part in parts),
            sum(part.unlabelled for part in parts),
        )._lowest(most)

    def _lowest(self, most: int) -> Self:
        order = np.argsort(self.lots)
        order, entries = order[self.weights[order] > 0][:most], self.rows.entries
        sizes = np.full(
            len(order), replace(self.rows, entries=None).nbytes // (len(self.rows) or 1)
        )
        sizes += 0 if entries is None else 8 * np.diff(entries.indptr)[order]
        kept = order[sizes.cumsum() <= _MOST_BYTES]
        own = {name: getattr(self, name)[kept] for name in ("truth", "weights", "lots")}
        return replace(self, rows=self.rows.take(kept), **own)

    def counts(self) -> tuple[float, int, int]:
        """The sample's weight, the rows that were read, and how many of those have no label."""
        with np.errstate(over="ignore"):
            return float(self.weights.sum()), self.read, self.unlabelled


class Codes(NamedTuple):
    """Where a feature lies in `Rows`: the field, and its columns there."""

    field: str
    start: int
    stop: int


def codes_of(encoder: Encoder) -> list[Codes]:
    """For each feature, in order."""
    kinds, n_sparse = encoder.features.kinds, len(encoder.sparse_units)
    one_each = np.arange(len(kinds) + 1)
    fields = {
        NUMERIC: ("ranks", one_each),
        CATEGORICAL: ("categories", one_each),
        SPARSE: ("entries", one_each),
        TEXT: ("entries", n_sparse + offsets_of([own.width for own in encoder.terms])),
        VECTOR: ("vectors", offsets_of([own.n_codes for own in encoder.vector_scales])),
    }
    found, seen = [], dict.fromkeys(fields, 0)
    for kind in kinds.tolist():
        (field, edges), place = fields[kind], seen[kind]
        found.append(Codes(field, int(edges[place]), int(edges[place + 1])))
        seen[kind] += 1
    return found


def falls(
    sample: Sample,
    model: Model,
    scorer: "Scorer",
    features: Sequence[Codes],
    repeats: int,
    seed: int,
) -> Floats:
    """Features x repeats: the fall in accuracy or in R². A repeat permutes all features alike."""
    rows, found = sample.rows, np.zeros((len(features), repeats))
    if not len(rows):
        return found
    shares = sample.weights / sample.weights.max()
    shares /= shares.sum()
    unit = 1.0 if model.encoder.target is None else _deviation(sample.truth, shares)

    def losses(given: Rows, truth: Any) -> Floats:
        if model.encoder.target is None:
            return np.asarray(scorer.top_k(given, 1)[0][:, 0] != truth, float)
        means = estimates_of(model, scorer, given, np.empty(0))[:, 0]
        return np.asarray(((means - truth) / unit) ** 2)

    before, step = losses(rows, sample.truth), max(len(rows), _FEWEST_ROWS_AT_ONCE)
    rng = np.random.default_rng([seed, 1])
    donors = np.stack([rng.permutation(len(rows)) for _ in range(repeats)])
    by_column = None if rows.entries is None else rows.entries.tocsc()
    for i, codes in enumerate(features):
        whole = by_column if codes.field == "entries" else getattr(rows, codes.field)
        own = whole[:, codes.start : codes.stop]  # type: ignore[index]
        own = own.tocsr() if codes.field == "entries" else own
        turns, places = np.nonzero([_may_change(own, each) for each in donors])
        for start in range(0, len(places), step):
            turn, at = turns[start : start + step], places[start : start + step]
            after = losses(_with(rows.take(at), codes, own[donors[turn, at]]), sample.truth[at])
            found[i] += np.bincount(turn, shares[at] * (after - before[at]), repeats)
    return found


def _deviation(target: Floats, shares: Floats) -> float:
    """1 for a constant target, which has no variance to explain."""
    apart = target - target[0]
    if not (largest := float(np.abs(apart).max())):
        return 1.0
    apart /= largest
    return largest * float(np.sqrt(shares @ (apart - shares @ apart) ** 2)) or 1.0


def _may_change(own: Any, donors: Ints) -> Any:
    if isinstance(own, np.ndarray):
        return (own != own[donors]).any(1)
    filled = np.diff(own.indptr) > 0
    return filled | filled[donors]


def _with(rows: Rows, codes: Codes, given: Any) -> Rows:
    """`rows`, which are changed, with the `given` codes of one feature."""
    held = getattr(rows, codes.field)
    if isinstance(held, np.ndarray):
        held[:, codes.start : codes.stop] = given
        return rows
    held.data[(held.indices >= codes.start) & (held.indices < codes.stop)] = 0
    placed = csr_array((given.data, given.indices + codes.start, given.indptr), held.shape)
    return replace(rows, entries=held + placed)
