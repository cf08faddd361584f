"""The rows that a filter keeps. It is applied in the task that reads them, in the same read."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_strata.columns.ragged import Flags, offsets_of
from dask_strata.device import Device
from dask_strata.partition import ArrowColumns, Partition, Schema, Selection, is_sparse
from dask_strata.sources.base import Piece, Source
from dask_strata.sources.filters.conditions import Condition, Filter
from dask_strata.sources.memory import MemoryPiece, as_matrix, schema_of


@dataclass(frozen=True, eq=False)
class FilteredPiece:
    piece: Piece
    filter: Filter
    #: The filter's columns, and their positions among the `width` columns of the source.
    tested: Schema
    positions: Any
    width: int
    n_rows = None

    @classmethod
    def of(cls, pieces: Any, filter: Filter, schema: Schema) -> list["FilteredPiece"]:
        positions = schema.find(filter.names)
        positions = positions[positions >= 0]
        tested = schema.take(positions)
        return [cls(piece, filter, tested, positions, len(schema)) for piece in pieces]

    def read(self, wanted: Selection, device: Device) -> Partition:
        extra = np.flatnonzero(wanted.slots[self.positions] < 0)
        slots = wanted.slots.copy()
        slots[self.positions[extra]] = len(wanted.schema) + np.arange(len(extra))
        schema = wanted.schema + self.tested.take(extra) if len(extra) else wanted.schema
        encoded = tuple(name for name in wanted.encoded if name not in self.tested.names)
        partition = self.piece.read(Selection(schema, slots, encoded), device)
        return _kept(partition, self._matches(partition, schema), len(wanted.schema))

    def flags(self) -> Flags:
        """Which rows are kept, from the filter's columns alone."""
        slots = np.full(self.width, -1)
        slots[self.positions] = np.arange(len(self.positions))
        return self._matches(self.piece.read(Selection(self.tested, slots), "cpu"), self.tested)

    def rows_by_span(self) -> list[tuple[int, int]]:
        firsts, counts = zip(*self.piece.rows_by_span(), strict=True)
        parts = np.split(self.flags(), offsets_of(counts)[1:-1])
        return [
            (first, int(np.count_nonzero(part))) for first, part in zip(firsts, parts, strict=True)
        ]

    def _matches(self, partition: Partition, schema: Schema) -> Flags:
        def test(condition: Condition) -> Flags:
            [position] = schema.find([condition.name])
            column = partition.arrow(position) if position >= 0 else None
            return condition.matches(pa.nulls(partition.n_rows) if column is None else column)

        return self.filter.combine(test)


def filtered(source: Source, filter: Filter, token: str) -> Source:
    return replace(
        source, pieces=FilteredPiece.of(source.pieces, filter, source.schema), token=token
    )


def kept_rows(data: Any, filter: Filter) -> Any:
    """The rows of a frame or an array that `filter` keeps."""
    data = as_matrix(data) if is_sparse(data) else data
    [piece] = FilteredPiece.of([MemoryPiece(data)], filter, schema_of(data))
    return getattr(data, "iloc", data)[np.flatnonzero(piece.flags())]


def _kept(partition: Partition, flags: Flags, width: int) -> Partition:
    """The flagged rows, and the columns whose positions are below `width`."""
    rows = slice(None) if flags.all() else np.flatnonzero(flags)
    table, local = partition.table, np.flatnonzero(partition.frame_positions < width)
    if partition.is_arrow:
        arrays = [table.arrays[i] for i in local]
        if not isinstance(rows, slice):
            mask = pa.array(flags)
            arrays = [array.filter(mask) for array in arrays]
        index = pd.RangeIndex(np.count_nonzero(flags))
        table = ArrowColumns(arrays, table.columns[local], table.dtypes[local], index)
    else:
        table = table.iloc[rows, local.tolist()]
    matrix, inside = partition.matrix, np.flatnonzero(partition.matrix_positions < width)
    if not len(inside):
        matrix = None
    else:
        matrix = matrix if isinstance(rows, slice) else matrix[rows]
        matrix = matrix if len(inside) == matrix.shape[1] else as_matrix(matrix[:, inside])
    return Partition(
        table, partition.frame_positions[local], matrix, partition.matrix_positions[inside]
    )
