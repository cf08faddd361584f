import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from oracles import SHAPES, cut_up
from sklearn import preprocessing

import dask_strata as ds


@pytest.mark.parametrize("shape", ["normal", "float32", "few", "tied"])
@pytest.mark.parametrize("quantile_range", [(25, 75), (2.5, 90), (50, 50)])
def test_agrees_with_scikit_learn(shape, quantile_range):
    rng = np.random.default_rng(0)
    values = np.stack([SHAPES[shape](rng, 3001) for _ in range(3)], axis=1)
    values = values if values.dtype.kind == "f" else values.astype(float)
    values[rng.random(3001) < 0.1, 1], values[:, 2] = np.nan, 7
    theirs = preprocessing.RobustScaler(quantile_range=quantile_range).fit(values)
    ours = ds.RobustScaler(quantile_range).fit(da.from_array(values, chunks=(700, 3)))
    near = {"rtol": 1e-5, "atol": 1e-6} if shape == "float32" else {"rtol": 1e-12, "atol": 1e-14}
    np.testing.assert_allclose(ours.center_, theirs.center_, **near)
    np.testing.assert_allclose(ours.scale_, theirs.scale_, **near)
    scaled = ours.transform(values)
    assert scaled.dtype == values.dtype
    np.testing.assert_allclose(scaled, theirs.transform(values), **near)
    np.testing.assert_allclose(ours.inverse_transform(scaled), values, **near)


def test_clips_and_fills_numbers_and_leaves_the_rest():
    rng = np.random.default_rng(1)
    x = pd.Series(rng.standard_cauchy(1000)).mask(rng.random(1000) < 0.2)
    x[:2] = np.inf, -np.inf
    days = pd.date_range("2020", periods=1000)
    frame = pd.DataFrame({"t": days, "x": x, "n": x.clip(-9, 9).round().astype("Int64"), "s": "a"})
    scaler = ds.RobustScaler(clip=(1, 99), impute=True).fit(cut_up(frame, 3, rng))
    own = frame[["x", "n"]].astype(float)
    low, first, median, third, high = (own.quantile(q) for q in (0.01, 0.25, 0.5, 0.75, 0.99))
    tame = own.clip(low, high, axis=1).fillna(median)
    scaled = scaler.transform(frame)
    pd.testing.assert_frame_equal(scaled, frame.assign(**(tame - median) / (third - first)))
    pd.testing.assert_frame_equal(scaler.inverse_transform(scaled), frame.assign(**tame))
    np.testing.assert_allclose(scaler.center_, [0, *median, 0])


def test_python_objects_are_judged_by_their_values():
    days = pd.date_range("2020", periods=3).date
    frame = pd.DataFrame({"x": [1, 2.5, 4], "day": days, "s": list("abc")}, dtype=object)
    found = ds.RobustScaler().fit_transform(frame)
    pd.testing.assert_frame_equal(found, frame.assign(x=[-1.0, 0, 1]))
    with pytest.raises(ds.StrataError, match="'day' has no numbers"):
        ds.RobustScaler(columns=["x", "day"]).fit(frame)


def test_a_column_that_files_lack_is_filled(tmp_path):
    scaler = ds.RobustScaler(impute=True).fit(pd.DataFrame({"a": [1, 2, 3], "b": [4, 5, 6]}))
    pd.DataFrame({"a": [3]}).to_parquet(tmp_path / "a.parquet")
    assert scaler.transform(tmp_path / "a.parquet").compute().values.tolist() == [[1, 0]]


def test_sparse_data_stays_sparse_if_its_zeros_do():
    given = scipy.sparse.random(500, 3, density=0.4, format="csr", random_state=0)
    expected = preprocessing.RobustScaler(with_centering=False).fit_transform(given)
    np.testing.assert_allclose(ds.RobustScaler().fit_transform(given).toarray(), expected.toarray())
    for scaler in ds.RobustScaler(clip=(80, 99)).fit(given), ds.RobustScaler().fit(np.ones((1, 3))):
        with pytest.raises(ds.StrataError, match="Make the data dense"):
            scaler.transform(given)


def test_a_weighted_sketch_gives_observed_quantiles():
    sketch = ds.sketch(np.array([1.0, 2, 4, 8]), weights=[1, 1, 1, 4]).compute()
    scaler = ds.RobustScaler.from_sketch(sketch)
    assert (scaler.center_.tolist(), scaler.scale_.tolist()) == ([8], [6])


@pytest.mark.parametrize(
    ("settings", "values", "message"),
    [
        ({"quantile_range": (75, 25)}, [1.0], "end of quantile_range"),
        ({"quantile_range": 50}, [1.0], "two percentiles"),
        ({"clip": (-1, 99)}, [1.0], "start of clip"),
        ({"clip": True}, [1.0], "two percentiles"),
        ({"impute": "mean"}, [1.0], "True or False"),
        ({}, [1.0, np.inf, np.inf], "infinities"),
        ({}, [np.nan], "no values"),
        ({}, ["a"], "no column of numbers"),
    ],
)
def test_what_cannot_be_scaled_is_refused(settings, values, message):
    with pytest.raises(ds.StrataError, match=message):
        ds.RobustScaler(**settings).fit(pd.DataFrame({"x": values}))
