"""A fit of 15 s and a prediction, on an idle machine and beside a busy loop on every core.

    python benchmarks/busy_cores.py [local] [cluster] [unlimited]

local      No client.
cluster    A one-thread worker for each core.
unlimited  One worker with a thread for each core, and no thread limits in its environment.

The data is 2 million rows of 4,000 classes in 8 Parquet files. PyTorch and the kernels are loaded
beforehand. Busy, a fit should take a third of its idle steps, and overrun by under a second.
"""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack, contextmanager

import dask
import pandas as pd
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster
from plain_loop import table

import dask_strata as ds

TIME_LIMIT = 15
LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@contextmanager
def busy_loops(count):
    loops = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


@contextmanager
def running_on(setup):
    with ExitStack() as stack:
        if setup != "local":
            workers, threads = (CPU_COUNT, 1) if setup == "cluster" else (1, CPU_COUNT)
            if setup == "unlimited":
                unset = {f"distributed.nanny.pre-spawn-environ.{name}": None for name in LIMITS}
                stack.enter_context(dask.config.set(unset))
                # An earlier cluster has left them in this process's environment.
                for name in LIMITS:
                    os.environ.pop(name, None)
            cluster = LocalCluster(
                n_workers=workers, threads_per_worker=threads, host="127.0.0.1",
                dashboard_address=None,
            )  # fmt: skip
            stack.enter_context(Client(stack.enter_context(cluster)))
        ds.ShardedClassifier(time_limit=None, max_epochs=1).fit(*table(500, 3, 5))
        yield


def measure(name, folder, test):
    began = time.monotonic()
    model = ds.ShardedClassifier(time_limit=TIME_LIMIT).fit(folder, "label")
    fitted = time.monotonic()
    accuracy = (model.predict(test) == test.label).mean()
    history = model.history_
    print(
        f"{name}: {history['steps']:,} steps over {history['epochs']:.2f} epochs of "
        f"{history['share_read']:.0%} of the rows, overrun {fitted - began - TIME_LIMIT:+.2f} s; "
        f"predict {time.monotonic() - fitted:.2f} s for {len(test):,} rows, {accuracy:.1%} right",
        flush=True,
    )
    return history["steps"]


def main(setups):
    warnings.filterwarnings("ignore", "Reading all of the data")
    features, labels = table(2_000_000, 3, 4000)
    frame = pd.DataFrame(features).add_prefix("x").assign(label=labels)
    with tempfile.TemporaryDirectory() as folder:
        for i in range(8):
            frame[i::8].to_parquet(f"{folder}/{i}.parquet", index=False)
        for setup in setups:
            with running_on(setup):
                # Busy comes first: OpenMP spins less in a process that has many idle threads.
                with busy_loops(CPU_COUNT):
                    busy = measure(f"{setup}, busy", folder, frame[:100_000])
                idle = measure(f"{setup}, idle", folder, frame[:100_000])
            print(f"{setup}: busy takes {busy / idle:.2f} of the idle steps", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["local", "cluster", "unlimited"])
