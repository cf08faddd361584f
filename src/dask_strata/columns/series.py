"""An array's series, as the kernels read them.

A *cell* is a place along the axes that stay, and its *series* is its values at all *steps* of the
axes that are reduced. Each group of a cell's steps is one segment.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_strata.columns import types
from dask_strata.columns.blocks import Block
from dask_strata.columns.ragged import Ragged, offsets_of
from dask_strata.device import array_module, to_host


@dataclass(frozen=True, eq=False)
class Series:
    type: str
    #: Raw values as outer cells by steps by inner cells, cut along the steps. No side is empty.
    #: NaN and NaT are missing.
    pieces: Sequence[Any]
    #: The steps of each group, which may repeat. None makes one group of all.
    groups: Ragged | None = None
    #: None, or float64 as cells by steps. One row may serve all cells.
    weights: Any = None

    @property
    def n_cells(self) -> int:
        return int(self.pieces[0].shape[0] * self.pieces[0].shape[2])

    @property
    def n_steps(self) -> int:
        return sum(piece.shape[1] for piece in self.pieces)

    @property
    def n_groups(self) -> int:
        return len(self.groups) if self.groups else 1

    @property
    def longest(self) -> int:
        return int(self.groups.lengths.max()) if self.groups else self.n_steps

    @property
    def has_ticks(self) -> bool:
        return types.family(self.type) in ("timestamp", "duration")

    def blocks(self, put: Callable[[Any], Any], most: int) -> Iterator[tuple[Block, Any]]:
        """Cells by groups as columns, about `most` values at a time, with each value's weight."""
        ends = self.groups.offsets if self.groups else np.array([0, self.n_steps])
        steps = put(self.groups.arrays[0]) if self.groups else slice(None)
        all_weights, first = put(self.weights), 0
        for slab in self._slabs(put, max(1, most // max(int(ends[-1]), self.n_steps))):
            n_cells, values, weights = len(slab), slab[:, steps].ravel(), None
            if all_weights is not None:
                own = all_weights[first : first + n_cells] if len(all_weights) > 1 else all_weights
                shape = n_cells, int(ends[-1])
                weights = array_module(own).broadcast_to(own[:, steps], shape).ravel()
            offsets = offsets_of(np.tile(np.diff(ends), n_cells))
            nulls = values == types.LOWEST if self.has_ticks else None
            yield Block(np.arange(len(offsets) - 1), self.type, values, offsets, 0, nulls), weights
            first += n_cells

    def _slabs(self, put: Callable[[Any], Any], most_cells: int) -> Iterator[Any]:
        """Neighbouring cells by steps."""
        pieces = [*map(put, self.pieces)]
        xp, (outer, _, inner) = array_module(pieces[0]), pieces[0].shape
        height = max(1, most_cells // inner)
        for top in range(0, outer, height):
            for left in range(0, inner, most_cells):
                parts = [own[top : top + height, :, left : left + most_cells] for own in pieces]
                whole = xp.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]
                yield xp.ascontiguousarray(whole.transpose(0, 2, 1)).reshape(-1, self.n_steps)


def values_of(block: Block, weights: Any) -> Ragged:
    """The keys of each column that are present and have weight, and those weights."""
    xp, values = array_module(block.values), block.values
    kept = values == values if block.nulls is None else ~block.nulls
    kept = kept if weights is None else kept & (weights > 0)
    [places] = xp.nonzero(kept)
    offsets = to_host(xp.searchsorted(places, xp.asarray(block.offsets)))
    keys = types.keys_of(values[places])
    return Ragged(offsets, (keys,) if weights is None else (keys, weights[places]))
