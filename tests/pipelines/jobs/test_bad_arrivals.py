"""What the listing of the sources meets must not block a job, nor change what it has published."""

import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
from commands import day
from partitioned import assert_published, deliver, job, read, table

import dask_strata as ds
from dask_strata.pipelines.jobs import binning

pytestmark = pytest.mark.slow

JOB = job(last="9D", drift={"action": "quarantine"})
BAD = Path("events/day=2025-01-03")


def held(record):
    return {os.path.relpath(own["name"]): own["breaches"][0]["check"] for own in record["held"]}


@pytest.fixture
def denied(monkeypatch):
    """The folders that may not be read. Their modes would not stop root."""
    folders, scandir = set(), os.scandir

    def is_denied(path):
        return not isinstance(path, int) and Path(os.path.relpath(path)) in folders

    def guarded(path):
        if is_denied(path):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)
    return folders


@pytest.mark.parametrize("sources", ["events", "events/*/*"])
def test_links_folders_and_other_formats_are_held_until_they_are_mended(sources, denied):
    own, good = JOB | {"sources": sources}, [deliver(0)]
    ds.run_job(own)
    good.append(deliver(1))
    BAD.mkdir(), (link := BAD / "a.parquet").symlink_to("../../elsewhere.parquet")
    (loop := BAD / "loop").symlink_to("loop")
    # They outnumber the Parquet files.
    strays = [BAD / f"{number}.csv" for number in range(4)]
    [day(2, 40).to_csv(path, index=False) for path in strays]
    denied.add((hidden := deliver(3)).parent)
    expected = dict.fromkeys(map(str, [link, loop, *strays, hidden.parent]), "unreadable")
    assert held(ds.run_job(own)) == held(ds.run_job(own, accept=True)) == expected
    assert_published("out", read(*good))
    with pytest.raises(ds.StrataError, match="several formats"):
        ds.run_job(own | {"stages": JOB["stages"] | {"drift": {}}})

    day(2, 40).to_parquet("elsewhere.parquet"), denied.clear()
    [path.unlink() for path in (loop, *strays)]
    assert ds.run_job(own)["status"] == "published"
    assert_published("out", read(*good, link, hidden))

    denied.add(good[0].parent)
    for call in (lambda: ds.run_job(own), lambda: ds.open_dataset(sources)):
        with pytest.raises(OSError, match=r"Cannot open .*2025-01-01"):
            call()


@pytest.mark.parametrize("suffix", ["jsonl", "json", "txt"])
def test_a_stray_file_does_not_replace_files_whose_names_say_less(suffix):
    def write(number):
        frame, path = day(number, 40), f"events/{number}.{suffix}"
        lines = frame.to_json(orient="records", lines=True)
        Path(path).write_text(frame.to_csv(index=False) if suffix == "txt" else lines)

    own = {"sources": "events", "output": "out", "stages": {"drift": {"action": "quarantine"}}}
    os.mkdir("events"), write(0), ds.run_job(own), write(1)
    day(2, 7).to_csv("events/2.csv", index=False)
    record = ds.run_job(own)
    assert (held(record), record["rows"]) == ({"events/2.csv": "unreadable"}, 80)


def test_in_a_first_run_on_a_store_the_format_of_most_files_wins(server, url):
    source = url.replace("/out", "/events")
    for name in ("a.csv", "b.csv", "c.parquet"):
        frame = day(0, 40)
        data = frame.to_csv(index=False).encode() if "csv" in name else frame.to_parquet()
        server.fs.pipe_file(f"{source}/{name}", data)
    stages = {"drift": {"action": "quarantine"}}
    record = ds.run_job({"sources": source, "output": "out", "stages": stages})
    assert ([own["name"] for own in record["held"]], record["rows"]) == (
        [f"{source}/c.parquet"],
        80,
    )


def test_a_folder_of_text_leaves_a_key_of_numbers_as_it_is():
    own = JOB | {"window": None}
    deliver(0, date="7"), ds.run_job(own)
    bad = [deliver(1, date="tmp"), deliver(2, date="07")]
    deliver(3, date="8")
    record = ds.run_job(own)
    assert (held(record), record["inputs"]["changed"]) == (
        dict.fromkeys(map(str, bad), "types"),
        [],
    )
    assert set(table("out/current/codes").day) == {7, 8}
    ds.run_job(own | {"stages": JOB["stages"] | {"drift": {"action": "warn"}}})
    assert ds.run_job(own)["held"] == []
    assert set(table("out/current/codes").day) == {"7", "07", "8", "tmp"}


def test_what_goes_during_the_listing_is_not_there(monkeypatch):
    kept, draft, folder, walk = deliver(0), deliver(0, "b"), deliver(1).parent, os.walk

    def racing(*arguments, **options):
        for step in walk(*arguments, **options):
            shutil.rmtree(folder, ignore_errors=True) if step[1] else draft.unlink()
            yield step

    monkeypatch.setattr(os, "walk", racing)
    assert table("events").id.tolist() == pd.read_parquet(kept).id.tolist()


