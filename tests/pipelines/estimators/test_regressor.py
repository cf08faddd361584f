"""The regressor, against known distributions and scikit-learn's metrics."""

import json
from decimal import Decimal
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm
from sklearn import metrics

from dask_strata import ShardedClassifier, ShardedRegressor, StrataError
from dask_strata.pipelines.estimators.regressor import estimate_frame

Q = [0.1, 0.5, 0.9]


def fan(n_rows, seed):
    """A line, with noise that grows along it."""
    rng = np.random.default_rng(seed)
    x = rng.integers(0, 20, n_rows) / 19
    return pd.DataFrame({"x": x, "y": 10 * x + (0.3 + x) * rng.normal(size=n_rows)})


TRAIN, TEST = fan(2000, 0), fan(500, 1)


def quick(**settings):
    return ShardedRegressor(**{"time_limit": None, "max_epochs": 2, **settings})


@pytest.fixture(scope="module")
def model():
    return quick(max_epochs=4).fit(TRAIN, "y")


def assert_learnt(fitted):
    x = TEST.x.to_numpy()[:, None]
    assert np.abs(fitted.predict(TEST) - 10 * TEST.x).mean() < 0.2
    assert np.abs(fitted.predict_quantiles(TEST, Q) - norm.ppf(Q, 10 * x, 0.3 + x)).mean() < 0.25


@pytest.mark.slow
def test_the_mean_and_quantiles_are_those_of_the_true_distribution(model):
    assert_learnt(model)
    assert model.history_["warnings"] == []
    every = model.predict_quantiles(TEST, np.linspace(0, 1, 101))
    assert (np.diff(every) >= 0).all()
    assert (every.min(), every.max()) == (TRAIN.y.min(), TRAIN.y.max())


@pytest.mark.slow
def test_validation_rows_set_the_tails_and_a_warm_start_sets_them_again():
    def lowered(seed):
        rows = fan(6000, seed).query("x > 0.4")
        return rows.assign(y=rows.y - 0.6)

    def beyond(rows):
        low, high = fitted.predict_quantiles(rows, [0.01, 0.99]).T
        return [np.mean(rows.y < low), np.mean(rows.y > high)]

    # No temperature can lengthen one tail and shorten the other.
    fitted = quick(max_epochs=4, warm_start=True).fit(TRAIN, "y", validation=lowered(2))
    assert beyond(lowered(3)) == pytest.approx([0.0125] * 2, abs=0.0075)
    fitted.fit(TRAIN, "y", validation=fan(4000, 4))
    assert beyond(fan(4000, 5)) == pytest.approx([0.0125] * 2, abs=0.0075)


@pytest.mark.slow
def test_workers_learn_the_same_distribution(client, tmp_path):
    data = dd.from_pandas(TRAIN.sort_values("y", ignore_index=True), npartitions=5)
    fitted = quick(max_epochs=4, checkpoint_dir=tmp_path).fit(data, "y")
    assert len(fitted.history_["shards"]) == 2
    assert_learnt(fitted)
    assert np.array_equal(ShardedRegressor.load(tmp_path).predict(TEST), fitted.predict(TEST))


def test_metrics_over_partitions_equal_scikit_learns(model):
    test = TEST.assign(w=np.random.default_rng(0).integers(0, 4, len(TEST)))
    test = test.assign(y=test.y.where(test.index >= 50))
    with pytest.warns(UserWarning, match="50 of 500 rows have no label"):
        found = model.evaluate(dd.from_pandas(test, npartitions=11), "y", "w")
    test, weighted = test.dropna(), {"sample_weight": test.w[50:]}
    pair, quantiles = (test.y, model.predict(test)), model.predict_quantiles(test, Q).T
    pinball = [
        metrics.mean_pinball_loss(test.y, own, alpha=q, **weighted)
        for q, own in zip(Q, quantiles, strict=True)
    ]
    wanted = {
        "rmse": metrics.root_mean_squared_error(*pair, **weighted),
        "mae": metrics.mean_absolute_error(*pair, **weighted),
        "r2": metrics.r2_score(*pair, **weighted),
        "pinball": np.mean(pinball),
    }
    assert found == pytest.approx(wanted, rel=1e-5)
    assert model.score(test, "y", "w") == pytest.approx(wanted["r2"], rel=1e-5)


@pytest.mark.filterwarnings("ignore:R.2 score is not well-defined")
@pytest.mark.parametrize("n_rows", [1, 2])
def test_r2_of_very_few_rows_equals_scikit_learns(model, n_rows):
    test = TEST[:n_rows]
    wanted = metrics.r2_score(test.y, model.predict(test))
    assert model.score(test, "y") == pytest.approx(wanted, rel=1e-4, nan_ok=True)


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "offset"), [(1e-200, 0), (1e200, 0), (1, 1e12)])
def test_any_scale_and_offset_is_learnt_as_well(scale, offset):
    train, test = (rows.assign(y=rows.y * scale + offset) for rows in (TRAIN, TEST))
    fitted = quick().fit(train, "y")
    found = fitted.evaluate(test, "y")
    # The noise alone gives 0.86.
    assert 0.75 < found["rmse"] / scale < 1
    assert found["r2"] > 0.9
    json.dumps(fitted.history_, allow_nan=False)


