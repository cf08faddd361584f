"""The flags of train, predict and evaluate for regression, groups, classes and warnings."""

import numpy as np
import pandas as pd
import pytest
from commands import day, mistake, strata, strata_json, write_day

import dask_strata as ds

QUICK = ["--max-epochs", 3, "--time-limit", 600, "-o", "model"]


def test_regression():
    frame = day(1, rows=1000).eval("price = 100 * x")
    write_day(1, frame)
    trained = strata("train", "events", "--label", "price", "--task", "regression", *QUICK)
    assert "Best validation RMSE" in trained.stdout
    model = ds.ShardedRegressor.load("model")
    scores = strata_json("evaluate", "model", "events", "--label", "price")
    assert scores == pytest.approx(model.evaluate(frame, "price"))
    assert scores["r2"] > 0.9

    strata("predict", "model", "events", "-o", "out", "--keep", "id", "-q", "0.1,0.9", "--embed")
    found = pd.read_parquet("out")
    assert list(found)[:5] == ["id", "prediction", "quantile_0.1", "quantile_0.9", "embedding_0"]
    wanted = [model.predict(frame), model.predict_quantiles(frame, [0.1, 0.9]), model.embed(frame)]
    np.testing.assert_allclose(found.iloc[:, 1:], np.column_stack(wanted), atol=1e-3)

    assert "takes -q" in mistake("predict", "model", "events", "-o", "new", "--top-k", 2)
    assert "regressor" in mistake("evaluate", "model", "events", "--label", "price", "--by-class")


def test_groups_class_weights_and_figures_by_class():
    frame = day(1, rows=1000).eval("shop = id % 10")
    write_day(1, frame)
    flags = ["-c", "x,y", "--groups", "shop", "--class-weight", "balanced"]
    facts = strata_json("train", "events", "--label", "kind", *flags, *QUICK)
    assert (facts["features"], facts["rows"]["validation"], facts["warnings"]) == (2, 100, [])
    model = ds.ShardedClassifier.load("model")
    assert model.class_weight == "balanced"
    arguments = ["model", "events", "--label", "kind", "--by-class", "--weights", "shop"]
    found = pd.DataFrame(strata_json("evaluate", *arguments)["classes"]).set_index("class")
    pd.testing.assert_frame_equal(found, model.evaluate_classes(frame, "kind", "shop"))
    assert strata("evaluate", *arguments).stdout.splitlines()[1].startswith("ne ")
    assert "--top-k" in mistake("predict", "model", "events", "-o", "new", "-q", 0.5)


def test_a_warning_is_shown():
    write_day(1)
    shown = strata("train", "events", "--label", "x", *QUICK).stderr
    assert "Warning: The label has 300 distinct numbers" in shown
    assert "--task regression" in shown


def test_text_columns_join_those_that_columns_names():
    write_day(1, day(1).assign(note=lambda frame: "to the " + frame.kind))
    strata("train", "events", "--label", "kind", "-c", "x", "--text-columns", "note", *QUICK)
    model = ds.ShardedClassifier.load("model")
    assert (model.feature_names_in_.tolist(), model.text_columns) == (["x", "note"], ["note"])


def test_export():
    onnxruntime = pytest.importorskip("onnxruntime")
    frame = day(1)[["x"]]
    model = ds.ShardedRegressor(max_epochs=1).fit(frame, frame.x.to_numpy())
    model.save("model")
    assert strata_json("export", "model", "-o", "m.onnx") == {"output": "m.onnx"}
    assert "--overwrite" in mistake("export", "model", "-o", "m.onnx")
    strata("export", "model", "-o", "m.onnx", "--overwrite", "-q", "0.25")
    _, found = onnxruntime.InferenceSession("m.onnx").run(None, {"x": frame.x.to_numpy(float)})
    np.testing.assert_allclose(found, model.predict_quantiles(frame, 0.25), atol=1e-3)
