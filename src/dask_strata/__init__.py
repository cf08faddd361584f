"""Trustworthy quantiles, reusable bins and many-class models for tables too large for memory.

The names below are the public interface. Each loads on first use, because importing Dask and
scikit-learn takes seconds.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dask_strata.errors import StrataError as StrataError
    from dask_strata.index.row_features import RowFeatureIndex as RowFeatureIndex
    from dask_strata.learning.nn.shards import shard_index as shard_index
    from dask_strata.pipelines.arrays.quantiles import quantile_along as quantile_along
    from dask_strata.pipelines.clusters.connecting import connect as connect
    from dask_strata.pipelines.dataset import Dataset as Dataset
    from dask_strata.pipelines.dataset import open_dataset as open_dataset
    from dask_strata.pipelines.estimators.binner import QuantileBinner as QuantileBinner
    from dask_strata.pipelines.estimators.classifier import ShardedClassifier as ShardedClassifier
    from dask_strata.pipelines.estimators.regressor import ShardedRegressor as ShardedRegressor
    from dask_strata.pipelines.estimators.scaler import RobustScaler as RobustScaler
    from dask_strata.pipelines.estimators.transformer import (
        QuantileTransformer as QuantileTransformer,
    )
    from dask_strata.pipelines.exact import exact_quantile as exact_quantile
    from dask_strata.pipelines.jobs.errors import DriftError as DriftError
    from dask_strata.pipelines.jobs.running import run_job as run_job
    from dask_strata.pipelines.one_pass import sketch as sketch
    from dask_strata.pipelines.sketching import Sketch as Sketch

__version__ = "0.1.0"

_HOMES = {
    "Dataset": "pipelines.dataset",
    "DriftError": "pipelines.jobs.errors",
    "QuantileBinner": "pipelines.estimators.binner",
    "QuantileTransformer": "pipelines.estimators.transformer",
    "RobustScaler": "pipelines.estimators.scaler",
    "RowFeatureIndex": "index.row_features",
    "ShardedClassifier": "pipelines.estimators.classifier",
    "ShardedRegressor": "pipelines.estimators.regressor",
    "Sketch": "pipelines.sketching",
    "StrataError": "errors",
    "connect": "pipelines.clusters.connecting",
    "exact_quantile": "pipelines.exact",
    "open_dataset": "pipelines.dataset",
    "quantile_along": "pipelines.arrays.quantiles",
    "run_job": "pipelines.jobs.running",
    "shard_index": "learning.nn.shards",
    "sketch": "pipelines.one_pass",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