@pytest.mark.slow
@pytest.mark.parametrize(("wild", "weight", "warned"), [(1e12, 1, 1), (-9999, 9, 1), (600, 1, 0)])
def test_one_wild_target_leaves_the_means_and_quantiles_alone(wild, weight, warned):
    rng = np.random.default_rng(0)
    km = rng.uniform(1, 30, 3000)
    trips = pd.DataFrame({"km": km, "y": 2 * km + rng.normal(0, 0.5, 3000), "w": 1})
    trips.loc[7] = 27, wild, weight
    fitted = quick(max_epochs=15).fit(dd.from_pandas(trips, 3), "y", "w")
    asked = pd.DataFrame({"km": [2.0, 10, 27]})
    np.testing.assert_allclose(fitted.predict(asked), 2 * asked.km, rtol=0.1)
    np.testing.assert_allclose(fitted.predict_quantiles(asked, 0.5)[:, 0], 2 * asked.km, rtol=0.1)
    assert sum("1 target lay far outside" in said for said in fitted.history_["warnings"]) == warned


@pytest.mark.slow
@pytest.mark.parametrize("values", [[0.1], [True, False], [Decimal("1.5"), Decimal("-2")]])
def test_quantiles_of_few_distinct_values_are_those_values(values):
    numbers = np.arange(600) % len(values)
    frame = pd.DataFrame({"x": numbers, "y": [values[i] for i in numbers]})
    fitted = quick().fit(frame, "y")
    assert (frame.y.to_numpy(float) == fitted.predict_quantiles(frame, Q).T).all()
    assert fitted.score(frame, "y") > 0.99
    assert fitted.history_["warnings"] == []


def test_denormal_targets_count_as_zero():
    target = [0, 5e-324, 1e-323, 1] * 30
    rows = np.arange(120)[:, None] % 4
    assert quick().fit(rows, target).predict_quantiles(rows[:4], 0.5).tolist() == [[0]] * 3 + [[1]]


def test_weights_move_the_distribution():
    frame = pd.DataFrame({"x": 0.0, "y": [0, 0, 0, 10] * 100, "w": [1, 1, 1, 27] * 100})
    with pytest.warns(UserWarning, match="no better than guessing"):
        fitted = quick(max_epochs=6).fit(frame, "y", "w")
    assert fitted.predict(frame[:1])[0] == pytest.approx(9, abs=0.6)


def test_lazy_results_compute_nothing_and_stay_with_their_rows(model):
    rows = TEST.sample(frac=1, random_state=0)
    data = dd.from_pandas(rows, npartitions=3, sort=False)
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("computed")):
        means, quantiles = model.predict(data), model.predict_quantiles(data, Q)
        frame = estimate_frame(model, data, keep=["y"], q=[0.9])
    wanted = rows[["y"]].assign(prediction=model.predict(rows))
    wanted["quantile_0.9"] = model.predict_quantiles(rows, Q)[:, 2]
    pd.testing.assert_frame_equal(frame.compute(), wanted, atol=1e-4)
    pd.testing.assert_series_equal(means.compute(), wanted.prediction, atol=1e-4)
    np.testing.assert_allclose(quantiles.compute()[:, 2], wanted["quantile_0.9"], atol=1e-4)
    assert model.predict_quantiles(rows[:0], Q).shape == (0, 3)


def test_dask_arrays_give_dask_arrays():
    data = da.from_array(TRAIN[["x"]].to_numpy(), chunks=(700, 1))
    predicted = quick(max_epochs=1).fit(data, TRAIN.y.to_numpy()).predict(data)
    assert predicted.chunks == data.chunks[:1]
    assert metrics.r2_score(TRAIN.y, predicted.compute()) > 0.8


def test_saving_keeps_everything_and_the_other_estimator_refuses_it(model, tmp_path):
    model.save(tmp_path / "model")
    loaded = ShardedRegressor.load(tmp_path / "model")
    assert (loaded.get_params(), loaded.history_) == (model.get_params(), model.history_)
    assert np.array_equal(loaded.predict_quantiles(TEST, Q), model.predict_quantiles(TEST, Q))
    with pytest.raises(StrataError, match=r"Use ShardedRegressor\.load"):
        ShardedClassifier.load(tmp_path / "model")


def test_a_stored_model_still_predicts_the_same():
    path = Path(__file__).parents[2] / "fixtures" / "regressor-3"
    expected, loaded = (
        json.loads(path.with_suffix(".json").read_text()),
        ShardedRegressor.load(path),
    )
    rows = pd.DataFrame(expected["rows"])
    np.testing.assert_allclose(loaded.predict(rows), expected["means"], atol=1e-3)
    assert loaded.predict_quantiles(rows, Q).tolist() == expected["quantiles"]


def test_its_view_and_plot_show_the_rmse(model):
    assert "best validation RMSE" in model._repr_html_()
    assert "ccuracy" not in model._repr_html_()
    pytest.importorskip("matplotlib").use("agg")
    assert [panel.get_title() for panel in model.plot_history().axes] == ["Loss", "RMSE"]


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("1.5", "must hold numbers"),
        (pd.Timestamp("2020"), "must hold numbers"),
        (np.inf, "holds inf"),
        (None, "nothing to learn from"),
    ],
)
def test_a_target_that_is_no_amount_is_refused(target, message):
    with pytest.raises(StrataError, match=message):
        quick().fit(TRAIN.assign(y=target), "y")


@pytest.mark.parametrize("q", [[], [10, 90], [np.nan], "median", [[0.5]]])
def test_a_quantile_that_is_no_share_is_refused(model, q):
    with pytest.raises(StrataError, match="q must"):
        model.predict_quantiles(TEST, q)
