import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from commands import ROOT, contents, day, mistake, strata, strata_json, write_day, write_job
from scipy.stats import ks_2samp

import dask_strata as ds
from dask_strata.pipelines.jobs.spec import read_job


def run(*flags, code=0):
    return strata_json("run", "job.yaml", *flags, code=code)


def names(paths):
    return [Path(path).stem for path in paths]


def codes():
    return pd.read_parquet("out/current/codes").set_index("id").sort_index()


def assert_output_matches_the_files():
    rows = pd.concat(map(pd.read_parquet, Path("events").iterdir())).set_index("id").sort_index()
    sketch = ds.Sketch.load("out/current/sketch")
    assert sketch.count.to_dict() == rows[["x", "y"]].count().to_dict()
    assert sketch.quantile(0.3)["y"] == np.quantile(rows.y, 0.3, method="inverted_cdf")
    index = ds.RowFeatureIndex.load("out/current/index")
    assert index.n_rows == len(rows)
    assert sorted(names(index.runs.label)) == sorted(names(Path("events").iterdir()))
    edges = ds.QuantileBinner.load("out/current/binner").bin_edges_["x"]
    assert codes().index.tolist() == rows.index.tolist()
    assert codes().x.tolist() == np.searchsorted(edges[1:-1], rows.x).tolist()


@pytest.fixture
def first_run():
    write_day(1), write_day(2), write_job()
    return run()


@pytest.mark.slow
def test_a_run_opens_only_the_new_files(first_run):
    old = Path("events/day-1.parquet")
    content, status = old.read_bytes(), old.stat()
    old.write_bytes(bytes(len(content)))
    os.utime(old, ns=(status.st_atime_ns, status.st_mtime_ns))
    write_day(3)
    record = run()
    old.write_bytes(content)
    assert names(record["inputs"]["new"]) == ["day-3"]
    assert (record["rows"], record["new_rows"]) == (900, 300)
    assert_output_matches_the_files()


def test_with_nothing_new_nothing_happens(first_run, monkeypatch):
    monkeypatch.setattr("dask_strata.pipelines.clusters.connecting.LocalCluster", None)
    before = contents("out")
    assert run("--profile", "cpu")["status"] == "unchanged"
    assert contents("out") == before


@pytest.mark.slow
def test_any_history_of_files_leaves_the_counts_of_those_that_are_there(first_run):
    random = np.random.default_rng(0)
    for step in range(3, 11):
        present = sorted(Path("events").iterdir())
        chosen = present[random.integers(len(present))]
        if step % 3 == 0:
            chosen.unlink()
        elif step % 3 == 1:
            day(100 + step, rows=step).to_parquet(chosen)
        if step % 4 != 2 or step % 3 == 2:
            write_day(step)
        assert run()["status"] == "published"
        assert_output_matches_the_files()
    assert len(os.listdir("out/versions")) == 2
    assert len(os.listdir("out/runs")) == 9


@pytest.mark.slow
def test_a_change_costs_only_its_own_batch(first_run):
    write_day(3), write_day(4), run()
    write_day(3, day(30))
    inputs = run()["inputs"]
    assert (names(inputs["changed"]), names(inputs["read_again"])) == (["day-3"], [])
    Path("events/day-3.parquet").unlink()
    inputs = run()["inputs"]
    assert (names(inputs["deleted"]), inputs["read_again"]) == (["day-3"], [])
    assert_output_matches_the_files()


def test_bins_stay_frozen_until_a_refit(first_run):
    bins, before = contents("out/current/binner"), codes()
    write_day(3, day(3, shift=50))
    assert run()["bins"]["fitted"] is False
    assert contents("out/current/binner") == bins
    assert codes().loc[before.index].equals(before)
    assert set(codes().x[600:]) == {7}
    write_job("{bin: {n_bins: 6}}")
    assert "--refit" in mistake("run", "job.yaml")
    assert run("--refit")["bins"]["fitted"] is True
    assert set(codes().x[600:]) == {4, 5}
    assert_output_matches_the_files()


@pytest.mark.slow
def test_codes_from_before_a_refit_never_come_back(first_run):
    for number in range(3, 9):
        write_day(number, day(number, shift=number))
        run(*["--refit"] * (number == 5))
        assert_output_matches_the_files()


@pytest.mark.slow
def test_codes_are_checked_against_every_earlier_type():
    write_job()
    for number, note in enumerate([None, "text", None, None]):
        write_day(number, day(number).assign(id=note)), run()
    write_day(9)
    assert "'id'" in mistake("run", "job.yaml")


