"""Exact scores boiled down to a few figures a row, and the metrics' sums, all on the device.

The figures of disjoint ranges of classes merge, so no rows x classes or classes x classes matrix is
ever held, and ranks exchange only the figures.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import entr
from torch import Tensor

from dask_strata.learning.model.tally import MetricTally
from dask_strata.learning.nn.softmax import chunk_classes

# Where scikit-learn clips the log loss of float32 probabilities.
_MOST_LOSS = -math.log(np.finfo(np.float32).eps)


class Bonus(NamedTuple):
    """For each row, a few classes and what to add to their scores."""

    classes: Tensor
    amounts: Tensor


class Scores(NamedTuple):
    """For each row, over some classes: the log-sum-exp, the label's score and the k best.

    A label that is not among the classes, and places beyond their number, score minus infinity.
    """

    log_sum: Tensor
    target: Tensor
    best: Tensor
    classes: Tensor

    @staticmethod
    def none(n_rows: int, k: int, device: torch.device) -> Scores:
        """Return the scores over no classes."""
        best = torch.full((n_rows, k), -math.inf, device=device)
        return Scores(best[:, 0], best[:, 0], best, torch.zeros_like(best, dtype=torch.int64))

    @staticmethod
    def merge(parts: Sequence[Scores]) -> Scores:
        """Return the scores over all the parts' classes, with as many best as the first has."""
        log_sums, targets, best, classes = zip(*parts, strict=True)
        top = torch.cat(best, 1).topk(best[0].shape[1])
        return Scores(
            torch.stack(log_sums).logsumexp(0),
            torch.stack(targets).amax(0),
            top.values,
            torch.cat(classes, 1).gather(1, top.indices),
        )

    def including(
        self,
        embeddings: Tensor,
        labels: Tensor,
        weights: Tensor,
        start: int,
        bonus: Bonus | None = None,
    ) -> Scores:
        """Return these scores with more classes, which are numbered from ``start``."""
        merged, k = self, self.best.shape[1]
        chunk = max(k, 4 * chunk_classes(len(embeddings), embeddings.device))
        for low in range(0, len(weights), chunk):
            scores = embeddings @ weights[low : low + chunk].T
            if bonus:
                at = bonus.classes - (start + low)
                valid = at.clamp(0, scores.shape[1] - 1)
                scores.scatter_add_(1, valid, bonus.amounts * (valid == at))
            at = labels - (start + low)
            valid = at.clamp(0, scores.shape[1] - 1)
            target = scores.gather(1, valid[:, None])[:, 0].masked_fill(valid != at, -math.inf)
            best, classes = scores.topk(min(k, scores.shape[1]))
            log_sum = best[:, 0] + scores.sub_(best[:, :1]).exp_().sum(1).log()
            merged = Scores.merge([merged, Scores(log_sum, target, best, classes + start + low)])
        return merged


class MetricCounts:
    """A tally on the device. Labels from ``n_classes`` on stand for the ``unseen`` classes."""

    def __init__(self, n_classes: int, unseen: NDArray[np.int64], device: torch.device) -> None:
        self._names = np.concatenate([np.arange(n_classes), unseen])
        self._by_class = torch.zeros(3, len(self._names), dtype=torch.float64, device=device)
        self._occurs = torch.zeros(len(self._names), dtype=torch.bool, device=device)
        self._sums = self._by_class.new_zeros(3)
        self.n_rows = 0

    def add(self, scores: Scores, labels: Tensor, weights: Tensor) -> None:
        """Count rows, given their best five over all classes."""
        weights, predicted = weights.double(), scores.classes[:, 0]
        self.n_rows += len(labels)
        self._by_class[0].index_add_(0, labels, weights)
        self._by_class[1].index_add_(0, predicted, weights)
        self._by_class[2].index_add_(0, labels, weights * (labels == predicted))
        self._occurs.index_fill_(0, torch.cat([labels, predicted]), True)
        losses = (scores.log_sum - scores.target).clamp(max=_MOST_LOSS)
        among_best = (scores.classes == labels[:, None]).any(1)
        misses = (-losses).expm1().square()
        self._sums.addmv_(torch.stack([among_best, losses, misses]).double(), weights)

    def squared_miss(self) -> float:
        """Return the mean square of the probability that the labels did not get.

        It ranks models more steadily than accuracy, and unlike log loss it is not ruled by a few
        confident mistakes.
        """
        return float(self._sums[2] / self._by_class[0].sum())

    def metrics(self) -> dict[str, float]:
        """Return the figures of a record. `skill` is the share of a guess's log loss saved."""
        tally = self.read()
        found, guessed = (
            tally.metrics(),
            float(entr(tally.by_class[0] / tally.by_class[0].sum()).sum()),
        )
        return {**found, "skill": 1 - found["log_loss"] / guessed if guessed else 0.0}

    def read(self) -> MetricTally:
        top_5, log_loss, _ = self._sums.tolist()
        by_class = self._by_class[:, self._occurs].cpu().numpy()
        return MetricTally(self._names[self._occurs.cpu().numpy()], by_class, top_5, log_loss)
