"""Averages from which a regressor's metrics follow, and which merge over partitions.

Roots of mean squares stand in for sums of squares, so no scale of the target overflows.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from dask_strata.columns.ragged import Floats

#: The quantiles whose pinball losses are averaged.
PINBALL_AT = np.array([0.1, 0.5, 0.9])


@dataclass(frozen=True)
class Residuals:
    """The weight of some rows, their target's mean and standard deviation, and their errors."""

    weight: float = 0.0
    mean: float = 0.0
    deviation: float = 0.0
    rmse: float = 0.0
    mae: float = 0.0
    pinball: float = 0.0

    @classmethod
    def of(cls, target: Floats, predicted: Floats, quantiles: Floats, weights: Floats) -> Self:
        """`quantiles` are those at `PINBALL_AT`, and the weights are above 0."""
        if not len(target):
            return cls()
        with np.errstate(over="ignore"):
            weight = float(weights.sum())
        shares = weights / weight
        mean = float(target[0] + np.sum(shares * (target - target[0])))
        errors, above = target - predicted, target[:, None] - quantiles
        pinball = np.maximum(PINBALL_AT * above, (PINBALL_AT - 1) * above).mean(1)
        roots = (_root_mean_square(each, shares) for each in (target - mean, errors))
        means = (float(np.sum(shares * each)) for each in (np.abs(errors), pinball))
        return cls(weight, mean, *roots, *means)

    def __add__(self, other: Self) -> Self:
        if not self.weight or not other.weight:
            return self if self.weight else other
        weight = self.weight + other.weight
        a, b = self.weight / weight, other.weight / weight
        root_a, root_b, apart = math.sqrt(a), math.sqrt(b), other.mean - self.mean
        return type(self)(
            weight,
            self.mean + b * apart,
            math.hypot(root_a * self.deviation, root_b * other.deviation, root_a * root_b * apart),
            math.hypot(root_a * self.rmse, root_b * other.rmse),
            a * self.mae + b * other.mae,
            a * self.pinball + b * other.pinball,
        )

    def metrics(self) -> dict[str, float]:
        """As in scikit-learn, R² of a constant target is 1 if it is hit, and otherwise 0."""
        ratio = self.rmse / self.deviation if self.deviation else float(self.rmse > 0)
        return {
            "rmse": self.rmse,
            "mae": self.mae,
            "r2": 1 - ratio * ratio,
            "pinball": self.pinball,
        }


def _root_mean_square(values: Floats, shares: Floats) -> float:
    largest = float(np.abs(values).max()) or 1.0
    return largest * math.sqrt(np.sum(shares * (values / largest) ** 2))
