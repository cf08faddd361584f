"""A job's sketch by group. Every batch must make the same groups, whatever files it has."""

from dataclasses import replace

import pandas as pd
import pyarrow as pa

from dask_strata.errors import InvalidValueError
from dask_strata.graphs.io.feeds import SourceFeed
from dask_strata.partition import Schema
from dask_strata.pipelines.dataset import Dataset, feed_for
from dask_strata.pipelines.grouping import group_keys, key_of_text
from dask_strata.pipelines.jobs.spec import JobSpec
from dask_strata.pipelines.sketching import Sketch, sketch


def keys_of(job: JobSpec, columns: pd.Index) -> list[str | pd.Grouper]:
    return [_key(text, columns) for text in job.stages.sketch.by or ()]


def key_names(job: JobSpec, columns: pd.Index) -> list[str]:
    return [key if isinstance(key, str) else key.key for key in keys_of(job, columns)]


def _key(text: str, columns: pd.Index) -> str | pd.Grouper:
    if isinstance(key := key_of_text(text, columns), str):
        return key
    # pandas would count buckets from the first day of each batch.
    fixed = pd.Grouper(key=key.key, freq=key.freq, origin="epoch")
    [parsed] = group_keys(fixed)
    if parsed.period and parsed.period.needs_start(zoned=True):
        raise InvalidValueError(
            f"The buckets of {text!r} would depend on which file came first. Use one week, month, "
            "quarter or year, or a number of days, such as 14D."
        )
    return fixed


def sketch_by_group(job: JobSpec, data: Dataset) -> Sketch | None:
    """The sketch of a batch's features. A key that its files lack is missing in all their rows."""
    stage, source = job.stages.sketch, feed_for(data).source
    if not stage.by:
        return None
    assert source
    keys, names = keys_of(job, source.schema.names), key_names(job, source.schema.names)
    absent = [name for name in dict.fromkeys(names) if name not in source.schema.names]
    blank = Schema.of_columns(absent, [pd.ArrowDtype(pa.null())] * len(absent))
    features = data.columns[~data.columns.isin(job.carried)]
    wanted = dict.fromkeys([*features, *names, *filter(None, [job.weights])])
    feed = SourceFeed(replace(source, schema=source.schema + blank)).select(wanted)
    found: Sketch = sketch(
        Dataset(feed), by=keys, weights=job.weights, eps=stage.eps, nonzero=stage.nonzero
    ).compute()
    return found
