"""A job's sketch by group. Every batch must make the same groups, whatever files it has."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import dask
import pandas as pd
import pyarrow as pa
from dask.tokenize import tokenize

from dask_strata.errors import InvalidValueError
from dask_strata.graphs.io.feeds import SourceFeed
from dask_strata.partition import Schema
from dask_strata.pipelines.dataset import Dataset, feed_for
from dask_strata.pipelines.grouping import group_keys, key_of_text
from dask_strata.pipelines.jobs.spec import JobSpec
from dask_strata.pipelines.one_pass import sketch
from dask_strata.pipelines.sketching import Sketch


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


def sketches_by_group(job: JobSpec, data: Dataset, parts: Sequence[range]) -> list[Sketch | None]:
    """Of the features in each range of partitions. A key that a file lacks is missing there."""
    stage, source = job.stages.sketch, feed_for(data).source
    if not stage.by:
        return [None] * len(parts)
    assert source
    keys, names = keys_of(job, source.schema.names), key_names(job, source.schema.names)
    absent = [name for name in dict.fromkeys(names) if name not in source.schema.names]
    blank = Schema.of_columns(absent, [pd.ArrowDtype(pa.null())] * len(absent))
    source = replace(source, schema=source.schema + blank)
    features = data.columns[~data.columns.isin(job.carried)]
    wanted = dict.fromkeys([*features, *names, *filter(None, [job.weights])])
    settings: dict[str, Any] = {"by": keys, "eps": stage.eps, "nonzero": stage.nonzero}

    def of_part(part: range) -> Any:
        if not part:  # A filter left nothing to read.
            return Sketch(**settings)
        start, pieces = part.start, source.pieces[part.start : part.stop]
        streams = [
            range(s.start - start, s.stop - start) for s in source.streams if s.start in part
        ]
        own = replace(source, pieces=pieces, streams=streams, token=tokenize(source.token, start))
        return sketch(Dataset(SourceFeed(own).select(wanted)), weights=job.weights, **settings)

    return list(dask.compute(*map(of_part, parts)))
