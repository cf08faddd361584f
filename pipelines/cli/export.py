"""`dask-strata export`."""

from collections.abc import Sequence

from dask_strata import atomic, urls
from dask_strata.errors import InvalidValueError, OccupiedPathError
from dask_strata.pipelines.cli.common import Result, shares
from dask_strata.pipelines.clusters.session import Session
from dask_strata.pipelines.estimators.regressor import ShardedRegressor
from dask_strata.pipelines.estimators.tasks import load_learner


def export(_: Session, model: str, output: str, overwrite: bool, q: Sequence[str]) -> Result:
    fs, target = atomic.located(output)
    with atomic.reading(output):
        is_taken = fs.lexists(target)
    if is_taken and not overwrite:
        raise OccupiedPathError(f"{output} exists. Choose another path, or add --overwrite.")
    loaded = load_learner(model)
    if not q:
        loaded.to_onnx(output)
    elif isinstance(loaded, ShardedRegressor):
        loaded.to_onnx(output, shares(q))
    else:
        raise InvalidValueError(f"-q is for a regressor, and {model} holds a classifier.")
    return Result({"output": urls.public(output)}, [f"Wrote the model to {urls.public(output)}."])
