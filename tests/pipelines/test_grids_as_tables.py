"""`sketch` and `exact_quantile` read arrays of many axes, and xarray's objects, as columns."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from oracles import chunked, columns, inverted_cdf

import dask_strata as ds

Q = [0, 0.1, 0.5, 1]


@pytest.mark.slow
@settings(max_examples=25)
@given(columns(most_rows=60), st.booleans(), st.booleans())
def test_three_axes_or_more_are_one_column(column, lazy, has_weights):
    rng, values, _ = column
    values = np.resize(values, (3, 2, 5, 4)).T
    weights = rng.integers(1, 4, (4, 1, 2, 1)) if has_weights else None
    data = chunked(values, rng) if lazy else values
    found = ds.exact_quantile(data, Q, weights=weights)
    weights = np.broadcast_to(weights, values.shape).ravel() if has_weights else None
    assert list(found) == [0]
    assert_array_equal(found[0], inverted_cdf(values.ravel(), Q, weights))


def test_masked_values_are_missing():
    assert ds.exact_quantile(np.ma.masked_less(np.arange(24).reshape(2, 3, 4), 3))[0] == 13


@pytest.mark.slow
def test_an_array_on_the_gpu(stand_in):
    assert ds.exact_quantile(stand_in.asarray(np.arange(24).reshape(2, 3, 4)))[0] == 11


@pytest.fixture
def grid():
    xr, rng = pytest.importorskip("xarray"), np.random.default_rng(0)
    tas = xr.DataArray(rng.normal(size=(3, 70)), dims=("lat", "time")).where(lambda x: x > -1)
    variables = {"tas": tas, "storms": ("time", rng.integers(0, 9, 70)), "twice": 2 * tas.T}
    coords = {"time": xr.date_range("2000", periods=70, freq="9D"), "area": ("lat", [1, 2, 5])}
    return xr.Dataset({**variables, "level": 3, "name": ("lat", list("abc"))}, coords)


@pytest.mark.parametrize("lazy", [False, True])
def test_a_dataset_is_a_column_for_each_variable(grid, lazy):
    found = ds.exact_quantile(grid.chunk(time=30, lat=2) if lazy else grid, Q, method="linear")
    assert list(found) == ["tas", "storms", "twice", "level"]
    for name, column in found.items():
        assert_array_equal(column, np.nanquantile(grid[name], Q))


def test_a_sketch_reads_them_too(grid):
    sketch = ds.sketch(grid[["tas", "twice"]].chunk(time=30)).compute().update(grid.tas)
    assert sketch.count.to_dict() == {"tas": 2 * grid.tas.count(), "twice": grid.tas.count()}
    assert sketch.missing["tas"] == 2 * grid.tas.isnull().sum()
    assert ds.sketch(np.ones((2, 3, 4))).compute().count.to_dict() == {0: 24}


@pytest.mark.slow
@pytest.mark.usefixtures("client")
def test_weights_and_keys_are_matched_by_dimension(grid):
    tas = grid.tas.chunk(time=20)
    for weights in grid.area, "area":
        found = ds.exact_quantile(tas, 0.3, by="time.year", weights=weights)["tas"]
        for year, own in grid.tas.groupby("time.year"):
            spread = grid.area.broadcast_like(own).values.ravel()
            assert found[year] == inverted_cdf(own.values.ravel(), 0.3, spread)
    with pytest.raises(ds.StrataError, match="'lat', which variable 'storms' lacks"):
        ds.exact_quantile(grid, weights=grid.area)


def test_other_stages_say_what_to_do(grid):
    with pytest.raises(ds.StrataError, match="quantile_along"):
        ds.open_dataset(grid.tas)
