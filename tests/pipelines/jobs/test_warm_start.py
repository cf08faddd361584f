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
    *old, new = files = reading.job_files(spec)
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
