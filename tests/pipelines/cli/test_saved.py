from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commands import mistake, strata, strata_json

import dask_strata as ds

BY = ["endpoint", pd.Grouper(key="time", freq="h")]


@pytest.fixture
def logs():
    rng, n = np.random.default_rng(0), 3000
    time = pd.Timestamp("2026-03-01") + pd.to_timedelta(rng.integers(3 * 86_400, size=n), "s")
    frame = pd.DataFrame({"time": time, "endpoint": rng.choice(["a", "b"], n)})
    frame = frame.assign(ms=rng.lognormal(size=n), size=rng.integers(100, size=n))
    frame.to_parquet("logs.parquet")
    ds.sketch(frame, by=BY).compute().save("hourly")
    return frame


@pytest.mark.usefixtures("logs")
@pytest.mark.parametrize(
    "flags",
    [
        ["--by", "endpoint,time:1D", "--method", "linear"],
        ["--by", "time:1D", "--filter", "endpoint == b"],
        ["--filter", "time >= 2026-03-03", "--filter", "endpoint in a, c"],
    ],
)
def test_an_exact_sketch_answers_as_its_files_do(flags):
    flags = [*flags, "-q", "0.5,0.99", "-c", "size,ms"]
    for source in ("hourly", "logs.parquet"):
        strata("quantile", source, *flags, "-o", f"{source}.csv")
    assert Path("hourly.csv").read_text() == Path("logs.parquet.csv").read_text()
    found, wanted = (strata_json("quantile", own, *flags) for own in ("hourly", "logs.parquet"))
    for group in found.get("groups", [found]):
        assert group.pop("rank_errors") == {"size": [0, 0], "ms": [0, 0]}
    assert found == wanted


def test_describe_has_pandas_moments(logs):
    for source in ("hourly", "logs.parquet"):
        whole = strata_json("describe", source, "-c", "ms")
        strata("describe", source, "-c", "ms", "--by", "endpoint", "-o", f"{source}.csv")
        table = pd.read_csv(f"{source}.csv", index_col="endpoint")
        assert whole["rows"] == len(logs)
        for name in ("count", "sum", "mean", "std"):
            assert whole["columns"]["ms"][name] == pytest.approx(logs.ms.agg(name))
            np.testing.assert_allclose(table[name], logs.groupby("endpoint").ms.agg(name))


@pytest.mark.parametrize("by", [[], ["--by", "endpoint"], ["--by", "time,endpoint"]])
def test_a_window_ends_with_each_bucket(logs, by):
    flags = "hourly", *by, "--rolling", "6h", "-c", "ms", "-q", 1
    quantiles, described = (strata_json(own, *flags)["groups"] for own in ("quantile", "describe"))
    assert len(quantiles) == (144 if by else 72)
    for group, other in zip(quantiles[::11], described[::11], strict=True):
        end = pd.Timestamp(group["key"]["time"]) + pd.Timedelta("1h")
        inside = logs.time.between(end - pd.Timedelta("6h"), end, "left")
        values = logs.ms[inside & (logs.endpoint == group["key"]["endpoint"]) if by else inside]
        assert group["quantiles"]["ms"] == [values.max()]
        assert other["columns"]["ms"]["mean"] == pytest.approx(values.mean())


def test_by_chooses_among_two_time_keys(logs):
    by = [pd.Grouper(key=name, freq="D") for name in ("time", "due")]
    ds.sketch(logs.assign(due=logs.time + pd.Timedelta("1h")), by=by).compute().save("two")
    found = strata_json("describe", "two", "--by", "time", "--rolling", "3D")["groups"]
    assert found[-1]["columns"]["ms"]["count"] == len(logs)


def test_answers_show_their_rank_error(logs):
    ds.sketch(logs[["ms"]], eps=0.05).compute().save("rough")
    found = strata_json("quantile", "rough", "-q", 0.4)
    [value], [error] = found["quantiles"]["ms"], found["rank_errors"]["ms"]
    assert 0 < abs((logs.ms <= value).mean() - 0.4) <= error + 1 / len(logs) <= 0.05
    heading, header, row = strata("quantile", "rough", "-q", 0.4).stdout.splitlines()
    assert heading == "From a sketch of 3,000 rows"
    assert header.endswith("rank error")
    assert float(row.split()[-1].rstrip("%")) == pytest.approx(100 * error, rel=0.1)
    assert strata_json("quantile", "rough", "-q", 0.4, "-o", "out.csv")["rank_error"] == error


@pytest.mark.usefixtures("logs")
@pytest.mark.parametrize("command", ["quantile", "describe"])
@pytest.mark.parametrize("flags", [[], ["--by", "endpoint"], ["--rolling", "2h"]])
def test_a_filter_may_leave_no_rows(command, flags):
    arguments = command, "hourly", "--filter", "endpoint == c", *flags
    assert not strata_json(*arguments).get("groups")
    assert strata(*arguments).stdout.startswith("From a sketch of 3,000 rows by 'endpoint', 'time:")
    strata(*arguments, "-o", "none.parquet")


@pytest.mark.usefixtures("logs")
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("describe hourly --eps 0.001", "Leave out --eps"),
        ("describe hourly --weights ms", "Leave out --weights"),
        ("quantile hourly --nonzero", "Leave out --nonzero"),
        ("quantile hourly --format parquet", "Leave out --format"),
        ("quantile hourly --option sep=;", "Leave out --option"),
        ("quantile hourly --profile cpu", "Leave out --profile"),
        ("quantile hourly logs.parquet", "the only input"),
        ("quantile hourly --by ms", "'ms'"),
        ("quantile hourly --filter ms>1", "'ms'"),
        ("quantile hourly -c nothing", "'nothing'"),
        ("quantile hourly --rolling soon", "'soon'"),
        ("quantile hourly -o hourly/out.csv", "elsewhere"),
        ("quantile logs.parquet --rolling 24h", "takes a saved sketch"),
        ("bin hourly -o codes", "saved"),
    ],
)
def test_what_makes_no_sense_is_refused(arguments, words):
    assert words in mistake(*arguments.split())


@pytest.mark.slow
def test_a_jobs_groups_have_the_moments_of_all_its_batches(logs):
    Path("job.yaml").write_text(
        "sources: days\noutput: out\nstages:\n  sketch: {by: [endpoint, 'time:1h'], eps: 0.5}\n"
    )
    Path("days").mkdir()
    for number, part in enumerate([logs[:2000], logs[2000:]]):
        part.to_parquet(f"days/{number}.parquet")
        strata("run", "job.yaml")
    for name in ("groups", "sketch"):
        found = strata_json("describe", f"out/current/{name}")["columns"]["ms"]
        assert [found["mean"], found["std"]] == pytest.approx([logs.ms.mean(), logs.ms.std()])
