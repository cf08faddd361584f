"""Output folders that earlier releases wrote."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pytest
from commands import contents, day, strata_json, write_day, write_job

import dask_strata as ds
from dask_strata import storage
from dask_strata.drift.measures import Measures
from dask_strata.drift.profile import Inventory
from dask_strata.pipelines.jobs.state import JobState, stamp
from dask_strata.sources.paths import list_files

HERE = Path(__file__).parent
AUTO = "{drift: {limits: auto}}"


def run(code=0):
    return strata_json("run", "job.yaml", code=code)


def install(version):
    shutil.copytree(HERE / version, "out/versions/20260101T000000.000000Z")
    Path("out/current").symlink_to("versions/20260101T000000.000000Z")


def stamps(path):
    return {file.name: stamp(file) for file in list_files(path)}


def install_version_2():
    """Its two batches, of 660 rows and of 60, are made to stand for a file each."""
    install("version-2/current"), shutil.copytree(HERE / "version-2/batches", "out/batches")
    stored = storage.load("out/current/state", "job state", 2)
    rows = [
        {"batch": n, "name": name, "size": size, "modified": modified, "hive": hive}
        for n in (1, 2)
        for name, (size, modified, hive) in stamps(write_day(n, day(n, rows=60))).items()
    ]
    files = pa.Table.from_pylist(rows, stored["files"].schema)
    storage.save("out/current/state", "job state", 2, stored.meta, {"files": files})
    write_job(AUTO)


def test_version_1_keeps_its_bins_and_is_compared_with():
    install("version-1"), write_day(1), write_job()
    bins, record = contents("out/current/binner"), run()
    assert record["inputs"]["deleted"] == ["/data/events/day-1.parquet"]
    assert record["drift"]["columns"]["x"]["distance"] == 0
    assert ds.QuantileBinner.load("out/current/binner").n_bins_["x"] == 8
    assert contents("out/current/binner") == bins


def test_the_files_of_version_1_are_read_again_once():
    install("version-1"), write_job()
    meta = json.loads(Path("out/current/state/manifest.json").read_text())["meta"]
    meta["batches"][0]["files"] = stamps(write_day(1))
    storage.save("out/current/state", "job state", 1, meta, {})
    bins = contents("out/current/binner")
    write_day(2)
    inputs = run()["inputs"]
    assert (len(inputs["read_again"]), len(inputs["new"])) == (1, 1)
    assert Inventory.load("out/current/inventory").common["kind"].total == 600
    assert (contents("out/current/binner"), run()["status"]) == (bins, "unchanged")


def test_version_2_opens_with_all_its_files_and_its_history():
    install("version-2/current"), shutil.copytree(HERE / "version-2/batches", "out/batches")
    write_day(1, day(1, rows=60)), write_job(AUTO)
    record = run(code=3)
    assert [breach["check"] for breach in record["drift"]["breaches"]] == ["lost_rows"]
    assert [len(own.files) for own in JobState.load(Path("out/current/state")).batches] == [12]
    assert len(Measures.load("out/current/history").rows) == record["learning"]["files"] == 11


def test_version_2_forgets_the_rows_that_it_counted_and_keeps_its_limits():
    install_version_2()
    write_day(3, day(3, rows=300).assign(kind="ne"))
    record = run(code=3)
    assert ("kind", "constant") in [(b["column"], b["check"]) for b in record["drift"]["breaches"]]
    assert (record["rows"], len(record["inputs"]["read_again"])) == (420, 2)
    assert record["learning"]["files"] == 11
    Path("events/day-3.parquet").unlink(), write_job("[sketch]")
    assert (run()["rows"], run()["status"]) == (120, "unchanged")
    assert ds.Sketch.load("out/current/sketch").count["x"] == 120


@pytest.mark.parametrize("version", [1, 2])
def test_a_dry_run_foretells_the_real_one_and_upgrades_nothing(version):
    install_version_2() if version == 2 else (install("version-1"), write_day(1))
    write_day(3, day(3, rows=60)), write_job()
    before = contents("out")
    dry = ds.run_job("job.yaml", dry_run=True)
    assert contents("out") == before
    real = ds.run_job("job.yaml")
    assert all(dry[key] == real[key] for key in ("status", "rows", "drift", "inputs"))


@pytest.mark.parametrize("killed", [False, True])
def test_old_inventories_lose_their_rare_text_and_still_count_it(killed):
    install_version_2()
    state = shutil.copytree("out/current/state", "state")
    for folder in ("current", "batches/000001", "batches/000002"):
        shutil.rmtree(f"out/{folder}/inventory")
        shutil.copytree(HERE / "inventory-1", f"out/{folder}/inventory")
    old = Inventory.load("out/current/inventory")
    assert dict(old.common["email"].top(99)) == {f"p{n}@example.org": 4 for n in range(30)}
    shutil.rmtree("events")
    write_day(3, day(3, rows=60).assign(email=[f"p{n % 30}@example.org" for n in range(60)], x=9.0))
    if killed:
        run(code=3), shutil.rmtree("out/current/state"), shutil.copytree(state, "out/current/state")
    drift = run(code=3)["drift"]
    assert drift["exceeded"] == ["x"]
    assert "email" not in [notice["column"] for notice in drift["notices"]]
    for path in [*Path("out").glob("[bv]*/*/inventory")]:
        common = Inventory.load(path).common
        assert not any("@example" in text for text, _ in common["email"].top(99))
        assert (common["email"].counts.sum(), common["kind"].top(9)) == (
            120,
            old.common["kind"].top(9),
        )
