"""Exact quantiles by group, from data four times as large as all the workers' memory.

    python benchmarks/large_groups.py [GROUPS ...]

Partitions are made inside Dask tasks. NumPy then counts the values below each answer, to check it.
"""

import sys

import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client
from many_partitions import WORKER_BYTES, WORKERS, report

import dask_strata as ds

Q = np.array([0.5, 0.95, 0.99])
ROWS, ROW_BYTES = 2**21, 12
PARTITIONS = -(-4 * WORKERS * WORKER_BYTES // (ROWS * ROW_BYTES))


def partition(number, n_groups):
    rng = np.random.default_rng(number)
    columns = {"k": rng.integers(0, n_groups, ROWS, np.int32), "x": rng.exponential(size=ROWS)}
    return pd.DataFrame(columns, copy=False)


def check(answers, n_groups):
    by_group = answers.unstack().to_numpy()
    rows, below, upto = np.zeros(n_groups), *np.zeros((2, len(Q), n_groups))
    for number in range(PARTITIONS):
        frame = partition(number, n_groups)
        keys, values = frame["k"].to_numpy(), frame["x"].to_numpy()
        rows += np.bincount(keys, minlength=n_groups)
        for i, answer in enumerate(by_group.take(keys, axis=0).T):
            below[i] += np.bincount(keys[values < answer], minlength=n_groups)
            upto[i] += np.bincount(keys[values <= answer], minlength=n_groups)
    wanted = np.ceil(Q[:, None] * rows - 1e-6)
    assert ((below < wanted) & (wanted <= upto)).all()


def run(n_groups):
    meta, answers = partition(0, n_groups)[:0], []
    data = dd.from_map(partition, range(PARTITIONS), args=[n_groups], meta=meta)

    def job():
        answers.append(ds.exact_quantile(data, Q, by="k")["x"])
        return f"{len(answers[0]):,} answers"

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with Client(n_workers=WORKERS, memory_limit=WORKER_BYTES, **options) as client:
        before = set(client.nthreads())
        report(client, f"{n_groups:,} groups in {PARTITIONS * ROWS:,} rows", job)
        assert set(client.nthreads()) == before, "A worker was restarted."
    check(answers[0], n_groups)
    print("Each answer has its exact rank.")


if __name__ == "__main__":
    for count in sys.argv[1:] or [4, 1_000_000]:
        run(int(count))
