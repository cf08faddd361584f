"""Equal-frequency bins: their edges from a summary, and the codes of a partition.

A bin is closed at the top. `core/src/spacing.rs` chooses the edges.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dask_strata.columns import types
from dask_strata.columns.blocks import Block
from dask_strata.columns.ragged import Ints, Ragged, offsets_of
from dask_strata.device import array_module
from dask_strata.partition import Partition
from dask_strata.sketches import stored
from dask_strata.sketches.backends import kernels_for
from dask_strata.sketches.cuts import Cuts, places_by_type
from dask_strata.sketches.table import TableSummary
from dask_strata.sketches.transforms.groups import Homes

MOST_BINS = 2**16 - 1


@dataclass(frozen=True, eq=False)
class Bins(Cuts):
    """The cuts are the inner edges."""

    #: Each segment's lowest and highest key, or neither if it had no values.
    limits: Ragged
    #: The most bins that a segment may have, which is also the code for missing.
    n_bins: int

    @classmethod
    def of(cls, summary: TableSummary, values: Ragged | None, n_bins: int) -> Self:
        """From what `segments_of` gives."""
        entries = summary.entries.rescaled()
        found = kernels_for("cpu").edges(entries, values, summary.weighted, n_bins)
        keys, lies_under = found.arrays
        for type_, places in places_by_type(summary.types, found):
            lowered = places[lies_under[places]]
            keys[lowered] = types.key_before(keys[lowered], type_)
        # A segment has entries or values, and the ends of the other are 0.
        either = [entries, values] if values else [entries]
        ends = [sum(own.ends(own.arrays[0], last=i) for own in either) for i in (False, True)]
        filled = sum(own.lengths for own in either) > 0
        limits = Ragged(offsets_of(2 * filled), (np.column_stack(ends)[filled].ravel(),))
        return cls(summary.names, summary.types, Ragged(found.offsets, (keys,)), limits, n_bins)

    def pack(self) -> tuple[dict[str, Any], dict[str, Any]]:
        meta, arrays = stored.pack(self.names, self.types, self.segments, ["edges"])
        limits = {"limit_offsets": self.limits.offsets, "limits": self.limits.arrays[0]}
        return {**meta, "n_bins": self.n_bins}, arrays | limits

    @classmethod
    def unpack(cls, meta: Mapping[str, Any], arrays: Any) -> Self:
        limits = Ragged(arrays["limit_offsets"], (arrays["limits"],))
        return cls(*stored.unpack(meta, arrays, ["edges"]), limits, meta["n_bins"])

    @property
    def counts(self) -> Ints:
        """Each segment's number of bins."""
        return self.segments.lengths + (self.limits.lengths > 0)

    def edges(self, *, lowest: bool = True, highest: bool = True) -> Ragged:
        """The inner edges, with the outer ones that are asked for."""
        low, high = (
            Ragged(self.limits.offsets // 2, (self.limits.arrays[0][i::2],)) for i in (0, 1)
        )
        parts, numbers = [*[low] * lowest, self.segments, *[high] * highest], np.arange(len(low))
        return kernels_for("cpu").gather(len(low), [(numbers, part) for part in parts])

    def dtype(self, *, signed: bool) -> np.dtype[Any]:
        """The smallest integer that holds every code."""
        return np.min_scalar_type(-self.n_bins - 1 if signed else self.n_bins)

    def codes(
        self, partition: Partition, groups: Any, *, from_zero: bool
    ) -> Iterator[tuple[Block, Any]]:
        """Each block and its codes. `from_zero` counts them from the bin that holds zero."""
        for block, cuts in self.blocks(partition):
            filled = self.of_columns(self.limits, block.positions).lengths > 0
            homes = Homes(partition, block, groups, filled)
            slots = block.shaped(homes.kernels.search(block, cuts, homes.flat))
            xp = array_module(slots)
            # A column that had no values has no bins, so all that it gets later is missing too.
            if not filled.all():
                slots = xp.where(homes.each(filled), slots, -1)
            if from_zero:
                zero = homes.each(count_below(cuts, types.zero_key(block.type)))
                slots = xp.where(slots < 0, self.n_bins, slots - zero)
            codes = slots.astype(self.dtype(signed=from_zero))
            # As an unsigned code, -1 has become the largest there is.
            yield block, codes if from_zero else xp.minimum(codes, self.n_bins, out=codes)


def count_below(cuts: Ragged, key: Any) -> Ints:
    """How many of each segment's cuts lie below `key`, which may be one for each segment."""
    numbers, keys = np.arange(len(cuts) + 1), np.full(len(cuts), key, np.int64)
    block = Block(numbers[:-1], "int64", keys, numbers, 1)
    return np.asarray(kernels_for("cpu").search(block, cuts), np.int64)
