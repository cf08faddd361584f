"""`quantile_along` on xarray's objects, against xarray."""

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import chunked

import dask_strata as ds
from dask_strata.sketches.exact.methods import METHODS

xr = pytest.importorskip("xarray")
pytestmark = pytest.mark.filterwarnings("ignore:All-NaN slice")
N = 70


@pytest.fixture(autouse=True)
def _plain_xarray():
    """With these, xarray's own results differ by what is installed, and take seconds to compile."""
    with xr.set_options(use_flox=False, use_numbagg=False):
        yield


def grid(rng=None, calendar="standard"):
    rng = rng or np.random.default_rng(0)
    values = rng.normal(size=(3, N, 4))
    values[rng.random(values.shape) < 0.2] = values[0, :, 0] = np.nan
    coords = {
        "time": xr.date_range("2000-01-20", periods=N, freq="9D", calendar=calendar),
        "lat": ("lat", [10.0, 20, 30], {"units": "degrees"}),
        "phase": ("time", rng.choice(["wet", "dry"], N), {"kind": "made up"}),
        "area": (("lat", "lon"), rng.random((3, 4))),
        "height": 2,
    }
    variables = {
        "tas": (("lat", "time", "lon"), values, {"units": "K"}),
        "storms": ("time", rng.integers(0, 9, N)),
        "name": ("lat", ["a", "b", "c"]),
        "level": 3,
    }
    return xr.Dataset(variables, coords, {"title": "A grid"})


def assert_same(found, wanted):
    xr.testing.assert_identical(found, wanted)
    if isinstance(found, xr.DataArray):
        assert found.dtype == wanted.dtype
    else:
        assert list(found.dtypes.items()) == list(wanted.dtypes.items())


@pytest.mark.slow
@settings(max_examples=80)
@given(
    st.integers(0, 2**32),
    st.sampled_from(METHODS),
    st.sampled_from([0.3, [0.3], [0, 0.9, 0.5]]),
    st.sampled_from(["time", "lon", ["lon", "lat"], ("time", "lon"), None, ...]),
    st.booleans(),
)
def test_equals_xarray(seed, method, q, dim, whole):
    rng = np.random.default_rng(seed)
    data = grid(rng)
    data = data if dim in ("time", "lon") else data.drop_vars("name")
    lazy = data.assign(tas=data.tas.copy(data=chunked(data.tas.values, rng)))
    data, lazy = (data, lazy) if whole else (data.tas, lazy.tas)
    found = ds.quantile_along(lazy, q, dim, method=method)
    assert dask.is_dask_collection(found)
    assert_same(found.compute(), data.quantile(q, dim, method=method))


def ways_to_group(data):
    groupers = xr.groupers
    return {
        "month": "time.month",
        "season": "time.season",
        "coordinate": "phase",
        "array": data.time.dt.year.rename(None),
        "missing": data.time.dt.month.where(lambda month: month > 2),
        "two": ["time.year", "phase"],
        "resampled": {"time": groupers.TimeResampler("YS")},
        "bins": {"day": groupers.BinGrouper([0, 10, 10.5, 60])},
        "seasons": {"time": groupers.SeasonGrouper(["DJF", "MAM", "JJA", "SON"])},
    }


@pytest.mark.parametrize("q", [0.9, [0.1, 0.9]])
@pytest.mark.parametrize("way", ways_to_group(grid()))
def test_groups_equal_xarrays(way, q):
    data = grid().assign_coords(day=("time", np.arange(N)))
    by = ways_to_group(data)[way]
    for own in data.tas, data[["tas", "storms", "name"] if way == "month" else ["tas", "storms"]]:
        assert_same(ds.quantile_along(own, q, "time", by=by), own.groupby(by).quantile(q, "time"))


def test_groups_over_several_dimensions_and_by_default_their_own():
    tas = grid().tas
    for dim in ["lon", "time"], None, ...:
        found = ds.quantile_along(tas.chunk(time=9), [0.5], dim, by="phase")
        assert_same(found.compute(), tas.groupby("phase").quantile([0.5], dim))


@pytest.mark.parametrize("kind", [list, np.array, pd.Series, pd.Categorical, da.asarray])
def test_labels(kind):
    tas = grid().tas
    found = ds.quantile_along(tas, 0.5, "time", by=kind(tas.phase.values.tolist()))
    wanted = tas.groupby("phase").quantile(0.5).rename(phase="group")
    xr.testing.assert_equal(found, wanted)


@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day"])
def test_a_window_is_rolling_construct(calendar):
    pytest.importorskip("cftime")
    tas = grid(calendar=calendar).tas
    found = ds.quantile_along(tas.chunk(time=8), 0.9, "time", by="time.month", window=5)
    lent = tas.rolling(time=5, center=True).construct("window")
    assert_same(found.compute(), lent.groupby("time.month").quantile(0.9, ["time", "window"]))


