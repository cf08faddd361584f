"""`dask-strata bin`."""

from collections.abc import Hashable, Sequence

from dask_strata import atomic, checks, urls
from dask_strata.columns import structs
from dask_strata.errors import InvalidValueError, listing
from dask_strata.graphs.io.writing import BINNER, results_folder, write_parts
from dask_strata.pipelines.cli.common import Result, check_columns, column_names
from dask_strata.pipelines.cli.groups import keys_given
from dask_strata.pipelines.clusters.session import Session
from dask_strata.pipelines.dataset import Dataset, feed_for, open_dataset
from dask_strata.pipelines.estimators.binner import QuantileBinner
from dask_strata.pipelines.grouping import group_keys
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
    by: Sequence[str],
    weights: str | None,
    keep: Sequence[str],
) -> Result:
    if binner and (bins is not None or exact or by or weights):
        raise InvalidValueError(
            "--binner brings its bins, so drop --bins, --exact, --by and --weights."
        )
    if binner and overwrite and atomic.lies_in(binner, f"{output}/{BINNER}"):
        raise InvalidValueError(f"--overwrite would remove {binner}. Copy it elsewhere first.")
    n_bins = checks.whole_number("--bins", 255 if bins is None else bins, 2, MOST_BINS)
    check_columns(data, weights)
    kept, weighing = column_names(data, keep), [weights] if weights else []
    names = column_names(data, columns)
    feed, given = feed_for(data), keys_given(data, by)
    fitted = QuantileBinner.load(binner) if binner else None
    grouping = given if fitted is None else fitted.by
    keys = [] if grouping is None else [key.name for key in group_keys(grouping)]
    features = feature_names(feed, {}).intersection(structs.fields_unless(feed.schema, kept), False)
    features = [name for name in names or features if name not in [*keys, *kept, *weighing]]
    if fitted is not None and (both := [name for name in kept if name in _most_bins(fitted)]):
        raise InvalidValueError(f"--keep names {listing(both)}, which {binner} would bin.")
    with results_folder(output, feed, overwrite) as draft, session.working():
        if fitted is None:
            fitted = QuantileBinner(n_bins, exact=exact, by=given)
            read = dict.fromkeys([*keys, *features, *weighing])
            fitted.fit(open_dataset(data, columns=read), sample_weight=weights)
        counts = _most_bins(fitted)
        passed = passing_through(feed, [*counts, *keys, *kept]).schema.names
        shown = [*keys, *kept, *features, *weighing] if names else [*passed, *keys, *kept]
        written = open_dataset(data, columns=dict.fromkeys(shown))
        rows = write_parts(feed_for(fitted.transform(written)), draft)
        fitted.save(f"{draft}/{BINNER}")
    facts = {
        "output": urls.public(output),
        "rows": rows,
        "bins": counts,
        "missing_code": fitted.missing_code_,
    }
    size = f"{counted(rows, 'row')} of {counted(len(counts), 'binned column')}"
    return Result(facts, [f"Wrote {size} to {facts['output']}."])


def _most_bins(binner: QuantileBinner) -> dict[Hashable, int]:
    """Of each column, in any group."""
    return dict(binner.n_bins_ if binner.by is None else binner.n_bins_.max())
