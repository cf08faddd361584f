"""`dask-strata evaluate`."""

from dask_strata.errors import InvalidValueError
from dask_strata.pipelines.cli.common import Result, check_columns, table_lines
from dask_strata.pipelines.clusters.session import Session
from dask_strata.pipelines.dataset import Dataset
from dask_strata.pipelines.estimators.classifier import ShardedClassifier
from dask_strata.pipelines.estimators.tasks import load_learner


def evaluate(
    session: Session, model: str, data: Dataset, label: str, weights: str | None, by_class: bool
) -> Result:
    check_columns(data, label, weights)
    loaded = load_learner(model)
    if not by_class:
        with session.working():
            metrics = loaded.evaluate(data, label, weights)
        return Result(metrics, table_lines(["metric", "value"], metrics.items()))
    if not isinstance(loaded, ShardedClassifier):
        raise InvalidValueError(f"--by-class is for a classifier, and {model} holds a regressor.")
    with session.working():
        table = loaded.evaluate_classes(data, label, weights).reset_index()
    rows = ([str(name), *figures] for name, *figures in table.itertuples(index=False))
    return Result({"classes": table.to_dict("records")}, table_lines(list(table), rows))
