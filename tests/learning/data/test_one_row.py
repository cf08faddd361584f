"""One row alone gives what it gives among others."""

import pickle

import numpy as np
import pandas as pd
import pytest

from dask_strata import ShardedClassifier, ShardedRegressor, StrataError
from dask_strata.graphs import run

pytestmark = pytest.mark.filterwarnings("ignore:The model is no better")


def table(n_rows, seed, spread):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "float": spread * rng.normal(size=n_rows),
            "single": rng.normal(size=n_rows).astype(np.float32),
            "whole": pd.array(rng.integers(-5 * spread, 5 * spread, n_rows), "Int64"),
            "constant": rng.integers(1 - spread, spread, n_rows),
            "flag": rng.random(n_rows) < 0.5,
            "word": rng.choice(list("abcdefghi")[: 3 * spread], n_rows),
            "code": pd.Categorical(rng.integers(3 * spread, size=n_rows)),
        }
    )
    for name in ("float", "whole", "word", "code"):
        frame[name] = frame[name].mask(rng.random(n_rows) < 0.2)
    return frame.assign(label=rng.integers(3, size=n_rows))


TRAIN, TEST = table(200, 0, 1), table(40, 1, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "methods"),
    [
        (ShardedClassifier, ["predict", "predict_proba", "embed"]),
        (ShardedRegressor, ["predict", "predict_quantiles"]),
    ],
)
@pytest.mark.parametrize("form", ["frame", "array"])
def test_one_row_needs_no_graph_and_gives_the_same(estimator, methods, form, monkeypatch):
    train, test = TRAIN.drop(columns="label"), TEST[TEST.columns[::-1]]
    if form == "array":
        train, test = (rows[["float", "constant"]].to_numpy() for rows in (train, test))
    model = estimator(time_limit=None, max_epochs=1).fit(train, TRAIN.label)
    wanted = [getattr(model, method)(test) for method in methods]
    monkeypatch.setattr(run, "compute", lambda *_: pytest.fail("made a graph"))
    for method, together in zip(methods, wanted, strict=True):
        alone = np.concatenate([getattr(model, method)(test[i : i + 1]) for i in range(len(test))])
        assert alone.dtype == together.dtype
        np.testing.assert_allclose(alone, together, atol=1e-4)
    assert b"Scorer" not in pickle.dumps(model)


def test_any_other_row_gets_the_usual_result_or_error():
    model = ShardedClassifier(time_limit=None, max_epochs=1).fit(TRAIN, "label")
    odd = TEST[:2].assign(float=np.inf, constant=2**62)
    np.testing.assert_allclose(
        model.predict_proba(odd[:1]), model.predict_proba(odd)[:1], atol=1e-5
    )
    for row, message in [
        (TEST[:1].drop(columns="flag"), "lacks"),
        (TEST[:1].assign(single="1.5"), "'single' was float32"),
        (TEST[:1].assign(word=3), "'word' held text"),
    ]:
        with pytest.raises(StrataError, match=message):
            model.predict(row)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [ShardedClassifier, ShardedRegressor])
def test_dicts_give_what_their_frame_gives(estimator, monkeypatch):
    train, test = (
        rows.rename(columns={"single": "a.b"}).assign(v=[[x, 1 - x] for x in rows.single.tolist()])
        for rows in (TRAIN, TEST.drop(columns="label"))
    )
    test["v"] = test["v"].mask(test["flag"])
    model = estimator(time_limit=None, max_epochs=1).fit(train, "label")
    records = [
        {key: value for key, value in row.items() if pd.notna([value]).any()}
        for row in test.astype(object).to_dict("records")
    ]
    for row in records:
        row["a"] = {"b": row.pop("a.b")}
    assert len({len(row) for row in records}) > 2
    wanted = model.embed(test)
    np.testing.assert_allclose(model.embed(records), wanted, atol=1e-4)
    assert model.predict(records).tolist() == model.predict(test).tolist()
    np.testing.assert_allclose(model.embed({**records[0], "other": 1}), wanted[:1], atol=1e-4)
    for row, message in [
        ({"Float": 1.0, "whole": 2}, "letter case"),
        ({}, "lacks"),
        ({"float": [1.0, 2.0]}, "A dict is one row"),
        ({"v": [1.0]}, "vectors of 2 numbers"),
        ([{"float": 1}, 2], "row 1 is int"),
    ]:
        with pytest.raises(StrataError, match=message):
            model.predict(row)
    monkeypatch.setattr(run, "compute", lambda *_: pytest.fail("made a graph"))
    np.testing.assert_allclose(np.vstack([*map(model.embed, records)]), wanted, atol=1e-4)
