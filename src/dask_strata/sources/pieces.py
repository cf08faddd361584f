"""Partitions of files: spans, placed in the dataset's schema through the row feature index."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_strata.columns import widening
from dask_strata.device import Device
from dask_strata.errors import InvalidValueError
from dask_strata.partition import Partition, Positions, Selection, is_sparse
from dask_strata.sources import cudf_parquet
from dask_strata.sources.blocks import MatrixSpan, Span, hive_columns
from dask_strata.sources.parquet import RowGroups

#: For each widened column, a file of each type that it has. None stands for the matrix.
Widened = dict[str | None, dict[str, str]]


@dataclass(frozen=True)
class Placement:
    """Positions in the dataset's schema. Packed, 30,000 that mostly ascend take 200 bytes."""

    packed: bytes

    @classmethod
    def of(cls, positions: Positions) -> Self:
        return cls(zlib.compress(np.diff(positions, prepend=0).astype("<i4").tobytes()))

    def slots(self, wanted: Selection) -> Positions:
        """For each local column, its position in the schema of the pass, or -1."""
        steps = np.frombuffer(zlib.decompress(self.packed), "<i4")
        return np.take(wanted.slots, np.cumsum(steps))


@dataclass(frozen=True)
class PlacedSpan:
    span: Span
    columns: Placement
    matrix: Placement | None


@dataclass(frozen=True, eq=False)
class FilePiece:
    """Neighbouring spans of tables, or one span of a matrix."""

    spans: Sequence[PlacedSpan]
    widened: Widened

    @property
    def n_rows(self) -> int:
        return sum(placed.span.n_rows for placed in self.spans)

    def read(self, wanted: Selection, device: Device) -> Partition:
        if device == "cuda" and (on_device := self._on_gpu(wanted)):
            return on_device
        tables = [self._table(placed, wanted, device) for placed in self.spans]
        positions = np.array(sorted(set().union(*tables)), np.int64)
        arrays = [self._column(tables, position, wanted) for position in positions.tolist()]
        frame = pd.DataFrame(dict(enumerate(arrays)), pd.RangeIndex(self.n_rows), copy=False)
        frame.columns = wanted.schema.names[positions]
        return Partition(frame, positions, *self._matrix(self.spans[0], wanted))

    def _on_gpu(self, wanted: Selection) -> Partition | None:
        """The partition read by cuDF, if it is one span of Parquet that needs no widening."""
        [placed, *others] = self.spans
        if others or not isinstance(placed.span, RowGroups):
            return None
        slots = placed.columns.slots(wanted)
        schema = wanted.schema.take(slots[slots >= 0])
        if not self.widened.keys().isdisjoint(schema.names):
            return None
        frame = cudf_parquet.read(placed.span, schema)
        return None if frame is None else Partition(frame, slots[slots >= 0])

    def _table(
        self, placed: PlacedSpan, wanted: Selection, device: Device
    ) -> dict[int, pa.ChunkedArray]:
        """The wanted columns of one span, by position, in the schema's types."""
        span, file, slots = placed.span, placed.span.file, placed.columns.slots(wanted)
        if device == "cuda" and isinstance(span, RowGroups):
            # A GPU worker has one thread, and the host's cores would otherwise be idle.
            span = replace(span, threaded=True)
        slots = slots[slots >= 0] if span.n_rows else slots[:0]
        names = wanted.schema.names[slots].tolist()
        columns = hive_columns(file, span.n_rows) if names else {}
        if stored := [name for name in names if name not in columns]:
            with file.reading():
                columns = {**span.read_table(stored), **columns}
        table = {}
        for slot, name in zip(slots.tolist(), names, strict=True):
            if len(columns.get(name, ())) != span.n_rows:
                raise file.changed()
            kind = widening.arrow_type(wanted.schema.dtypes[slot])
            try:
                table[slot] = widening.widened(columns[name], kind)
            except pa.ArrowException as error:
                raise self._lossy(span, name, columns[name].type, error) from error
        return table

    def _column(self, tables: Sequence[Mapping[int, Any]], slot: int, wanted: Selection) -> Any:
        dtype = wanted.schema.dtypes[slot]
        kind = widening.arrow_type(dtype)
        chunks: list[pa.Array] = []
        for placed, table in zip(self.spans, tables, strict=True):
            chunks += table[slot].chunks if slot in table else [pa.nulls(placed.span.n_rows, kind)]
            if isinstance(dtype, np.dtype) and dtype.kind in "iub" and chunks[-1].null_count:
                raise placed.span.file.changed()
        return widening.to_pandas(pa.chunked_array(chunks, kind), dtype)

    def _matrix(self, placed: PlacedSpan, wanted: Selection) -> tuple[Any, Positions]:
        slots = placed.matrix.slots(wanted) if placed.matrix else np.empty(0, np.int64)
        local, span = np.flatnonzero(slots >= 0), placed.span
        if not len(local) or not isinstance(span, MatrixSpan):
            return None, slots[local]
        with span.file.reading():
            stored = span.read_matrix(None if len(local) == len(slots) else local)
        if stored.shape != (span.n_rows, len(local)):
            raise span.file.changed()
        matrix = stored.astype(wanted.schema.dtypes[slots[local[0]]], copy=False)
        if matrix.dtype != stored.dtype and stored.dtype.kind in "iu":
            before, after = (m.data if is_sparse(m) else m for m in (stored, matrix))
            if len(changed := before[after.astype(before.dtype) != before]):
                kind = pa.from_numpy_dtype(stored.dtype)
                raise self._lossy(span, None, kind, f"{changed[0]} would change")
        return matrix, slots[local]

    def _lossy(self, span: Span, name: str | None, stored: pa.DataType, cause: object) -> Exception:
        own = widening.describe(widening.plain_type(stored))
        others = [f"{t} in {file}" for t, file in self.widened.get(name, {}).items() if t != own]
        if not others:
            return span.file.changed()
        subject = "The matrix" if name is None else f"Column {name!r}"
        return InvalidValueError(
            f"{subject} is {own} in {span.file.name} but {' and '.join(others)}, and no type holds "
            f"all their values: {cause}. Give the files one type."
        )
