"""One contract for the three estimators."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import dask_strata as ds


@pytest.mark.slow
@parametrize_with_checks(
    [
        ds.QuantileBinner(),
        ds.QuantileBinner(4, exact=True),
        ds.QuantileTransformer(),
        ds.RobustScaler(),
        ds.RobustScaler(clip=(1, 99), impute=True),
    ]
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.fixture(params=[ds.QuantileBinner, ds.QuantileTransformer, ds.RobustScaler])
def kind(request):
    return request.param


with_weights = pytest.mark.parametrize("kind", [ds.QuantileBinner, ds.QuantileTransformer])


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    days = pd.date_range("2020", periods=3000, tz="UTC")
    return pd.DataFrame({"x": rng.normal(size=3000), "text": "a", "t": days, "none": np.nan})


@with_weights
def test_a_stored_sketch_gives_what_fit_does(kind, frame, tmp_path):
    ds.sketch(frame).compute().save(tmp_path / "sketch")
    made = kind.from_sketch(ds.Sketch.load(tmp_path / "sketch"))
    pd.testing.assert_frame_equal(made.transform(frame), kind().fit_transform(frame))


def test_save_and_load(kind, frame, tmp_path):
    fitted = kind(columns=["none", "x"] if kind is ds.RobustScaler else ["t", "x"]).fit(frame)
    fitted.save(tmp_path / "fitted")
    loaded = kind.load(tmp_path / "fitted")
    assert loaded.get_params() == fitted.get_params()
    assert list(loaded.get_feature_names_out()) == list(frame.columns)
    pd.testing.assert_frame_equal(loaded.transform(frame), fitted.transform(frame))


def test_use_before_fit_is_an_error(kind, frame, tmp_path):
    for use in lambda: kind().transform(frame), lambda: kind().save(tmp_path / "no"):
        with pytest.raises(NotFittedError):
            use()


def test_in_a_pipeline(kind):
    features, label = load_breast_cancer(return_X_y=True, as_frame=True)
    pipeline = make_pipeline(kind(), StandardScaler(), LogisticRegression())
    pipeline.set_output(transform="pandas").fit(features[::2], label[::2])
    assert pipeline.score(features[1::2], label[1::2]) > 0.93


@pytest.mark.slow
def test_lazy_results_on_workers_equal_those_in_memory(kind, frame, client, tmp_path):
    for i in range(3):
        frame[i * 1000 : (i + 1) * 1000].to_parquet(tmp_path / f"{i}.parquet", index=False)
    data = ds.open_dataset(tmp_path, partition_size=1)
    fitted = kind().fit(data)
    found = fitted.transform(data).compute()
    pd.testing.assert_frame_equal(found[["x", "t"]], fitted.transform(frame)[["x", "t"]])


def test_numbered_columns_match_by_their_numbers(kind):
    values = np.random.default_rng(1).normal([0, 100, 200], size=(50, 3))
    expected = kind().fit_transform(values)
    backwards = kind().fit(pd.DataFrame(values)[[2, 1, 0]])
    np.testing.assert_array_equal(backwards.transform(pd.DataFrame(values))[[0, 1, 2]], expected)
    some = kind.from_sketch(ds.sketch(values, columns=[2, 0]).compute()).transform(values)
    np.testing.assert_array_equal(some, np.where([True, False, True], expected, values))


@with_weights
def test_set_output_keeps_names_and_laziness(kind):
    frame = pd.DataFrame({"w": 1.0, "x": [3.0, 1.0], "text": "a"})
    fitted = kind().set_output(transform="pandas").fit(frame[["w", "x"]], sample_weight="w")
    assert list(fitted.transform(frame[["x", "text"]])) == ["x", "text"]
    assert isinstance(fitted.transform(dd.from_pandas(frame, 1)), dd.DataFrame)
    assert list(clone(fitted).fit_transform(np.eye(2))) == ["x0", "x1"]


def test_the_result_shares_no_memory_with_the_input(kind):
    frame = pd.DataFrame({"x": [1.0, 2.0], "kept": [1, 2]})
    assert not np.shares_memory(kind(columns="x").fit_transform(frame)["kept"], frame["kept"])


@with_weights
def test_columns_of_none_and_columns_with_levels(kind):
    frame = pd.DataFrame({("a", "x"): [1, 2], ("a", "w"): [1, 3], ("b", ""): [None, None]})
    result = kind().fit(frame, sample_weight=("a", "w")).transform(frame)
    assert result.columns.equals(frame.columns)
    assert result["a"].to_dict("list") == {"x": [0, 1], "w": [1, 3]}
