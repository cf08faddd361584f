"""`dask-strata predict`."""

from collections.abc import Sequence

from dask_strata.graphs.io.writing import results_folder, write_parts
from dask_strata.pipelines.cli.common import Result, column_names
from dask_strata.pipelines.clusters.session import Session
from dask_strata.pipelines.dataset import Dataset, feed_for
from dask_strata.pipelines.estimators.classifier import ShardedClassifier, prediction_frame
from dask_strata.pipelines.views.text import counted


def predict(
    session: Session, model: str, data: Dataset, output: str, keep: Sequence[str], top_k: int
) -> Result:
    loaded = ShardedClassifier.load(model)
    frame = prediction_frame(loaded, data, keep=column_names(data, keep), k=top_k)
    with results_folder(output, feed_for(data)) as draft, session.working():
        rows = write_parts(feed_for(frame), draft)
    facts = {"output": output, "rows": rows, "columns": frame.columns}
    return Result(facts, [f"Wrote predictions for {counted(rows, 'row')} to {output}."])
