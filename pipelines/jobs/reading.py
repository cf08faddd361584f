"""A job's files as datasets, and the checks that they fit the earlier ones."""

import os
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from dask_strata import atomic, urls
from dask_strata.columns import structs, widening
from dask_strata.drift.profile import DataProfile
from dask_strata.errors import FileAccessError, InvalidTypeError, InvalidValueError, listing
from dask_strata.graphs.drift import ProfiledColumns
from dask_strata.index.row_features import RowFeatureIndex
from dask_strata.pipelines.dataset import Dataset, feed_for, open_dataset
from dask_strata.pipelines.jobs.counts import Counts
from dask_strata.pipelines.jobs.groups import key_names, sketches_by_group
from dask_strata.pipelines.jobs.spec import JobSpec
from dask_strata.pipelines.jobs.state import Stamp, number_keys
from dask_strata.pipelines.ordered import keep_ordered
from dask_strata.pipelines.sketching import Sketch, narrowed
from dask_strata.sources import hive
from dask_strata.sources.files import File, any_within
from dask_strata.sources.filters.conditions import Filter
from dask_strata.sources.formats import Reader
from dask_strata.sources.logs import data_files
from dask_strata.sources.paths import list_files
from dask_strata.sources.runs import PARTITION_SIZE


def job_files(job: JobSpec, published: Mapping[str, Stamp], *, same_reading: bool) -> list[File]:
    """The files of the sources, none of which may be the job's own output."""
    # A format that was just set may be meant to leave published files out.
    earlier = published if same_reading or not job.reader.get("format") else {}
    files = data_files(job.sources, job.reader, earlier)
    for file in files:
        if isinstance(file.problem, FileAccessError):
            # Published files that are merely out of sight must not pass for deleted.
            place = file.name.rstrip("/")
            if any(atomic.is_within(name, place) for name in published):
                raise file.problem
    if "://" in job.output:
        own = [file for file in files if atomic.is_within(file.name, urls.public(job.output))]
    else:
        own = _on_disk_in(job.output, [file for file in files if file.is_local])
    if own:
        raise InvalidValueError(
            f"The source {own[0].name} lies in the job's output folder. Choose another output."
        )
    is_lenient = job.stages.drift.action == "quarantine"
    return _with_published_keys(files, published) if is_lenient else files


def _with_published_keys(files: list[File], published: Mapping[str, Stamp]) -> list[File]:
    """One folder such as `day=tmp` would turn a key of numbers to text in every file."""
    keys = number_keys(published.values())
    turned = [f for f in files if any(kind is str and name in keys for name, _, kind in f.hive)]
    typed, spelt = {}, dict[tuple[str, int], str]()
    for file in sorted(turned, key=lambda file: file.name not in published):
        try:
            typed[file.path] = replace(file, hive=hive.with_numbers(file.hive, keys, spelt))
        except ValueError as error:
            problem = InvalidTypeError(
                f"{file.name} lies in {error}, but that key is published as numbers. Rename the "
                "folder, or run once with action: warn to make the key text."
            )
            typed[file.path] = replace(file, problem=problem)
    return [typed.get(file.path, file) for file in files]


def _on_disk_in(output: str, local: Sequence[File]) -> list[File]:
    results = f"{output}/versions"
    # Resolving is slow, and a file that is no link lies where the others of its folder do.
    apart = {f.path if os.path.islink(f.path) else f.path.rpartition("/")[0]: f for f in local}
    linked = any_within(list(apart.values()), results)
    return [
        file
        for file in local
        if atomic.is_within(file.path, output) or (linked and any_within([file], results))
    ]


def open_files(job: JobSpec, files: Sequence[File], *, whole: bool) -> Dataset:
    """The job's columns of `files`. Unless they are the `whole` source, some may be absent."""
    filter = Filter.of(job.reader.get("filters"))
    options = {**job.reader, "filters": filter and replace(filter, strict=whole)}
    data = open_dataset(files, **options)
    schema = feed_for(data).schema
    if whole:
        schema.positions([*job.carried, *(job.columns or ()), *key_names(job, schema.names)])
    if job.columns is None:
        own = (structs.whole_unless if job.whole_structs else structs.fields_unless)(
            schema, job.carried
        )
        named = (schema.is_feature & schema.names.isin(own)) | schema.names.isin(job.carried)
        return open_dataset(data, columns=schema.names[named])
    wanted = dict.fromkeys([*job.keep, *job.columns, *job.carried])
    return open_dataset(data, columns=[name for name in wanted if name in schema.names])


def with_roles(job: JobSpec, data: Dataset, *roles: str | None) -> Dataset:
    """The features, and of the carried columns only `roles`."""
    features = data.columns[~data.columns.isin(job.carried)]
    return open_dataset(data, columns=[*features, *filter(None, roles)])


def watched_in(job: JobSpec, data: Dataset, salt: str) -> ProfiledColumns:
    """The features, the label and the keys."""
    feed, stage = feed_for(data), job.stages.sketch
    names = feed.schema.names
    chosen = (feed.schema.is_feature & ~names.isin(job.carried)) | (names == job.label)
    keys = names[names.isin(job.keep) & ~chosen & (names != job.weights)]
    settings = {"weights": job.weights, "eps": stage.eps, "nonzero": stage.nonzero}
    classes, ignored = None if job.regresses else job.label, job.stages.drift.ignored
    return ProfiledColumns.of(feed, names[chosen], keys, classes, ignored, salt=salt, **settings)


def counts_of(job: JobSpec, data: Dataset, profile: DataProfile) -> Counts:
    [groups] = sketches_by_group(job, data, [range(data.npartitions)])
    return assembled(job, profile, data.index, groups)


def assembled(
    job: JobSpec, profile: DataProfile, index: RowFeatureIndex, groups: Sketch | None
) -> Counts:
    found = Sketch._of(keep_ordered(profile.summary, named=False))
    features = narrowed(found, found.columns[found.columns != job.label])
    return Counts(features, index, profile.inventory, groups, found if job.regresses else None)


def file_of(label: str, names: Container[str]) -> str:
    """The file of a run of an index, whose label may go on with a part of that file."""
    while label not in names and "::" in label:
        label = label.rpartition("::")[0]
    return label


def rows_by_file(index: RowFeatureIndex, names: Container[str]) -> Counter[str]:
    runs, rows = index.runs, Counter[str]()
    for label, n_rows in zip(runs["label"], (runs["stop"] - runs["start"]).tolist(), strict=True):
        rows[file_of(label, names)] += n_rows
    return rows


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


def checked_codes(paths: Mapping[str, str]) -> list[str]:
    """Refuse codes that cannot be read as one table, as when a key has become text.

    The result is a few of their names, which can stand for them all in the next check. Those are
    the latest that can, since they leave a window last.
    """
    files = [paths[name] for name in sorted(paths)[::-1] if name.endswith("-000000.parquet")]
    if not files:
        return []
    listed = list_files(files, "parquet")
    seen = Reader.of(listed, PARTITION_SIZE, {}).catalog(listed).types
    try:
        for name, own in seen.items():
            widening.unite(name, own)
    except InvalidTypeError as error:
        raise InvalidTypeError(
            "A column that passes through has changed its type. Mend the new files, or give "
            f"a CSV column's dtype under reader. {error}"
        ) from None
    return sorted({Path(file).name for own in seen.values() for file in own.values()})
