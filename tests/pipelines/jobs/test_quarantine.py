import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commands import contents, day, mistake, strata, write_day, write_job

import dask_strata as ds
from dask_strata.drift.measures import Measures
from dask_strata.sources.files import File

STAGES = "{drift: {max_distance: 0.3, action: quarantine}, bin: {n_bins: 4}}"


def run(**options):
    return ds.run_job("job.yaml", **options)


def start(days=2, stages=STAGES):
    for number in range(days):
        write_day(number)
    write_job(stages)
    return run()


def held(record):
    return {Path(own["name"]).stem: own["breaches"][0]["check"] for own in record["held"]}


def assert_published(*numbers):
    rows = pd.concat(pd.read_parquet(f"events/day-{number}.parquet") for number in numbers)
    sketch = ds.Sketch.load("out/current/sketch")
    assert sketch.count["x"] == len(rows)
    assert sketch.quantile(0.9)["y"] == np.quantile(rows.y, 0.9, method="inverted_cdf")
    assert sorted(pd.read_parquet("out/current/codes").id) == sorted(rows.id)


@pytest.mark.slow
def test_a_bad_file_is_held_and_reported_until_it_is_mended(monkeypatch):
    start(), write_day(2, day(2, shift=5)), write_day(3)
    result = strata("run", "job.yaml", code=5)
    assert result.stdout.startswith("Published 900 rows, 300 of them new.")
    assert "1 file is held back. In day-2.parquet, column 'x', check 'distance'" in result.stderr
    assert_published(0, 1, 3)
    assert len(Measures.load("out/current/history").rows) == 2
    since = json.loads(Path("out/current/record.json").read_text())["held"][0]["since"]

    opened, reading, before = set(), File.reading, contents("out/current")
    monkeypatch.setattr(File, "reading", lambda f: opened.add(Path(f.name).stem) or reading(f))
    record = run()
    assert (record["status"], held(record)) == ("quarantined", {"day-2": "distance"})
    assert "day-2.parquet" in Path("out/runs", record["run"], "report.html").read_text()
    assert contents("out/current") == before
    write_day(4)
    assert run()["held"][0]["since"] == since
    assert {name for name in opened if name.startswith("day")} == {"day-4"}

    write_day(2)
    record = run()
    assert (record["status"], record["held"]) == ("published", [])
    assert_published(0, 1, 2, 3, 4)


@pytest.mark.slow
def test_held_files_are_accepted_or_deleted_one_by_one():
    start()
    for number in (2, 3, 4):
        write_day(number, day(number, shift=5))
    assert (len(run()["held"]), len(run()["held"])) == (3, 3)
    assert_published(0, 1)
    for name in ("day-1.parquet", "2.parquet", ""):
        assert "matches no held or new file" in mistake("run", "job.yaml", "--accept", name)
    record = run(accept=Path("events/day-2.parquet"))
    assert (list(held(record)), len(record["accepted"])) == (["day-3", "day-4"], 1)
    assert_published(0, 1, 2)
    os.remove("events/day-3.parquet")
    assert list(held(run())) == ["day-4"]
    strata("run", "job.yaml", "--accept-drift")
    assert_published(0, 1, 2, 4)
    assert run()["status"] == "unchanged"


@pytest.mark.slow
def test_other_limits_judge_a_held_file_again():
    start(), write_day(2, day(2, shift=1)), run()
    write_job(STAGES.replace("quarantine", "refuse"))
    with pytest.raises(ds.DriftError):
        run()
    write_job(STAGES.replace("0.3", "0.9"))
    assert run()["status"] == "published"
    assert_published(0, 1, 2)


