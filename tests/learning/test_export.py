"""ONNX Runtime gives what we give."""

import dataclasses
import json

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import dask_strata as ds
from dask_strata.learning.export import graph, inputs
from dask_strata.learning.model.fitted import Model
from dask_strata.learning.train.recipe import Architecture

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore:The model is no better")


def table(n_rows, seed, spread):
    rng = np.random.default_rng(seed)
    some = rng.integers(3 * spread, size=n_rows)
    frame = pd.DataFrame(
        {
            "float": spread * rng.normal(size=n_rows),
            "whole": pd.array(rng.integers(-5 * spread, 5 * spread, n_rows), "Int64"),
            "constant": rng.integers(1 - spread, spread, n_rows),
            "blank": np.nan if spread == 1 else 1.0,
            "huge": rng.choice([-1.7e308, 1.7e308, *[0.0] * (spread - 1)], n_rows),
            "large": 2**60 + 2**20 * rng.integers(50 * spread, size=n_rows),
            "unsigned": np.uint64(2**63) + 2**20 * some.astype(np.uint64),
            "flag": rng.random(n_rows) < 0.5,
            "time": pd.to_datetime(1_700_000_000 + some * 1000, unit="s", utc=True),
            "wait": pd.to_timedelta(rng.integers(8 * spread, size=n_rows) * 250, unit="ms"),
            "word": rng.choice(["é", "None", "b", *"cdefgh"][: 3 * spread], n_rows),
            "rare": [f"row {i}" for i in range(n_rows)],
            "code": pd.Categorical(some),
            "id": pd.Categorical(2**60 + some),
            "yes": pd.Categorical(some > 0),
            "_0": list(spread**3 * rng.normal(size=(n_rows, 5))),
        }
    )
    for name in ("float", "whole", "time", "word", "code", "id", "yes", "_0"):
        frame[name] = frame[name].mask(rng.random(n_rows) < 0.2)
    return frame


TRAIN, TEST = table(300, 0, 1), table(200, 1, 3)
TEST.loc[:1, "float"] = [np.inf, -np.inf]
TEST.at[0, "_0"] = np.array([np.nan, np.inf, -np.inf, 0, 1e300])
TEST = pd.concat([TEST, TRAIN], ignore_index=True).astype(
    dict.fromkeys(["code", "yes"], "category")
)
TEST["id"] = pd.Categorical([*table(200, 1, 3)["id"], *TRAIN["id"]])
AMOUNT = TRAIN["float"].fillna(0).to_numpy() * 100 + 1e6


def fit(data, y, estimator=ds.ShardedClassifier, **settings):
    return estimator(time_limit=None, **{"max_epochs": 2, **settings}).fit(data, y)


def given(session, frame):
    """The frame as the docstring of `to_onnx` asks for it."""
    found = {}
    for wanted in session.get_inputs():
        column = frame[wanted.name]
        if wanted.type == "tensor(string)":
            cells = [str(x) if pd.notna(x) else "" for x in column]
            found[wanted.name] = np.array(cells, object)
        elif len(wanted.shape) == 2:
            blank = np.full(wanted.shape[1], np.nan)
            cells = [x if np.ndim(x) else blank for x in column]
            found[wanted.name] = np.array(cells).reshape(-1, len(blank))
        elif column.dtype.kind in "Mm":
            start = pd.Timestamp(0, tz="UTC") if column.dtype.kind == "M" else pd.Timedelta(0)
            found[wanted.name] = (column - start).dt.total_seconds().to_numpy()
        else:
            found[wanted.name] = np.array([x if pd.notna(x) else np.nan for x in column], float)
    return found


def served(model, tmp_path, *args):
    model.to_onnx(tmp_path / "model.onnx", *args)
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    return onnxruntime.InferenceSession(tmp_path / "model.onnx")


@pytest.fixture(scope="module")
def model():
    return fit(TRAIN, np.array(["a", "b", "ç"])[TRAIN["whole"].fillna(0).to_numpy(int) % 3])


def test_the_graph_encodes_exactly_as_we_do(model):
    built = graph.Graph(TEST.columns)
    rows = inputs.encoded(built, model._model.encoder)
    matched = model._matched(TEST)
    partition = matched.feed.source.pieces[0].read(matched.feed.selection, "cpu")
    ours = model._model.encoder.encode(partition, matched.layout)
    pairs = [(rows.ranks, ours.ranks), (rows.categories, ours.categories)]
    pairs.append((rows.vectors[0], ours.vectors))
    for i, (value, own) in enumerate(pairs):
        built.output(f"out{i}", built.cast(value, float), float, "", own.shape[1])
    session = onnxruntime.InferenceSession(built.serialised({}))
    for found, (_, own) in zip(session.run(None, given(session, TEST)), pairs, strict=True):
        np.testing.assert_array_equal(found, own)


def test_a_classifier_gives_our_labels_and_probabilities(model, tmp_path):
    session = served(model, tmp_path)
    assert {each.name for each in session.get_inputs()} == set(TRAIN)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["a", "b", "ç"]
    for rows in (TEST, TEST[:1]):
        labels, chances = session.run(["label", "probabilities"], given(session, rows))
        np.testing.assert_allclose(chances, model.predict_proba(rows), atol=1e-5)
        assert labels.tolist() == model.predict(rows).tolist()
    assert session.run(None, given(session, TEST[:0]))[1].shape == (0, 3)


