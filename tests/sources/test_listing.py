"""Which files hold the rows: none is read twice, and none is left out in silence."""

import json
import os
from pathlib import Path
from urllib.parse import quote

import fsspec
import numpy as np
import pandas as pd
import pytest

import dask_strata as ds

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, *values):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    frame = pd.DataFrame({"v": values})
    (frame.to_csv if path.endswith(".csv") else frame.to_parquet)(path, index=False)


def column(data, name="v", **options):
    return ds.open_dataset(data, **options).to_dask_dataframe().compute()[name].tolist()


def log_batch(name, *paths):
    """As Spark's FileStreamSinkLog writes it, before the folder was moved."""
    entries = [{"path": quote(f"/old place/sink/{path}"), "action": "add"} for path in paths]
    Path("lake/sink/_spark_metadata").mkdir(parents=True, exist_ok=True)
    Path("lake/sink/_spark_metadata", name).write_text("\n".join(["v1", *map(json.dumps, entries)]))


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_streaming_sink_has_only_its_committed_files(tmp_path, suffix):
    first, second, orphan = (f"k=a b/part-{number}.{suffix}" for number in range(3))
    for name, values in {first: (1, 2, 3), second: (90, 91), orphan: (90, 91)}.items():
        write(f"lake/sink/{name}", *values)
    log_batch("8", orphan), log_batch("9.compact", first), log_batch("10", second)
    log_batch(".11.tmp", orphan)
    fsspec.filesystem("memory").put("lake", f"/{tmp_path.name}", recursive=True)
    ways = ["lake", "lake/sink", "lake/sink/k=a b", f"lake/**/*.{suffix}"]
    for way in [*ways, f"memory://{tmp_path.name}", f"memory://{tmp_path.name}/*/k=*"]:
        assert column(way) == [1, 2, 3, 90, 91], way
    assert len(column("lake", format=suffix)) == (7 if suffix == "parquet" else 5)
    with pytest.raises(ds.StrataError, match="sink' leaves out"):
        column(f"lake/sink/{orphan}")
    log_batch("12")
    with pytest.raises(ds.StrataError, match=r"Spark table .*sink: a batch is missing"):
        column("lake")


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["007", "7"], ["007", "7"]),
        (["07", "7"], ["07", "7"]),
        (["08123", "10115"], ["08123", "10115"]),
        (["-0", "0"], ["-0", "0"]),
        (["00", "07", "12"], [0, 7, 12]),
        (["-3", "0", "2024"], [-3, 0, 2024]),
    ],
)
def test_hive_values_are_numbers_only_if_that_loses_nothing(texts, expected):
    for text in texts:
        write(f"in/k={text}/a.parquet", 1)
    assert column([f"in/k={text}" for text in texts], "k") == expected


def test_a_file_that_is_reached_twice_is_read_once():
    write("in/a.parquet", 1), write("in/day=3/b.parquet", 2)
    os.symlink("day=3", "in/current"), os.symlink("a.parquet", "in/latest.parquet")
    os.symlink("in", "link")
    for way in ("in", "in/*", ["in", "in/a.parquet"], ["in/**/*.parquet", "link", "./in/"]):
        assert column(way) == [1, 2], way
        assert column(way, "day") == [pd.NA, 3], way


def test_partitions_that_link_to_one_copy_each_have_its_rows():
    write("cache/0f3a", 1)
    for day in (1, 2):
        os.makedirs(f"in/day={day}"), os.symlink("../../cache/0f3a", f"in/day={day}/a.parquet")
    assert column(["in", "in"], "day") == [1, 2]


def test_parquet_files_without_a_suffix_are_data():
    write("in/000000_0", 1), write("in/licenses.c000", 2), write("in/late.parquet", 3)
    assert column("in") == column("in", format="parquet") == [1, 3, 2]
    Path("in/Makefile").write_text("all:")
    with pytest.warns(UserWarning, match="Makefile"):
        assert column("in") == [1, 3, 2]
    write("mixed/000000_0", 1), write("mixed/a.csv", 2)
    with pytest.raises(ds.StrataError, match="several formats"):
        column("mixed")


def test_json_that_may_be_rows_is_named():
    write("in/a.parquet", 1), Path("in/schema.json").write_text("{}")
    assert column("in") == [1]
    Path("in/b.json").write_text('{"v": 2}\n{"v": 3}\n')
    with pytest.warns(UserWarning, match=r"Left out .*b\.json"):
        column("in")


