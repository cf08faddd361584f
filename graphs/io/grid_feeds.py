"""A feed whose columns are arrays of any number of axes, with a row for each of their values."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NoReturn

import pandas as pd
from dask.array.utils import meta_from_array
from dask.task_spec import List, Task
from dask.tokenize import tokenize

from dask_strata.device import to_host
from dask_strata.graphs.io import arrays
from dask_strata.graphs.io.dask_feeds import inputs_of
from dask_strata.graphs.io.feeds import Feed, Inputs
from dask_strata.graphs.layers import literal
from dask_strata.partition import Partition, Schema, Selection
from dask_strata.sources.memory import MemoryPiece, schema_of


@dataclass(frozen=True, eq=False)
class GridFeed(Feed):
    #: Each grid's Dask arrays have the same chunks, and share rows. Other grids' rows lack them.
    grids: Sequence[Mapping[Hashable, Any]]
    #: The columns, in order, and those of them that are not features.
    names: Sequence[Hashable]
    others: Sequence[Hashable]

    @cached_property
    def source_schema(self) -> Schema:
        found = {name: own for grid in self.grids for name, own in grid.items()}
        dtypes = (schema_of(meta_from_array(found[name], 1)).dtypes[0] for name in self.names)
        schema = Schema.of_columns(self.names, dtypes)
        return replace(schema, is_feature=~schema.names.isin(self.others))

    @cached_property
    def _read(self) -> list[dict[Hashable, Any]]:
        """The chosen arrays of the grids that have a chosen feature."""
        schema = self.selection.schema
        features = set(schema.names[schema.is_feature])
        grids = [grid for grid in self.grids if features & grid.keys()] or self.grids
        return [{n: grid[n] for n in schema.names if n in grid} or dict(grid) for grid in grids]

    @property
    def known_row_counts(self) -> list[int]:
        firsts = (next(iter(grid.values())) for grid in self._read)
        return [size for own in firsts for size in arrays.block_sizes(own.chunks)]

    @property
    def npartitions(self) -> int:
        return len(self.known_row_counts)

    @property
    def example(self) -> Any:
        return meta_from_array(next(iter(self.grids[0].values())), 1)

    def indexed_by(self, name: Hashable) -> NoReturn:
        raise NotImplementedError("Only summaries read grids.")

    def filtered(self, filter: Any) -> NoReturn:
        raise NotImplementedError("Only summaries read grids.")

    def _inputs(self) -> tuple[Inputs, Selection]:
        items, below = [], []
        for grid in self._read:
            columns, own = self.source_schema.positions(grid), [*map(inputs_of, grid.values())]
            for blocks in zip(*(each.items for each in own), strict=True):
                items.append(Task(None, _Blocks, literal(columns), List(*blocks)))
            below += [layer for each in own for layer in each.below]
        return Inputs(items, below, tokenize([own.name for own in below])), self.selection


@dataclass(frozen=True, eq=False)
class _Blocks:
    #: The blocks' places among the source's columns.
    columns: Any
    blocks: Sequence[Any]

    def read(self, wanted: Selection, device: Any) -> Partition:
        flat = [own.reshape(-1) for own in self.blocks]
        if len(flat) > 1:
            native = (to_host(own).astype(own.dtype.newbyteorder("="), copy=False) for own in flat)
            flat = [pd.DataFrame(dict(enumerate(native)), copy=False)]
        return MemoryPiece(flat[0]).read(replace(wanted, slots=wanted.slots[self.columns]), device)
