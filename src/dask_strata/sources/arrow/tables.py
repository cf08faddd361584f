"""Anything with `__arrow_c_stream__`, as a source whose partitions are views of its buffers.

A stream is read once, when it is opened. If it is large, it goes to a temporary file that is mapped
into memory.
"""

import mmap
import sys
import tempfile
import uuid
import weakref
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dask_strata.columns import levels, structs, widening
from dask_strata.device import Device, on_gpu
from dask_strata.errors import InvalidTypeError, InvalidValueError
from dask_strata.partition import ArrowColumns, Partition, Schema, Selection, to_arrow
from dask_strata.scratch import writing_to
from dask_strata.sources.base import Piece, Source
from dask_strata.sources.memory import rows_a_partition, type_name

_STREAM_BYTES_IN_MEMORY = 2**29
#: The streams that have given rows, by their ids. An exhausted one looks like an empty one.
_READ: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def _is(data: Any, module: str, *classes: str) -> bool:
    """Like `isinstance`, without importing a module that the caller has not."""
    found = sys.modules.get(module)
    return found is not None and isinstance(data, tuple(getattr(found, name) for name in classes))


def is_dataset(data: Any) -> bool:
    return _is(data, "pyarrow.dataset", "Dataset")


def speaks_arrow(data: Any) -> bool:
    """pandas and cuDF do too, but their own frames are read as they are."""
    if isinstance(data, pd.DataFrame | pd.Series) or on_gpu(data):
        return False
    exports = any(hasattr(type(data), f"__arrow_c_{form}__") for form in ("stream", "array"))
    return exports or _is(data, "pyarrow.dataset", "Dataset", "Scanner")


@dataclass(frozen=True, eq=False)
class ArrowPiece(Piece):
    table: pa.Table

    @property
    def n_rows(self) -> int:
        return len(self.table)

    def rows_by_span(self) -> list[tuple[int, int]]:
        return [(0, self.n_rows)]

    def read(self, wanted: Selection, device: Device) -> Partition:
        local = np.flatnonzero(wanted.slots >= 0)
        positions = wanted.slots[local]
        names, dtypes = wanted.schema.names[positions], wanted.schema.dtypes[positions]
        arrays = [
            widening.widened(_without_views(self.table.column(i)), widening.arrow_type(dtype))
            for i, dtype in zip(local.tolist(), dtypes, strict=True)
        ]
        return Partition(ArrowColumns(arrays, names, dtypes, pd.RangeIndex(self.n_rows)), positions)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled slice would take the whole table's buffers along.
        table = pa.table(list(map(_without_views, self.table.columns)), self.table.column_names)
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        return _piece_from, (sink.getvalue(),)


def _piece_from(buffer: pa.Buffer) -> ArrowPiece:
    return ArrowPiece(pa.ipc.open_stream(buffer).read_all())


def _without_views(values: pa.ChunkedArray) -> pa.ChunkedArray:
    plain = widening.without_views(values.type)
    return values if plain == values.type else values.cast(plain)


