"""A classifier's metrics on labelled rows, from sums that add up over partitions."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from dask_strata.learning.data import vocabulary
from dask_strata.learning.data.features import FeatureLayout
from dask_strata.learning.model.fitted import Model
from dask_strata.learning.model.ranking import Ranking
from dask_strata.learning.model.tally import MetricTally
from dask_strata.partition import Partition, name_index


@dataclass(frozen=True, eq=False)
class Evaluation:
    tally: MetricTally
    #: Kept for a model of two classes.
    ranking: Ranking | None
    #: The labels that were not fitted, by their numbers in the tally.
    unseen: dict[int, Hashable]

    def __add__(self, other: Self) -> Self:
        ranking = self.ranking + other.ranking if self.ranking and other.ranking else None
        return type(self)(self.tally + other.tally, ranking, self.unseen | other.unseen)

    def __sizeof__(self) -> int:
        return self.tally.__sizeof__() + (self.ranking.__sizeof__() if self.ranking else 0)

    @property
    def weight(self) -> float:
        with np.errstate(over="ignore"):
            return float(self.tally.by_class.sum())

    def metrics(self) -> dict[str, float]:
        return self.tally.metrics() | (self.ranking.metrics() if self.ranking else {})

    def by_class(self, classes: pd.Index) -> pd.DataFrame:
        """A row for each class that was a label or a prediction, sorted."""
        numbers = self.tally.classes
        order = np.argsort(numbers)
        labels = classes.take(numbers[order][numbers[order] >= 0])
        if self.unseen:
            unseen = [self.unseen[number] for number in sorted(self.unseen)]
            labels = name_index([*unseen, *labels])
        frame = pd.DataFrame(self.tally.class_metrics()).take(order).set_axis(labels)
        return frame.take(vocabulary.sort_order(labels)).rename_axis("class")


def evaluate(
    partition: Partition, model: Model, layout: FeatureLayout
) -> tuple[Evaluation, int, int]:
    """The sums, the number of rows, and how many of them have no label."""
    weights, (codes, values) = layout.weights(partition), layout.labels(partition)
    unit = 1.0 if weights is None else float(weights.max(initial=0)) or 1.0
    scorer, rows = model.prepare(partition, replace(layout, weight_unit=unit))
    own = scorer.tally(rows)
    sums = MetricTally(own.classes, own.by_class * unit, own.top_5 * unit, own.log_loss * unit)
    ranking = None
    if len(model.encoder.classes) == 2:
        amounts = np.ones(len(rows)) if weights is None else weights[codes >= 0]
        ranking = Ranking.of(
            scorer.probabilities(rows)[:, 1], np.asarray(rows.labels) == 1, amounts
        )
    numbers = model.encoder.class_numbers(values)
    unseen = dict(zip(numbers[numbers < 0].tolist(), values[numbers < 0].tolist(), strict=True))
    return Evaluation(sums, ranking, unseen), partition.n_rows, partition.n_rows - len(rows)
