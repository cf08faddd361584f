"""The kernel interface on the CPU, which the Rust in `core/` implements."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_strata import _core
from dask_strata.columns.blocks import Block
from dask_strata.columns.ragged import Flags, Floats, Ints, Ragged, offsets_of
from dask_strata.columns.series import Series
from dask_strata.columns.types import Keys
from dask_strata.device import to_host
from dask_strata.partition import Pages
from dask_strata.sketches.host import for_core
from dask_strata.sketches.kernels import (
    BlockSummary,
    Dealt,
    Kernels,
    Precision,
    RanksOf,
    Segments,
    Slots,
)
from dask_strata.sketches.summary import ENTRY_DTYPES, Summary

#: The longest series that are quicker to select from side by side than one by one.
SIDE_BY_SIDE = 2**14
_SMALL_TABLE = 2**21


class CpuKernels(Kernels):
    slab_values = 2**20

    def put(self, array: Any) -> Any:
        return to_host(array)

    def summarise(
        self, block: Block | Pages, weights: Any, nonzero: bool, precision: Precision, moments: bool
    ) -> BlockSummary:
        entries, count, missing, rows = _core.summarise(
            for_core(block, by_row=weights is not None), weights, nonzero, precision, moments
        )
        rows = None if rows is None else rows.reshape(-1, 4)
        return BlockSummary(_summary(entries), count, missing, rows)

    def count(self, values: Ragged, precision: Precision) -> Summary:
        return _summary(_core.count(_values(values), precision))

    def measure(self, values: Ragged, families: Ints) -> Floats:
        return _core.measure(*_values(values), families).reshape(-1, 4)

    def merge(self, a: Summary, b: Summary) -> Summary:
        return _summary(_core.combine([_flat(a), _flat(b)], None))

    def combine(self, summaries: Sequence[Summary], precision: Precision) -> Summary:
        return _summary(_core.combine([*map(_flat, summaries)], precision))

    def totals(self, values: Ragged) -> Floats:
        total, filled = values.lengths.astype(np.float64), values.lengths > 0
        if len(values.arrays) > 1:
            with np.errstate(over="ignore"):
                total[filled] = np.add.reduceat(values.arrays[1], values.offsets[:-1][filled])
        return total

    def query(self, summary: Summary, ranks: Floats) -> tuple[Keys, Floats]:
        keys, missed = _core.query(_flat(summary), ranks.ravel())
        return keys.reshape(ranks.shape), missed.reshape(ranks.shape)

    def slide(
        self, summary: Summary, starts: Ints, ranks: Floats, points: Keys
    ) -> tuple[Keys, Floats, Floats]:
        keys, missed, shares = _core.slide(_flat(summary), starts, ranks.ravel(), points.ravel())
        return keys.reshape(ranks.shape), missed.reshape(ranks.shape), shares.reshape(points.shape)

    def select(self, values: Ragged, ranks: Ragged) -> Keys:
        return _core.select(_values(values), ranks.offsets, ranks.arrays[0])

    def select_along(self, series: Series, ranks_of: RanksOf) -> tuple[Any, Any]:
        dtype, (outer, _, inner) = series.pieces[0].dtype, series.pieces[0].shape
        # The core looks ranks up in a table, which must stay small beside the values.
        rows = max(_SMALL_TABLE, series.n_cells * series.n_steps / 8) / len(ranks_of(np.ones(1)))
        if series.weights is not None or series.longest > min(SIDE_BY_SIDE, rows):
            return super().select_along(series, ranks_of)
        counts = np.arange(series.longest + 1.0)
        places = (np.ceil(ranks_of(counts)).clip(1, counts.clip(1)) - 1).astype(np.uint32)
        bits = [_strided(to_host(own)) for own in series.pieces]
        family = "float" if dtype.kind == "f" else "ticks" if series.has_ticks else "whole"
        groups = series.groups or Ragged.single(np.arange(series.longest))
        select = _core.select_narrow if dtype.itemsize == 4 else _core.select_wide
        given = bits, family, outer, inner, groups.offsets, groups.arrays[0]
        total, found = select(given, places.T.ravel(), len(places))
        shape = series.n_groups, series.n_cells
        return total.reshape(shape), found.view(dtype).reshape(-1, *shape)

    def _select_columns(self, block: Block, weights: Any, ranks_of: RanksOf) -> tuple[Floats, Keys]:
        if weights is not None:
            return super()._select_columns(block, weights, ranks_of)
        return self.quantiles([block], block.positions, False, lambda total: ranks_of(total).T)

    def sort(self, values: Ragged) -> Ints:
        return _core.sort(*_values(values))

    def deal(
        self, block: Block | Pages, weights: Any, nonzero: bool, groups: Any, rows: Ints
    ) -> Dealt:
        found = _core.deal(for_core(block, by_row=True), to_host(weights), nonzero, groups, rows)
        parts = [
            Ragged(ends, (keys,) if own is None else (keys, own)) for ends, keys, own, _ in found
        ]
        values, shape = parts[0], (len(block.positions), len(rows))
        if len(parts) > 1:
            segments = np.arange(shape[0] * shape[1]).reshape(shape)
            values = self.gather(segments.size, list(zip(segments, parts, strict=True)))
        if all(counts is None for *_, counts in found):
            return Dealt(values, None, None)
        both = np.hstack([counts or (rows, np.zeros_like(rows)) for *_, counts in found])
        return Dealt(values, *both.reshape(2, *shape))

    def gather(self, n_segments: int, parts: Sequence[tuple[Ints, Segments]]) -> Segments:
        given = [(at, own.offsets, [a.view(np.int64) for a in own.arrays]) for at, own in parts]
        offsets, arrays = _core.gather(n_segments, given)
        return type(parts[0][1])(offsets, tuple(map(np.ndarray.view, arrays, ENTRY_DTYPES)))

    def take(self, ragged: Segments, segments: Ints) -> Segments:
        positions = np.full(len(ragged), -1)
        positions[segments] = np.arange(len(segments))
        return self.gather(len(segments), [(positions, ragged)])

    def unstored(self, block: Block, weights: Any) -> tuple[Ints, Floats]:
        one_group = np.zeros(len(weights), np.uint32), np.array([len(weights)])
        return self.unstored_by_group(block, weights, *one_group)

    def search(self, block: Block, cuts: Ragged, homes: Any = None) -> Any:
        return _core.search(for_core(block), cuts.offsets, cuts.arrays[0], homes)

    def levels(self, block: Block, knots: Ragged, homes: Any = None) -> Any:
        return block.shaped(_core.levels(for_core(block), _flat(knots), homes))

    def tally(self, block: Block | Pages, weights: Any, cuts: Ragged, collect: Flags) -> Slots:
        totals, offsets, *collected = _core.tally(
            for_core(block, by_row=weights is not None),
            weights,
            cuts.offsets,
            cuts.arrays[0],
            collect,
        )
        arrays = tuple(collected[: 1 + (weights is not None)])
        return Slots(Ragged(offsets_of(cuts.lengths + 1), totals), Ragged(offsets, arrays))


def _strided(piece: Any) -> tuple[Any, tuple[int, int, int]]:
    """A piece's bits from first to last; and its steps, their stride and its outer cells'."""
    size = piece.itemsize
    if piece.strides[2] != size or any(own < 0 or own % size for own in piece.strides):
        piece = np.ascontiguousarray(piece)
    (outer, n_steps, inner), (apart, stride, _) = (
        piece.shape,
        (own // size for own in piece.strides),
    )
    span = (outer - 1) * apart + (n_steps - 1) * stride + inner
    # A stride along an axis of length 1 is arbitrary, and is never used.
    layout = n_steps, abs(stride), abs(apart)
    return np.lib.stride_tricks.as_strided(piece, (span,), (size,)).view(f"i{size}"), layout


def _flat(segments: Ragged) -> tuple[Any, ...]:
    return segments.offsets, *segments.arrays


def _values(values: Ragged) -> tuple[Ints, Keys, Floats | None]:
    return values.offsets, values.arrays[0], values.arrays[1] if len(values.arrays) > 1 else None


def _summary(flat: tuple[Any, ...]) -> Summary:
    return Summary(flat[0], flat[1:])
