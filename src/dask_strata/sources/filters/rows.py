"""The rows that a filter keeps. It is applied in the task that reads them, in the same read."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_strata.columns.levels import Levels
from dask_strata.columns.ragged import Flags, offsets_of
from dask_strata.device import Device
from dask_strata.partition import Partition, Schema, Selection, is_sparse
from dask_strata.sources.base import Source, WrappedPiece
from dask_strata.sources.filters.conditions import Filter
from dask_strata.sources.filters.matching import matching
from dask_strata.sources.filters.readings import Column
from dask_strata.sources.memory import MemoryPiece, as_matrix, schema_of


@dataclass(frozen=True, eq=False)
class FilteredPiece(WrappedPiece):
    filter: Filter
    #: The filter's columns, and their positions among the `width` columns of the source.
    tested: Schema
    positions: Any
    width: int
    levels: Mapping[Hashable, Levels]
    n_rows = None

    @classmethod
    def of(
        cls, pieces: Any, filter: Filter, schema: Schema, levels: Mapping[Hashable, Levels]
    ) -> list["FilteredPiece"]:
        positions = schema.find(filter.names)
        positions = positions[positions >= 0]
        tested = schema.take(positions)
        own = {name: order for name, order in levels.items() if name in tested.names}
        return [cls(piece, filter, tested, positions, len(schema), own) for piece in pieces]

    def read(self, wanted: Selection, device: Device) -> Partition:
        encoded = tuple(name for name in wanted.encoded if name not in self.tested.names)
        both = replace(wanted.including(self.tested, self.positions), encoded=encoded)
        partition = self.piece.read(both, device)
        flags = self._matches(partition, both.schema)
        return rows_of(partition.without_columns_from(len(wanted.schema)), flags)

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
        names, columns = self.filter.names, {}
        for name, position in zip(names, schema.find(names), strict=True):
            values = partition.arrow(position) if position >= 0 else None
            values = pa.nulls(partition.n_rows) if values is None else values
            columns[name] = Column(values, self.levels.get(name))
        return matching(self.filter, columns, partition.n_rows)


def filtered(source: Source, filter: Filter, token: str) -> Source:
    return replace(
        source,
        pieces=FilteredPiece.of(source.pieces, filter, source.schema, source.levels),
        token=token,
    )


def kept_rows(data: Any, filter: Filter) -> Any:
    """The rows of a frame or an array that `filter` keeps."""
    data = as_matrix(data) if is_sparse(data) else data
    [piece] = FilteredPiece.of([MemoryPiece(data)], filter, schema_of(data), {})
    return getattr(data, "iloc", data)[np.flatnonzero(piece.flags())]


def rows_of(partition: Partition, flags: Flags) -> Partition:
    if flags.all():
        return partition
    rows, table = np.flatnonzero(flags), partition.table
    if partition.is_arrow:
        mask, is_counted = pa.array(flags), isinstance(table.index, pd.RangeIndex)
        index = pd.RangeIndex(len(rows)) if is_counted else table.index[rows]
        table = replace(table, arrays=[array.filter(mask) for array in table.arrays], index=index)
    else:
        table = table.iloc[rows]
    matrix = None if partition.matrix is None else partition.matrix[rows]
    pages = [own.keeping(flags) for own in partition.pages]
    return replace(partition, table=table, matrix=matrix, pages=pages)
