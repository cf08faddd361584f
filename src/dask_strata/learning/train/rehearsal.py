"""Made-up rows with an earlier model's answers, by which a warm start remembers what it knew.

A model keeps no training rows, and a class that the new rows lack, or nearly, would be forgotten
within a few steps. So each worker rank draws rows at random, has the earlier model label them, and
trains on the surest of each such class. A class with no rows of any kind is left out of the loss.
Other classes get none, since made-up rows would also claim the places that a new class should take.
Real rows have the last word: no made-up row repeats an answer where they show it to be wrong, and a
class whose own rows now have another label is left to fade.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array

from dask_strata.learning.data.encoding import POOLED
from dask_strata.learning.data.rows import TOP_RANK, VECTOR_UNIT, Buckets, Rows, Shape
from dask_strata.learning.model.scoring import Scorer
from dask_strata.learning.model.warm import WarmStart
from dask_strata.learning.nn.network import Network
from dask_strata.learning.runtime.group import Group
from dask_strata.learning.train.pooling import first_bucket, pooled_sample

#: A rank's rows that are drawn for each that it keeps, and the most that it keeps.
_DRAWN, _MOST_ROWS, _FEWEST_ROWS, _MOST_BYTES = 6, 2**15, 2**10, 2**22
#: The most multiplications that labelling may take: in all, and for each second of the fit.
_MOST_WORK, _WORK_A_SECOND = 2e10, 1e9
#: With fewer rows than this, a class is not rehearsed.
_ROWS_A_CLASS = 8
#: A class is rehearsed as far as its real rows fall short of this share of an even split, and of
#: this share of what the earlier model gives it. Otherwise one that was always rare would swell.
_SCARCE, _FALLEN = 0.1, 0.4
#: No class gets more than so many times an even split of the made-up rows.
_MOST_SHARES = 5
#: The share of a made-up row's values that real rows have.
_REAL = 0.7
#: So many real rows may overrule made-up ones, each as far away as its so-manyth neighbour.
_JUDGES, _REACH = 2048, 4
#: Among more columns, or with vectors or sparse features, made-up rows lie far from all real ones.
_FEW_COLUMNS = 32
#: An answer is sure from this probability.
_SURE = 0.9
#: A new label is an old class's new name only if the earlier model is as sure of this share of its
#: rows as of all but this quantile of its right answers. A truly new class gets many doubtful ones.
_FAMILIAR, _UNSURE = 0.8, 0.03


class Rehearsal:
    """A rank's rows and its made-up ones, as `Buckets`. Building it is a collective.

    Attributes
    ----------
    unseen
        For each class, whether no rank has rows of it, real or made up.
    """

    def __init__(
        self, rows: Buckets, shape: Shape, start: WarmStart, group: Group, seed: int, seconds: float
    ) -> None:
        self._rows = rows
        self._made: list[Rows] = []
        self.unseen = start.absent
        if shape.bin_means or not start.is_small:
            return
        real = first_bucket(rows, shape)
        counts = _class_counts(real.labels, shape, group)
        if not _needs(counts, 1.0)[start.origins >= 0].any():
            return
        is_narrow = len(shape.knots) + len(shape.n_codes) <= _FEW_COLUMNS
        is_narrow &= not (shape.n_sparse or shape.vectors)
        judges = pooled_sample(real, group, _JUDGES) if is_narrow else Rows.none(shape)
        earlier = _Earlier(start, group.device)
        rng = np.random.default_rng([seed, group.rank, 0x4EA5])
        gone = _relabelled(real.take(rng.permutation(len(real))[:_JUDGES]), earlier, shape, group)
        made = replace(Rows.none(shape), labels=np.zeros(0, np.int32))
        if n_rows := sum(rows.sizes):
            made = _made_up(real, n_rows, counts, judges, earlier, rng, seconds)
        is_short = _class_counts(made.labels, shape, group) < _ROWS_A_CLASS
        self.unseen = start.absent & is_short & ~gone
        kept, n = np.flatnonzero(~(self.unseen | gone)[made.labels]), len(rows.sizes)
        self._made = [made.take(kept[i::n]) for i in range(n)]

    @property
    def sizes(self) -> Sequence[int]:
        added = [*map(len, self._made)] or [0] * len(self._rows.sizes)
        return [size + more for size, more in zip(self._rows.sizes, added, strict=True)]

    def read(self, bucket: int) -> Rows:
        own = self._rows.read(bucket)
        return Rows.concat([own, self._made[bucket]]) if self._made else own


class _Earlier:
    """The earlier model, answering with the new numbers of its classes."""

    def __init__(self, start: WarmStart, device: torch.device) -> None:
        self.network = Network.unpack(start.snapshot.meta, torch.device("cpu"))
        self._scorer = Scorer(start.snapshot, device)
        self._numbers = np.empty(self.network.shape.n_classes, np.int32)
        self.knows = start.origins >= 0
        self._numbers[start.origins[self.knows]] = np.flatnonzero(self.knows)

    def answers(self, rows: Rows) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """Each row's best class, and its probability."""
        best, chances = self._scorer.top_k(_as_known(rows, self.network.shape), 1)
        return self._numbers[best[:, 0]], chances[:, 0]


