import json
import os
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest
from commands import contents, day, strata, write_day, write_job

import dask_strata as ds
from dask_strata.pipelines.jobs.spec import read_job

GATED = "{drift: {max_distance: 0.3}, bin: {n_bins: 4}}"


def snapshot():
    return contents("."), {path: path.lstat().st_mtime_ns for path in Path().rglob("*")}


def test_a_mapping_of_python_values_is_the_same_job_as_its_file():
    Path("job.yaml").write_text(
        "sources: [events]\noutput: out\nkeep: [id]\nwindow: {key: day, last: 90 days}\n"
        "stages: {drift: {max_age: 26h, max_distance: 0.5}, bin: {n_bins: 4}}"
    )
    drift = MappingProxyType({"max_age": timedelta(hours=26), "max_distance": np.float32(0.5)})
    job = {
        "sources": (Path("events"),),
        "output": Path("out"),
        "keep": "id",
        "window": {"key": "day", "last": np.timedelta64(90, "D")},
        "stages": {"drift": drift, "bin": {"n_bins": np.int64(4)}},
    }
    assert read_job(job) == read_job("job.yaml")
    assert read_job(job).window.length == timedelta(days=90)
    options = {"storage_options": {"secret": "1234"}}
    assert read_job(job | {"reader": options}).reader == options


@pytest.mark.parametrize("length", [26, "26", "1M", "5ms", "5mins ago", "0h", timedelta(-1)])
def test_a_length_of_time_needs_a_plain_unit(length):
    with pytest.raises(ds.StrataError, match="max_age"):
        read_job({"sources": "a", "output": "b", "stages": {"drift": {"max_age": length}}})


@pytest.mark.parametrize(
    "arguments", [{"job": 3}, {"refit": "False"}, {"dry_run": "no"}, {"accept": 1}]
)
def test_arguments_of_the_wrong_type(arguments):
    with pytest.raises(TypeError, match=next(iter(arguments))):
        ds.run_job(**{"job": write_job(), **arguments})


def test_it_is_silent_works_in_a_thread_and_gives_plain_values(capfd, monkeypatch):
    write_day(1, day(1).assign(on=date(2024, 1, 1)))
    Path("cluster.yaml").write_text("no cluster file at all")
    monkeypatch.setattr(signal, "signal", None)
    filters = [("on", ">=", date(2024, 1, 1)), ("kind", "in", {"ne", "nw"})]
    job = {"sources": Path("events"), "output": "out", "reader": {"filters": filters}}
    with ThreadPoolExecutor(1) as pool:
        record = pool.submit(ds.run_job, job).result()
    assert (record["rows"], record["job"]) == (day(1).kind.isin(["ne", "nw"]).sum(), None)
    assert record == json.loads(Path("out/current/record.json").read_text())
    assert ds.run_job(job)["status"] == "unchanged"
    assert capfd.readouterr() == ("", "")


def test_a_refusal_carries_its_record_through_pickle():
    write_day(1), ds.run_job(write_job(GATED))
    write_day(2, day(2, shift=5)), write_day(3, day(3, shift=5))
    with pytest.raises(ds.DriftError, match="Nothing was published") as caught:
        ds.run_job("job.yaml", accept=["day-2.parquet"])
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.record) == (str(caught.value), caught.value.record)
    assert copy.record["status"] == "drifted"
    assert ds.run_job("job.yaml", accept=["day-2.parquet", "day-3.parquet"])["rows"] == 900


@pytest.mark.slow
def test_a_dry_run_writes_nothing_and_foretells_the_real_one():
    write_day(1), write_job(GATED)
    assert "A real run would publish 300 rows" in strata("run", "job.yaml", "--dry-run").stdout
    assert sorted(os.listdir()) == ["events", "job.yaml"]
    ds.run_job("job.yaml"), write_day(2), write_day(3, day(3, shift=5))
    for action, code in (("refuse", 3), ("quarantine", 5)):
        write_job(GATED.replace("0.3", f"0.3, action: {action}"))
        before = snapshot()
        strata("run", "job.yaml", "--dry-run", code=code)
        assert snapshot() == before
    dry, real = ds.run_job("job.yaml", dry_run=True), ds.run_job("job.yaml")
    assert (dry["dry_run"], real["dry_run"]) == (True, False)
    assert all(dry[key] == real[key] for key in ("status", "rows", "drift", "inputs"))


@pytest.mark.slow
def test_it_works_on_the_current_client(client):
    write_day(1), ds.run_job(write_job(GATED.replace("0.3", "0.3, action: quarantine")))
    write_day(2), write_day(3, day(3, shift=5)), write_day(4).write_bytes(b"PAR1")
    record = ds.run_job("job.yaml")
    assert (record["workers"], record["rows"], len(record["held"])) == (2, 600, 2)
    assert client.status == "running"
