"""A live file's rows, with the table's columns in the table's types, less those that are deleted.

A file that needs none of that keeps Parquet's own spans.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dask_strata.columns import structs
from dask_strata.columns.ragged import Flags
from dask_strata.columns.widening import ColumnType, plain_type
from dask_strata.errors import InvalidValueError
from dask_strata.sources import footers, pages, parquet
from dask_strata.sources.delta.log import DeltaFile, packed, unpacked
from dask_strata.sources.files import File
from dask_strata.sources.runs import Bounds, FileRun, NoRows, Span, table_run, with_hive

_STORED_NAME, _ID = b"delta.columnMapping.physicalName", b"delta.columnMapping.id"
_FIELD_ID = b"PARQUET:field_id"


@dataclass(frozen=True)
class DeltaRows(Span):
    file: File
    groups: parquet.RowGroups
    n_rows: int
    #: By the table's name for a column, its name in the file and its declared type.
    stored: Mapping[str, tuple[str, pa.DataType]]
    #: Which of the groups' rows are deleted, as `packed` gives it.
    deleted: bytes

    @property
    def n_bytes(self) -> int:
        return self.groups.n_bytes

    @property
    def bounds(self) -> Mapping[str, Bounds]:
        known = self.groups.bounds
        return {name: known[own] for name, (own, _) in self.stored.items() if own in known}

    def keeping(self, flags: Flags) -> Self:
        deleted = unpacked(self.deleted, self.groups.n_rows)
        deleted = deleted if flags.all() else deleted[np.repeat(flags, self.groups.sizes)]
        n_rows = int(np.count_nonzero(~deleted))
        return replace(
            self, groups=self.groups.keeping(flags), n_rows=n_rows, deleted=packed(deleted)
        )

    def paged(self) -> pages.Paged:
        found = pages.columns_of(self.groups.layout)
        renamed = {name: found[own] for name, (own, _) in self.stored.items() if own in found}
        kept = ~unpacked(self.deleted, self.groups.n_rows) if self.deleted else None
        return self.groups.paged()._replace(layout=pages.layout_of(renamed), kept=kept)

    def read_table(self, names: Sequence[str]) -> Mapping[str, pa.ChunkedArray]:
        table = self.groups.read_table([self.stored[name][0] for name in names])
        columns = {name: _as(table[self.stored[name][0]], self.stored[name][1]) for name in names}
        if not self.deleted:
            return columns
        kept = pa.array(~unpacked(self.deleted, self.groups.n_rows))
        return {name: values.filter(kept) for name, values in columns.items()}


def read_runs(file: DeltaFile, partition_size: int, tested: Collection[Hashable]) -> list[FileRun]:
    declared = structs.with_fields(
        {field.name: ColumnType(plain_type(field.type), nulls=False) for field in file.declared}
    )
    types = {name: column.type for name, column in declared.items()}
    bare = _without_log(file)
    if file.is_log:
        return [table_run(bare, declared, [NoRows(bare)])]
    names = _with_fields(_stored_names(file), types)
    own_tested = [own for name, own in names.items() if name in tested]
    [run] = footers.read_runs([replace(bare, hive=())], partition_size, own_tested)
    constant = {name for name, *_ in file.hive}
    names = {
        name: own for name, own in names.items() if own in run.columns and name not in constant
    }
    added = [name for name in types if name not in names and name not in constant]
    bare = replace(bare, hive=(*file.hive, *((name, None, types[name]) for name in added)))
    found = with_hive(
        bare, {n: run.columns[own]._replace(type=types[n]) for n, own in names.items()}
    )
    groups: list[Any] = [replace(span, file=bare) for span in run.spans]  # type: ignore[type-var]
    is_as_declared = all(n == own and run.columns[n].type == types[n] for n, own in names.items())
    # A file may hold a column under the name of one that the log gives, such as a dropped one.
    if file.deleted or not is_as_declared or any(name in run.columns for name, *_ in bare.hive):
        stored = {name: (own, types[name]) for name, own in names.items()}
        ends = np.cumsum([span.n_rows for span in groups])
        parts = np.split(unpacked(file.deleted, int(ends[-1])), ends[:-1])
        groups = [
            DeltaRows(bare, span, int(np.count_nonzero(~part)), stored, packed(part))
            for span, part in zip(groups, parts, strict=True)
        ]
    columns = {n: own if own.is_repeated else found[n] for n, own in declared.items()}
    return [table_run(bare, columns, groups)]


def _without_log(file: DeltaFile) -> DeltaFile:
    """Every span carries its file into a task."""
    return replace(file, log=None, declared=None, deleted=b"")


def _stored_names(file: DeltaFile) -> dict[str, str]:
    if file.mapping == "none":
        return {name: name for name in file.declared.names}
    if file.mapping == "name":
        return {field.name: _stored_name(field) for field in file.declared}
    with file.fs.open(file.path) as stream:
        stored = pq.read_schema(stream)
    # A writer's own columns, such as `_change_type`, have no id.
    by_id = {f.metadata[_FIELD_ID]: f.name for f in stored if _FIELD_ID in (f.metadata or {})}
    if not by_id:
        raise InvalidValueError(f"{file.name} has no field ids, by which its table finds columns.")
    return {f.name: by_id[f.metadata[_ID]] for f in file.declared if f.metadata[_ID] in by_id}


def _with_fields(names: Mapping[str, str], types: Mapping[str, pa.DataType]) -> dict[str, str]:
    """The stored names of these columns, and of their fields."""
    fields = {
        dotted: stored
        for name, own in names.items()
        for (dotted, _), (stored, _) in zip(
            structs.fields_of(name, types[name]),
            structs.fields_of(own, _as_stored(types[name])),
            strict=True,
        )
    }
    return {**fields, **names}


def _stored_name(field: pa.Field) -> str:
    return str((field.metadata or {}).get(_STORED_NAME, field.name.encode()).decode())


def _as(values: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    if not pa.types.is_nested(kind):
        return values.cast(kind)
    # A cast matches a struct's fields by name, and a view then renames them.
    return pa.chunked_array([c.view(kind) for c in values.cast(_as_stored(kind)).chunks], kind)


def _as_stored(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([f.with_name(_stored_name(f)).with_type(_as_stored(f.type)) for f in kind])
    if pa.types.is_map(kind):
        return pa.map_(_as_stored(kind.key_type), _as_stored(kind.item_type))
    return pa.list_(_as_stored(kind.value_type)) if pa.types.is_list(kind) else kind
