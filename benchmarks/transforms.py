"""Transforms by group against pandas and Polars, and the inverse on a wide Dask array."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import dask.array as da
import dask.dataframe  # noqa: F401  (Its import is not timed.)
import numpy as np
import pandas as pd
import polars as pl

import dask_strata as ds


def timed(name: str, work: Callable[[], object]) -> None:
    started, used = time.perf_counter(), time.process_time()
    work()
    wall, cpu = time.perf_counter() - started, time.process_time() - used
    print(f"  {name:<32}{wall:7.2f} s  {cpu:7.2f} s of CPU", flush=True)


def by_group(folder: Path, n_rows: int, n_groups: int) -> None:
    rng, path = np.random.default_rng(0), folder / f"transforms-{n_rows}-{n_groups}.parquet"
    keys = rng.integers(n_groups, size=n_rows)
    rows = pd.DataFrame({"k": keys, "x": rng.lognormal(keys % 5)})
    rows.to_parquet(path, row_group_size=1_000_000)
    print(f"{n_rows:,} rows of a Parquet file, in {n_groups:,} groups")
    timed("pandas: rank", lambda: pd.read_parquet(path).groupby("k")["x"].rank(pct=True))
    ranks = pl.scan_parquet(path).with_columns(pl.col("x").rank().over("k"))
    timed("Polars: rank", ranks.collect)
    for kind in ds.QuantileTransformer, ds.QuantileBinner, ds.RobustScaler:
        made = kind(by="k")
        made.fit_transform(rows[:9])  # Imports are not timed.
        timed(f"{kind.__name__}: fit", lambda made=made: made.fit(path))
        timed(f"{kind.__name__}: transform", lambda made=made: made.transform(path).compute())


def wide(n_rows: int, n_columns: int = 1000, chunk: int = 200) -> None:
    values = np.random.default_rng(0).normal(size=(n_rows, n_columns))
    fitted = ds.QuantileTransformer().fit(values)
    levels = fitted.transform(values)
    lazy = da.from_array(levels, chunks=(chunk, -1))
    print(f"inverse_transform of {n_rows:,} x {n_columns:,} levels")
    timed("NumPy", lambda: fitted.inverse_transform(levels))
    timed(f"Dask, {chunk} rows a chunk", lambda: fitted.inverse_transform(lazy).compute())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="A folder for the files.")
    parser.add_argument("--rows", type=int, default=10_000_000)
    options = parser.parse_args()
    options.data.mkdir(parents=True, exist_ok=True)
    for groups in 20, 100_000:
        by_group(options.data, options.rows, groups)
    wide(4000)
