import numpy as np
import pandas as pd
import pytest
from partitioned import deliver, job, table

import dask_strata as ds
from dask_strata.pipelines.jobs import reading, replay
from dask_strata.pipelines.jobs.spec import read_job


@pytest.mark.parametrize("filters", [None, [["x", ">", 0]]])
def test_the_sample_is_seeded_spread_and_read_from_few_files(monkeypatch, filters):
    monkeypatch.setattr(replay, "_FEWEST", 0), monkeypatch.setattr(replay, "_CHEAP", 0)
    frames = [pd.read_parquet(deliver(number, rows=400)) for number in range(41)]
    frames = [frame[frame.x > 0] if filters else frame for frame in frames]
    spec = read_job(job(last=None) | {"reader": {"filters": filters} if filters else {}})
    *old, new = files = reading.job_files(spec, {}, same_reading=True)
    rows = {file.name: len(frame) for file, frame in zip(files, frames, strict=True)}
    first, again, other = (replay.with_sample(spec, [new], old, rows, [s]) for s in (0, 0, 1))
    found = table(first)
    is_new, days = found.id.isin(frames[-1].id), found.id // 10_000_000
    assert is_new.sum() == len(frames[-1])
    assert (~is_new).sum() == pytest.approx(2 * len(frames[-1]), rel=0.2)
    assert len(found) == first.index.n_rows
    assert found.id.is_unique
    assert found.id.isin(pd.concat(frames).id).all()
    assert 7 <= days[~is_new].nunique() == len(first._feed.files) - 1 <= 10
    assert np.diff([-1, *sorted(set(days))]).max() <= 6
    assert found.id.tolist() == table(again).id.tolist() != table(other).id.tolist()


@pytest.mark.slow
def test_a_model_goes_on_until_its_settings_or_columns_change():
    pytest.importorskip("torch")

    def run(refit=False, **train):
        stages = {"train": {"max_epochs": 1, "warm_start": True, **train}, "predict": {}}
        record = ds.run_job(job(last=None) | {"stages": stages}, refit=refit)
        assert len(table("out/current/predictions")) == record["rows"]
        classes = set(ds.ShardedClassifier.load("out/current/model").classes_)
        return record["training"] and record["training"]["warm_start"], classes

    first, _ = deliver(0, kind="gone"), deliver(1, rows=200)
    assert run() == (False, {"gone", "ne", "nw", "se", "sw"})
    first.unlink()
    assert run() == (None, {"gone", "ne", "nw", "se", "sw"})
    deliver(2, kind="new")
    assert run() == (True, {"gone", "new", "ne", "nw", "se", "sw"})
    assert run(refit=True) == (False, {"new", "ne", "nw", "se", "sw"})
    deliver(3)
    assert run(random_state=1)[0] is False
    deliver(4, z=1.5)
    assert run(random_state=1)[0] is False
    deliver(5)
    assert run(random_state=1)[0] is True


@pytest.mark.slow
def test_a_regressor_goes_on_from_a_sample_that_lacks_a_column(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr(replay, "_spread", lambda sizes, *_: [len(sizes) - 1])
    train = {"task": "regression", "max_epochs": 6, "warm_start": True}
    spec = job(last=None) | {"label": "t", "stages": {"train": train, "predict": {}}}

    def night(number, **columns):
        path = deliver(number, rows=300, t=lambda rows: 100 + 10 * rows.x, **columns)
        return pd.read_parquet(path), ds.run_job(spec)["training"]

    deliver(0, t=lambda rows: 100 + 10 * rows.x, z=lambda rows: rows.y)
    (_, first), (rows, second) = night(1), night(2)
    assert (first["warm_start"], second["warm_start"]) == (False, True)
    found = rows.merge(table("out/current/predictions"), on="id")
    assert len(found) == 300
    assert (found.prediction - found.t).abs().mean() < rows.t.std() / 2
