"""p99 from a stored sketch by endpoint and hour, beside DuckDB and Polars on the Parquet files.

    python benchmarks/stored_sketch.py [--rows 100000000] [--data DIR] [--limit 40]

The logs have 20 endpoints and 336 hours. Each answer of the sketch starts from one that is newly
loaded, and the time of loading is given apart. Each peer runs in a process of its own, and is
stopped after `--limit` seconds, which makes its ratio a lower bound. Answers are checked against
those of the exact peers.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from limited import measured

import dask_strata as ds

ENDPOINTS, HOURS, FILES, Q, EPS = 20, 336, 100, 0.99, 0.01
ASKED = {
    "day": lambda sketch: sketch.rollup(["endpoint", pd.Grouper(key="time", freq="D")]),
    "endpoint": lambda sketch: sketch.rollup("endpoint"),
    "rolling 24h": lambda sketch: sketch.rolling("24h"),
    "rolling 7D": lambda sketch: sketch.rolling("7D"),
}


def logs(root, n_rows):
    """In the order of time. Latencies differ by endpoint, and follow the hour of the day."""
    folder, n = Path(root) / f"stored-sketch-{n_rows}", n_rows // FILES
    folder.mkdir(parents=True, exist_ok=True)
    names = pa.array([f"/api/{i:02}" for i in range(ENDPOINTS)])
    for number in range(FILES):
        if not (path := folder / f"{number:03}.parquet").exists():
            rng = np.random.default_rng(number)
            seconds = (number * n + np.arange(n)) * (HOURS * 3600) // (FILES * n)
            endpoints = rng.integers(0, ENDPOINTS, n)
            usual = 3 + endpoints / 10 + 0.4 * np.sin(seconds * (2 * np.pi / 86_400))
            table = {
                "time": (np.datetime64("2026-03-02", "s") + seconds).astype("M8[us]"),
                "endpoint": names.take(endpoints),
                "latency": rng.lognormal(usual, 0.8),
            }
            pq.write_table(pa.table(table), draft := folder / ".draft")
            draft.rename(path)
    return folder


def duckdb_exact(folder, question):
    import duckdb

    p99, rows = f"quantile_disc(latency, {Q})", f"read_parquet('{folder}/*.parquet')"
    day = "endpoint, time::DATE"
    # A window over the rows themselves would work out an answer for every row.
    query = {
        "day": f"SELECT {p99} FROM {rows} GROUP BY {day} ORDER BY {day}",
        "endpoint": f"SELECT {p99} FROM {rows} GROUP BY endpoint ORDER BY endpoint",
        "rolling 24h": f"""
            WITH hours AS (
                SELECT endpoint, date_trunc('hour', time) AS hour, list(latency) AS own
                FROM {rows} GROUP BY ALL
            )
            SELECT list_aggregate(flatten(list(own) OVER past), 'quantile_disc', {Q}) FROM hours
            WINDOW past AS (PARTITION BY endpoint ORDER BY hour RANGE INTERVAL 23 HOURS PRECEDING)
            ORDER BY endpoint, hour""",
    }[question]
    with tempfile.TemporaryDirectory() as spilled:
        session = duckdb.connect(config={"temp_directory": spilled, "memory_limit": "8GB"})
        return session.sql(query).to_arrow_table()[0].to_numpy()


def _polars(folder, question, p99):
    import polars as pl

    rows, keys = pl.scan_parquet(folder), ["endpoint", "time"]
    if question == "rolling 24h":
        groups = rows.group_by_dynamic(
            "time", every="1h", period="24h", offset="-23h", group_by="endpoint"
        )
    elif question == "day":
        groups = rows.group_by("endpoint", pl.col("time").dt.truncate("1d"))
    else:
        groups = rows.group_by(keys := ["endpoint"])
    found = groups.agg(p99(pl.col("latency"))).sort(keys).collect()["latency"].to_numpy()
    # Its last windows end after the data.
    return found.reshape(ENDPOINTS, -1)[:, :HOURS].ravel()


def polars_exact(folder, question):
    return _polars(folder, question, lambda column: column.quantile(Q, "equiprobable"))


def polars_approx(folder, question):
    return _polars(folder, question, lambda column: column.approx_quantile(Q))


PEERS = {
    "day": [duckdb_exact, polars_exact, polars_approx],
    "endpoint": [duckdb_exact, polars_exact, polars_approx],
    "rolling 24h": [duckdb_exact, polars_exact],
}


def timed(call, *args):
    start = time.perf_counter()
    result = call(*args)
    return time.perf_counter() - start, result


def prepared(peer, folder, question):
    __import__(peer.__name__.partition("_")[0])
    return partial(peer, folder, question)


def megabytes(folder):
    return sum(path.stat().st_size for path in Path(folder).iterdir()) / 1e6


def store(folder, path, eps):
    by = ["endpoint", pd.Grouper(key="time", freq="h")]
    making, sketch = timed(ds.sketch(folder, by=by, eps=eps).compute)
    saving = timed(sketch.save, path)[0]
    loading = min(timed(ds.Sketch.load, path)[0] for _ in range(3))
    print(
        f"eps={eps:g}: {megabytes(path):.1f} MB stored, {sketch.__sizeof__() / 1e6:.1f} MB loaded; "
        f"made in {making:.2f} s, saved in {saving:.2f} s, loaded in {loading:.3f} s"
    )


def compare(folder, path, question, limit):
    def answer(sketch):
        return ASKED[question](sketch).quantile(Q)

    ours = min(timed(answer, ds.Sketch.load(path))[0] for _ in range(3))
    print(f"\n{question:<16}{'seconds':>9}\n{'stored sketch':<16}{ours:>9.3f}")
    asked, theirs = ASKED[question](ds.Sketch.load(path)), []
    # The tail's error, twice: once for the answer, and once for these bounds of it.
    low, high = (asked.quantile(Q + side * 45 * EPS * (1 - Q))["latency"] for side in (-1, 1))
    for peer in PEERS.get(question, ()) if limit else ():
        seconds, _, _, found, trouble = measured(prepared, peer, folder, question, limit=limit)
        print(f"{peer.__name__:<16}{seconds:>9.3f}  {trouble}")
        if not trouble and "exact" in peer.__name__:
            assert ((low <= found) & (found <= high)).all(), f"{peer.__name__} disagrees"
        theirs += [] if np.isnan(seconds) else [seconds]
    if theirs:
        bound = "over " if min(theirs) == limit else ""
        print(f"{bound}{min(theirs) / ours:.1f}x as fast as the fastest peer")
    return ours


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000_000)
    parser.add_argument("--data", help="keep the generated files (1 GB) here, and reuse them")
    parser.add_argument("--limit", type=float, default=40, help="a peer's seconds; 0 runs none")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, path = logs(options.data or scratch, options.rows), f"{scratch}/hourly"
        print(f"{options.rows:,} rows: {megabytes(folder):.0f} MB of Parquet")
        store(folder, f"{scratch}/default", 1e-3)
        store(folder, path, EPS)
        times = {question: compare(folder, path, question, options.limit) for question in ASKED}
    print(f"A week's window takes {times['rolling 7D'] / times['rolling 24h']:.2f}x a day's time")


if __name__ == "__main__":
    main()
