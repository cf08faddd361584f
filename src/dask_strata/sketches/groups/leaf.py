"""A partition's values by group, with the groups cut into ranges of a hash of their key."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from dask_strata.columns import types
from dask_strata.columns.blocks import unordered_blocks
from dask_strata.columns.ragged import Ints, Ragged
from dask_strata.columns.types import Types
from dask_strata.partition import Partition
from dask_strata.sketches.backends import kernels_for
from dask_strata.sketches.groups import keys as group_keys
from dask_strata.sketches.groups.keys import GroupKey, KeyColumns, by_range
from dask_strata.sketches.groups.summary import GroupSummary, RowCounts
from dask_strata.sketches.merging import rounding_of
from dask_strata.sketches.moments import Moments
from dask_strata.sketches.results import check_answers


@dataclass(frozen=True, eq=False)
class Grouping:
    """What to summarise: a partition's first columns, by the keys that follow them."""

    by: tuple[GroupKey, ...]
    names: pd.Index
    declared: Types
    eps: float
    nonzero: bool
    #: How many answers each column of a group will be asked for.
    n_quantiles: int
    #: The only groups to keep, or the only ones to leave out.
    only: KeyColumns | None = None
    without: KeyColumns | None = None
    #: Whether values are to leave their moments when they are counted.
    moments: bool = False

    def ranges(self, partition: Partition, weights: Any, n_ranges: int) -> list[GroupSummary]:
        """The partition's groups in each range. Every one counts all of the partition's rows."""
        names, n_rows = self.names, partition.n_rows
        keyed = [(key, partition.arrow(len(names) + i)) for i, key in enumerate(self.by)]
        found = group_keys.numbered([key.column(array, n_rows) for key, array in keyed])
        by = tuple(key.having(array) for key, array in keyed)
        check_answers(len(found.used), len(names), self.n_quantiles)
        order, bounds = self._by_range(found.keys, n_ranges)
        rows, groups = found.rows[order], found.groups(order)
        values, types_, counts = self._dealt(partition, weights, groups, rows)
        whole = GroupSummary(
            by, [column.take(order) for column in found.keys], names, types_, values, None,
            counts, n_rows, self.eps, self.nonzero, leaves=1, weighted=weights is not None,
            rounding=0.0 if weights is None else rounding_of(n_rows, self.eps),
            moments=Moments.empty() if self.moments else None,
        )  # fmt: skip
        if bounds == [0, len(order)]:
            return [whole]
        return [whole.between(first, stop) for first, stop in pairwise(bounds)]

    def _by_range(self, keys: KeyColumns, n_ranges: int) -> tuple[Ints, list[int]]:
        kept = np.ones(len(keys[0]), bool)
        if self.only is not None:
            kept &= group_keys.places_among(self.by, self.only, keys) >= 0
        if self.without is not None:
            kept &= group_keys.places_among(self.by, self.without, keys) < 0
        return by_range(keys, kept, n_ranges)

    def _dealt(
        self, partition: Partition, weights: Any, groups: Any, rows: Ints
    ) -> tuple[Ragged, Types, RowCounts | None]:
        kernels, width, height = kernels_for(partition.device), len(self.names), len(rows)
        found, parts, sizes = self.declared.copy(), [], []
        for block in unordered_blocks(partition, np.ones(width, bool)):
            dealt = kernels.deal(block, weights, self.nonzero, groups, rows)
            at, filled = block.positions, np.full(len(block.positions), partition.n_rows > 0)
            if dealt.missing is not None:
                filled = dealt.missing.sum(axis=1) < partition.n_rows
            # Readers give a column without values whatever type they like.
            found[at[filled | (block.type == types.OTHER)]] = block.type
            parts.append((at, dealt.values))
            sizes.append(dealt)
        is_whole = sum(len(at) for at, _ in parts) == width > 0
        if len(parts) == 1 and is_whole and (np.diff(parts[0][0]) == 1).all():
            values = parts[0][1]
        else:
            placed = [
                ((at[:, None] * height + np.arange(height)).ravel(), own) for at, own in parts
            ]
            values = kernels.gather(width * height, placed or [_nothing()])
        if is_whole and all(dealt.count is None for dealt in sizes):
            return values, found, None
        count, missing = np.zeros((width, height), np.int64), np.tile(rows, (width, 1))
        for (at, _), dealt in zip(parts, sizes, strict=True):
            count[at] = rows if dealt.count is None else dealt.count
            missing[at] = 0 if dealt.missing is None else dealt.missing
        return values, found, RowCounts(rows, count.ravel(), missing.ravel())


def _nothing() -> tuple[Ints, Ragged]:
    return np.empty(0, np.int64), Ragged.empty(0, [np.int64])


def split(summary: GroupSummary, n_ranges: int) -> list[GroupSummary]:
    """A summary's groups in each range."""
    order, bounds = by_range(summary.keys, np.ones(summary.n_groups, bool), n_ranges)
    columns = np.arange(len(summary.names))
    return [summary.take(columns, order[first:stop]) for first, stop in pairwise(bounds)]