@pytest.mark.slow
@pytest.mark.parametrize("n_rows", [300, 6000])
def test_an_ensemble_with_waves(n_rows, tmp_path):
    rng = np.random.default_rng(0)
    places = pd.DataFrame(rng.normal(size=(n_rows, 2)), columns=["x", "y"]).assign(kind="a")
    model = fit(places, places.x.to_numpy().round().astype(int), n_shards=2, max_epochs=1)
    architecture = model._model.snapshot.meta["architecture"]
    assert architecture["members"] == 2
    assert architecture["waves"]
    rows, session = places.mask(rng.random(places.shape) < 0.1), served(model, tmp_path)
    labels, chances = session.run(None, given(session, rows))
    np.testing.assert_allclose(chances, model.predict_proba(rows), atol=1e-4)
    assert labels.dtype == np.int64


@pytest.mark.slow
def test_a_map(tmp_path):
    rng = np.random.default_rng(0)
    places = pd.DataFrame(rng.normal(size=(4000, 3)), columns=["x", "noise", "y"])
    labels = (places.x // 0.5 * 100 + places.y // 0.5).to_numpy(int)
    model = fit(places, labels, n_shards=2, max_epochs=3)
    model.save(tmp_path / "stored")
    model = ds.ShardedClassifier.load(tmp_path / "stored")
    assert model._model.snapshot.meta["architecture"]["plane"]["columns"] == [0, 2]
    assert model.score(places, labels) > 0.8
    rows, session = 2 * places.mask(rng.random(places.shape) < 0.1), served(model, tmp_path)
    (chances,) = session.run(["probabilities"], given(session, rows))
    np.testing.assert_allclose(chances, model.predict_proba(rows), atol=1e-4)


def test_sparse_features(tmp_path):
    matrix = scipy.sparse.random_array((200, 30), density=0.2, rng=0).tocsr()
    model = fit(matrix, matrix[:, [0]].toarray()[:, 0] > 0)
    session, rows = served(model, tmp_path), 5 * matrix[:20].toarray()
    rows[0], rows[1, :4] = 0, [np.nan, np.inf, -1e300, -2]
    for some in (rows, rows[:1], rows[2:3]):
        labels, chances = session.run(None, {"sparse": some})
        ours = scipy.sparse.csr_array(some)
        np.testing.assert_allclose(chances, model.predict_proba(ours), atol=1e-5)
        assert labels.tolist() == model.predict(ours).tolist()


@pytest.mark.parametrize("columns", [["float", "word"], ["_0"]])
def test_a_regressor_gives_our_means_and_quantiles(columns, tmp_path):
    model = fit(TRAIN[columns], AMOUNT, ds.ShardedRegressor)
    q = [0, 0.001, 0.01, 0.5, 0.9, 0.99, 0.999, 1]
    session = served(model, tmp_path, q)
    means, quantiles = session.run(["prediction", "quantiles"], given(session, TEST))
    np.testing.assert_allclose(means, model.predict(TEST), atol=0.01, rtol=0)
    np.testing.assert_allclose(quantiles, model.predict_quantiles(TEST, q), atol=0.1, rtol=0)


def test_every_part_of_the_network_has_an_export(model, tmp_path):
    """Whoever adds a setting or a weight must add it to `export/network.py`, and to a test here."""
    assert {field.name for field in dataclasses.fields(Architecture)} == {
        *("bins", "feature_width", "waves", "top_cycles", "width", "depth", "embedding"),
        *("members", "roughness", "sparse_scale", "deep_share", "flags", "plane"),
    }
    snapshot = model._model.snapshot
    grown = dataclasses.replace(snapshot, body={**snapshot.body, "novel": np.zeros(1)})
    other = ds.ShardedClassifier()
    other._adopt(Model(model._model.encoder, grown), "converged", {})
    with pytest.raises(ds.StrataError, match="'novel' have no export"):
        other.to_onnx(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("column", "settings", "message"),
    [
        ({"note": ["a b", "c d"]}, {"text_columns": "note"}, "text column 'note'"),
        ({"label": [1, 2]}, {}, "'label'.*name of its own"),
        ({"id": [2**60, 2**60 + 1]}, {}, "'id'.*doubles cannot tell"),
        ({"mixed": [1, "1"]}, {}, "'mixed'.*same as text"),
    ],
)
def test_what_cannot_be_exported_is_refused_by_name(column, settings, message, tmp_path):
    model = fit(pd.concat([pd.DataFrame(column)] * 8), [0, 1] * 8, max_epochs=1, **settings)
    (path := tmp_path / "model.onnx").write_text("earlier")
    with pytest.raises(ds.StrataError, match=message):
        model.to_onnx(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_kept_rows_a_large_model_and_another_kind_of_file_are_refused(model, tmp_path, monkeypatch):
    with pytest.raises(ds.StrataError, match=r"an \.onnx file"):
        model.to_onnx(tmp_path / "train.parquet")
    monkeypatch.setattr(graph, "MOST_BYTES", 20_000)
    with pytest.raises(ds.StrataError, match="at most 2 GiB"):
        model.to_onnx(tmp_path / "model.onnx")
    monkeypatch.setattr(Model, "n_kept_rows", 7)
    with pytest.raises(ds.StrataError, match="7 kept rows"):
        model.to_onnx(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
