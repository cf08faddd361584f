"""Logs through each stage, and what an earlier release stored for data with a struct."""

import json
import shutil
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from commands import strata, strata_json

import dask_strata as ds

#: The output of `JOB` for `table()`, by the release before fields were columns.
PUBLISHED = Path(__file__).parents[1] / "fixtures" / "job-2-struct"
JOB = "sources: events\noutput: out\nstages: {bin: {n_bins: 4}}\n"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("events").mkdir()


def table(n=40):
    rows = np.arange(n)
    requests = [{"ms": float(i), "path": "/a"} for i in rows]
    return pa.table({"x": rows * 1.0, "req": requests, "k": rows % 2})


def forms():
    pq.write_table(table(), "t.parquet")
    frame = table().to_pandas(types_mapper=pd.ArrowDtype)
    polars = pytest.importorskip("polars").from_arrow(table())
    return ["t.parquet", table(), polars, frame, dd.from_pandas(frame, 2)]


def columns_of(result):
    return pa.table(result.compute() if hasattr(result, "compute") else result).to_pydict()


def test_a_stored_binner_passes_its_struct_through():
    binner = ds.QuantileBinner.load(PUBLISHED / "current" / "binner")
    for data in forms():
        found = columns_of(binner.transform(data))
        assert list(found) == ["x", "req", "k"]
        assert found["req"] == table()["req"].to_pylist()


def test_a_binner_bins_fields():
    for data in forms():
        found = columns_of(ds.QuantileBinner(4).fit(data).transform(data))
        assert list(found) == ["x", "req.ms", "req.path", "k"]
        assert found["req.ms"] == found["x"] == [i // 10 for i in range(40)]
        assert found["req.path"] == ["/a"] * 40


def run_days(*days):
    for day in days:
        pq.write_table(table(), f"events/day-{day}.parquet")
        assert strata_json("run", "job.yaml")["status"] == "published"
    parts = Path("out/current/codes").rglob("*.parquet")
    [names] = {tuple(pq.read_schema(part).names) for part in parts}
    return list(ds.Sketch.load("out/current/sketch").columns), names


@pytest.mark.slow
def test_a_job_that_has_published_keeps_its_columns():
    shutil.copytree(PUBLISHED / "current", "out/versions/20260101T000000.000000Z")
    shutil.copytree(PUBLISHED / "batches", "out/batches")
    Path("out/current").symlink_to("versions/20260101T000000.000000Z")
    Path("job.yaml").write_text(JOB)
    assert run_days(1, 2) == (["x", "k"], ("x", "req", "k"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ("", (["x", "req.ms", "k"], ("x", "req.ms", "req.path", "k"))),
        ("keep: req", (["x", "k"], ("x", "req", "k"))),
    ],
)
def test_a_new_job_takes_the_fields_that_it_does_not_keep(more, expected):
    Path("job.yaml").write_text(JOB + more)
    assert run_days(1, 2) == expected


@pytest.mark.slow
def test_a_model_learns_from_fields_and_keeps_a_struct():
    pytest.importorskip("torch")
    signal = np.random.default_rng(0).normal(size=2000)
    rows = [{"req": {"ms": ms}, "out": {"slow": bool(ms > 0)}} for ms in signal]
    Path("log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    strata("train", "log.jsonl", "--label", "out.slow", "--max-epochs", 5, "-o", "model")
    strata("predict", "model", "log.jsonl", "--keep", "req", "-o", "found")
    found = pq.read_table("found")
    assert found["req"].to_pylist() == [row["req"] for row in rows]
    assert (found["prediction"].to_numpy() == (signal > 0)).mean() > 0.9


@pytest.mark.parametrize("freq", ["1h", "7h", "1D"])
def test_a_time_bucket_takes_text_with_mixed_offsets(freq):
    rng = np.random.default_rng(0)
    times = pd.Timestamp("2026-03-01T00:00Z") + pd.to_timedelta(rng.integers(0, 3e8, 300), "ms")
    zones = rng.choice(["UTC", "Asia/Kolkata", "America/Lima"], 300)
    texts = [time.tz_convert(zone).isoformat() for time, zone in zip(times, zones, strict=True)]
    frame = pd.DataFrame({"time": texts, "v": rng.random(300)})
    frame.to_json("a.jsonl", orient="records", lines=True), frame.to_parquet("a.parquet")
    by = pd.Grouper(key="time", freq=freq)
    expected = frame.assign(time=times).groupby(by).size()
    for data in (frame, "a.parquet", ds.open_dataset("a.jsonl", partition_size=9000)):
        assert ds.sketch(data, by=by).compute().count["v"].to_dict() == dict(expected[expected > 0])
    frame.loc[200, "time"] = "yesterday"
    with pytest.raises(ds.StrataError, match="'time' holds the text 'yesterday'"):
        ds.sketch(frame, by=by).compute()


@pytest.mark.parametrize("options", [{}, {"by": "s.b", "columns": "x"}])
def test_a_fitted_field_within_a_whole_struct_is_not_taken_for_missing(options, tmp_path):
    path = tmp_path / "s.parquet"
    pd.DataFrame({"s": [{"a": i, "b": "k"} for i in range(4)], "x": range(4)}).to_parquet(path)
    binner = ds.QuantileBinner(2, **options).fit(path)
    with pytest.raises(ds.StrataError, match=r"lacks 's\.[ab]', but has 's' whole. Name the"):
        binner.transform(ds.open_dataset(path, columns=["s", "x"]))
    with pytest.raises(ds.StrataError, match="dtype_backend='pyarrow'"):
        binner.transform(pd.read_parquet(path))
    assert binner.transform(pd.read_parquet(path, dtype_backend="pyarrow")).x.tolist() == [
        0,
        0,
        1,
        1,
    ]