def test_a_broken_link_spoils_the_store_that_it_is_in():
    os.makedirs("in/a.zarr"), Path("in/a.zarr/.zgroup").write_text("{}")
    os.symlink("gone", "in/a.zarr/0")
    with pytest.raises(FileNotFoundError, match=r"Cannot open .*a\.zarr/0"):
        ds.open_dataset("in")


def test_text_that_is_replaced_on_a_store_during_a_run_waits_for_the_next(server, url, monkeypatch):
    def put(name, number):
        server.fs.pipe_file(f"{source}/{name}", day(number, 40).to_csv(index=False).encode())

    source, write_codes = url.replace("/out", "/events"), binning.write_codes
    own = {"sources": source, "output": "out", "keep": ["id"], "stages": JOB["stages"]}
    put("a.csv", 0), put("b.csv", 1)
    monkeypatch.setattr(
        binning, "write_codes", lambda *given: put("b.csv", 2) or write_codes(*given)
    )
    assert [entry["name"] for entry in ds.run_job(own)["held"]] == [f"{source}/b.csv"]
    assert table("out/current/codes").id.tolist() == day(0, 40).id.tolist()
    monkeypatch.setattr(binning, "write_codes", write_codes)
    assert ds.run_job(own)["held"] == []
    assert table("out/current/codes").id.tolist() == [*day(0, 40).id, *day(2, 40).id]


def write_text(name, number, format):
    frame, path = day(number, 40), Path("events", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = frame.to_json(orient="records", lines=True)
    path.write_text(frame.to_csv(index=False) if format == "csv" else lines)
    return path


@pytest.mark.filterwarnings("ignore:Left out of")
@pytest.mark.parametrize(
    ("old", "new", "reader", "rows", "is_held"),
    [
        (("json", "jsonl"), ("txt", "csv"), {}, 120, False),
        (("json", "jsonl"), ("jsonl", "jsonl"), {}, 160, False),
        (("txt", "csv"), ("jsonl", "jsonl"), {}, 120, True),
        (("txt", "csv"), ("csv", "csv"), {"format": "csv"}, 160, False),
        (("txt", "jsonl"), ("jsonl", "jsonl"), {"format": "jsonl"}, 160, False),
    ],
)
def test_a_file_of_another_suffix_ousts_no_published_file(old, new, reader, rows, is_held):
    def write(number, kind):
        return write_text(f"{number}.{kind[0]}", number, kind[1])

    own = {"sources": "events", "output": "out", "reader": reader}
    own["stages"] = {"drift": {"action": "quarantine"}}
    write(0, old), write(1, old), ds.run_job(own)
    stray, _ = write(2, new), write(3, old)
    record = ds.run_job(own)
    assert (record["rows"], record["inputs"]["deleted"]) == (rows, [])
    assert list(held(record)) == [str(stray)] * is_held


@pytest.mark.filterwarnings("ignore:Left out of")
def test_a_format_that_is_set_later_leaves_published_files_out():
    own = {"sources": "events", "output": "out"}
    write_text("0.txt", 0, "csv"), ds.run_job(own), write_text("1.jsonl", 1, "jsonl")
    record = ds.run_job(own | {"reader": {"format": "jsonl"}})
    assert (record["rows"], record["inputs"]["deleted"]) == (40, [os.path.abspath("events/0.txt")])


def test_broken_links_have_no_say_in_the_format():
    own = {"sources": "events", "output": "out", "stages": {"drift": {"action": "quarantine"}}}
    write_text("0.csv", 0, "csv").rename("far.csv"), os.symlink("../far.csv", "events/0.csv")
    Path("events/README.md").touch(), ds.run_job(own)
    os.unlink("far.csv"), write_text("1.csv", 1, "csv")
    assert held(ds.run_job(own)) == {"events/0.csv": "unreadable"}


@pytest.mark.parametrize(
    "page",
    [
        "<html>\r\n<body>502</body>\r\n</html>\r\n",
        "\n<!DOCTYPE html><title>502</title>",
        '<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>',
    ],
)
def test_an_error_page_is_unreadable_though_files_may_share_no_column(page):
    own = {"sources": "events", "output": "out"}
    write_text("a.csv", 0, "csv"), Path("events/b.csv").write_text("<DATE>,<OPEN>\n1,2\n")
    Path("events/c.csv").write_text(page)
    with pytest.raises(ds.StrataError, match=r"c\.csv is HTML or XML"):
        ds.run_job(own)
    record = ds.run_job(own | {"stages": {"drift": {"action": "quarantine"}}})
    assert (held(record), record["rows"]) == ({"events/c.csv": "unreadable"}, 41)
    assert list(ds.open_dataset("events/c.csv", header=False).columns) == ["column0"]
