"""Whole jobs that publish to S3, and their readers."""

import json

import pandas as pd
import pytest
import yaml
from commands import strata
from distributed import Client, LocalCluster
from partitioned import assert_published, deliver, job, read, table

import dask_strata as ds
from dask_strata.pipelines.jobs.store import StoreOutput

pytestmark = pytest.mark.slow


def test_current_is_spelt_as_on_a_disk_and_codes_are_not_copied(server, url):
    paths = [deliver(0), deliver(1)]
    ds.run_job(job(url))
    opened, start = ds.open_dataset(f"{url}/current/codes"), len(server.requests)
    paths.append(deliver(2))
    record = ds.run_job(job(url))
    written = [path for method, path in server.requests[start:] if method == "PUT"]
    assert [p[-21:] for p in written if "/codes/0" in p] == ["000003-000000.parquet"]
    assert len(opened.to_dask_dataframe().compute()) == 80
    assert_published(url, read(*paths))
    assert json.loads(server.fs.cat_file(f"{url}/runs/{record['run']}/record.json"))["rows"] == 120

    assert len(table(f"{url}/current/codes/000002-*.parquet")) == 40
    assert len(table(f"{url}/current/")) == 120
    [earlier] = json.loads(server.fs.cat_file(f"{url}/current"))["earlier"]
    assert ds.Sketch.load(f"{url}/versions/{earlier}/sketch").count["x"] == 80
    strata("bin", paths[0], "--binner", f"{url}/current/binner", "-o", "again")
    assert table("again").x.tolist() == table(f"{url}/current/codes").x[:40].tolist()
    with pytest.raises(ValueError, match="is a saved row feature index"):
        ds.open_dataset(f"{url}/current/index")
    with pytest.raises(FileNotFoundError, match="current/predictions"):
        ds.open_dataset(f"{url}/current/predictions")
    with pytest.raises(FileExistsError, match="job's version"):
        ds.Sketch().save(f"{url}/current/other")

    with pytest.raises(ValueError, match="lies in the job's output"):
        ds.run_job(job(url) | {"sources": f"{url}/current/codes"})

    start = len(server.requests)
    assert ds.run_job(job(url))["status"] == "unchanged"
    assert {method for method, _ in server.requests[start:]} <= {"GET", "HEAD"}


def test_an_ordinary_folder_may_be_called_current(server, url):
    server.fs.pipe_file(f"{url}/current/a.parquet", deliver(0).read_bytes())
    ds.sketch(f"{url}/current").compute().save(f"{url}/current/sketch")
    assert ds.Sketch.load(f"{url}/current/sketch").count["x"] == len(table(f"{url}/current")) == 40


def test_the_run_that_is_overtaken_exits_with_4(url, monkeypatch):
    paths = [deliver(0), deliver(1)]
    results = StoreOutput.results

    def overtaken(output, folder):
        monkeypatch.setattr(StoreOutput, "results", results)
        paths.append(deliver(2)), ds.run_job(job(url))
        return results(output, folder)

    monkeypatch.setattr(StoreOutput, "results", overtaken)
    with open("job.yaml", "w") as file:
        yaml.safe_dump(job(url), file)
    assert "Another run" in strata("run", "job.yaml", code=4).stderr
    assert_published(url, read(*paths))


def test_a_batch_that_is_gone_is_read_again(server, url):
    paths = [deliver(0), deliver(1)]
    ds.run_job(job(url))
    server.fs.rm_file(*server.fs.glob(f"{url}/_objects/*/batches/000002.zip"))
    assert ds.run_job(job(url))["inputs"]["read_again"] == [str(paths[1].absolute())]
    assert_published(url, read(*paths))


def test_worker_processes_write_codes_and_predictions_to_the_store(url):
    pytest.importorskip("torch")
    paths = [deliver(0), deliver(1)]
    with (
        LocalCluster(n_workers=1, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster),
    ):
        ds.run_job(job(url, train={"max_epochs": 1}, predict={}))
    assert_published(url, read(*paths))
    rows, model = (
        pd.concat(read(*paths).values()),
        ds.ShardedClassifier.load(f"{url}/current/model"),
    )
    assert table(f"{url}/current/predictions").prediction.tolist() == list(model.predict(rows))