def _relabelled(real: Rows, earlier: _Earlier, shape: Shape, group: Group) -> NDArray[np.bool_]:
    """Whether each class was renamed or merged: most answers that name it are sure, and wrong."""
    said, chances = earlier.answers(real)
    labels = said if real.labels is None else real.labels
    is_right = said == labels
    usual = np.quantile(chances[is_right], _UNSURE) if is_right.any() else _SURE
    as_sure, each = (_class_counts(own, shape, group) for own in (labels[chances >= usual], labels))
    is_sure = (chances >= _SURE) & (earlier.knows | (as_sure > _FAMILIAR * each))[labels]
    wrong, given = (_class_counts(own, shape, group) for own in (said[is_sure & ~is_right], said))
    return (wrong >= max(_ROWS_A_CLASS, _SCARCE * given.mean())) & (2 * wrong > given)


def _class_counts(labels: NDArray[Any] | None, shape: Shape, group: Group) -> NDArray[np.float32]:
    """How many of all ranks' labels each class has."""
    own = np.bincount([] if labels is None else labels, minlength=shape.n_classes)
    group.add_up(counts := torch.tensor(own, dtype=torch.float32, device=group.device))
    return counts.cpu().numpy()


def _needs(counts: NDArray[np.float32], shares: NDArray[np.float64] | float) -> NDArray[Any]:
    """From 0 to 1, how short of rows each class is, if those `shares` of all rows are usual."""
    enough = np.minimum(_SCARCE * counts.mean(), _FALLEN * shares * counts.sum())
    return np.asarray(1 - counts / np.maximum(enough, 1e-9)).clip(0)


def _made_up(
    real: Rows,
    n_rows: int,
    counts: NDArray[np.float32],
    judges: Rows,
    earlier: _Earlier,
    rng: np.random.Generator,
    seconds: float,
) -> Rows:
    network, n_classes = earlier.network, earlier.network.shape.n_classes
    matrices = (size for name, size in network.sizes.items() if name.endswith("matrix"))
    work = sum(map(math.prod, matrices)) + n_classes * network.width
    n_kept = min(
        max(2 * n_rows, _FEWEST_ROWS),
        _MOST_ROWS,
        _MOST_BYTES * len(real) / real.nbytes,
        min(_MOST_WORK, _WORK_A_SECOND * seconds) / work / _DRAWN,
    )
    drawn = _random_rows(real, network.shape, max(1, int(_DRAWN * n_kept)), rng)
    answers, chances = earlier.answers(drawn)
    order = np.lexsort((-chances, answers))
    places = np.arange(len(order)) - np.searchsorted(answers[order], answers[order])
    shares = np.bincount(answers, minlength=len(counts)) / len(answers)
    needs = _needs(counts, shares) * earlier.knows
    quotas = n_kept * needs / max(needs.sum(), n_classes / _MOST_SHARES)
    kept = rng.permutation(order[places < quotas[answers[order]]])
    made = replace(drawn.take(kept), labels=answers[kept])
    if len(judges) > _REACH:
        said, _ = earlier.answers(judges)
        made = made.take(np.flatnonzero(~_overruled(made, judges, said)))
    if real.weights is None:
        return made
    return replace(made, weights=np.full(len(made), real.weights.mean(), np.float32))


def _overruled(made: Rows, judges: Rows, said: NDArray[np.int32]) -> NDArray[np.bool_]:
    """Whether each row has the answer that was wrongly `said` of a real row right beside it."""
    points = _points(judges)
    reaches = torch.cdist(points, points).kthvalue(_REACH + 1).values.numpy()
    found = [torch.cdist(block, points).min(1) for block in _points(made).split(_JUDGES)]
    apart, at = (torch.cat(own).numpy() for own in zip(*found, strict=True))
    # The margin is for rounding, between rows that are equal.
    is_beside = apart <= reaches[at] + 1e-6
    return np.asarray(is_beside & (said != judges.labels)[at] & (said[at] == made.labels))


def _points(rows: Rows) -> torch.Tensor:
    """Ranks lie from 0 to 1, and any two categories about 1 apart, on circles."""
    angles = np.hstack([rows.categories, 2.4 * rows.categories])
    return torch.tensor(np.hstack([rows.ranks / TOP_RANK, np.sin(angles), np.cos(angles)]))


def _as_known(rows: Rows, earlier: Shape) -> Rows:
    """The earlier model has no code for a new category."""
    is_known = rows.categories < np.array(earlier.n_codes)
    return replace(rows, categories=np.where(is_known, rows.categories, POOLED))


def _random_rows(real: Rows, shape: Shape, n_rows: int, rng: np.random.Generator) -> Rows:
    """Most values are from `real` rows, each from another, and the rest are any that may be."""

    def mixed(seen: NDArray[Any], any_: NDArray[Any]) -> NDArray[Any]:
        picked = np.take_along_axis(seen, rng.integers(len(seen), size=any_.shape), 0)
        return np.where(rng.random(any_.shape) < _REAL, picked, any_.astype(seen.dtype))

    knots = np.maximum(shape.knots, 1).astype(np.int64)
    ranks = rng.integers(knots, size=(n_rows, len(knots))) * TOP_RANK / np.maximum(knots - 1, 1)
    n_codes = np.array(shape.n_codes, np.int64)
    codes = rng.integers(n_codes, size=(n_rows, len(n_codes)))
    made = Rows(mixed(real.ranks, ranks.round()), mixed(_as_known(real, shape).categories, codes))
    if real.vectors is not None:
        noise = VECTOR_UNIT * rng.standard_normal((n_rows, real.vectors.shape[1]), np.float32)
        made = replace(made, vectors=mixed(real.vectors, noise))
    if real.entries is not None:
        like = real.entries[rng.integers(len(real), size=n_rows)]
        features = rng.integers(shape.n_sparse, size=like.nnz, dtype=like.indices.dtype)
        made = replace(made, entries=csr_array((like.data, features, like.indptr), like.shape))
    return made
