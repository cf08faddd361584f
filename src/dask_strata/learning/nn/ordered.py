"""The loss and the validation of classes that are the ordered bins of a numeric target.

At each border between two bins, a row's distribution gives some chance to the side that its target
is on. The loss adds up, over the borders, the log loss of that chance and its squared miss times
the distance between the two bins. The second sum is the continuous ranked probability score (CRPS).
Both are least for the true distribution, and unlike cross-entropy they count a near miss as near.
Each is scaled so that a model that ignores the features has a loss of 1.

There are few bins, so every rank gathers all of their weights.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from scipy.special import entr
from torch import Tensor
from torch.nn import functional

from dask_strata.learning.data.levels import LEVELS
from dask_strata.learning.data.rows import Shape
from dask_strata.learning.nn.shards import shard_range
from dask_strata.learning.runtime.group import Group

_LEAST_CHANCE = 1e-12
#: No distance counts for more than so many times the median one, or one outlier would be all.
_WIDEST_GAP = 30
_TEMPERATURES = [2 ** (i / 2) for i in range(-2, 4)]


class Borders:
    """The borders between the bins of a `Shape`, on a device.

    Attributes
    ----------
    values, unit
        The bins' means, less their mean, as multiples of their range, which is `unit`.
    gaps, log_weight
        What each border's squared miss, and any border's log loss, is multiplied by.
    """

    def __init__(self, shape: Shape, device: torch.device) -> None:
        means, shares = np.array(shape.bin_means), np.array(shape.bin_shares)
        below = shares.cumsum()[:-1].clip(1e-9, 1 - 1e-9)
        gaps = np.diff(means)
        usual = np.median(gaps) if len(gaps) else 1.0
        gaps = np.minimum(gaps, _WIDEST_GAP * usual) / usual
        self.gaps = torch.tensor(gaps / (gaps @ (below * (1 - below))), device=device).float()
        self.log_weight = 1 / (float((entr(below) + entr(1 - below)).sum()) or 1.0)
        self.unit = float(np.ptp(means)) or 1.0
        self.values = torch.tensor((means - means @ shares) / self.unit, device=device)
        self.numbers = torch.arange(len(below), device=device)

    def losses(self, scores: Tensor, labels: Tensor) -> Tensor:
        chances = scores.softmax(1)
        # Summing from each end keeps the digits of a small chance.
        below, above = chances.cumsum(1)[:, :-1], chances.flip(1).cumsum(1).flip(1)[:, 1:]
        right = torch.where(self.numbers >= labels[:, None], below, above)
        logs = (right + _LEAST_CHANCE).log().sum(1)
        return ((1 - right).square() @ self.gaps - self.log_weight * logs) / 2

    def all_weights(self, own: Tensor, group: Group) -> Tensor:
        """Return the weights of all bins, given this shard's. It is a collective."""
        if group.size == 1:
            return own
        _, longest = shard_range(len(self.values), group.size, 0)
        padded = functional.pad(own, (0, 0, 0, longest - len(own)))
        return group.gather(padded).flatten(0, 1)[: len(self.values)]


class OrderedLoss:
    """One step's loss and gradients, as `ShardedSoftmax` gives them. Building it is a collective.

    ``embeddings``, ``labels`` and ``shares`` cover all ranks' rows, and ``own`` is this shard.
    """

    def __init__(
        self,
        embeddings: Tensor,
        labels: Tensor,
        shares: Tensor,
        own: Tensor,
        borders: Borders,
        group: Group,
    ) -> None:
        n_rows = len(labels) // group.size
        mine = slice(group.rank * n_rows, (group.rank + 1) * n_rows)
        weights = borders.all_weights(own, group)
        scores = (embeddings[mine] @ weights.T).requires_grad_()
        losses = borders.losses(scores, labels[mine])
        (pull,) = torch.autograd.grad(losses, scores, shares[mine])
        self.embedding_gradient = pull @ weights

        figures = shares.new_zeros(2, len(labels))
        figures[0, mine], figures[1, mine] = losses.detach(), scores.argmax(1) == labels[mine]
        sums = torch.cat([figures.flatten(), (pull.T @ embeddings[mine]).flatten()])
        group.add_up(sums)
        self.losses, self.correct = sums[: figures.numel()].view_as(figures)
        start, stop = shard_range(len(weights), group.size, group.rank)
        self._gradient = sums[figures.numel() :].view_as(weights)[start:stop]

    def class_gradients(self) -> Iterator[tuple[slice, Tensor]]:
        if len(self._gradient):
            yield slice(0, len(self._gradient)), self._gradient


