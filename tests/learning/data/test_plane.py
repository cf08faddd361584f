"""Which two columns are a map."""

import numpy as np
import pytest
from scipy.spatial import KDTree

from dask_strata.learning.data.plane import find_plane
from dask_strata.learning.data.rows import MISSING_RANK, TOP_RANK, Rows, Shape

N = 4000
POINTS = np.random.default_rng(0).random((N, 3))


def found(labels, spreads=(1, 1, 1), points=POINTS):
    values = np.outer(spreads, np.linspace(0, 1, 257))
    shape = Shape(50, (257,) * 3, knot_values=values / values.max())
    ranks = np.where(np.isnan(points), MISSING_RANK, points * TOP_RANK).astype(np.uint16)
    return find_plane(shape, Rows(ranks, np.zeros((N, 0), np.int32), labels=labels), N)


def cells(points):
    return KDTree(points[:50]).query(points)[1].astype(np.int32)


@pytest.mark.parametrize(("spreads", "ratio"), [((3, 1e6, 1), 3), ((1e4, 1, 1), 1)])
def test_columns_of_one_unit_keep_their_geometry(spreads, ratio):
    gaps = np.where(np.arange(N)[:, None] % 9, POINTS, np.nan)
    plane = found(cells(POINTS[:, [0, 2]] * [ratio, 1]), spreads, gaps)
    assert plane.columns == (0, 2)
    first, second = np.ptp(plane.places, axis=1)
    assert first / second == pytest.approx(ratio, rel=0.01)


def test_noise_three_dimensions_and_few_places_are_no_map():
    assert found(np.random.default_rng(1).integers(50, size=N, dtype=np.int32)) is None
    assert found(cells(POINTS * [1, 1, 0.4])) is None
    assert found(cells(POINTS[:, :2]), points=POINTS.round(1)) is None


def test_a_column_that_is_mostly_its_least_value():
    points = POINTS.copy()
    points[: 3 * N // 4, 2] = 0
    assert found(cells(points[:, :2]), points=points).columns == (0, 1)
