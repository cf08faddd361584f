import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.inspection import permutation_importance

import dask_strata as ds
from dask_strata.learning.model import importance
from dask_strata.sources.pieces import FilePiece

pytestmark = pytest.mark.slow


def table(n_rows, seed):
    rng = np.random.default_rng(seed)
    x, noise, vector = (
        rng.normal(size=n_rows),
        rng.normal(size=n_rows),
        rng.normal(size=(n_rows, 3)),
    )
    kind, note = rng.choice(["a", "b"], n_rows), rng.choice(["good day", "bad night"], n_rows)
    frame = pd.DataFrame({"note": note, "x": x, "v": list(vector), "noise": noise, "kind": kind})
    return frame, 2 * x + vector[:, 1] + 1.5 * (kind == "a") - 2.5 * (note == "good day")


@pytest.fixture(scope="module")
def classifier():
    frame, amount = table(1000, 0)
    model = ds.ShardedClassifier(time_limit=None, max_epochs=4, text_columns="note")
    return model.fit(frame, amount > 0)


def test_it_agrees_with_scikit_learn_on_sorted_files_read_once(classifier, tmp_path, monkeypatch):
    frame, amount = table(1500, 1)
    wanted = permutation_importance(classifier, frame, amount > 0, n_repeats=4, random_state=0)
    ordered = frame.assign(label=amount > 0).sort_values(["label", "kind", "x"])
    for i in range(10):
        ordered[150 * i : 150 * i + 150].to_parquet(tmp_path / f"{i}.parquet", index=False)
    data, reads, read = ds.open_dataset(tmp_path, partition_size=16_000), [], FilePiece.read
    monkeypatch.setattr(FilePiece, "read", lambda *args: reads.append(1) or read(*args))
    found = classifier.permutation_importance(data, "label")
    assert len(reads) == data.npartitions >= 10
    assert found.index.tolist() == list(frame)
    np.testing.assert_allclose(found["importance"], wanted.importances_mean, atol=0.02)
    assert found["importance"].drop("noise").min() > 0.04
    assert found["std"].between(1e-4, 0.02).all()

    some = classifier.permutation_importance(data, "label", columns=["kind", "x"])
    pd.testing.assert_frame_equal(some, found.loc[["kind", "x"]])
    assert not classifier.permutation_importance(data, "label", random_state=1).equals(found)
    sampled = classifier.permutation_importance(data, "label", max_rows=400)
    np.testing.assert_allclose(sampled["importance"], found["importance"], atol=0.05)
    assert not sampled.equals(found)
    monkeypatch.setattr(importance, "_MOST_BYTES", 20_000)
    assert not classifier.permutation_importance(data, "label").equals(found)


def test_sparse_features_of_a_regressor_with_weights():
    matrix = scipy.sparse.random_array((1500, 6), density=0.3, rng=0).toarray() * [1, 1, 1, 1, 1, 0]
    target, weights = 1e6 * (3 * matrix[:, 0] + 2 * matrix[:, 3]), 1 + 4 * (matrix[:, 3] > 0)
    rows = scipy.sparse.csr_array(matrix)
    model = ds.ShardedRegressor(time_limit=None, max_epochs=5).fit(rows, target)
    wanted = permutation_importance(model, matrix, target, sample_weight=weights, random_state=0)
    found = model.permutation_importance(rows, target, weights)
    np.testing.assert_allclose(found["importance"], wanted.importances_mean, rtol=0.1, atol=0.01)
    assert found["importance"][[0, 3]].min() > 0.3
    assert found.loc[5].tolist() == [0, 0]


def test_on_workers_it_gives_the_same(classifier, request):
    frame, amount = table(200, 1)
    here = classifier.permutation_importance(frame, amount > 0)
    request.getfixturevalue("client")
    pd.testing.assert_frame_equal(classifier.permutation_importance(frame, amount > 0), here)


def test_mistakes(classifier):
    frame, amount = table(20, 1)
    with pytest.raises(ds.StrataError, match="'z', which is not a feature"):
        classifier.permutation_importance(frame, amount > 0, columns="z")
    with pytest.raises(ds.StrataError, match="None of the 20 rows has a label"):
        classifier.permutation_importance(frame, [None] * 20)
