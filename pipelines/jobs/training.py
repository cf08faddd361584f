"""A job's train and predict stages. Importing this imports PyTorch."""

from dask_strata.graphs.io.writing import write_parts
from dask_strata.pipelines.dataset import Dataset, feed_for
from dask_strata.pipelines.estimators.tasks import Learner, learner_for, results_frame
from dask_strata.pipelines.estimators.tasks import load_learner as load_learner
from dask_strata.pipelines.jobs import reading
from dask_strata.pipelines.jobs.spec import JobSpec


def fitted(job: JobSpec, data: Dataset, earlier: Learner | None) -> Learner:
    """From scratch, or going on from an `earlier` model of the same settings."""
    assert job.stages.train
    settings = job.stages.train.model_dump(exclude={"warm_start"})
    groups = settings.pop("groups")
    model = learner_for(**settings)
    if earlier is not None:
        # A saved model does not keep all of its settings.
        model = earlier.set_params(**model.get_params() | {"warm_start": True})
    data = reading.with_roles(job, data, job.label, job.weights, groups)
    return model.fit(data, job.label, job.weights, groups=groups)


def write_predictions(job: JobSpec, model: Learner, data: Dataset, folder: str) -> None:
    stage = job.stages.predict
    assert stage
    frame = results_frame(model, data, job.keep, stage.top_k, stage.quantiles)
    write_parts(feed_for(frame), folder)
