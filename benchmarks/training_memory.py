"""Peak memory of a fit on two one-thread workers. Linux only.

    python benchmarks/training_memory.py rows      # ten times the rows, past the spool budget
    python benchmarks/training_memory.py vectors   # the same, of vectors 4,096 wide
    python benchmarks/training_memory.py classes   # a million classes, kept in checkpoint_dir

Each fit gets a new cluster. A peak is the kernel's high-water mark of a process's resident memory.
"""

import argparse
import re
import tempfile
import time
from pathlib import Path

import dask
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from distributed import Client

import dask_strata as ds

FILE_ROWS = 100_000


def peak_mib():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")
    return peak_mib()


def two_workers():
    return Client(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    )


def write_files(folder, n_files, n_columns, n_classes):
    """Files sorted by class. The first two columns place a row's class on a grid."""
    rng, side, paths = np.random.default_rng(0), int(np.ceil(n_classes**0.5)), []
    for i in range(n_files):
        labels = (i * FILE_ROWS + np.arange(FILE_ROWS)) * n_classes // (n_files * FILE_ROWS)
        values = rng.random((n_columns, FILE_ROWS), np.float32)
        values[:2] += np.divmod(labels, side)
        table = pa.table({**{f"x{j}": column for j, column in enumerate(values)}, "label": labels})
        paths.append(folder / f"{i:04}.parquet")
        pq.write_table(table, paths[-1], compression="none", use_dictionary=False)
    return paths


def rows(folder, options):
    growth(write_files(folder, 10 * options.files, n_columns=32, n_classes=10), options)


def vectors(folder, options):
    """Files of 16 MB, whose labels are the largest of a vector's first ten elements."""
    rng, paths = np.random.default_rng(0), []
    for i in range(10 * options.files):
        values = rng.random((1000, 4096), np.float32)
        column = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
        table = pa.table({"vector": column, "label": values[:, :10].argmax(1)})
        paths.append(folder / f"{i:04}.parquet")
        pq.write_table(table, paths[-1], compression="none", use_dictionary=False)
    growth(paths, options)


def growth(paths, options):
    print("| rows | spool budget | share read | seconds reading | epochs | peak, MiB | ratio |")
    print("|---|---|---|---|---|---|---|")
    first = None
    # The last fit is the control: with no budget, memory grows with the rows.
    for files, budget in [(paths[::10], options.budget), (paths, options.budget), (paths, "1TiB")]:
        with two_workers() as client, dask.config.set({"strata.spool_memory": budget}):
            model = ds.ShardedClassifier(time_limit=options.seconds, max_epochs=1)
            history = model.fit(files, "label").history_
            peak = max(client.run(peak_mib).values())
        first = first or peak
        reading = sum(history["seconds"][stage] for stage in ("start", "sketch", "scatter"))
        print(
            f"| {history['rows']['read']:,} | {budget} | {history['share_read']:.0%} "
            f"| {reading:.1f} | {history['epochs']:.2f} | {peak:.0f} | {peak / first:.2f} |",
            flush=True,
        )


def classes(folder, options):
    n_files = -(-options.classes // FILE_ROWS)
    paths = write_files(folder, n_files, n_columns=2, n_classes=options.classes)
    sample = pq.read_table(paths[0]).slice(0, 1000).to_pandas()
    with two_workers() as client:
        model = ds.ShardedClassifier(time_limit=options.seconds, checkpoint_dir=folder / "fit")
        before, began = reset_peak(), time.monotonic()
        model.fit(paths, "label")
        seconds = time.monotonic() - began
        model.predict_top_k(sample)
        client_growth, workers = peak_mib() - before, client.run(peak_mib).values()
    stored = sum(path.stat().st_size for path in (folder / "fit" / "model").iterdir()) / 2**20
    print(f"{len(model.classes_):,} classes, {model.history_['steps']:,} steps")
    print(f"fit took {seconds:.1f} s of {options.seconds:g}: {model.history_['seconds']}")
    print(f"stored model: {stored:.0f} MiB")
    print(f"the client's peak over fit and predict_top_k grew by {client_growth:.0f} MiB")
    print(f"worker peaks: {', '.join(f'{peak:.0f} MiB' for peak in workers)}")


FITS = {"rows": rows, "vectors": vectors, "classes": classes}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("what", choices=FITS)
    parser.add_argument("--files", type=int, default=6, help="files of the smaller fit")
    parser.add_argument("--budget", default="16MiB", help="the Dask setting strata.spool_memory")
    parser.add_argument("--classes", type=int, default=1_000_000)
    parser.add_argument("--seconds", type=float, default=40, help="each fit's time_limit")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        FITS[arguments.what](Path(scratch), arguments)
