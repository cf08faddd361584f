"""`dask-strata evaluate`."""

from dask_strata.pipelines.cli.common import Result, check_columns, table_lines
from dask_strata.pipelines.clusters.session import Session
from dask_strata.pipelines.dataset import Dataset
from dask_strata.pipelines.estimators.classifier import ShardedClassifier


def evaluate(session: Session, model: str, data: Dataset, label: str) -> Result:
    check_columns(data, label)
    loaded = ShardedClassifier.load(model)
    with session.working():
        metrics = loaded.evaluate(data, label)
    return Result(metrics, table_lines(["metric", "value"], metrics.items()))
