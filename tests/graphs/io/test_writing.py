import os
import threading
import time

import dask
import dask.dataframe as dd
import pandas as pd
import pytest
from commands import day

import dask_strata as ds
from dask_strata.atomic import new_folder
from dask_strata.graphs.io import writing
from dask_strata.pipelines.dataset import feed_for


def test_a_worker_that_does_not_see_the_folder_fails_the_write(tmp_path, monkeypatch):
    compute = writing.run.compute

    def elsewhere(layer, **options):
        (draft,) = tmp_path.iterdir()
        draft.rename(tmp_path / "on-the-client-only")
        return compute(layer, **options)

    monkeypatch.setattr(writing.run, "compute", elsewhere)
    with (
        pytest.raises(ds.StrataError, match="all workers share"),
        new_folder(tmp_path / "out") as draft,
    ):
        writing.write_parts(feed_for(day(1)), draft)
    assert os.listdir(tmp_path) == ["on-the-client-only"]


def test_a_folder_may_be_a_url(tmp_path):
    url = f"memory://{tmp_path.name}/out"
    with new_folder(url) as draft:
        assert writing.write_parts(feed_for(day(1)), draft) == 300
    assert pd.read_parquet(f"{url}/part-000000.parquet").x.equals(day(1).x)
    with pytest.raises(FileExistsError), new_folder(url):
        pass


def test_a_write_under_way_does_not_bring_back_a_failed_folder(tmp_path, monkeypatch):
    write, both, ended = writing.storage.write_file, threading.Barrier(2), threading.Event()

    def one_fails_and_one_is_slow(path, content):
        if not path.endswith(".parquet"):
            return write(path, content)
        if both.wait(120):
            raise OSError("No space")
        time.sleep(0.2)
        write(path, content)
        return ended.set()

    monkeypatch.setattr(writing.storage, "write_file", one_fails_and_one_is_slow)
    with (
        pytest.raises(OSError, match="No space"),
        dask.config.set(num_workers=2),
        new_folder(tmp_path / "out") as draft,
    ):
        writing.write_parts(feed_for(dd.from_pandas(day(1), npartitions=2)), draft)
    assert ended.wait(120)
    assert not os.listdir(tmp_path)
