"""From JSON Lines to a sketch, beside three quantiles of the same columns in DuckDB.

Run: python benchmarks/json_lines.py [--data DIR] [--mb 100] [log ...]. Each time is the least of
three, taken in turn, and DuckDB's is that of the quicker of its exact and its approximate
quantiles. "Parsed twice" is the time where the scan can keep no values, as on a cluster. Peak
memory is that of a process of its own, for a file 4 and 16 times over.
"""

import argparse
import gzip
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import duckdb
import numpy as np
import polars as pl
from csv_files import Q, events, ours

from dask_strata.sources.jsonl import kept

TARGET = 1.5
AGENT = "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/{}.0"
PEAK = """
import sys, dask_strata as ds
ds.sketch(sys.argv[1]).compute()
print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
"""


def requests(rng, n):
    """Flat: a time, short and long text, and numbers with gaps."""
    agents = [AGENT.format(i) for i in rng.integers(90, 130, n)]
    return pl.DataFrame(events(rng, n) | {"agent": agents}).write_ndjson()


def nested(rng, n):
    """Objects in objects, a list and a message."""
    frame = pl.DataFrame(events(rng, n) | {"bytes": rng.integers(0, 10**6, n)})
    return frame.select(
        "time",
        http=pl.struct(request=pl.struct("path", "user"), response=pl.struct("status", "bytes")),
        event=pl.struct("ms", tags=pl.concat_list(pl.lit("web"), "user")),
        message=pl.format('Served "{}" to {} with the status {}', "path", "user", "status"),
    ).write_ndjson()


def metrics(rng, n):
    """100 numbers a line."""
    return pl.DataFrame(
        {f"m{i}": rng.lognormal(size=n).round(4) for i in range(100)}
    ).write_ndjson()


def changing(rng, n):
    """Fields that come late or seldom, and integers that turn into floats."""
    rows = pl.DataFrame(events(rng, n)).to_dicts()
    for i, row in enumerate(rows):
        row["load"] = i % 97 if i < n // 3 else i % 97 / 4
        row |= {f"retry{i % 7}": i % 5} if i % 50 == 0 else {}
        row |= {"queue": i % 1000} if i > n // 2 else {}
    return "".join(json.dumps(row) + "\n" for row in rows)


def parsed_twice(path):
    with mock.patch.object(kept, "_MOST_BYTES", 0):
        return ours(path)


def by_duckdb(function, columns, options=""):
    quoted = ['"' + column.replace(".", '"."') + '"' for column in columns]
    chosen = ", ".join(f"{function}({column}, {Q})" for column in quoted)
    return lambda path: duckdb.sql(f"SELECT {chosen} FROM read_json('{path}'{options})").fetchall()


def compare(name, path, clock):
    columns, options, others = ours(path).columns, "", []
    if name == "changing":
        # DuckDB finds late fields only if it is given the columns, or told to look at every line.
        found = duckdb.sql(f"FROM read_json('{path}', sample_size=-1)")
        options = f", columns={dict(zip(found.columns, map(str, found.types), strict=True))}"
        others = [by_duckdb("quantile_disc", columns, ", sample_size=-1")]
    peers = [by_duckdb(each, columns, options) for each in ("quantile_disc", "approx_quantile")]
    times = {run: [] for run in (*peers, ours, parsed_twice, *others)}
    for _ in range(3):
        for run, taken in times.items():
            start = clock()
            run(path)
            taken.append(clock() - start)
    exact, approximate, once, twice, *unaided = map(min, times.values())
    peer = min(exact, approximate)
    print(
        f"{path.name}, {path.stat().st_size / 1e6:.0f} MB: {once:.2f} s, DuckDB {peer:.2f} s: "
        f"{once / peer:.2f}x ({'within' if once <= TARGET * peer else 'OVER'} {TARGET}x). "
        f"Parsed twice {twice / peer:.2f}x.",
        *(f"Where DuckDB is not given the columns, {once / each:.2f}x." for each in unaided),
        flush=True,
    )


def memory(path):
    longer, peaks = path.with_name(f"long-{path.name}"), []
    for times in (4, 16):
        with open(longer, "wb") as file:
            for _ in range(times):
                with open(path, "rb") as part:
                    shutil.copyfileobj(part, file)
        peak = int(subprocess.check_output([sys.executable, "-c", PEAK, longer])) * 1024
        peaks.append(f"{peak / 1e6:.0f} MB for {longer.stat().st_size / 1e6:.0f} MB")
    longer.unlink()
    print(f"{path.name}, peak memory: {', '.join(peaks)}", flush=True)


if __name__ == "__main__":
    logs = {log.__name__: log for log in (requests, nested, metrics, changing)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="*", help=f"Of {', '.join(logs)} and memory")
    parser.add_argument("--data", help="Where the files go")
    parser.add_argument("--mb", type=float, default=100, help="Each file's size, uncompressed")
    parser.add_argument("--cpu", action="store_true", help="CPU time, for a busy machine")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.data) as scratch:
        for name in args.logs or [*logs, "memory"]:
            log, rng = logs.get(name, requests), np.random.default_rng(0)
            data = log(rng, int(args.mb * 1e9 / len(log(rng, 1000)))).encode()
            for suffix, content in [("", data), (".gz", gzip.compress(data, 3))]:
                (path := Path(scratch, f"{log.__name__}.jsonl{suffix}")).write_bytes(content)
                if name == "memory":
                    memory(path)
                else:
                    compare(name, path, time.process_time if args.cpu else time.perf_counter)
                path.unlink()