@pytest.mark.parametrize("lazy", [False, True])
def test_dates_of_a_models_calendar_such_as_the_bounds_of_steps(lazy):
    pytest.importorskip("cftime")
    data = grid(calendar="360_day")[["tas"]]
    data["time_bnds"] = ("time", "bnds"), np.c_[data.time, data.indexes["time"].shift(9, "D")]
    given = data.chunk(time=8) if lazy else data
    for q, dim in (0.5, "time"), ([0.25, 1], "time"), (0.5, None):
        assert_same(ds.quantile_along(given, q, dim).compute(), data.quantile(q, dim))
    found = ds.quantile_along(given, 0.5, "time", by="time.month")
    assert dask.is_dask_collection(found.time_bnds) == lazy
    assert_same(found.compute(), data.groupby("time.month").quantile(0.5, "time"))
    with pytest.raises(ds.StrataError, match=r"'note' must hold numbers, or dates of .*'360_day'"):
        ds.quantile_along(given.assign(note=data.phase.astype(object)), 0.5, "time")


def test_weights_are_matched_by_dimension():
    data, options = grid()[["tas", "storms"]], {"method": "inverted_cdf"}
    for weights in np.cos(np.deg2rad(data.lat)), data.area.T.chunk(lat=2), data.area.values, "area":
        found = ds.quantile_along(data, 0.4, ["lat", "lon"], weights=weights, **options)
        full = weights.broadcast_like(data.area) if hasattr(weights, "dims") else data.area
        values = data.tas.transpose("time", ...).values.reshape(N, -1)
        flat = np.broadcast_to(full.transpose("lat", "lon").values.ravel(), values.shape)
        wanted = data.quantile(0.4, ["lat", "lon"])
        wanted.tas[:] = np.nanquantile(values, 0.4, 1, weights=flat, **options)
        assert_same(found.compute(), wanted)


def test_weights_may_add_a_dimension():
    tas = grid().tas
    regions = xr.DataArray([[1, 1, 0], [0, 0, 1]], {"region": ["south", "north"], "lat": tas.lat})
    found = ds.quantile_along(tas, 0.5, ["lat", "lon"], weights=regions, method="inverted_cdf")
    wanted = tas[:2].quantile(0.5, ["lat", "lon"], method="inverted_cdf")
    assert_same(found.sel(region="south", drop=True), wanted)


def test_types_attributes_and_names_follow_xarray():
    tas = grid().tas.astype("f4").fillna(0)
    tas.name = None
    assert ds.quantile_along(tas, 0.5, "time").dtype == tas.quantile(0.5, "time").dtype
    stacked = tas.stack(cell=["lat", "lon"])
    with xr.set_options(keep_attrs=False):
        for dim in "time", "cell":
            found = ds.quantile_along(stacked, 0.5, dim, method="lower")
            assert_same(found, stacked.quantile(0.5, dim, method="lower"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dim": "tiem"}, "no dimension 'tiem', only 'lat', 'time', 'lon'"),
        ({"dim": 0}, "no dimension 0"),
        ({"dim": "lat"}, "Variable 'name' must hold numbers"),
        ({"by": "time.mnth"}, "by does not fit the data.*mnth"),
        ({"by": "nothing"}, "by does not fit the data: not found.*nothing"),
        ({"by": [1, 2]}, f"each of the {N} steps of 'time'"),
        ({"by": xr.DataArray([1, 2], dims="time")}, "length does not match"),
        ({"by": "lat"}, "runs along 'lat'"),
        ({"by": "area", "dim": None}, "runs along 'lat', 'lon'"),
        ({"by": range(N), "dim": None}, "give the dimension"),
        ({"weights": grid().storms[::-1], "method": "inverted_cdf"}, "weights does not fit"),
    ],
)
def test_errors_come_before_any_work(options, message):
    data = grid()
    data.tas.data = da.from_delayed(dask.delayed(pytest.fail)(), data.tas.shape, float)
    with pytest.raises(ds.StrataError, match=message):
        ds.quantile_along(data, **{"dim": "time", **options})


def test_public_grids(shared_data):
    pytest.importorskip("h5netcdf")
    path = shared_data / "grids/NRCAN_SECan_1981-2010.nc"
    with xr.open_dataset(path, chunks={}) as whole:
        data = whole.isel(lat=slice(None, None, 5), lon=slice(None, None, 5)).chunk(time=7)
        found = ds.quantile_along(data, [0.1, 0.9], "time").compute()
        xr.testing.assert_allclose(found, data.compute().quantile([0.1, 0.9], "time"), rtol=1e-6)


def test_a_variable_that_only_names_the_projection_is_kept():
    assert ds.quantile_along(grid().assign(crs="polar"), [0.5], "time")["crs"].item() == "polar"
