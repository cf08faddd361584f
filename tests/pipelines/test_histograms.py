import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

import dask_strata as ds


def sketched(values, **options):
    return ds.sketch(pd.DataFrame({"v": values}), **options).compute()


def edges_of(found):
    return [*found.left, found.right.iloc[-1]]


@pytest.mark.parametrize("dtype", ["float64", "float32", "int8", "uint64", "int64"])
def test_exact_columns_equal_numpys(dtype):
    random = np.random.default_rng(0)
    values = (random.integers(0, 1000, 500) / 10).astype(dtype)
    for weights in (None, random.integers(1, 9, 500)):
        sketch = sketched(values, weights=weights)
        for bins in (1, 7, 20, [0, 0.1, 0.7, 5, 5, 50.5, 90], [-np.inf, 3, np.inf], range(9)):
            expected, edges = np.histogram(values, bins, weights=weights)
            found = sketch.histogram("v", bins)
            assert (found.weight.tolist(), edges_of(found)) == (list(expected), list(edges))


@pytest.mark.parametrize("values", [[7, 7], [2.5], [np.nan], [True, False, True]])
def test_constant_and_empty_columns_equal_numpys(values):
    expected, edges = np.histogram(pd.Series(values).dropna().astype(float), 4)
    found = sketched(values).histogram("v", 4)
    assert (found.weight.tolist(), edges_of(found)) == (list(expected), list(edges))


def test_other_columns_are_within_the_stated_error():
    values = np.random.default_rng(1).lognormal(size=50_000)
    sketch = sketched(values, eps=0.02)
    found = sketch.histogram("v", 50).weight
    missed = np.abs(found - np.histogram(values, 50)[0]).max()
    assert 0 < missed <= 2 * sketch.rank_error["v"] * len(values)
    assert found.sum() == len(values)


def test_infinities_and_ranges_that_numpy_refuses():
    found = sketched([-np.inf, 0, 1, 2, np.inf, np.inf]).histogram("v", 2)
    assert (edges_of(found), list(found.weight)) == ([-np.inf, 0, 1, 2, np.inf], [1, 1, 2, 2])
    assert list(sketched([-1.7e308, 1, 1.7e308]).histogram("v", 2).weight) == [1, 2]
    for values in ([1e300] * 2, [1, np.nextafter(1, 2)], [np.inf] * 2):
        assert sketched(values).histogram("v").weight.sum() == 2


DAYS = pd.date_range("2024-03-29", periods=9)
ORDERED = {
    "zoned": DAYS.tz_localize("Asia/Tokyo"),
    "seconds": DAYS.as_unit("s"),
    "date": DAYS.date,
    "duration": DAYS - DAYS[4],
    "time": [dt.time(hour) for hour in range(9)],
    "decimal": [Decimal(n) / 4 for n in range(9)],
    "large": 2**62 + np.arange(9),
    "unsigned": np.arange(9, dtype=np.uint64) * 2**60,
}


@pytest.mark.parametrize("values", ORDERED.values(), ids=ORDERED)
def test_every_ordered_type_has_edges_of_its_own(values):
    sketch, values = sketched(values), list(values)
    for bins in (4, values[::2]):
        found = sketch.histogram("v", bins)
        assert (edges_of(found), list(found.weight)) == (values[::2], [2, 2, 2, 3])
    assert sketch.histogram("v", 1000).weight.sum() == 9
    assert list(sketched(values[-1:]).histogram("v").weight) == [1]


def test_groups_share_their_edges():
    random = np.random.default_rng(2)
    frame = pd.DataFrame({"k": random.zipf(2, 3000) % 9, "v": random.integers(0, 50, 3000) / 2})
    frame.loc[frame.k == 3, "v"] = np.nan
    found = ds.sketch(frame, by="k").compute().histogram("v", 6)
    edges = np.histogram_bin_edges(frame.v.dropna(), 6)
    for key, rows in frame.groupby("k"):
        assert edges_of(found.loc[key]) == list(edges)
        assert list(found.loc[key].weight) == list(np.histogram(rows.v.dropna(), edges)[0])
    assert ds.sketch(frame[:0], by="k").compute().histogram("v").empty


@pytest.mark.parametrize("bins", [0, 2.5, "auto", 10**9, [1], [0.7, 0.2], [0, np.nan], ["a", "b"]])
def test_bad_bins_are_refused(bins):
    with pytest.raises(ds.StrataError, match=r"bins|edge"):
        sketched([1, 2]).histogram("v", bins)
