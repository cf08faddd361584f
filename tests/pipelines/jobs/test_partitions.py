import os
import time
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commands import day, strata

import dask_strata as ds
from dask_strata.drift.measures import Measures
from dask_strata.pipelines.jobs.deliveries import deliveries, written_at
from dask_strata.sources.files import File
from dask_strata.sources.paths import list_files

MONDAY = pd.Timestamp("2024-01-01")


def name(number):
    return f"day={MONDAY + pd.Timedelta(days=number):%Y-%m-%d}"


def write(folder, part, rows):
    path = Path("events", folder, f"part-{part}.parquet")
    path.parent.mkdir(parents=True, exist_ok=True)
    rows.to_parquet(path, index=False)
    return path


def deliver(number, parts=(0, 1, 2), **options):
    for part in parts:
        write(name(number), part, day(10 * number + part, **options))


def run(accept=(), dry_run=False, **drift):
    drift = {"limits": "auto", "per": "day", "action": "quarantine"} | drift
    job = {"sources": "events", "output": "out", "keep": "id", "stages": {"drift": drift}}
    return ds.run_job(job, accept=accept, dry_run=dry_run)


def held(record):
    return {own["name"]: [b["check"] for b in own["breaches"]] for own in record["held"]}


@pytest.fixture
def twelve_days():
    for number in range(12):
        deliver(number)
    run()


@pytest.mark.slow
def test_a_day_is_held_until_it_is_whole(twelve_days):
    deliver(12, [0]), deliver(13)
    record = run()
    assert held(record) == {name(12): ["rows"]}
    assert record["drift"]["unchecked"]["day"] == "partition key"
    assert list(record["drift"]["categories"]) == ["kind"]
    deliver(12, [1])
    record = run()
    assert (len(record["held"][0]["files"]), record["rows"]) == (2, 13 * 900)
    with pytest.raises(ds.StrataError, match="matches no held"):
        run(accept="part-2.parquet")
    deliver(12, [2]), deliver(14)
    with pytest.raises(ds.StrataError, match="more of its path"):
        run(accept="part-2.parquet")
    record = run()
    assert (record["status"], record["rows"]) == ("published", 15 * 900)


@pytest.mark.slow
def test_a_late_file_joins_its_day(twelve_days):
    deliver(5, [3], rows=20)
    assert run()["status"] == "published"
    history = Measures.load("out/current/history")
    assert (len(history.rows), history.rows[history.partitions.index(name(5))]) == (11, 920)
    deliver(6, [3], rows=900), deliver(7, [3], rows=30, shift=50)
    write(name(8), 3, day(1, rows=20).drop(columns="y"))
    record = run()
    assert held(record) == {name(6): ["rows"], name(7): ["unfamiliar"], name(8): ["vanished"]}
    assert record["rows"] == 12 * 900 + 20


@pytest.mark.slow
def test_a_small_late_file_is_held_for_plain_faults_but_not_for_being_a_slice():
    def whole(number):
        rows = day(number, 900)
        return rows.assign(paid=rows.x.where(rows.id % 20 > 0))

    slices = {12: "paid.isna()", 13: "kind == 'ne' and x > 1", 14: "y == 0", 15: "1.5 < x < 2.5"}
    for number in range(16):
        write(name(number), 0, whole(number).query(f"not ({slices.get(number, 'id < 0')})"))
    run()
    some = whole(20)[:25]
    faults = [
        (some.assign(y=np.nan), "vanished"),
        (some.assign(y=some.y.where(some.id % 5 == 0)), "missing"),
        (some.assign(x=0.0), "constant"),
        (some.assign(x=some.x * 60), "unfamiliar"),
        (some.assign(kind=some.kind.str.upper()), "unfamiliar"),
    ]
    for number, query in slices.items():
        write(name(number), 1, whole(number).query(query))
    for number, (late, _) in enumerate(faults, 1):
        write(name(number), 1, late)
    assert held(run()) == {name(n): [check] for n, (_, check) in enumerate(faults, 1)}


@pytest.mark.slow
def test_what_was_accepted_is_not_held_against_a_late_file(twelve_days):
    deliver(12, [0], shift=1)
    assert run(accept=name(12))["accepted"] == [name(12)]
    deliver(12, [1], shift=1)
    assert run()["status"] == "published"
    write(name(13), 0, day(13, 900).assign(y=lambda rows: rows.y.where(rows.x > 0)))
    run(accept=name(13)), write(name(13), 1, day(14, 20).assign(y=np.nan))
    assert run()["status"] == "published"
    deliver(11, [2], rows=3)
    assert held(run()) == {name(11): ["rows"]}
    deliver(11, [2], rows=4)
    assert held(run()) == {name(11): ["rows"]}