def test_a_zarr_store_among_tables_is_another_format():
    write("in/a.parquet", 1), os.mkdir("in/b.zarr"), Path("in/b.zarr/.zgroup").write_text("{}")
    with pytest.raises(ds.StrataError, match=r"several formats.*b\.zarr"):
        column("in")
    assert column("in", format="parquet") == [1]


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text('{"kind": "sk')])
def test_a_saved_thing_with_a_damaged_manifest_is_no_data(damage):
    ds.sketch(pd.DataFrame({"v": [1.0, 2.0]})).compute().save("in/sketch")
    damage(Path("in/sketch/manifest.json"))
    with pytest.raises(ds.StrataError, match="is damaged or missing"):
        ds.open_dataset("in/sketch")
    write("in/a-0123456789abcdef.parquet", 1)
    np.save("in/a-0123456789abcdef.npy", np.arange(3))
    with pytest.warns(UserWarning, match="a-0123456789abcdef.npy"):
        assert column("in") == [1]


def test_a_saved_thing_is_no_data():
    frame = pd.DataFrame({"k": ["a", "b"], "v": [1.0, 2.0]})
    ds.sketch(frame, by="k").compute().save("saved/groups")
    ds.QuantileBinner().fit(frame).save("saved/binner")
    ds.open_dataset(frame).index.save("index")
    parts = list(Path("saved/groups").glob("*.parquet"))
    kinds = {"saved/groups": "sketch", "saved/*/*.parquet": "sketch", "saved/binner": "binner"}
    for way, kind in [*kinds.items(), (parts, "sketch"), ("index", "index"), ("saved", "")]:
        with pytest.raises(ds.StrataError, match=f"is a saved .*{kind}.*, not data"):
            ds.open_dataset(way)
    write("saved/a.parquet", 1)
    assert column("saved") == [1]


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_databricks_folder_has_only_its_committed_files(tmp_path, suffix):
    names = [f"part-0000{i}-tid-{tid}-a1b2-c000.{suffix}" for i, tid in enumerate([1, 2, 3, 3, 4])]
    unmarked, replaced, kept, retried, unfinished = names
    for value, name in enumerate([*names, f"older.{suffix}"]):
        write(f"lake/k=a/{name}", value)
    commits = {2: ([replaced], [f"older.{suffix}"]), 3: ([kept], [replaced])}
    for tid, (added, removed) in commits.items():
        text = json.dumps({"added": added, "removed": removed})
        Path(f"lake/k=a/_committed_{tid}").write_text(text)
    Path("lake/k=a/_started_3").touch(), Path("lake/k=a/_started_4").touch()
    fsspec.filesystem("memory").put("lake", f"/{tmp_path.name}", recursive=True)
    for way in ["lake", f"lake/*/*.{suffix}", f"memory://{tmp_path.name}"]:
        assert column(way) == [0, 2], way
    assert column(f"lake/k=a/{unmarked}") == [0]
    for name in (retried, unfinished):
        with pytest.raises(ds.StrataError, match="leaves out"):
            column(f"lake/k=a/{name}")


@pytest.mark.parametrize(
    ("kind", "path"),
    [
        ("Paimon", "bucket-0/data-ca1c3c38-dc8d-4533-949b-82e195b41bd4-0.parquet"),
        ("Hive ACID", "delta_0000002_0000002_0000/000000_0"),
        ("Hive ACID", "base_0000003_v0000019/bucket_00000"),
    ],
)
def test_tables_whose_logs_are_not_read_are_refused(kind, path):
    write(f"lake/k=a/{path}", 1)
    for way in ("lake", f"lake/k=a/{path}"):
        with pytest.raises(ds.StrataError, match=f"{kind} table"):
            column(way)
    assert column("lake", format="parquet") == [1]


def test_mistyped_storage_options_are_not_quoted():
    with pytest.raises(ds.StrataError, match="must be a mapping") as caught:
        column("in", storage_options='{"secret": "hunter2",}')
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("way", ["in/*/*.parquet", "in/**/*.parquet", "in/day=?/a.parquet"])
def test_a_glob_follows_links_to_folders_and_not_round_their_loops(way):
    for number, folder in enumerate(["in/day=1", "far", "in/day=3"], 1):
        os.makedirs(folder), pd.DataFrame({"x": [number]}).to_parquet(f"{folder}/a.parquet")
    os.symlink("../far", "in/day=2"), os.symlink("day=2", "in/current")
    os.symlink("..", "in/day=1/up"), os.symlink("..", "in/day=3/up"), os.symlink("no", "in/a.log")
    rows = ds.open_dataset(way).to_dask_dataframe().compute()
    assert rows.x.tolist() == rows.day.tolist() == [1, 2, 3]
    os.rename("far", "gone"), os.unlink("in/current")
    with pytest.raises(FileNotFoundError, match=r"Cannot open .*day=2"):
        ds.open_dataset(way)
    with pytest.raises(ds.StrataError, match="must stand alone"):
        ds.open_dataset("in/**.parquet")


@pytest.mark.parametrize("way", ["in", "in/*/*.parquet", "in/**/*.parquet"])
def test_a_linked_folder_that_is_gone_is_not_passed_over(way):
    write("in/2024/a.parquet", 1), os.symlink("../unmounted", "in/2023")
    with pytest.raises(FileNotFoundError, match=r"Cannot open .*2023"):
        ds.open_dataset(way)
