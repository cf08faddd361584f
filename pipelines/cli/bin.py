"""`dask-strata bin`."""

from collections.abc import Sequence

from dask_strata import atomic, checks, urls
from dask_strata.columns import structs
from dask_strata.errors import InvalidValueError, listing
from dask_strata.graphs.io.writing import BINNER, results_folder, write_parts
from dask_strata.pipelines.cli.common import Result, check_columns, column_names
from dask_strata.pipelines.clusters.session import Session
from dask_strata.pipelines.dataset import Dataset, feed_for, open_dataset
from dask_strata.pipelines.estimators.binner import QuantileBinner
from dask_strata.pipelines.roles import feature_names, passing_through
from dask_strata.pipelines.views.text import counted
from dask_strata.sketches.transforms.bins import MOST_BINS


def bin(
    session: Session,
    data: Dataset,
    output: str,
    overwrite: bool,
    bins: int | None,
    exact: bool,
    binner: str | None,
    columns: Sequence[str],
    weights: str | None,
    keep: Sequence[str],
) -> Result:
    if binner and (bins is not None or exact or weights):
        raise InvalidValueError("--binner brings its bins, so drop --bins, --exact and --weights.")
    if binner and overwrite and atomic.lies_in(binner, f"{output}/{BINNER}"):
        raise InvalidValueError(f"--overwrite would remove {binner}. Copy it elsewhere first.")
    n_bins = checks.whole_number("--bins", 255 if bins is None else bins, 2, MOST_BINS)
    check_columns(data, weights)
    kept, weighing = column_names(data, keep), [weights] if weights else []
    names = column_names(data, columns)
    feed = feed_for(data)
    features = feature_names(feed, {}).intersection(structs.fields_unless(feed.schema, kept), False)
    features = [name for name in names or features if name not in kept + weighing]
    fitted = QuantileBinner.load(binner) if binner else None
    if fitted is not None and (both := [name for name in kept if name in fitted.n_bins_.index]):
        raise InvalidValueError(f"--keep names {listing(both)}, which {binner} would bin.")
    with results_folder(output, feed, overwrite) as draft, session.working():
        if fitted is None:
            fitted = QuantileBinner(n_bins, exact=exact)
            fitted.fit(open_dataset(data, columns=features + weighing), sample_weight=weights)
        passed = passing_through(feed, [*fitted.n_bins_.index, *kept]).schema.names
        shown = kept + features + weighing if names else [*passed, *kept]
        written = open_dataset(data, columns=dict.fromkeys(shown))
        rows = write_parts(feed_for(fitted.transform(written)), draft)
        fitted.save(f"{draft}/{BINNER}")
    facts = {
        "output": urls.public(output),
        "rows": rows,
        "bins": dict(fitted.n_bins_),
        "missing_code": fitted.missing_code_,
    }
    size = f"{counted(rows, 'row')} of {counted(len(fitted.n_bins_), 'binned column')}"
    return Result(facts, [f"Wrote {size} to {facts['output']}."])
