"""Sums from which the metrics follow, and which add up over partitions. Imports no PyTorch."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class MetricTally:
    """Weighted sums over some rows, in memory linear in the classes that occur.

    Attributes
    ----------
    classes
        Every class that was a label or a prediction. Negative ones were not in the training rows.
    by_class
        Three rows: each class's weight as the label, as the prediction, and as both at once.
    top_5, log_loss
        The weight of the rows whose label was among the best five, and the weighted log loss.
    """

    classes: NDArray[np.int64]
    by_class: NDArray[np.float64]
    top_5: float
    log_loss: float

    def __add__(self, other: MetricTally) -> MetricTally:
        classes, at = np.unique(np.concatenate([self.classes, other.classes]), return_inverse=True)
        both = np.concatenate([self.by_class, other.by_class], axis=1)
        by_class = np.stack([np.bincount(at, row, len(classes)) for row in both], dtype=float)
        return MetricTally(
            classes, by_class, self.top_5 + other.top_5, self.log_loss + other.log_loss
        )

    def __sizeof__(self) -> int:
        return self.classes.nbytes + self.by_class.nbytes

    def metrics(self) -> dict[str, float]:
        """Return the metrics as scikit-learn defines them. All are NaN if no row has weight."""
        names = ("accuracy", "top_5_accuracy", "log_loss", "balanced_accuracy", "macro_f1")
        labelled, _, right = self.by_class
        total = labelled.sum()
        if total == 0:
            return dict.fromkeys(names, math.nan)
        each = self.class_metrics()
        means = each["recall"][labelled > 0].mean(), each["f1"].mean()
        sums = np.array([right.sum(), self.top_5, self.log_loss])
        return dict(zip(names, map(float, (*sums / total, *means)), strict=True))

    def class_metrics(self) -> dict[str, NDArray[np.float64]]:
        """Return the metrics of each of ``classes``. One that would divide by zero is 0."""
        labelled, predicted, right = self.by_class
        wholes = {"precision": predicted, "recall": labelled, "f1": labelled / 2 + predicted / 2}
        shares = {name: right / np.where(right > 0, whole, 1) for name, whole in wholes.items()}
        return {**shares, "support": labelled}