@pytest.mark.slow
@pytest.mark.parametrize("is_first", [False, True])
def test_files_that_cannot_be_read_or_do_not_fit_block_nothing(is_first):
    write_day(0), write_day(1), write_job(STAGES)
    is_first or run()
    write_day(2).write_bytes(b"PAR1 and no more")
    write_day(3).write_bytes(b"")
    write_day(4, day(4).assign(x="secret")), write_day(5, day(5).assign(id="a"))
    write_day(6), write_day(7, day(7).assign(y=pd.Timestamp("2024-01-01")))
    result = strata("run", "job.yaml", code=5)
    assert "It may be truncated or damaged" in result.stderr
    expected = {f"day-{n}": "unreadable" if n < 4 else "types" for n in (2, 3, 4, 5, 7)}
    record = run(accept=True)
    assert held(record) == expected
    columns = [own["breaches"][0]["column"] for own in record["held"]]
    assert sorted(filter(None, columns)) == ["id", "x", "y"]
    assert_published(0, 1, 6)


@pytest.mark.slow
@pytest.mark.parametrize(("column", "value"), [("x", "high"), ("id", "a")])
def test_a_csv_file_alone_whose_column_turns_to_text(column, value):
    Path("events").mkdir(), write_job(STAGES)
    day(0).to_csv("events/0.csv", index=False), run()
    day(1).assign(**{column: value}).to_csv("events/1.csv", index=False)
    assert held(run()) == {"1": "types"}
    day(2).to_csv("events/2.csv", index=False)
    day(3).assign(**{column: value}).to_csv("events/3.csv", index=False)
    record = run()
    assert (held(record), record["rows"]) == ({"1": "types", "3": "types"}, 600)


@pytest.mark.slow
def test_a_fault_that_may_pass_is_tried_again(monkeypatch):
    start(), write_day(2)

    def check(file, check=File._check):
        if "day-2" in file.name:
            raise PermissionError("Not now")
        check(file)

    with monkeypatch.context() as patch:
        patch.setattr(File, "_check", check)
        assert held(run()) == held(run()) == {"day-2": "unreadable"}
    assert run()["status"] == "published"
    assert_published(0, 1, 2)


def test_a_mistake_in_the_job_holds_no_file():
    start(1), write_day(2), write_job(STAGES, "reader: {colour: red}")
    assert "colour" in mistake("run", "job.yaml")


@pytest.mark.slow
def test_a_bad_rewrite_leaves_unless_most_rows_would():
    start(3), write_day(1, day(1, shift=5))
    record = run()
    assert (held(record), record["inputs"]["deleted"]) == ({"day-1": "distance"}, [])
    assert_published(0, 2)
    before = contents("out/current")
    write_day(0, day(0, shift=5)), write_day(2, day(2, shift=5))
    with pytest.raises(ds.DriftError):
        run()
    write_day(0, day(0, rows=100))
    with pytest.raises(ds.DriftError, match="lost_rows"):
        run()
    assert contents("out/current") == before
    write_day(0), write_day(1), write_day(2), run()
    assert_published(0, 1, 2)


@pytest.mark.slow
def test_a_first_run_learns_nothing_from_what_it_holds():
    write_day(9, day(9, shift=9))
    assert held(start(6)) == {"day-9": "distance"}
    assert_published(*range(6))
    assert np.nanmax(Measures.load("out/current/history").figures["distance"]) < 0.2
    for number in range(6):
        os.remove(f"events/day-{number}.parquet")
    with pytest.raises(ds.DriftError):
        run()


def test_a_first_run_with_nothing_readable_fails():
    write_day(0).write_bytes(b"PAR1"), write_job(STAGES)
    assert "day-0" in mistake("run", "job.yaml")
    assert not Path("out/current").exists()


@pytest.mark.slow
def test_a_night_of_only_bad_files_keeps_the_model():
    pytest.importorskip("torch")
    start(1, STAGES.replace("bin: {n_bins: 4}", "train: {max_epochs: 1}, predict: {}"))
    before = [contents(f"out/current/{name}") for name in ("model", "predictions")]
    write_day(1, day(1, shift=5))
    assert (run()["status"], run()["training"]) == ("quarantined", None)
    assert [contents(f"out/current/{name}") for name in ("model", "predictions")] == before