def test_bins_outlast_a_time_without_their_stage(first_run):
    bins = contents("out/current/binner")
    write_job("[sketch]"), write_day(3, day(3, shift=1)), run()
    assert not Path("out/current/codes").exists()
    write_job(), run()
    assert contents("out/current/binner") == bins
    assert_output_matches_the_files()


def test_other_sketch_settings_read_everything_again(first_run):
    write_job("{sketch: {eps: 1e-4}, bin: {n_bins: 8}}")
    assert names(run()["inputs"]["read_again"]) == ["day-1", "day-2"]
    assert ds.Sketch.load("out/current/sketch").eps == 1e-4
    assert_output_matches_the_files()


def test_drift_is_the_ks_distance_within_its_error():
    old, new = day(1, rows=30_000), day(2, rows=20_000, shift=0.3)
    write_day(1, old), write_job("{sketch: {eps: 0.01}}")
    assert run()["drift"] is None
    write_day(2, new)
    found = run()["drift"]["columns"]
    assert list(found) == ["x", "y"]
    assert 0 < found["x"]["error"] <= 0.02
    for name, column in found.items():
        true = ks_2samp(old[name], new[name], method="asymp").statistic
        assert abs(column["distance"] - true) <= column["error"] + 1e-12


def test_too_much_drift_publishes_nothing_until_it_is_accepted(first_run):
    write_job("{drift: {max_distance: 0.3}, bin: {n_bins: 8}}")
    before = contents("out/current")
    write_day(3, day(3, shift=2))
    for _ in range(2):
        record = run(code=3)
        assert (record["status"], record["drift"]["exceeded"]) == ("drifted", ["x"])
    assert contents("out/current") == before
    assert len(os.listdir("out/versions")) == 1
    assert json.loads(Path("out/runs", record["run"], "record.json").read_text()) == record
    assert run("--accept-drift")["status"] == "published"
    assert_output_matches_the_files()


def test_a_file_that_is_overwritten_each_night_drifts_from_its_last_content():
    write_day(1), write_job("{drift: {max_distance: 0.5}}"), run()
    write_day(1, day(2, rows=200, shift=9))
    assert run(code=3)["drift"]["columns"]["x"]["distance"] == 1


def test_columns_may_come_and_go(first_run):
    write_day(3, day(3).drop(columns=["y", "kind"]).assign(z=1.5, note="hello"))
    record = run()
    assert record["drift"]["new_columns"] == ["z", "note"]
    assert record["drift"]["vanished_columns"] == ["y", "kind"]
    assert record["bins"]["unbinned"] == ["z"]
    assert ds.Sketch.load("out/current/sketch").missing.to_dict() == {"x": 0, "y": 300, "z": 600}
    assert set(codes().y[600:]) == {8}


def test_a_column_that_turns_to_text_is_refused(first_run):
    before = contents("out/current")
    write_day(3, day(3).assign(x="high"))
    assert "'x'" in mistake("run", "job.yaml")
    assert contents("out/current") == before
    record = json.loads((max(Path("out/runs").iterdir()) / "record.json").read_text())
    assert record["status"] == "failed"
    assert "'x'" in record["error"]


def test_a_column_that_becomes_a_key_is_never_published_as_codes():
    write_day(1), Path("job.yaml").write_text("sources: events\noutput: out\nstages: [bin]"), run()
    write_job("[bin]")
    assert "'id'" in mistake("run", "job.yaml")
    run("--refit")
    assert_output_matches_the_files()
    write_job("[bin]", more="columns: x")
    assert "'y'" in mistake("run", "job.yaml")


def test_a_column_that_is_blank_on_some_nights():
    Path("events").mkdir(), write_job()
    for number, (note, late) in enumerate([("", ""), ("hello", 1.5), ("", "")]):
        day(number).assign(note=note, late=late).to_csv(f"events/{number}.csv", index=False)
        record = run()
    assert record["bins"]["unbinned"] == ["late"]
    assert record["drift"]["vanished_columns"] == ["note", "late"]
    assert list(ds.Sketch.load("out/current/sketch").columns) == ["x", "y", "late"]
    found = ds.open_dataset("out/current/codes").to_dask_dataframe().compute().dropna()
    assert found[["note", "late"]].to_numpy().tolist() == [["hello", 1.5]] * 300


def test_a_key_that_changes_its_type_is_refused(first_run):
    write_day(3, day(3).assign(id="a"))
    assert "'id'" in mistake("run", "job.yaml")
    assert len(codes()) == 600


def test_a_half_written_file_fails_the_run_with_a_record(first_run):
    path = write_day(3)
    path.write_bytes(path.read_bytes()[:500])
    assert "day-3" in mistake("run", "job.yaml")
    record = json.loads((max(Path("out/runs").iterdir()) / "record.json").read_text())
    assert (record["status"], "day-3" in record["error"]) == ("failed", True)


