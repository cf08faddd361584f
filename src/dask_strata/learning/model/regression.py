"""What one task does with a fitted regressor and a partition."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from dask_strata.columns.ragged import Floats
from dask_strata.device import to_host
from dask_strata.learning.data.features import FeatureLayout
from dask_strata.learning.data.rows import Rows
from dask_strata.learning.data.target import read_target
from dask_strata.learning.model.fitted import Model
from dask_strata.learning.model.residuals import PINBALL_AT, Residuals
from dask_strata.partition import Partition

if TYPE_CHECKING:
    from dask_strata.learning.model.scoring import Scorer

_ROWS_AT_ONCE = 16_384


def estimates(partition: Partition, model: Model, layout: FeatureLayout, q: Floats) -> Floats:
    """For each row, its mean and then its quantiles."""
    return estimates_of(model, *model.prepare(partition, replace(layout, label=None)), q)


def estimates_of(model: Model, scorer: "Scorer", rows: Rows, q: Floats) -> Floats:
    bins = model.encoder.target
    assert bins is not None
    found = np.empty((len(rows), 1 + len(q)))
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        block = np.arange(start, min(start + _ROWS_AT_ONCE, len(rows)))
        chances = scorer.probabilities(rows.take(block), bins.temperature)
        found[block, 0] = bins.mean(chances)
        if len(q):
            found[block, 1:] = bins.quantiles(chances, q)
    return found


def means(partition: Partition, model: Model, layout: FeatureLayout) -> Floats:
    return estimates(partition, model, layout, np.empty(0))[:, 0]


def quantiles(partition: Partition, model: Model, layout: FeatureLayout, q: Floats) -> Floats:
    return estimates(partition, model, layout, q)[:, 1:]


def mean_series(partition: Partition, model: Model, layout: FeatureLayout) -> pd.Series:
    return estimate_frame(partition, model, layout, np.empty(0))["prediction"]


def estimate_frame(
    partition: Partition, model: Model, layout: FeatureLayout, q: Floats
) -> pd.DataFrame:
    return as_frame(estimates(partition, model, layout, q), q, to_host(partition.table.index))


def as_frame(found: Floats, q: Floats, index: pd.Index) -> pd.DataFrame:
    return pd.DataFrame(found, index, ["prediction", *(f"quantile_{x}" for x in q.tolist())])


def residuals(
    partition: Partition, model: Model, layout: FeatureLayout
) -> tuple[Residuals, int, int]:
    """The averages behind the metrics, the number of rows, and how many of them have no target."""
    assert layout.label is not None
    target, weights = read_target(partition, *layout.label), layout.weights(partition)
    weights = np.ones(len(target)) if weights is None else weights
    counted = ~np.isnan(target) & (weights > 0)
    found = estimates(partition, model, layout, PINBALL_AT)[counted]
    own = Residuals.of(target[counted], found[:, 0], found[:, 1:], weights[counted])
    return own, len(target), int(np.isnan(target).sum())
