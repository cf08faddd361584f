"""Holds a device's kernels to NumPy, so that a wrong kernel is an error and not a wrong answer."""

from functools import partial
from itertools import product
from typing import Any

import numpy as np

from dask_strata.columns import types
from dask_strata.columns.blocks import Block
from dask_strata.columns.ragged import Floats, Ragged, offsets_of
from dask_strata.columns.series import Series
from dask_strata.columns.types import Keys
from dask_strata.device import SETTING, to_host
from dask_strata.errors import DeviceError
from dask_strata.sketches.host import families_of
from dask_strata.sketches.kernels import Kernels, Precision
from dask_strata.sketches.moments import SQUARES, SUM, WEIGHT
from dask_strata.sketches.summary import TAIL, Summary

#: A column's rows. On a GPU these are sorted whole, counted, and counted by several blocks.
SHORT, COUNTED, LONG = 300, 5000, 270_000
_RULE, _N_GROUPS = Precision(0.004, 100, 2400), 3
_SHARES = np.array([0, 1e-4, 0.01, 0.3, 0.5, 0.9, 0.999, 1])


def check_kernels(kernels: Kernels, sizes: tuple[int, ...] = (SHORT, COUNTED, LONG)) -> None:
    """Raise `DeviceError` unless every kernel is right, for each width, weighted or not."""
    for n_rows, type_, weighted in product(sizes, ("float32", "int64"), (False, True)):
        case = _Case(kernels, n_rows, type_, weighted)
        case.summaries()
        case.slots()
        case.groups()
        case.series()


def _require(what: str, holds: Any) -> None:
    if not np.all(holds):
        raise DeviceError(
            f"The self-check of the kernels failed: {what} differ from NumPy's. Try another "
            f"release of CuPy or of the GPU's driver, or set {SETTING} to 'cpu'."
        )


def _same(what: str, found: Any, wanted: Any) -> None:
    _require(what, np.array_equal(to_host(found), wanted))


def _weight(keys: Keys, weights: Floats, points: Keys, side: Any) -> Floats:
    """Under each point, or with the side "right" also on it. `keys` are sorted."""
    return np.append(0, np.cumsum(weights))[np.searchsorted(keys, points, side)]


