"""A job's files as datasets, and the counts that a run keeps of them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Self

import pandas as pd

from dask_strata.errors import InvalidTypeError, InvalidValueError, listing
from dask_strata.index.row_features import RowFeatureIndex
from dask_strata.pipelines.dataset import Dataset, feed_for, open_dataset
from dask_strata.pipelines.jobs.groups import key_names, sketch_by_group
from dask_strata.pipelines.jobs.spec import JobSpec
from dask_strata.pipelines.sketching import Sketch, narrowed, sketch
from dask_strata.sources.files import File, any_within, list_files
from dask_strata.sources.filters.conditions import Filter


@dataclass(frozen=True, eq=False)
class Counts:
    """The sketch and the index of some files, and their sketch by group if the job has `by`."""

    sketch: Sketch
    index: RowFeatureIndex
    groups: Sketch | None

    @property
    def filled(self) -> pd.Index:
        """The sketched columns that hold any value. An empty one may yet turn out to be text."""
        return self.sketch.columns[self.sketch.missing.to_numpy() < self.index.n_rows]

    @property
    def unordered(self) -> pd.Index:
        return self.index.features.difference(self.sketch.columns, sort=False)

    def merge(self, other: "Counts") -> "Counts":
        index = RowFeatureIndex().concat(self.index).concat(other.index)
        both = self.sketch.merge(other.sketch)
        text = self.unordered.append(other.unordered).difference(self.filled.append(other.filled))
        if (blank := both.columns.isin(text)).any():
            both = narrowed(both, both.columns[~blank])
        return Counts(both, index, self.groups and other.groups and self.groups.merge(other.groups))

    def save(self, folder: Path) -> None:
        self.sketch.save(folder / "sketch")
        self.index.save(folder / "index")
        if self.groups:
            self.groups.save(folder / "groups")

    @classmethod
    def load(cls, folder: Path) -> Self:
        groups = Sketch.load(folder / "groups") if (folder / "groups").exists() else None
        return cls(Sketch.load(folder / "sketch"), RowFeatureIndex.load(folder / "index"), groups)


def job_files(job: JobSpec) -> list[File]:
    """Each file once, even if two sources name it."""
    files = list_files(job.sources, job.reader.get("format"), job.reader.get("storage_options"))
    local, results = [file for file in files if file.is_local], f"{job.output}/versions"
    linked = any_within(local, results)
    for file in local:
        if Path(file.path).is_relative_to(job.output) or (linked and any_within([file], results)):
            raise InvalidValueError(
                f"The source {file.name} lies in the job's output folder. Choose another output."
            )
    return list({file.name: file for file in files}.values())


def open_files(job: JobSpec, files: Sequence[File], *, whole: bool) -> Dataset:
    """The job's columns of `files`. Unless they are the `whole` source, some may be absent."""
    filter = Filter.of(job.reader.get("filters"))
    options = {**job.reader, "filters": filter and replace(filter, strict=whole)}
    data = open_dataset(files, **options)
    schema = feed_for(data).schema
    if whole:
        schema.positions([*job.carried, *(job.columns or ()), *key_names(job, schema.names)])
    if job.columns is None:
        named = schema.is_feature | schema.names.isin(job.carried)
        return open_dataset(data, columns=schema.names[named])
    wanted = dict.fromkeys([*job.keep, *job.columns, *job.carried])
    return open_dataset(data, columns=[name for name in wanted if name in schema.names])


def with_roles(job: JobSpec, data: Dataset, *roles: str | None) -> Dataset:
    """The features, and of the carried columns only `roles`."""
    features = data.columns[~data.columns.isin(job.carried)]
    return open_dataset(data, columns=[*features, *filter(None, roles)])


def count(job: JobSpec, data: Dataset) -> Counts:
    settings = job.stages.sketch.model_dump(exclude={"by"})
    found = sketch(with_roles(job, data, job.weights), weights=job.weights, **settings).compute()
    return Counts(found, data.index, sketch_by_group(job, data))


def merged(counts: Iterable[Counts]) -> Counts | None:
    """All as one, holding two at a time."""
    items = iter(counts)
    first = next(items, None)
    return first and reduce(Counts.merge, items, first)


def check_types(job: JobSpec, files: Sequence[File], earlier: Counts, new: Counts) -> None:
    """Refuse a column that has turned from numbers to text, or back, between the runs."""
    turned = earlier.filled.intersection(new.unordered)
    turned = turned.append(new.filled.intersection(earlier.unordered))
    if len(turned):
        # Opened together, the files either agree, as an empty column does, or name their conflict.
        types = open_dataset(files, columns=turned, **job.reader).dtypes
        if text := [name for name in turned if pd.api.types.is_string_dtype(types[name])]:
            raise InvalidValueError(
                f"Column {listing(text)} is text in some files, and was sketched in others. "
                "Mend the new files, or name the column under keep."
            )


def check_codes(folder: Path) -> None:
    """Refuse batches of codes that cannot be read as one table, as when a key has become text."""
    firsts = sorted(folder.glob("*-000000.parquet"))
    if len(firsts) > 1:
        try:
            feed_for(firsts).schema  # noqa: B018
        except InvalidTypeError as error:
            raise InvalidTypeError(
                "A column that passes through has changed its type. Mend the new files, or give "
                f"a CSV column's dtype under reader. {error}"
            ) from None