def open_arrow(table: pa.Table) -> Source:
    for i, field in enumerate(table.schema):
        if pa.types.is_run_end_encoded(field.type):
            table = table.set_column(i, field.name, pc.run_end_decode(table.column(i)))
    dtypes = [
        widening.pandas_dtype(_read_as(column.type), nulls=column.null_count > 0)
        for column in table.columns
    ]
    in_lists = sum(own.nbytes // 4 for own in table.columns if pa.types.is_nested(own.type))
    step = rows_a_partition(len(table), len(table) * len(dtypes) + in_lists)
    pieces = [ArrowPiece(table.slice(start, step)) for start in range(0, len(table) or 1, step)]
    schema = Schema.of_columns(table.column_names, dtypes)
    orders = {f.name: levels.of_array(table[f.name]) or levels.declared(f) for f in table.schema}
    known = {name: order for name, order in orders.items() if order is not None}
    return Source(schema, pieces, uuid.uuid4().hex, column_reads=len(pieces), levels=known)


def _read_as(kind: pa.DataType) -> pa.DataType:
    return pa.float64() if kind == pa.null() else widening.plain_type(kind)


def table_of(data: Any) -> pa.Table:
    """All the rows of something that speaks Arrow. A single column becomes a table."""
    table = _imported(data)
    schema = table.schema
    # An empty slice arrives with its offset but without its buffers, which no kernel can read.
    columns = [pa.chunked_array(list(filter(len, c.chunks)), c.type) for c in table.columns]
    if _is(data, "duckdb", "DuckDBPyRelation"):
        # Its dictionaries are enums, which have an order though it does not say so.
        schema = pa.schema(map(_as_ordered, schema), schema.metadata)
    return pa.Table.from_arrays(columns, schema=schema) if columns else table


def _as_ordered(field: pa.Field) -> pa.Field:
    if not pa.types.is_dictionary(kind := field.type):
        return field
    return field.with_type(pa.dictionary(kind.index_type, kind.value_type, ordered=True))


def _imported(data: Any) -> pa.Table:
    if isinstance(data, pa.Table):
        return data
    try:
        if _is(data, "polars", "DataFrame", "Series"):
            return _from_polars(reusable(data))
        if isinstance(data, pa.ChunkedArray) or hasattr(type(data), "__arrow_c_array__"):
            values = data if isinstance(data, pa.ChunkedArray) else pa.array(data)
            is_rows = pa.types.is_struct(values.type)
            return pa.Table.from_struct_array(values) if is_rows else pa.table({"0": values})
        return _streamed(data)
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        raise InvalidTypeError(
            f"Cannot read the {type_name(data)} as Arrow: {error}. If it is a stream that was read "
            "before, make it again."
        ) from error


def _from_polars(frame: Any) -> pa.Table:
    try:
        return pa.table(frame)
    except pa.ArrowInvalid:
        for name, dtype in frame.schema.items():
            try:
                pa.table(frame[name].head(0).to_frame())
            except pa.ArrowInvalid as error:
                raise InvalidTypeError(
                    f"Column {name!r} of the Polars frame is {dtype}, for which Arrow has no type. "
                    "Cast it or drop it."
                ) from error
        raise


def _streamed(data: Any) -> pa.Table:
    scanner = data.scanner() if is_dataset(data) else data
    is_scanner = _is(scanner, "pyarrow.dataset", "Scanner")
    reader = scanner.to_reader() if is_scanner else pa.RecordBatchReader.from_stream(data)
    batches, size = [], 0
    for batch in reader:
        batches.append(batch)
        size += batch.get_total_buffer_size() if len(batch) else 0
        if size > _STREAM_BYTES_IN_MEMORY:
            batches = _through_file(reader.schema, chain(batches, reader))
            break
    if not batches and (id(data) in _READ or hasattr(type(data), "read_next_batch")):
        raise InvalidValueError(
            f"The {type_name(data)} has no rows left: a stream can be read only once. To use it "
            "several times, keep what open_dataset(stream) or pyarrow.table(stream) returns."
        )
    if batches:
        with suppress(TypeError):  # Not every class takes weak references.
            _READ[id(data)] = data
    return pa.Table.from_batches(batches, reader.schema)


def _through_file(schema: pa.Schema, batches: Iterator[pa.RecordBatch]) -> list[pa.RecordBatch]:
    """The batches as views of a file that has no name, and so goes when they do."""
    with writing_to():
        file = tempfile.TemporaryFile()  # noqa: SIM115
    with file:
        writer = pa.ipc.new_stream(file, schema)
        for batch in filter(len, batches):
            with writing_to():
                writer.write_batch(batch)
        with writing_to():
            writer.close()
            file.flush()
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return list(pa.ipc.open_stream(pa.py_buffer(mapped)))


def as_pandas(data: Any) -> pd.DataFrame:
    """Something that speaks Arrow, in the dtypes in which its columns are read."""
    source = open_arrow(table_of(data))
    wanted = Selection.of(source.schema, source.schema.names)
    return pd.concat([piece.read(wanted, "cpu").frame for piece in source.pieces])


def reusable(data: Any) -> Any:
    """A Polars frame for Polars, and otherwise an Arrow table."""
    if _is(data, "polars", "DataFrame", "Series"):
        return data.to_frame() if hasattr(data, "to_frame") else data
    return table_of(data)


def with_columns(data: Any, changed: pd.DataFrame, order: pd.Index) -> Any:
    """What `reusable` gave, with some columns replaced, and all of them in `order`."""
    new = {name: to_arrow(column) for name, column in changed.items()}
    own = set(data.column_names if isinstance(data, pa.Table) else data.columns)
    if fields := [name for name in order if name not in new and name not in own]:
        found = structs.picked(table_of(data), fields)
        new |= {name: found[name] for name in fields}
    if isinstance(data, pa.Table):
        return pa.table({name: new[name] if name in new else data[name] for name in order})
    polars = sys.modules["polars"]
    return polars.DataFrame([polars.Series(n, new[n]) if n in new else data[n] for n in order])