class _Case:
    """Three columns: spread out, mostly zero, and bunched. Weights are whole, so sums are exact."""

    def __init__(self, kernels: Kernels, n_rows: int, type_: str, weighted: bool) -> None:
        rng, self.kernels = np.random.default_rng(n_rows), kernels
        drawn = rng.normal(size=(3, n_rows)) * 1e9
        drawn[1] *= rng.random(n_rows) < 0.3
        drawn[2] = np.where(rng.random(n_rows) < 0.5, drawn[2], 1e8 + drawn[2] / 1e6)
        values, self.present = drawn.astype(type_), rng.random(drawn.shape) > 0.05
        if type_ == "float32":
            values[0, :4] = np.inf, -0.0, 1e-42, -1e-45
            values[~self.present] = np.nan
        nulls = None if type_ == "float32" else ~self.present.ravel()
        self.block = Block(
            np.arange(3), type_, values.ravel(), np.arange(4) * n_rows, n_rows, nulls
        )
        self.keys = types.keys_of(values)
        self.weights = rng.integers(0, 5, n_rows).astype(float) if weighted else np.ones(n_rows)
        self.given = kernels.put(self.weights) if weighted else None
        self.group_of = rng.integers(_N_GROUPS, size=n_rows, dtype=np.uint32)
        kept = (np.flatnonzero(own & (self.weights > 0)) for own in self.present)
        #: Each column's rows that make entries, in the order of their values.
        self.rows = [own[keys[own].argsort()] for keys, own in zip(self.keys, kept, strict=True)]
        self.sorted = [(self.keys[i, own], self.weights[own]) for i, own in enumerate(self.rows)]

    def summaries(self) -> None:
        kernels = self.kernels
        counted = kernels.summarise(self.block, self.given, False, _RULE, True)
        entries, count, missing = counted.entries, counted.count, counted.missing
        _same("the counts", [count, missing], [self.present.sum(1), (~self.present).sum(1)])
        self._bounded("a leaf's ranks", entries, _RULE.gap, [[0], [1], [2]])
        self._measured("moments", counted.moments, self.sorted)
        wider = _RULE._replace(gap=2 * _RULE.gap)
        merged = kernels.combine([entries, kernels.take(entries, np.array([1, 2, 0]))], wider)
        self._bounded("merged ranks", merged, wider.gap, [[0, 1], [1, 2], [2, 0]])
        ranks = entries.total[:, None] * _SHARES
        for own, wanted, keys, missed in zip(
            self.sorted, ranks, *kernels.query(entries, ranks), strict=True
        ):
            under, upto = (_weight(*own, keys, side) for side in ("left", "right"))
            _require("quantiles", np.maximum(under - wanted, wanted - upto) <= missed)
            _require("quantiles' errors", missed <= _RULE.gap * wanted[-1])
        self._windows(entries)

    def _windows(self, entries: Summary) -> None:
        """Each column with the one before it."""
        ranks = (entries.total + np.append(0, entries.total[:-1]))[:, None] * _SHARES
        points = np.ascontiguousarray(self.keys[:, :20])
        found = self.kernels.slide(entries, np.array([0, 0, 1]), ranks, points)
        for last, (wanted, keys, missed, shares) in enumerate(zip(ranks, *found, strict=True)):
            parts, total = self.sorted[max(last - 1, 0) : last + 1], wanted[-1]
            under, upto, reached = (
                np.sum([_weight(*own, at, side) for own in parts], axis=0)
                for at, side in ((keys, "left"), (keys, "right"), (points[last], "right"))
            )
            _require("windows' quantiles", upto > under)
            _require("windows' quantiles", np.maximum(under - wanted, wanted - upto) <= missed)
            _require("windows' errors", missed <= _RULE.gap * total)
            _require("windows' shares", np.abs(shares - reached / total) <= _RULE.gap)

    def _bounded(self, what: str, summary: Summary, gap: float, sources: list[list[int]]) -> None:
        """Each segment must stand for the columns that are its `sources`."""
        for columns, (keys, below, upto) in zip(sources, summary.on_host(), strict=True):
            parts = [self.sorted[column] for column in columns]
            under, reached = (
                np.sum([_weight(*own, keys, side) for own in parts], axis=0)
                for side in ("left", "right")
            )
            total = sum(weights.sum() for _, weights in parts)
            _require(what, len(keys) > 0 and under[0] == 0 and reached[-1] == total)
            _require(what, (reached > under) & (below >= under) & (upto <= reached))
            _require(what, upto[-1] == total and (keys[1:] > keys[:-1]).all())
            beyond = np.minimum(upto[:-1], total - below[1:])
            _require(what, below[1:] - upto[:-1] <= gap * np.minimum(total, TAIL * beyond) + 1e-6)

    def _measured(self, what: str, found: Any, segments: list[tuple[Any, ...]]) -> None:
        for row, (keys, weights) in zip(found, segments, strict=True):
            values, total = types.raw_of(keys, self.block.type), weights.sum()
            whole = (weights * values).sum()
            with np.errstate(invalid="ignore"):
                squares = (weights * (values - whole / total) ** 2).sum()
            wanted = [total, whole, squares]
            _require(what, np.isclose(row[[WEIGHT, SUM, SQUARES]], wanted, 1e-9, equal_nan=True))

    def slots(self) -> None:
        kernels, block = self.kernels, self.block
        finite = (keys[np.isfinite(types.raw_of(keys, block.type))] for keys, _ in self.sorted)
        segments = [np.unique(keys[:: len(keys) // 40]) for keys in finite]
        steps = [np.linspace(0, 1, len(own)) for own in segments]
        cuts = Ragged.of_segments(
            list(zip(segments, steps, steps, strict=True)), [np.int64, float, float]
        )
        slots = np.array([*map(np.searchsorted, segments, self.keys)])
        _same("bins", kernels.search(block, cuts), np.where(self.present, slots, -1).ravel())

        values, knots = (
            [types.raw_of(x, block.type) for x in each] for each in (self.keys, segments)
        )
        levels = np.where(self.present, [*map(np.interp, values, knots, steps)], np.nan)
        _require("levels", np.isclose(to_host(kernels.levels(block, cuts)), levels, equal_nan=True))

        # By group, each row takes the cuts of another column.
        homes = ((np.arange(3)[:, None] + self.group_of) % 3).astype(np.int32)
        placed = kernels.put(homes.ravel())
        among = np.choose(homes, [np.searchsorted(own, self.keys) for own in segments])
        among = np.where(self.present, among, -1)
        _same("groups' bins", kernels.search(block, cuts, placed), among.ravel())
        levels = np.choose(homes, [*map(partial(np.interp, values), knots, steps)])
        levels, found = np.where(self.present, levels, np.nan), kernels.levels(block, cuts, placed)
        _require("groups' levels", np.isclose(to_host(found), levels, equal_nan=True))

        offsets = offsets_of(cuts.lengths + 1)
        collect = np.arange(offsets[-1]) % 4 == 1
        tally = kernels.tally(block, self.given, cuts, collect)
        for i, (rows, collected) in enumerate(
            zip(self.rows, tally.collected.on_host(), strict=True)
        ):
            (keys, weights), own, size = self.sorted[i], slots[i, rows], len(segments[i]) + 1
            count, weight, lowest, highest = tally.totals[i]
            _same("slots' rows", count, np.bincount(own, minlength=size))
            _same("slots' weights", weight, np.bincount(own, weights, size))
            ends = offsets_of(count[count > 0])
            _same("slots' lowest values", lowest[count > 0], keys[ends[:-1]])
            _same("slots' highest values", highest[count > 0], keys[ends[1:] - 1])
            _same("collected values", np.sort(collected[0]), keys[collect[offsets[i] + own]])

    def groups(self) -> None:
        kernels, sizes = self.kernels, np.bincount(self.group_of)
        dealt = kernels.deal(self.block, self.given, False, self.group_of, sizes).values
        order = np.arange(3 * _N_GROUPS)[::-1].copy()
        values = kernels.take(dealt, order)
        wanted = [
            tuple(array[self.group_of[self.rows[column]] == group] for array in self.sorted[column])
            for column, group in zip(*np.divmod(order, _N_GROUPS), strict=True)
        ]
        totals = np.array([weights.sum() for _, weights in wanted])
        _same("groups' weights", kernels.totals(values), totals)
        ranks = totals[:, None] * _SHARES
        answers = [
            keys[np.searchsorted(np.cumsum(weights), own)]
            for (keys, weights), own in zip(wanted, ranks, strict=True)
        ]
        _same("exact quantiles", kernels.select(values, Ragged.of_rows(ranks)), np.ravel(answers))
        families = families_of(np.full(len(values), self.block.type, object))
        self._measured("groups' moments", kernels.measure(values, families), wanted)
        _same("distinct values", kernels.sort(values), [len(np.unique(own[0])) for own in wanted])
        _same("sorted values", values.arrays[0], np.concatenate([own[0] for own in wanted]))

    def series(self) -> None:
        """The columns as the series of three cells, in two pieces, with each group's steps."""
        array = self.block.shaped(self.block.values).T[None]
        steps = [(np.flatnonzero(self.group_of == group),) for group in range(_N_GROUPS)]
        pieces, groups = np.array_split(array, 2, axis=1), Ragged.of_segments(steps, [np.int64])
        weights = None if self.given is None else self.weights[None]
        series = Series(self.block.type, pieces, groups, weights)
        total, found = self.kernels.select_along(series, lambda total: _SHARES[:, None] * total)
        for (group, (own,)), cell in product(enumerate(steps), range(3)):
            own = own[~np.isnan(array[0, own, cell]) & (self.weights[own] > 0)]
            own = own[array[0, own, cell].argsort()]
            passed = np.cumsum(self.weights[own])
            wanted = array[0, own[np.searchsorted(passed, _SHARES * passed[-1])], cell]
            _same("series' weights", total[group, cell], passed[-1])
            _same("quantiles along an axis", found[:, group, cell], wanted)
