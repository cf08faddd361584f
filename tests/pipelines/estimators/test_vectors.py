import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import dask_strata as ds
from dask_strata.learning.data.batches import Minibatch
from dask_strata.learning.data.rows import VECTOR_UNIT
from dask_strata.learning.data.vectors import Moments, VectorScale
from dask_strata.learning.nn.dropout import VectorDropout
from dask_strata.partition import Partition
from dask_strata.pipelines.dataset import feed_for
from dask_strata.sources import memory

N, WIDTH = 400, 6
VALUES = np.random.default_rng(0).normal(size=(N, WIDTH)).astype(np.float32)
LABELS = (VALUES[:, 0] + VALUES[:, 1] > 0).astype(int)
FRAME = pd.DataFrame({"v": list(VALUES), "label": LABELS})


def fit(data, estimator=ds.ShardedClassifier, **settings):
    return estimator(time_limit=None, **{"max_epochs": 4, **settings}).fit(data, "label")


def table(kind=None, cells=FRAME["v"]):
    return pa.table({"v": pa.array([*cells], kind), "label": LABELS[: len(cells)]})


def scale_of(*parts):
    frames = [pd.DataFrame({"v": list(part)}) for part in parts]
    found = [Moments.of(Partition(f, np.zeros(1, int)), 0, "v", parts[0].shape[1]) for f in frames]
    return VectorScale.of(sum(found[1:], found[0]))


@pytest.fixture(scope="module")
def model():
    return fit(FRAME)


@pytest.mark.slow
def test_every_holder_of_lists_gives_the_same_model(model, tmp_path):
    pq.write_table(table(), tmp_path / "a.parquet")
    with dask.config.set({"dataframe.convert-string": False}):
        objects = dd.from_pandas(FRAME, 1)
    expected = model.predict_proba(FRAME)
    assert model.score(FRAME, "label") > 0.93
    for data in [
        FRAME.assign(v=VALUES.tolist()),
        table(pa.large_list(pa.float32())),
        table(pa.list_(pa.float32(), WIDTH)),
        table().to_pandas(types_mapper=pd.ArrowDtype),
        pl.DataFrame({"v": VALUES, "label": LABELS}),
        pl.DataFrame({"v": VALUES.tolist(), "label": LABELS}),
        tmp_path / "a.parquet",
        dd.read_parquet(tmp_path / "a.parquet"),
        objects,
    ]:
        assert np.allclose(np.asarray(model.predict_proba(data)), expected, atol=1e-6)
        assert np.allclose(fit(data).predict_proba(FRAME), expected, atol=1e-5)


def test_codes_are_standard_scores_in_any_partitions_and_units():
    units = np.array([1e-30, 1, 1e30, 1, 1, 0])
    values = VALUES * units + [0, 0, 0, 1e9, 0, 7]
    values[::7, 4] = np.nan
    codes = scale_of(values[:3], values[3:250], values[250:]).codes(values) / VECTOR_UNIT
    with np.errstate(invalid="ignore"):
        expected = np.nan_to_num((values - np.nanmean(values, 0)) / np.nanstd(values, 0))
    assert np.allclose(codes[:, :-1], expected, atol=1e-3)
    assert np.array_equal(codes[:, -1] > 0, np.isnan(values).any(1))


def test_a_wild_element_does_not_flatten_the_others():
    values = VALUES.astype(float)
    values[0], values[1] = 1e30, -np.inf
    codes = scale_of(values).codes(values)[:, :-1] / VECTOR_UNIT
    assert (codes[2:].std(0) > 0.3).all()
    assert (codes[0] == 16).all()
    assert (codes[1] == -16).all()


@pytest.mark.slow
def test_vectors_are_learnt_beside_other_columns_from_disk_and_stored(tmp_path):
    rng = np.random.default_rng(1)
    a, b, x = rng.normal(size=(3000, 40)), rng.integers(0, 9, (3000, 3)), rng.normal(size=3000)
    kind, gone = rng.choice(["p", "q"], 3000), rng.random(3000) < 0.3
    data = pd.DataFrame({"a": list(a), "x": x, "b": list(b), "kind": kind})
    data["b"] = data["b"].mask(gone, None)
    data["label"] = a[:, 5] + x + (kind == "p") + np.where(gone, 3, b[:, 0] / 3)
    for i in range(3):
        data[i * 800 : i * 800 + 800].to_parquet(tmp_path / f"{i}.parquet", index=False)
    with dask.config.set({"strata.spool_memory": "40kB"}):
        model = fit(tmp_path, ds.ShardedRegressor, max_epochs=10, n_shards=2)
    assert model.n_features_in_ == 4
    assert model.score(data[2400:], "label") > 0.9
    model.save(tmp_path / "model")
    assert np.array_equal(
        ds.ShardedRegressor.load(tmp_path / "model").predict(data), model.predict(data)
    )


