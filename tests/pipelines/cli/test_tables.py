"""`--by` and `--output` of `quantile` and `describe`."""

import csv
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commands import mistake, strata, strata_json, write_day

from dask_strata.pipelines.clusters.session import Session

COMMANDS = pytest.mark.parametrize("command", ["quantile", "describe"])


@pytest.fixture
def trips():
    frame = pd.DataFrame(
        {
            "line": ["a", "b", None] * 16,
            "time": pd.date_range("2013-01-01", periods=48, freq="h"),
            "delay": np.arange(48.0) - 30,
            "year": 2013,
        }
    )
    write_day(1, frame[:20]), write_day(2, frame[20:])
    return frame


def test_groups_equal_pandas(trips):
    by = ["line", pd.Grouper(key="time", freq="D")]
    expected = trips.groupby(by, dropna=False)[["delay", "year"]].quantile([0, 0.3])
    flags = ["events", "--by", "line", "--by", "time:1D", "-q", "0,0.3"]
    groups = strata_json("quantile", *flags, "--method", "linear")["groups"]
    assert groups[-1]["key"] == {"line": None, "time": "2013-01-02T00:00:00"}
    assert [v for g in groups for v in g["quantiles"]["delay"]] == pytest.approx(
        expected.delay.tolist()
    )
    for name, read in (("t.parquet", pd.read_parquet), ("t.csv", pd.read_csv)):
        assert strata_json("quantile", *flags, "--method", "linear", "-o", name)["rows"] == 12
        assert list(read(name)) == ["line", "time", "q", "delay", "year"]
        assert np.allclose(read(name).delay, expected.delay)
    first = strata_json("describe", *flags)["groups"][0]["columns"]["delay"]
    assert (first["count"], first["quantiles"], first["rank_error"]) == (8, [-30, -24], 0)
    strata("describe", "events", "--by", "line,time:1D", "-o", "d.parquet")
    found = pd.read_parquet("d.parquet").query("column == 'delay'")
    assert list(found["100%"]) == list(trips.groupby(by, dropna=False).delay.max())


@COMMANDS
def test_the_terminal_stays_text_and_bounded(command):
    write_day(1, pd.DataFrame({"k\x1b": [f"\x1b[2J\n{n:03}" for n in range(500)], "year": 2013}))
    lines = strata(command, "events", "--by", "k\x1b").stdout.splitlines()
    assert "\x1b" not in "".join(lines)
    assert lines[-1].startswith("and 300 more lines")
    assert {"\\x1b[2J\\n199", "2013"} <= set(lines[-2].split())
    assert " 2013" in strata(command, "events").stdout


@COMMANDS
def test_no_rows_and_no_columns_are_no_failure(command, trips):
    for number, flags in enumerate((["--filter", "delay > 99"], ["-c", "line"])):
        strata(command, "events", "--by", "line", *flags)
        strata_json(command, "events", "--by", "line", *flags)
        strata(command, "events", "--by", "line", *flags, "-o", f"{number}.parquet")
    assert pd.read_parquet("0.parquet").empty


@COMMANDS
def test_formulas_stay_text_and_numbers_numbers(command):
    keys = ["=1+1", "+x", "-2+3", "@a", " =b", "\tc"]
    write_day(1, pd.DataFrame({"=k": [*keys, "a\r=d"], "n": -1, "-v": -2.5, "q": -(2**60) - 1}))
    strata(command, "events", "--by", "=k", "--by", "n", "-o", "t.csv")
    with open("t.csv", newline="") as file:
        cells = {cell for row in csv.reader(file) for cell in row}
    assert {f"'{text}" for text in [*keys, "=k", "-v"]} | {"a\r=d"} <= cells
    numbers = {"-1", "-2.5", str(-(2**60) - 1), *[str(-(2.0**60))] * (command == "describe")}
    assert {cell for cell in cells if cell.startswith(tuple("=+-@"))} == numbers


def test_a_description_of_mixed_types_loses_no_digit(trips):
    write_day(3, trips.assign(big=2**53 + 1))
    strata("describe", "events", "-o", "mixed.parquet")
    found = pd.read_parquet("mixed.parquet").set_index("column")
    assert list(found["0%"][["big", "time"]]) == [str(2**53 + 1), "2013-01-01 00:00:00"]
    assert found.missing["line"] == 32
    strata("describe", "events", "-c", "line,delay,year", "-o", "numbers.parquet")
    assert list(pd.read_parquet("numbers.parquet")["0%"][1:]) == [-30, 2013]


@COMMANDS
def test_mistakes_are_found_before_the_work(command, trips, monkeypatch):
    Path("mine.csv").write_text("mine")
    Path("link").symlink_to("events")
    with monkeypatch.context() as patch:
        patch.delattr(Session, "working")
        assert "exists" in mistake(command, "events", "-o", "mine.csv")
        assert ".csv or .parquet" in mistake(command, "events", "-o", "t.xlsx")
        assert "Cannot write" in mistake(command, "events", "-o", "mine.csv/t.csv")
        for source in ("events", "link", "events/*.parquet", "ev*", "**/*.parquet"):
            for output in ("events/t.parquet", "link/t.parquet"):
                assert "would be read" in mistake(command, source, "-o", output)
        assert "not a frequency" in mistake(command, "events", "--by", "time:daily")
        assert "'lane'" in mistake(command, "events", "--by", "lane")
    assert Path("mine.csv").read_text() == "mine"
    strata(command, "events/day-*.parquet", "-o", "events/t.parquet")
    strata(command, "events/day-1.parquet", "-o", "events/new/t.csv")
    assert sorted(os.listdir("events")) == ["day-1.parquet", "day-2.parquet", "new", "t.parquet"]
