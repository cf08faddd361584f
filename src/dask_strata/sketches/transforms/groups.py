"""Tables that were fitted by group, and which of their segments serves each value.

With G groups, a column has G + 1 segments, and the last is of all rows. It serves the groups that
were never seen, and those that had no value in that column. Without groups it is the only one.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np
import pandas as pd

from dask_strata.columns.blocks import Block
from dask_strata.columns.ragged import Flags, Ints, Ragged
from dask_strata.device import array_module
from dask_strata.partition import Partition, name_index
from dask_strata.sketches.backends import kernels_for
from dask_strata.sketches.groups import keys as group_keys
from dask_strata.sketches.groups import stored
from dask_strata.sketches.groups.keys import GroupKey, KeyColumns
from dask_strata.sketches.groups.merging import counted
from dask_strata.sketches.groups.rollup import rolled_up
from dask_strata.sketches.groups.summary import GroupSummary
from dask_strata.sketches.table import TableSummary


@dataclass(frozen=True, eq=False)
class Groups:
    by: tuple[GroupKey, ...] = ()
    #: In order.
    keys: KeyColumns = ()

    @classmethod
    def of(cls, summary: TableSummary | GroupSummary) -> Self:
        return cls(summary.by, summary.keys) if isinstance(summary, GroupSummary) else cls()

    @property
    def names(self) -> pd.Index:
        return name_index(key.name for key in self.by)

    def pack(self) -> tuple[dict[str, Any], dict[str, Any]]:
        by, parts = stored.pack_keys(self.by, self.keys) if self.by else ([], {})
        return {"by": by}, parts

    @classmethod
    def unpack(cls, meta: Mapping[str, Any], parts: Any) -> Self:
        return cls(*stored.unpack_keys(meta["by"], parts)) if meta.get("by") else cls()

    def of_rows(self, partition: Partition, positions: Ints) -> Any:
        """Each row's group, or G, on the partition's device. The keys stand at `positions`."""
        if not self.by:
            return None
        found = group_keys.numbered(
            [
                key.column(partition.arrow(position), partition.n_rows)
                for key, position in zip(self.by, positions.tolist(), strict=True)
            ]
        )
        places = group_keys.places_among(self.by, self.keys, found.keys)
        places = np.where(places < 0, len(self.keys[0]), places).astype(np.int32)
        return kernels_for(partition.device).put(places[found.groups()])

    def frame(self, names: pd.Index, per_segment: Any, filled: Flags) -> pd.DataFrame:
        """What serves each group and column."""
        index = group_keys.sorted_index(self.by, self.keys)[1]
        index = index.get_level_values(0) if index.nlevels == 1 else index
        return pd.DataFrame(per_segment[_serving(filled, len(names))[:, :-1].T], index, names)


def _serving(filled: Flags, n_columns: int) -> Any:
    """Columns by groups: the number of that segment if it is `filled`, and else the last one's."""
    numbers = np.arange(len(filled), dtype=np.int32).reshape(n_columns, -1)
    return np.where(filled.reshape(numbers.shape), numbers, numbers[:, -1:])


class Homes:
    """For each value of a block, the one that serves it among the segments of the block's columns.

    `groups` are what `Groups.of_rows` gave, and `filled` says which of the segments had values.
    """

    def __init__(self, partition: Partition, block: Block, groups: Any, filled: Flags) -> None:
        self.kernels, self._block = kernels_for(partition.device), block
        #: As the kernels take them.
        self.flat: Any = None
        if groups is not None:
            put, width = self.kernels.put, len(block.positions)
            firsts = self._by_column(np.arange(width) * (len(filled) // width))
            own = groups if block.rows is None else groups[put(block.rows)]
            self.flat = put(_serving(filled, width).ravel())[firsts + own].ravel()

    def _by_column(self, items: Any) -> Any:
        placed = self.kernels.put(items)
        is_dense = self._block.rows is None
        return placed[:, None] if is_dense else self._block.broadcast(items, array_module(placed))

    def each(self, per_segment: Any) -> Any:
        """The item of each value's segment, on the device. It broadcasts to `Block.shaped`."""
        if self.flat is None:
            return self._by_column(per_segment)
        return self._block.shaped(self.kernels.put(per_segment)[self.flat])


def segments_of(
    summary: TableSummary | GroupSummary, eps: float, whole: TableSummary | None = None
) -> tuple[TableSummary, Ragged | None]:
    """The summary of all rows, which may be given, with the entries of a table's every segment.
    And then the sorted values of the groups that have no entries.

    `eps` is the error that those values may have among all rows.
    """
    if not isinstance(summary, GroupSummary):
        return summary, None
    kernels, values, n_groups = kernels_for("cpu"), summary.values, summary.n_groups
    if whole is None:
        # Moved to their column's first group, the values are counted without being sorted.
        firsts = -(-np.arange(len(values) + 1) // n_groups) * n_groups
        pooled = replace(
            summary, values=Ragged(values.offsets[firsts], values.arrays), moments=None,
            counts=summary.row_counts, eps=min(eps, summary.eps),
        )  # fmt: skip
        pooled = counted(pooled, np.ones(len(values), bool))
        whole = cast(TableSummary, rolled_up(pooled, (), kernels))
    numbers = np.arange(len(values) + len(summary.names)).reshape(-1, n_groups + 1)
    parts = [(numbers[:, -1], whole.entries)]
    parts += [(numbers[:, :-1].ravel(), summary.entries)] if summary.entries else []
    lasts = np.arange(n_groups, len(values) + 1, n_groups)
    values = Ragged(np.insert(values.offsets, lasts, values.offsets[lasts]), values.arrays)
    return replace(whole, entries=kernels.gather(numbers.size, parts)), values
