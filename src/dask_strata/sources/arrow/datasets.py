"""A pyarrow dataset of files. Each fragment is read by pyarrow, in the task that uses it."""

import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import fsspec
import pyarrow as pa

from dask_strata.columns import levels, structs
from dask_strata.columns.widening import ColumnType, plain_type
from dask_strata.sources.files import File
from dask_strata.sources.runs import FileRun, Span, check_unique, table_run, with_hive


@dataclass(frozen=True, kw_only=True)
class FragmentFile(File):
    fragment: Any = field(compare=False, repr=False)
    declared: pa.Schema = field(compare=False, repr=False)

    def _check(self) -> None:
        """The dataset keeps no sizes or times to compare."""


@dataclass(frozen=True)
class FragmentRows(Span):
    file: FragmentFile
    n_rows: int
    n_bytes: int

    def read_table(self, names: Sequence[str]) -> Mapping[str, pa.ChunkedArray]:
        import pyarrow.dataset

        file = self.file
        paths = dict(_paths(file.declared, ())) | {name: (name,) for name in file.declared.names}
        columns = {name: pyarrow.dataset.field(*paths[name]) for name in names}
        table = file.fragment.to_table(file.declared, columns=columns, use_threads=False)
        return dict(zip(table.column_names, table.columns, strict=True))


def _paths(fields: Any, above: tuple[str, ...]) -> Iterator[tuple[str, tuple[str, ...]]]:
    for one in fields:
        yield ".".join(path := (*above, one.name)), path
        yield from _paths(one.type if pa.types.is_struct(one.type) else (), path)


def files_of(dataset: Any) -> list[File]:
    """The fragments as files. There are none if it is filtered, or is not simply files."""
    import pyarrow.dataset
    import pyarrow.fs
    from fsspec.implementations.arrow import ArrowFSWrapper

    if not isinstance(dataset, pyarrow.dataset.FileSystemDataset):
        return []
    try:
        fragments = list(dataset.get_fragments())
    except ValueError:
        # pyarrow's only sign that `Dataset.filter` was applied.
        return []
    is_local = isinstance(dataset.filesystem, pyarrow.fs.LocalFileSystem)
    fs = fsspec.filesystem("file") if is_local else ArrowFSWrapper(dataset.filesystem)
    schema, stamp = dataset.schema, uuid.uuid4().hex
    types = {field.name: plain_type(field.type) for field in schema}
    files: list[File] = []
    for one in fragments:
        keys = pyarrow.dataset.get_partition_keys(one.partition_expression)
        hive = tuple((name, value, types[name]) for name, value in keys.items() if name in types)
        path = os.path.abspath(one.path) if is_local else one.path
        files.append(FragmentFile(fs, path, 0, stamp, "Arrow", hive, fragment=one, declared=schema))
    return files


def read_runs(file: FragmentFile, partition_size: int) -> list[FileRun]:
    check_unique(file, file.declared.names)
    declared = {
        field.name: ColumnType(plain_type(field.type), levels=levels.declared(field))
        for field in file.declared
    }
    columns, row_bytes = with_hive(file, structs.with_fields(declared)), 8 * len(declared)
    if not (groups := getattr(file.fragment, "row_groups", None)):
        n_rows = file.fragment.count_rows()
        return [table_run(file, columns, [FragmentRows(file, n_rows, n_rows * row_bytes)])]
    batches: list[list[Any]] = []
    room = 0
    for group in groups:
        if not batches or group.num_rows * row_bytes > room:
            batches.append([])
            room = partition_size
        batches[-1].append(group)
        room -= group.num_rows * row_bytes
    spans = []
    for batch in batches:
        part = file.fragment.subset(row_group_ids=[group.id for group in batch])
        n_rows = sum(group.num_rows for group in batch)
        spans.append(FragmentRows(replace(file, fragment=part), n_rows, n_rows * row_bytes))
    return [table_run(file, columns, spans)]
