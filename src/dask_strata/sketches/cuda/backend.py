"""The kernel interface on the GPU. Weights are summed in fixed point, in whatever order."""

from typing import Any

import numpy as np

from dask_strata.columns import types
from dask_strata.columns.blocks import Block
from dask_strata.columns.ragged import Flags, Floats, Ints, Ragged, offsets_of
from dask_strata.device import to_host
from dask_strata.sketches.cpu.backend import CpuKernels
from dask_strata.sketches.cuda import counting, runtime
from dask_strata.sketches.cuda.columns import Columns, safe_scale, units_of, widened
from dask_strata.sketches.kernels import Counted, Precision, Slots


class CudaKernels(CpuKernels):
    """Entries go to the host once they are counted, where the CPU's kernels take over."""

    def __init__(self) -> None:
        self._xp = runtime.current().xp

    def put(self, array: Any) -> Any:
        # CuPy stages a host array in its pool of pinned memory, and does not wait for the copy.
        placed = self._xp.ascontiguousarray(self._xp.asarray(array))
        return widened(placed) if placed.dtype == np.float32 else placed

    def summarise(self, block: Block, weights: Any, nonzero: bool, precision: Precision) -> Counted:
        return counting.summarise(Columns(block, weights, nonzero=nonzero), precision)

    def unstored(self, block: Block, weights: Any) -> tuple[Ints, Floats]:
        xp, rows = self._xp, self.put(block.rows)
        offsets = self.put(block.offsets)

        def outside(per_row: Any) -> Any:
            passed = xp.concatenate([xp.zeros(1, np.int64), xp.cumsum(per_row[rows])])
            return to_host(per_row.sum() - xp.diff(passed[offsets]))

        count = outside((weights > 0).astype(np.int64))
        scale = safe_scale(weights, len(weights))
        scale = safe_scale(xp.ldexp(weights, np.int32(scale)).sum()[None], 1) + scale
        units = outside(units_of(xp, weights, np.int32(scale)))
        weight = np.ldexp(units.astype(np.float64), -scale)
        # Where stored rows have nearly all the weight, those units are too coarse for the rest.
        for column in np.flatnonzero((count > 0) & (units < 2**52)):
            others = weights.copy()
            others[rows[block.offsets[column] : block.offsets[column + 1]]] = 0
            weight[column] = float(others.sum())
        return count, weight

    def search(self, block: Block, cuts: Ragged) -> Any:
        return Columns(block, None).search(cuts)

    def tally(self, block: Block, weights: Any, cuts: Ragged, collect: Flags) -> Slots:
        columns, slot_offsets = Columns(block, weights), offsets_of(cuts.lengths + 1)
        slots = columns.search(cuts)
        table, _, _ = columns.count(slot_offsets, slots=slots)
        rows = to_host(table.rows)
        totals = (
            rows,
            columns.weight_of(table.units, cuts.lengths + 1),
            np.where(rows > 0, columns.wide_keys(table.low), types.HIGHEST),
            np.where(rows > 0, columns.wide_keys(table.high), types.LOWEST),
        )
        places = columns.marked(slots, slot_offsets, self.put(collect))
        collected = [columns.wide_keys(columns.keys_at(places))]
        if weights is not None:
            collected.append(to_host(columns.weights_at(places, columns.columns_at(places))))
        offsets = offsets_of(np.add.reduceat(rows * collect, slot_offsets[:-1]))
        return Slots(Ragged(slot_offsets, totals), Ragged(offsets, tuple(collected)))
