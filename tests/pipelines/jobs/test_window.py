import os
from pathlib import Path

import pandas as pd
import pytest
from partitioned import assert_published, deliver, job, read, table

import dask_strata as ds
from dask_strata.pipelines.jobs.counts import Counts

pytestmark = pytest.mark.slow


def spoil(path):
    """No run can read it again, and none can tell."""
    status = path.stat()
    path.write_bytes(bytes(status.st_size))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_old_days_leave_without_a_read_and_come_back_when_the_window_widens():
    paths = [deliver(0), deliver(1, rows=900, z=1.0), deliver(2), deliver(3)]
    frames, contents = read(*paths), [path.read_bytes() for path in paths]
    spoil(paths[0])
    gated = job(drift={"max_distance": 0.9, "require_columns": False})
    ds.run_job(gated)
    assert_published("out", {path: frames[path] for path in paths[1:]})
    for path in paths[1:]:
        spoil(path)
    frames |= read(new := deliver(4))
    inputs = ds.run_job(gated)["inputs"]
    assert (inputs["left"], inputs["deleted"]) == ([str(paths[1].absolute())], [])
    assert_published("out", {path: frames[path] for path in [*paths[2:], new]})
    assert "z" not in ds.Sketch.load("out/current/groups").columns
    assert ds.run_job(gated)["status"] == "unchanged"
    paths[0].write_bytes(contents[0]), paths[1].write_bytes(contents[1])
    ds.run_job(job(last="5D"))
    assert_published("out", frames)


def test_a_day_that_is_deleted_as_it_leaves_is_no_loss():
    gated = job(last="2D", drift={"max_distance": 0.9})
    old, kept = deliver(0, rows=900), deliver(1)
    ds.run_job(gated), old.unlink()
    new = deliver(2)
    assert ds.run_job(gated)["inputs"]["deleted"] == []
    assert_published("out", read(kept, new))


def test_a_mistyped_year_cannot_empty_the_window():
    paths = [deliver(0), deliver(1)]
    ds.run_job(job())
    typo = deliver(2, date="2925-01-03")
    with pytest.raises(ds.DriftError):
        ds.run_job(job())
    ds.run_job(job(), accept=True)
    assert_published("out", read(*paths, typo))


def test_a_folder_that_is_no_date_is_named():
    deliver(0), deliver(1, date="2025-13-01")
    with pytest.raises(ValueError, match=r"day=2025-13-01/a\.parquet is in none"):
        ds.run_job(job())


@pytest.mark.parametrize("per", [None, "day"])
@pytest.mark.parametrize("folder", ["events", "events/day=2025-13-01"])
def test_quarantine_holds_a_file_that_has_no_date(folder, per):
    def held(record):
        return [(own["files"], own["breaches"][0]["check"]) for own in record["held"]]

    gated, paths = job(drift={"action": "quarantine", "per": per}), [deliver(0), deliver(1)]
    ds.run_job(gated), Path(folder).mkdir(exist_ok=True)
    stray = deliver(1, "b").rename(f"{folder}/b.parquet").absolute()
    first = ds.run_job(gated)
    assert held(first) == [([str(stray)], "undated")]
    assert (ds.run_job(gated)["rows"], first["inputs"]["changed"]) == (None, [])
    paths.append(deliver(2))
    assert ds.run_job(gated, accept=True)["held"] == first["held"]
    assert_published("out", read(*paths))
    paths.append(stray.rename(paths[1].with_name("b.parquet")))
    assert ds.run_job(gated)["status"] == "published"
    assert_published("out", read(*paths))


@pytest.mark.parametrize("last", [None, "30D"])
def test_rewriting_a_file_of_a_backfill_costs_its_partition(last):
    paths = [deliver(number, name) for number in range(4) for name in "ab"]
    ds.run_job(job(last=last))
    deliver(2, "a", seed=1)
    assert ds.run_job(job(last=last))["inputs"]["read_again"] == [str(paths[5].absolute())]
    assert_published("out", read(*paths))


def test_a_night_loads_a_few_merges_and_not_every_day(monkeypatch):
    paths, loaded, load = [deliver(number, rows=5) for number in range(34)], [], Counts.load
    plain = job(last="34D") | {"stages": ["sketch"]}
    ds.run_job(plain), paths.append(deliver(34)), ds.run_job(plain)
    monkeypatch.setattr(Counts, "load", lambda folder: loaded.append(folder) or load(folder))
    paths.append(deliver(35)), ds.run_job(plain)
    assert len(loaded) == 5 + 3 + 4
    rows = pd.concat(read(*paths[2:]).values())
    assert ds.Sketch.load("out/current/sketch").count["x"] == len(rows)
    paths[12].unlink(), ds.run_job(plain)
    assert ds.Sketch.load("out/current/sketch").count["x"] == len(rows) - 5


def test_a_filter_may_leave_nothing_of_a_partition():
    paths = [deliver(0), deliver(1), deliver(2)]
    filtered = job() | {"reader": {"filters": [["day", "!=", "2025-01-02"]]}}
    ds.run_job(filtered), paths.append(deliver(3)), ds.run_job(filtered)
    assert ds.Sketch.load("out/current/groups").count["x"].sum() == 80
    assert (
        table("out/current/codes").id.tolist() == pd.concat(read(*paths[2:]).values()).id.tolist()
    )


def test_training_and_predictions_keep_to_the_window():
    pytest.importorskip("torch")
    paths = [deliver(0, kind="gone"), deliver(1), deliver(2)]
    ds.run_job(job(last="2D", train={"max_epochs": 1}, predict={}))
    assert "gone" not in ds.ShardedClassifier.load("out/current/model").classes_
    expected = pd.concat(read(*paths[1:]).values()).id.tolist()
    assert pd.read_parquet(Path("out/current/predictions")).id.tolist() == expected