def test_wide_vectors_make_short_partitions(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_CPU_MAX_VALUES", 2**19)
    wide = pd.DataFrame({"v": list(np.random.default_rng(0).random((2048, 1024), np.float32))})
    wide.to_parquet(tmp_path / "a.parquet")
    sliced = ds.open_dataset(tmp_path, partition_size="1MiB")
    for data in (wide, pa.table(wide), sliced):
        assert max(feed_for(data).row_counts()) <= 512
    assert np.array_equal(np.stack(sliced.to_dask_dataframe().compute()["v"]), np.stack(wide["v"]))


def test_a_list_in_json_lines_is_a_vector(model, tmp_path):
    FRAME.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    assert np.allclose(fit(tmp_path).predict_proba(FRAME), model.predict_proba(FRAME), atol=0.01)


def test_files_may_differ_in_their_type_of_list(model, tmp_path):
    pq.write_table(table(pa.list_(pa.float32(), WIDTH)), tmp_path / "a.parquet")
    pq.write_table(table(pa.large_list(pa.float64()), VALUES.tolist()), tmp_path / "b.parquet")
    assert model.score(tmp_path, "label") == model.score(FRAME, "label")
    pq.write_table(table(pa.list_(pa.float32(), 5), VALUES[:, :5]), tmp_path / "b.parquet")
    with pytest.raises(ds.StrataError, match=r"b\.parquet"):
        fit(tmp_path)


def test_all_ways_to_be_missing_agree(model):
    cells = [None, np.nan, pd.NA, [], [np.nan] * WIDTH, [None] * WIDTH]
    found = model.predict_proba(pd.DataFrame({"v": cells}))
    arrow = model.predict_proba(table(pa.list_(pa.float64()), [None, [], [None] * WIDTH]))
    assert np.allclose([*found, *arrow], found[0], atol=1e-6)


def test_the_length_is_found_past_files_that_have_no_vector(tmp_path):
    for i in range(3):
        cells = FRAME["v"] if i == 2 else [None] * N
        pq.write_table(table(pa.list_(pa.float32()), cells), tmp_path / f"{i}.parquet")
    data = ds.open_dataset(tmp_path, partition_size=1024)
    assert fit(data, max_epochs=8).score(FRAME, "label") > 0.9


@pytest.mark.parametrize("filters", [None, [("label", "==", 1)]])
def test_a_ragged_vector_names_its_file(tmp_path, filters):
    cells = list(VALUES)
    cells[np.flatnonzero(LABELS)[-1]] = VALUES[0, :5]
    for name in "abc":
        pq.write_table(table(cells=cells) if name == "b" else table(), tmp_path / f"{name}.parquet")
    with pytest.raises(ds.StrataError, match=r"'v'.* of 6 numbers.* of 5, in a row of .*b.parquet"):
        fit(ds.open_dataset(tmp_path, filters=filters))


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ([1.0] * 7, "one of 7, in the row last"),
        (3.0, "flat lists of numbers, but holds '3.0'"),
        (["1"] * WIDTH, "flat lists of numbers"),
        ([[1.0]] * WIDTH, "flat lists of numbers"),
    ],
)
def test_other_things_than_the_fitted_vectors_are_refused(model, cell, message):
    with pytest.raises(ds.StrataError, match=message):
        model.predict(pd.DataFrame({"v": [VALUES[0], cell]}, ["first", "last"]))


def test_what_cannot_be_a_vector_is_refused_by_name():
    with pytest.raises(ds.StrataError, match="'v' holds lists of 4,097"):
        fit(table(cells=np.zeros((2, 4097))))
    with pytest.raises(ds.StrataError, match="'v' holds nested"):
        fit(table(cells=[["a"], ["b"]]))
    with pytest.raises(ds.StrataError, match=r"'v' holds lists.* as text.*convert-string"):
        fit(dd.from_pandas(FRAME, 2))


def test_dropout_keeps_the_mean_and_spares_short_vectors_and_other_cells():
    batch = Minibatch(torch.full((500, 1 + 3 + 500 + 2), 1000, dtype=torch.int32), None)
    dropout = VectorDropout((3, 500), 0.5, torch.device("cpu"))
    first, second = (dropout(batch, torch.tensor(step)).cells.numpy() for step in (1, 2))
    assert (batch.cells == 1000).all()
    assert (first[:, [0, 3, -3, -2, -1]] == 1000).all()
    assert (first[:, 1:3] == 0).mean() < 0.02
    assert set(np.unique(first[:, 4:-3])) == {0, 2000}
    assert first.mean() == pytest.approx(1000, rel=0.01)
    assert (first != second).mean() > 0.4


def test_the_mean_of_a_few_vectors_is_not_kept():
    few, enough = (scale_of(VALUES[:n]) for n in (4, 5))
    assert not np.any([few.centres, few.gains])
    np.testing.assert_allclose(enough.centres, VALUES[:5].mean(0), rtol=1e-4)