class OrderedCounts:
    """The sums of a validation, at several temperatures. A target counts as its bin's mean.

    Building it from this shard's weights, ``own``, is a collective.
    """

    def __init__(self, borders: Borders, own: Tensor, group: Group) -> None:
        self._borders, self._weights = borders, borders.all_weights(own, group)
        self._by_bin = torch.zeros_like(borders.values)
        #: By temperature: the CRPS, the squared error and the loss.
        self._sums = self._by_bin.new_zeros(len(_TEMPERATURES), 3)
        self._levels = self._by_bin.new_tensor(LEVELS[1:-1])
        #: By temperature, the weight of the targets below each level.
        self._below = self._by_bin.new_zeros(len(_TEMPERATURES), len(self._levels))
        self._squared_weights = self._by_bin.new_zeros(())

    def add(self, embeddings: Tensor, labels: Tensor, weights: Tensor) -> None:
        borders, scores, weights = self._borders, embeddings @ self._weights.T, weights.double()
        self._by_bin.index_add_(0, labels, weights)
        is_below = (borders.numbers >= labels[:, None]).float()
        self._squared_weights += weights @ weights
        for sums, below, temperature in zip(self._sums, self._below, _TEMPERATURES, strict=True):
            chances = (scores / temperature).softmax(1)
            reached = chances.cumsum(1)
            crps = (reached[:, :-1] - is_below).square() @ borders.gaps
            errors = chances.double() @ borders.values - borders.values[labels]
            losses = borders.losses(scores / temperature, labels)
            sums.addmv_(torch.stack([crps.double(), errors.square(), losses.double()]), weights)
            # A target's level is taken to be anywhere in the stretch that its bin covers.
            own, top = (each.gather(1, labels[:, None]) for each in (chances, reached))
            parts = 1 - (top - self._levels) / own.clamp(min=_LEAST_CHANCE)
            below.addmv_(parts.clamp(0, 1).T, weights)

    def squared_miss(self) -> float:
        """Return what ranks models: the CRPS at the best temperature."""
        return float(self._sums[:, 0].min() / self._by_bin.sum())

    def metrics(self) -> dict[str, Any]:
        """Return the figures of a record.

        `skill` is the share of a guess's CRPS that is saved, and `cells` lists the rows between
        each two of `LEVELS`.
        """
        borders, total = self._borders, float(self._by_bin.sum())
        crps, squares, losses = (self._sums / total).T.tolist()
        best = int(np.argmin(losses))
        below = self._by_bin.cumsum(0)[:-1] / total
        guessed = float((below * (1 - below)) @ borders.gaps.double())
        temperature = _best_temperature(losses, best)
        return {
            "loss": losses[best],
            "rmse": math.sqrt(squares[best]) * borders.unit,
            "skill": 1 - min(crps) / guessed if guessed > 0 else 0.0,
            "temperature": temperature,
            "cells": self._cells(temperature),
        }

    def _cells(self, temperature: float) -> list[float]:
        """Rows of unequal weight count as the fewer equal ones that would tell as much."""
        total = self._by_bin.sum()
        shares = np.diff((self._below / total).tolist(), prepend=0, append=1).clip(0)
        # A tail's share bends between two temperatures, and its root much less.
        at, tried = math.log(temperature), np.log(_TEMPERATURES)
        shares = np.square([np.interp(at, tried, roots) for roots in np.sqrt(shares).T])
        return list((shares / shares.sum() * float(total**2 / self._squared_weights)).tolist())


def _best_temperature(losses: list[float], best: int) -> float:
    """Return the lowest point of a parabola through the best of those tried and its neighbours."""
    if max(losses) == min(losses):
        return 1.0
    if best in (0, len(losses) - 1):
        return float(_TEMPERATURES[best])
    before, at, after = losses[best - 1 : best + 2]
    shift = (before - after) / (before - 2 * at + after) / 2
    return float(_TEMPERATURES[best] * (_TEMPERATURES[1] / _TEMPERATURES[0]) ** shift)
