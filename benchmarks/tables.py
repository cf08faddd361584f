"""What a Polars frame and a Delta table cost beside the plainest form of their values, and how many
requests it takes to open files on S3.

    python benchmarks/tables.py [polars] [delta] [s3]

The contenders take turns, and the best run of each counts. Each run opens its data anew. S3 is the
tests' moto server on 127.0.0.1.
"""

import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from quantile_workloads import synthetic_frame

import dask_strata as ds

N_FILES, TURNS = 16, 7


def best(contenders):
    turns = [
        [
            timeit.timeit(lambda data=data: ds.sketch(data).compute(), number=1)
            for data in contenders
        ]
        for _ in range(TURNS)
    ]
    return np.min(turns, axis=0)


def polars(_):
    import polars as pl

    parts = [synthetic_frame(number, N_FILES) for number in range(N_FILES)]
    array = np.asfortranarray(pd.concat(parts))
    columns = dict(zip(parts[0].columns, array.T, strict=True))
    frames = {
        "one chunk": pl.DataFrame(columns),
        f"{N_FILES} chunks": pl.concat(map(pl.from_pandas, parts), rechunk=False),
    }
    *ours, as_array, as_frame = best([*frames.values(), array, pd.DataFrame(columns, copy=False)])
    print(f"NumPy columns: {as_array:.3f} s as an array, {as_frame:.3f} s in a pandas frame")
    for name, seconds in zip(frames, ours, strict=True):
        print(f"  Polars, {name}: {seconds:.3f} s, {seconds / min(as_array, as_frame):.2f}x")


def delta(folder):
    from deltalake import DeltaTable, write_deltalake

    for number in range(N_FILES):
        rows = pa.table(synthetic_frame(number, N_FILES))
        write_deltalake(folder / "large", rows, mode="append")
    DeltaTable(folder / "large").delete("drifting_0 > 10")
    for number in range(10):
        rows = synthetic_frame(number, 10, 100_000).assign(part=np.arange(100_000) // 1000)
        write_deltalake(folder / "small", pa.table(rows), mode="append", partition_by="part")
    for table in (folder / "large", folder / "small"):
        files = DeltaTable(table).file_uris()
        ours, peer = best([table, files])
        print(f"{len(files):,} live files as Parquet: {peer:.3f} s")
        print(f"  as a Delta table: {ours:.3f} s, {ours / peer:.2f}x")


def s3(_):
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from s3_server import serving

    n_files, n_rows = 1000, 4000
    body = synthetic_frame(0, 1, n_rows).to_parquet(index=False)
    with serving() as server:
        server.fs.mkdir("bucket")
        server.fs.pipe({f"bucket/events/{number}.parquet": body for number in range(n_files)})
        server.requests.clear()
        assert ds.open_dataset("s3://bucket/events").index.n_rows == n_files * n_rows
        each = len(server.requests) / n_files
    print(f"Opening {n_files:,} files of {len(body) / 1e3:.0f} kB: {each:.2f} requests a file")


if __name__ == "__main__":
    parts = {"polars": polars, "delta": delta, "s3": s3}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
