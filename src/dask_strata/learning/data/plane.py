"""Finding two numeric columns that are a map of the classes, such as latitude and longitude.

On a map, a row's nearest neighbour usually has its class, and the borders are finer than a few
layers can draw from ranks. The network then gets each row's place, in the columns' own geometry.
Imports no PyTorch.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from dask_strata.learning.data.rows import MISSING_RANK, TOP_RANK, Rows, Shape

SAMPLE_ROWS = 16_384
"""The rows to judge by."""

FINE_KNOTS = 128
"""A column with so many knots may be a coordinate."""

_FEWEST_ROWS, _FEWEST_CLASSES = 2_000, 16
#: The share of what a guess gets wrong that the nearest neighbour must get right.
_LEAST_SKILL = 0.4
#: Columns whose spreads differ by less are taken to have one unit.
_ALIKE = 8
#: The side of the finest cell, in usual distances between neighbours across a border.
_CELL = 2.0
#: Places further out lose their digits in float32.
_FURTHEST = 2.0**14


@dataclass(frozen=True)
class Plane:
    """Two columns as a map, whose unit is the side of its finest cell.

    Attributes
    ----------
    columns
        Their positions among the numeric columns.
    places
        For each of them, the place of a value at even steps of its rank.
    extent
        About how far it is across the rows.
    slots
        How many vectors the cells of one size share.
    """

    columns: Sequence[int]
    places: Sequence[Sequence[float]]
    extent: float
    slots: int


def may_have_plane(shape: Shape) -> bool:
    return shape.n_classes >= _FEWEST_CLASSES and not shape.bin_means and len(_fine(shape)) > 1


def find_plane(shape: Shape, sample: Rows, n_rows: int) -> Plane | None:
    """Return the best pair in a random `sample` of so many rows, if it is a map."""
    assert shape.knot_values is not None
    assert sample.labels is not None
    fine = _fine(shape)
    whole = (sample.ranks[:, fine] != MISSING_RANK).all(1)
    ranks, labels = sample.ranks[whole], sample.labels[whole]
    if len(labels) < _FEWEST_ROWS:
        return None
    steps = np.linspace(0, TOP_RANK, shape.knot_values.shape[1])

    def agreement(columns: Sequence[int], values: NDArray[np.float64]) -> tuple[float, float]:
        """How often neighbours share a class, and how far apart they usually are if not."""
        pairs = zip(columns, values, strict=True)
        points = np.column_stack([np.interp(ranks[:, i], steps, own) for i, own in pairs])
        # A place that repeats would be its own neighbour, and would slow the tree.
        points, first = np.unique(points, axis=0, return_index=True)
        if len(points) < _FEWEST_ROWS:
            return 0.0, 0.0
        # Splitting at medians overflows the stack where one column has many ties.
        apart, at = KDTree(points, balanced_tree=False).query(points, [2])
        same = labels[first] == labels[first[at[:, 0]]]
        return (0.0, 0.0) if same.all() else (same.mean(), float(np.median(apart[~same])))

    trials = {pair: _centred(shape.knot_values[list(pair)]) for pair in combinations(fine, 2)}
    found = {pair: agreement(pair, values) for pair, values in trials.items()}
    pair = max(found, key=found.__getitem__)
    (agreed, apart), chance = found[pair], np.square(np.bincount(labels) / len(labels)).sum()
    if agreed - chance <= _LEAST_SKILL * (1 - chance):
        return None
    if fine[2:] and agreement(fine, np.tile(steps, (len(fine), 1)))[0] > agreed:
        return None
    cell = _CELL * apart * math.sqrt(len(labels) / n_rows)
    places = (trials[pair] / cell).clip(-_FURTHEST, _FURTHEST).round(3)
    slots = 1 << min(15, int(math.log2(n_rows / 4)))
    return Plane(pair, places.tolist(), float(_spreads(places).max()), slots)


def _fine(shape: Shape) -> list[int]:
    knots = () if shape.knot_values is None else shape.knots
    return [i for i, n in enumerate(knots) if n >= FINE_KNOTS]


def _spreads(values: NDArray[np.float64]) -> NDArray[np.float64]:
    low, high = np.quantile(values, [0.02, 0.98], axis=1)
    return np.asarray(high - low).clip(min=1e-300)


def _centred(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Two columns' values about their medians, in a common unit."""
    spreads = _spreads(values)
    units = spreads.max() if spreads.max() < _ALIKE * spreads.min() else spreads[:, None]
    return np.asarray((values - np.median(values, axis=1, keepdims=True)) / units).clip(-1e9, 1e9)