def test_a_lost_link_does_not_cost_the_frozen_bins(first_run):
    Path("out/current").unlink()
    assert f"ln -s versions/{first_run['run']} current" in mistake("run", "job.yaml")
    assert os.listdir("out/versions") == [first_run["run"]]


def test_what_is_only_named_like_a_version_or_the_lock_is_never_removed():
    mine = {f"versions/{year}0101T000000.000000Z/notes": b"mine" for year in (2001, 2999)}
    mine[".lock"] = b"mine"
    for name, content in mine.items():
        Path("out", name).parent.mkdir(parents=True, exist_ok=True)
        Path("out", name).write_bytes(content)
    mistake("run", write_job())
    for number in (1, 2, 3):
        write_day(number), run()
    assert mine.items() <= contents("out").items()
    assert len(os.listdir("out/versions")) == 4


def test_a_file_of_no_rows_is_remembered(first_run):
    write_day(3, day(3)[:0])
    record = run()
    assert (record["new_rows"], record["drift"]["vanished_columns"]) == (0, [])
    assert run()["status"] == "unchanged"


def test_csv_in_hive_folders_with_weights():
    Path("job.yaml").write_text(
        "sources: [events, events]\noutput: out\nweights: no\n"
        "reader: {sep: ;, storage_options: {password: secret}}\n"
    )
    for year, text in ((2023, "v;no\n10;1\n20;1\n"), (2024, "v;no\n30,5;1\n40;7\n")):
        Path(f"events/year={year}").mkdir(parents=True)
        Path(f"events/year={year}/a.csv").write_text(text)
        run()
    quantiles = ds.Sketch.load("out/current/sketch").quantile([0.15, 0.25, 0.5])
    assert quantiles.to_dict("list") == {"v": [20, 30.5, 40], "year": [2023, 2024, 2024]}
    assert not any(b"secret" in content for content in contents("out").values())


def test_gene_panels_that_differ_between_nights():
    anndata = pytest.importorskip("anndata")
    Path("job.yaml").write_text("sources: '*.h5ad'\noutput: out\nstages: [bin]")
    for name, genes in (("a", ["g", "h"]), ("b", ["k", "h"])):
        matrix = scipy.sparse.csr_matrix(np.array([[0, 5], [2, 0]], np.float32))
        anndata.AnnData(matrix, var=pd.DataFrame(index=genes)).write_h5ad(f"{name}.h5ad")
        record = run()
    assert (record["drift"]["new_columns"], record["drift"]["vanished_columns"]) == (["k"], ["g"])
    assert anndata.read_h5ad("out/current/codes/000002-000000.h5ad").to_df().h.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("output: out", "sources is required"),
        ("sources: nowhere\noutput: out", "nowhere"),
        ("sources: events\noutput: events/out", "its own results"),
        ("sources: '**/*.parquet'\noutput: .", "output folder"),
        ("sources: s3://bucket/in\noutput: s3://bucket/in/out", "its own results"),
        ("sources: events\noutput: out\nlabel: knd", "no column 'knd'"),
        ("sources: events\noutput: out\nstages: [train]", "needs a label"),
        ("sources: events\noutput: out\nstages: [bins]", "Did you mean 'bin'"),
        ("sources: events\noutput: out\nstages: {bin: {n_bins: 99999999}}", "n_bins"),
        ("sources: events\noutput: out\nstages: {sketch: {eps: 1e-9}}", "eps"),
        ("sources: events\noutput: out\nstages: {drift: {max_distance: 20}}", "max_distance"),
        ("sources: events\noutput: out\nreader: {colour: red}", "colour"),
    ],
)
def test_a_bad_job_writes_nothing(text, message):
    write_day(1)
    Path("job.yaml").write_text(text)
    assert message in mistake("run", "job.yaml")
    assert sorted(os.listdir()) == ["events", "job.yaml"]
    assert os.listdir("events") == ["day-1.parquet"]


@pytest.mark.parametrize("path", sorted(ROOT.glob("pipelines/*.yaml")), ids=lambda path: path.name)
def test_the_example_jobs_run(path):
    places = day(1).rename(columns={"x": "latitude", "y": "longitude", "kind": "region"})
    for part in ("train", "test"):
        write_day(1, places.rename(columns={"id": "population"}), f"strata-demo/places/{part}")
    Path("pipelines").mkdir()
    copy = Path("pipelines", path.name)
    copy.write_text(path.read_text().replace("time_limit: 30", "max_epochs: 1"))
    assert "Published" in strata("run", copy).stdout
    assert {"codes", "predictions"} & set(os.listdir(f"{read_job(copy).output}/current"))
