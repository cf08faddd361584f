"""A job's bin stage: the frozen bins, and codes that are written once for each batch."""

from collections.abc import Collection, Sequence

from dask_strata.errors import InvalidValueError, listing
from dask_strata.graphs.io.writing import write_parts
from dask_strata.pipelines.dataset import feed_for
from dask_strata.pipelines.estimators.binner import QuantileBinner
from dask_strata.pipelines.jobs import reading
from dask_strata.pipelines.jobs.batches import OpenBatches
from dask_strata.pipelines.jobs.counts import Counts
from dask_strata.pipelines.jobs.output import Output
from dask_strata.pipelines.jobs.spec import JobSpec
from dask_strata.pipelines.sketching import narrowed


def frozen_bins(job: JobSpec, output: Output) -> QuantileBinner | None:
    """The published bins, if there are any. They must fit the job."""
    if not (path := output.published("binner")):
        return None
    frozen, stage = QuantileBinner.load(path), job.stages.bin
    if stage and stage.n_bins != frozen.n_bins:
        raise InvalidValueError(
            f"n_bins is {stage.n_bins}, but the frozen bins were fitted with "
            f"{frozen.n_bins}. Set it back, or run once with --refit."
        )
    if stage and (lost := job.not_features(frozen.n_bins_.index)):
        raise InvalidValueError(
            f"The frozen bins are also for {listing(lost)}, which the job no longer takes "
            "as a feature. Set it back, or run once with --refit."
        )
    return frozen


def fitted_bins(total: Counts, n_bins: int) -> QuantileBinner:
    # Bins for a column without values would turn all of its later values into missing ones.
    filled = narrowed(total.sketch, total.filled) if total.index.n_rows else total.sketch
    return QuantileBinner.from_sketch(filled, n_bins=n_bins)


def write_codes(
    output: Output,
    binner: QuantileBinner,
    carried: Collection[str],
    pending: Sequence[OpenBatches],
    typical: Sequence[str],
) -> list[str]:
    """Those of the `carried` batches stand. The result is the draft's `typical` files."""
    if carried:
        output.carry("codes", lambda name: name.partition("-")[0] in carried)
    for own in pending:
        write_parts(feed_for(binner.transform(own.data)), output.results("codes"), own.stems)
    paths = output.result_paths("codes")
    if typical and all(name.partition("-")[0] in carried for name in typical):
        paths = {n: p for n, p in paths.items() if n in typical or n.split("-")[0] not in carried}
    return reading.checked_codes(paths)
