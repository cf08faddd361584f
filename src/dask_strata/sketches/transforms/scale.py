"""Values as levels from 0 to 1, linear between knots.

A knot is a value with the level at which it starts and the level at which it ends. They differ for
a value that has weight, which is given the middle. The lowest knot gives 0 and the highest 1.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dask_strata.columns import types
from dask_strata.columns.blocks import Block
from dask_strata.columns.ragged import Ints, Ragged
from dask_strata.device import array_module
from dask_strata.partition import Partition
from dask_strata.sketches import stored
from dask_strata.sketches.backends import kernels_for
from dask_strata.sketches.cuts import Cuts
from dask_strata.sketches.summary import ENTRY_DTYPES
from dask_strata.sketches.table import TableSummary
from dask_strata.sketches.transforms.groups import Homes

_PARTS = ("knots", "starts", "ends")


@dataclass(frozen=True, eq=False)
class RankScale(Cuts):
    @classmethod
    def by_weight(cls, summary: TableSummary, values: Ragged | None, n_knots: int) -> Self:
        """Levels are shares of the weight, as in scikit-learn's `QuantileTransformer`."""
        return cls(summary.names, summary.types, _knots(summary, n_knots, values))

    @classmethod
    def evenly(cls, summary: TableSummary, n_knots: int) -> Self:
        """The distinct, finite quantiles stand at equal steps, however much weight each has."""
        segments = []
        for type_, (knots, _, _) in zip(summary.types, _knots(summary, n_knots), strict=True):
            keys = knots[np.isfinite(types.raw_of(knots, type_))]
            levels = np.linspace(0, 1, len(keys))
            segments.append((keys, levels, levels))
        return cls(summary.names, summary.types, Ragged.of_segments(segments, ENTRY_DTYPES))

    @property
    def n_knots(self) -> Ints:
        return self.segments.lengths

    def pack(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The manifest's values and the arrays for `storage.save`."""
        return stored.pack(self.names, self.types, self.segments, _PARTS)

    @classmethod
    def unpack(cls, meta: Mapping[str, Any], arrays: Any) -> Self:
        return cls(*stored.unpack(meta, arrays, _PARTS))

    def levels(self, partition: Partition, groups: Any = None) -> Iterator[tuple[Block, Any]]:
        """Each block, and the float64 level of its values: NaN if missing, or without knots."""
        for block, knots in self.blocks(partition):
            homes = Homes(partition, block, groups, knots.lengths > 0)
            yield block, homes.kernels.levels(block, knots, homes.flat)

    def ranks(self, partition: Partition) -> Any:
        """The levels of dense columns as float32, rows by columns, on the partition's device."""
        xp = array_module(kernels_for(partition.device).put(np.empty(0)))
        ranks = xp.full((len(self.names), partition.n_rows), np.nan, np.float32)
        for block, levels in self.levels(partition):
            ranks[xp.asarray(block.positions)] = levels
        return ranks.T


def _knots(summary: TableSummary, n_knots: int, values: Ragged | None = None) -> Ragged:
    entries = summary.entries.rescaled()
    return kernels_for("cpu").knots(entries, values, summary.weighted, max(n_knots - 1, 1))
