"""Data that strains a cluster: very many partitions or files, and far more than its memory.

    python benchmarks/many_partitions.py [partitions] [dask] [files] [large]

Partitions are made inside Dask tasks, so that nothing but the graph and its memory is measured.
"""

import sys
import tempfile
import time
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from distributed import Client, get_task_stream

import dask_strata as ds

WORKERS, WORKER_BYTES = 2, 2**30
N_PARTITIONS, N_FILES, N_SCHEMAS = 10_000, 20_000, 50


def uniform(number, n_rows, n_columns):
    return pd.DataFrame(np.random.default_rng(number).random((n_columns, n_rows)).T, copy=False)


def made_up(n_partitions, *shape):
    return dd.from_map(uniform, range(n_partitions), args=shape, meta=uniform(0, 0, shape[1]))


def usage(dask_worker):
    with open("/proc/self/status") as status:
        peak = int(status.read().partition("VmHWM:")[2].split()[0]) / 1024
    return peak, dask_worker.data.cumulative_metrics["disk-write", "count"]


def report(client, title, job):
    start = time.perf_counter()
    result = job()
    seconds = time.perf_counter() - start
    peaks, spills = zip(*client.run(usage).values(), strict=True)
    memory = f"worker peak {max(peaks):.0f} MB, {sum(spills):.0f} spills"
    print(f"{title}: {seconds:.1f} s, {result}, {memory}", flush=True)


def sketched(data):
    sketch = ds.sketch(data).compute()
    return f"median {sketch.quantile(0.5)[0]:.4f}, proven error {sketch.rank_error.max():.3%}"


def partitions(client):
    small = made_up(N_PARTITIONS, 1000, 4)
    report(client, f"sketch, {N_PARTITIONS:,} partitions", lambda: sketched(small))


def dask(client):
    column = made_up(N_PARTITIONS, 1000, 4)[0]
    title = f"Dask quantile, one column of {N_PARTITIONS:,} partitions"
    report(client, title, lambda: f"median {column.quantile(0.5).compute():.4f}")


def binned(folder, out):
    with get_task_stream() as stream:
        ds.QuantileBinner().fit_transform(folder).to_parquet(out, write_index=False)
    rows = [pq.read_metadata(path).num_rows for path in out.iterdir()]
    return f"{len(stream.data):,} tasks, {sum(rows):,} rows in {len(rows)} files"


def files(client):
    """Files of 100 rows and 4 columns. No two neighbours have the same columns."""
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "in")).mkdir()
        rng = np.random.default_rng(0)
        for i in range(N_FILES):
            table = pa.table(list(rng.random((4, 100))), ["a", "b", "c", f"x{i % N_SCHEMAS}"])
            pq.write_table(table, folder / f"{i}.parquet")
        report(client, f"binning, {N_FILES:,} files", lambda: binned(folder, Path(scratch, "out")))


def large(client):
    data = made_up(4 * WORKERS * WORKER_BYTES // 2**25, 2**19, 8)
    report(client, "sketch, 8 GiB in 2 GiB", lambda: sketched(data))
    report(client, "exact_quantile, the same", lambda: f"median {ds.exact_quantile(data)[0]:.4f}")


def main():
    parts = {"partitions": partitions, "dask": dask, "files": files, "large": large}
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with Client(n_workers=WORKERS, memory_limit=WORKER_BYTES, **options) as client:
        sketched(made_up(16, 5000, 4))
        for name in sys.argv[1:] or parts:
            parts[name](client)


if __name__ == "__main__":
    main()
