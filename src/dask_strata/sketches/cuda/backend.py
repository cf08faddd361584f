"""The kernel interface on the GPU. Weights are summed in fixed point, in whatever order.

Arguments may be on either side. Entries and values come back on the GPU, with their offsets on the
host, and answers and counts come back on the host.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_strata.columns.blocks import Block
from dask_strata.columns.ragged import Flags, Floats, Ints, Ragged
from dask_strata.columns.types import Keys
from dask_strata.device import gpu_memory_advice
from dask_strata.sketches.cuda import counting, entries, grouping, runtime
from dask_strata.sketches.cuda.columns import N_MISSING, N_SKIPPED, Columns
from dask_strata.sketches.host import families_of
from dask_strata.sketches.kernels import (
    LOSSLESS,
    BlockSummary,
    Dealt,
    Kernels,
    Precision,
    Segments,
    Slots,
)
from dask_strata.sketches.summary import Summary

#: As in values.cu.
_UNIT_BITS = 60
_ADVICE = (
    "Lower partition_size in open_dataset, or use the cuda profile with a lower "
    "device_memory_limit, so that Dask spills what waits to be merged."
)


class CudaKernels(Kernels):
    def __init__(self) -> None:
        self._gpu = runtime.current()

    def put(self, array: Any) -> Any:
        return self._gpu.put(array)

    def summarise(
        self, block: Any, weights: Any, nonzero: bool, precision: Precision, moments: bool
    ) -> BlockSummary:
        columns = Columns(block, weights, nonzero=nonzero)
        families = families_of(np.array([block.type], object)).repeat(len(columns.lengths))
        chunks = columns.measured(families) if moments else None
        found, facts, chunks = counting.counted(columns, precision, fetched=chunks)
        rows = self._by_column(columns, chunks) if moments else None
        count = columns.lengths - facts[N_MISSING] - facts[N_SKIPPED]
        return BlockSummary(entries.pruned(found, precision), count, facts[N_MISSING], rows)

    @gpu_memory_advice(_ADVICE)
    def count(self, values: Ragged, precision: Precision) -> Summary:
        # `deal` leaves the values of a group in the order in which its threads ran.
        found, *_ = counting.counted(self._columns(values), precision, shuffled=True)
        return entries.pruned(found, precision)

    def measure(self, values: Ragged, families: Ints) -> Floats:
        columns = self._columns(values)
        return self._by_column(columns, columns.measured(families).get())

    def merge(self, a: Summary, b: Summary) -> Summary:
        return self.combine([a, b], LOSSLESS)

    def totals(self, values: Ragged) -> Floats:
        if len(values.arrays) == 1:
            return values.lengths.astype(np.float64)
        return counting.totals(self._columns(values))

    @gpu_memory_advice(_ADVICE)
    def combine(self, summaries: Sequence[Summary], precision: Precision) -> Summary:
        whole = entries.merged(summaries) if len(summaries) > 1 else summaries[0]
        return entries.pruned(whole, precision)

    def query(self, summary: Summary, ranks: Floats) -> tuple[Keys, Floats]:
        keys, missed = entries.query(summary, Ragged.of_rows(ranks))
        return keys.reshape(ranks.shape), missed.reshape(ranks.shape)

    @gpu_memory_advice(_ADVICE)
    def slide(
        self, summary: Summary, starts: Ints, ranks: Floats, points: Keys
    ) -> tuple[Keys, Floats, Floats]:
        return entries.slid(summary, starts, ranks, points)

    @gpu_memory_advice(_ADVICE)
    def select(self, values: Ragged, ranks: Ragged) -> Keys:
        return entries.query(counting.counted(self._columns(values), LOSSLESS)[0], ranks)[0]

    @gpu_memory_advice(_ADVICE)
    def sort(self, values: Ragged) -> Ints:
        if not values.size:
            return values.lengths
        xp, offsets, longest = self._gpu.xp, self.put(values.offsets), int(values.lengths.max())
        given = [array.view(np.int64) for array in values.arrays]
        found = entries.sorted_segments(given[0], [*given, None][1], offsets, longest)
        for array, ordered in zip(given, found, strict=False):
            if ordered is not array:
                array[...] = ordered
        # A segment has one distinct key more than there are steps between its first and its last.
        keys, steps = found[0], xp.zeros(values.size + 1, np.int64)
        steps[1:-1] = xp.cumsum(keys[1:] != keys[:-1])
        inside = (steps[offsets[1:] - 1] - steps[offsets[:-1]]).get()
        return np.where(values.lengths > 0, inside + 1, 0)

    def deal(self, block: Any, weights: Any, nonzero: bool, groups: Any, rows: Ints) -> Dealt:
        return grouping.deal(self, block, self.put(weights), nonzero, groups, rows)

    @gpu_memory_advice(_ADVICE)
    def gather(self, n_segments: int, parts: Sequence[tuple[Ints, Segments]]) -> Segments:
        return entries.gathered(n_segments, parts)

    def take(self, ragged: Segments, segments: Ints) -> Segments:
        positions = np.full(len(ragged), -1)
        positions[segments] = np.arange(len(segments))
        return self.gather(len(segments), [(positions, ragged)])

    def unstored(self, block: Block, weights: Any) -> tuple[Ints, Floats]:
        xp, rows, offsets = self._gpu.xp, self.put(block.rows), self.put(block.offsets)
        if not len(weights):
            return np.zeros(len(block.positions), np.int64), np.zeros(len(block.positions))

        def outside(per_row: Any) -> Any:
            passed = xp.concatenate([xp.zeros(1, np.int64), xp.cumsum(per_row[rows])])
            return per_row.sum() - xp.diff(passed[offsets])

        # First a scale at which no sum can overflow, and from the sum at that, the finest such.
        scale = _UNIT_BITS - len(weights).bit_length() - xp.frexp(weights.max())[1]
        scale = scale + (_UNIT_BITS - 1) - xp.frexp(xp.ldexp(weights, scale).sum())[1]
        has_weight = (weights > 0).astype(np.int64)
        rounded = xp.maximum(xp.ceil(xp.ldexp(weights, scale)).astype(np.int64), has_weight)
        known = xp.concatenate([outside(has_weight), outside(rounded), scale.reshape(1)]).get()
        count, units = np.split(known[:-1], 2)
        with np.errstate(over="ignore"):
            weight = np.ldexp(units.astype(np.float64), -int(known[-1]))
        # Where stored rows have nearly all the weight, those units are too coarse for the rest.
        for column in np.flatnonzero((count > 0) & (units < 2**52)):
            others = weights.copy()
            others[rows[block.offsets[column] : block.offsets[column + 1]]] = 0
            weight[column] = float(others.sum())
        return count, weight

    def search(self, block: Block, cuts: Ragged, homes: Any = None) -> Any:
        return Columns(block, None).among("search", cuts, homes, np.int32)

    def levels(self, block: Block, knots: Ragged, homes: Any = None) -> Any:
        ends = map(self.put, knots.arrays[1:])
        return block.shaped(Columns(block, None).among("levels", knots, homes, np.float64, *ends))

    def tally(self, block: Any, weights: Any, cuts: Ragged, collect: Flags) -> Slots:
        return counting.tally(Columns(block, self.put(weights)), cuts, collect)

    def _by_column(self, columns: Columns, chunks: Floats) -> Floats:
        return self.pool(chunks, columns.chunk_offsets[:-1], columns.chunk_offsets[1:])

    def _columns(self, values: Ragged) -> Columns:
        keys, weights = (*values.arrays, None)[:2]
        block = Block(np.arange(len(values)), "int64", keys, values.offsets, 0)
        return Columns(block, self.put(weights), per_value=True)
