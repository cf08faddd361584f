"""Sorted values of named columns, among which the values of new data are placed."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from dask_strata.columns import types
from dask_strata.columns.blocks import Block, blocks_of
from dask_strata.columns.ragged import Ints, Ragged
from dask_strata.columns.types import Types
from dask_strata.errors import InvalidTypeError
from dask_strata.partition import Partition


@dataclass(frozen=True, eq=False)
class Cuts:
    """The columns stand first in the schema of every partition given, and in this order."""

    names: pd.Index
    types: Types
    #: Ascending keys, and then whatever goes with each. Each column has `height` neighbouring ones.
    segments: Ragged

    def __dask_tokenize__(self) -> str:
        """Those of many groups are as large as their data, and so are not hashed."""
        return str(vars(self).setdefault("_token", uuid.uuid4().hex))

    @property
    def height(self) -> int:
        return len(self.segments) // max(len(self.names), 1)

    def of_columns(self, segments: Ragged, columns: Ints) -> Ragged:
        """Those of some columns. Neighbours share the memory of `segments`."""
        height = self.height
        if len(columns) and (np.diff(columns) == 1).all():
            return segments.between(columns[0] * height, (columns[-1] + 1) * height)
        return segments.take((columns[:, None] * height + np.arange(height)).ravel())

    def take(self, columns: Ints) -> Self:
        names, segments = self.names.take(columns), self.of_columns(self.segments, columns)
        return replace(self, names=names, types=self.types[columns], segments=segments)

    def blocks(self, partition: Partition) -> Iterator[tuple[Block, Ragged]]:
        """Each block with its columns' segments, both in a type that holds the two."""
        for block in blocks_of(partition, np.ones(len(self.names), bool)):
            fitted = self.types[block.positions]
            # Beside uint64, each column's own values decide its type.
            alone = "uint64" in fitted and block.type != "uint64"
            if not alone and len({types.widen(each, block.type) for each in set(fitted)}) == 1:
                yield self._alike(block)
            else:
                yield from (self._alike(block.column(i)) for i in range(len(fitted)))

    def _alike(self, block: Block) -> tuple[Block, Ragged]:
        fitted = self.types[block.positions]
        segments = self.of_columns(self.segments, block.positions)
        wide = block.widened_type(fitted[0])
        if block.type == types.NULL or (wide is None and _only_nan(block)):
            return block, segments
        if wide is None or wide == types.OTHER:
            found = (
                "text, categorical or another unordered type"
                if block.type == types.OTHER
                else block.type
            )
            raise InvalidTypeError(
                f"Column {self.names[block.positions[0]]!r} was {fitted[0]} when it was fitted, "
                f"but is {found} here. Give it the type that it had."
            )
        # Floats of every width have the same keys.
        if any(each != wide and types.family(each) != "float" for each in set(fitted)):
            keys = segments.arrays[0].copy()
            for source, places in places_by_type(fitted, segments):
                keys[places] = types.rekey(keys[places], source, wide)
            segments = segments.with_first(keys)
        return block.converted(wide), segments


def places_by_type(kinds: Types, segments: Ragged) -> Iterator[tuple[str, Ints]]:
    """Each type, and the indices of its columns' items. Every column has equally many segments."""
    by_column = Ragged(segments.offsets[:: len(segments) // len(kinds)], ())
    return ((type_, by_column.places(columns)) for type_, columns in types.by_type(kinds))


def _only_nan(block: Block) -> bool:
    if types.family(block.type) != "float":
        return False
    blank = block.values != block.values
    return bool((blank if block.nulls is None else blank | block.nulls).all())
