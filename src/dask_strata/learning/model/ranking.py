"""How well a model of two classes ranks rows, from a table that merges over partitions.

The table has the weight of each class at each distinct score, and so is exact. Once it outgrows
`MOST_SCORES`, log-odds are rounded down to multiples of `STEP`, which ties rows that are closer.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit

from dask_strata.columns.ragged import Flags, Floats

MOST_SCORES = 2**18
STEP = 2.0**-12


@dataclass(frozen=True, eq=False)
class Ranking:
    #: Ascending log-odds of the second class.
    scores: Floats
    #: Two rows: the weight at each score of the other rows, and of those of the second class.
    weights: Floats
    rounded: bool

    @classmethod
    def of(cls, chances: NDArray[np.float32], positive: Flags, weights: Floats) -> Self:
        both = np.stack([weights * ~positive, weights * positive])
        return cls._grouped(logit(chances.astype(np.float64)), both, rounded=False)

    @classmethod
    def _grouped(cls, scores: Floats, weights: Floats, *, rounded: bool) -> Self:
        distinct, at = np.unique(
            np.floor(scores / STEP) * STEP if rounded else scores, return_inverse=True
        )
        if len(distinct) > MOST_SCORES and not rounded:
            return cls._grouped(scores, weights, rounded=True)
        sums = np.stack([np.bincount(at, row, len(distinct)) for row in weights], dtype=float)
        return cls(distinct, sums, rounded)

    def __add__(self, other: Self) -> Self:
        return self._grouped(
            np.concatenate([self.scores, other.scores]),
            np.concatenate([self.weights, other.weights], axis=1),
            rounded=self.rounded or other.rounded,
        )

    def __sizeof__(self) -> int:
        return self.scores.nbytes + self.weights.nbytes

    def metrics(self) -> dict[str, float]:
        """As scikit-learn defines them, also where the rows are all of one class."""
        negative, positive = self.weights[:, self.weights.any(0)][:, ::-1] / self.weights.max()
        found, wrong = positive.cumsum(), negative.cumsum()
        area, precision = math.nan, 0.0
        if found[-1]:
            precision = np.sum(positive * found / (found + wrong)) / found[-1]
        if found[-1] and wrong[-1]:
            area = np.sum(negative / wrong[-1] * (found - positive / 2)) / found[-1]
        return {"roc_auc": float(area), "average_precision": float(precision)}