@pytest.mark.slow
@pytest.mark.parametrize("per", ["day", None])
def test_limits_know_the_day_of_the_week(per):
    def arrive(number, rows):
        if per:
            return write(name(number), 0, day(number, rows))
        return write("", name(number)[4:], day(number, rows))

    for number in range(28):
        arrive(number, 600 if number % 7 > 4 else 3000)
    run(per=per)
    sizes = {28: 600, 29: 300, 30: 3000, 33: 620, 34: 300, 40: 3000, 41: 580}
    for number, rows in sizes.items():
        arrive(number, rows)
    found = [own["value"] for own in run(per=per, dry_run=True)["drift"]["breaches"]]
    assert sorted(found) == [300, 300, 600, 3000]


@pytest.mark.slow
def test_a_silent_night_is_a_breach():
    def age(path, hours):
        os.utime(path, (time.time() - 3600 * hours,) * 2)

    age(write(name(0), 0, day(0)), 27)
    assert run(max_age="26h")["status"] == "published"
    assert run(max_age="28h")["status"] == "unchanged"
    with pytest.raises(ds.DriftError, match=r"no new data has come \(for 27.0 hours") as caught:
        run(max_age="26h")
    assert Path("out/runs", caught.value.record["run"], "report.html").exists()
    assert run(max_age="26h", action="warn")["drift"]["n_breaches"] == 1
    assert run(max_age="26h", accept=True)["status"] == "unchanged"

    age(write(name(1), 0, day(1, shift=50)), 26.5)
    run(max_age="26h")
    record = run(max_age="26h")
    assert (record["status"], record["drift"]["breaches"][0]["check"]) == ("quarantined", "max_age")

    # A copy that kept an old time has still only just come.
    age(write(name(1), 0, day(1)), 500)
    assert [run(max_age="1h")["status"] for _ in range(2)] == ["published", "unchanged"]


@pytest.mark.slow
def test_a_partition_after_tomorrow_is_a_breach():
    today = (datetime.now(UTC).date() - MONDAY.date()).days
    for number in (today, today + 1, today + 3):
        deliver(number, [0])
    with pytest.raises(ds.DriftError, match="dated after tomorrow"):
        run(action="refuse", limits=None)
    assert held(run()) == {name(today + 3): ["future"]}


@pytest.mark.slow
def test_a_held_day_does_not_move_the_window():
    stages = {"drift": {"max_distance": 0.3, "per": "day", "action": "quarantine"}}
    job = {"sources": "events", "output": "out", "keep": "id", "stages": stages}
    job["window"] = {"key": "day", "last": "1D"}
    deliver(0, [0]), deliver(1, [0]), ds.run_job(job), deliver(2, [0], shift=5)
    assert held(ds.run_job(job)) == {name(2): ["distance"]}
    assert ds.Sketch.load("out/current/sketch").quantile(0.5)["x"] < 1
    with pytest.raises(ds.StrataError, match="matches no held"):
        ds.run_job(job, accept=name(0))
    assert ds.run_job(job, accept="part-0.parquet")["accepted"] == [name(2)]


def test_per_must_be_a_hive_key():
    deliver(0, [0])
    Path("job.yaml").write_text("sources: events\noutput: out\nstages: {drift: {per: date}}")
    assert "per is 'date'" in strata("run", "job.yaml", code=2).stderr


@pytest.mark.parametrize(
    ("folders", "per", "expected"),
    [
        (
            ["at=eu/day=2024-01-02", "at=us/day=2024-01-02", "at=us/day=2024-01-01"],
            "day",
            [("day=2024-01-01", 1, "2024-01-01"), ("day=2024-01-02", 2, "2024-01-02")],
        ),
        (
            ["year=2024/month=10/day=5/at=eu", "year=2024/month=9/day=5/at=eu"],
            "day",
            [
                ("year=2024/month=9/day=5", 1, "2024-09-05"),
                ("year=2024/month=10/day=5", 1, "2024-10-05"),
            ],
        ),
        (["day=2024-01-01/hour=07"], "hour", [("day=2024-01-01/hour=7", 1, "2024-01-01 07:00")]),
        (["at=eu/20240101"], "at", [("at=eu", 1, None)]),
    ],
)
def test_the_files_of_a_partition_and_its_time(folders, per, expected):
    for folder in folders:
        write(folder, 0, day(0, rows=1))
    found = deliveries(list_files("events"), per)
    assert [(own.name, len(own.files)) for own in found] == [own[:2] for own in expected]
    times = [pd.Timestamp(time).timestamp() if time else np.nan for *_, time in expected]
    np.testing.assert_array_equal([own.time for own in found], times)


@pytest.mark.parametrize(
    "stamp", ['2024-01-01 01:00:00+01:00 "etag"', "2024-01-01T00:00:00.000Z", "1704067200.0"]
)
def test_the_times_that_stores_give(stamp):
    assert written_at(File(None, "a", 1, stamp)) == datetime(2024, 1, 1, tzinfo=UTC)
    assert written_at(File(None, "a", 1, '"etag"')) is None
