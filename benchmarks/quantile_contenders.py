"""Ways to get the quantiles `q` of every numeric column in a folder of Parquet files.

Each imports only its own library, so that a process's peak memory is its own. Each returns an array
of quantiles by columns, or None if it computes none.
"""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet as pq
from quantile_workloads import numeric


def _weights(folder):
    return "weight" if "weight" in numeric(folder) else None


def reading_alone(folder, q):
    names = numeric(folder)

    def read(path):
        return pq.ParquetFile(path).read(names, use_threads=False).num_rows

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        sum(pool.map(read, folder.iterdir()))


def strata_sketch(folder, q):
    import dask_strata as ds

    return ds.sketch(folder, weights=_weights(folder)).compute().quantile(q).to_numpy(float)


def strata_exact(folder, q):
    import dask_strata as ds

    return ds.exact_quantile(folder, q, weights=_weights(folder)).to_numpy(float)


def strata_binning(folder, q):
    """From files to files: fit, transform and write."""
    import dask_strata as ds

    with tempfile.TemporaryDirectory() as out:
        ds.QuantileBinner().fit_transform(folder).to_parquet(out, write_index=False)


def _polars(folder, quantiles):
    import polars as pl

    found = pl.scan_parquet(folder).select(quantiles(pl.col(numeric(folder)))).collect()
    return np.array(found.row(0), float).T


def polars_exact(folder, q):
    return _polars(folder, lambda columns: columns.quantile(list(q), "equiprobable"))


def polars_sort(folder, q):
    def at_ranks(columns):
        import polars as pl

        return (
            columns.sort(nulls_last=True)
            .gather((pl.lit(pl.Series(q)) * columns.count()).ceil().cast(int) - 1)
            .implode()
        )

    return _polars(folder, at_ranks)


def polars_approx(folder, q):
    return _polars(folder, lambda columns: columns.approx_quantile(list(q)))


def dask_quantile(folder, q, method="dask"):
    import dask.dataframe as dd

    return (
        dd.read_parquet(folder, columns=numeric(folder))
        .quantile(list(q), method=method)
        .compute()
        .to_numpy(float)
    )


def dask_tdigest(folder, q):
    return dask_quantile(folder, q, "tdigest")


def _duckdb(folder, aggregate):
    import duckdb

    query = f"SELECT {aggregate.format(f'COLUMNS({numeric(folder)})')} FROM read_parquet(?)"
    return np.array(duckdb.execute(query, [f"{folder}/*.parquet"]).fetchone(), float).T


def duckdb_approx(folder, q):
    return _duckdb(folder, f"approx_quantile({{}}, {q.tolist()}::FLOAT[])")


def duckdb_exact(folder, q):
    return _duckdb(folder, f"quantile_disc({{}}, {q.tolist()})")


def numpy_weighted(folder, q):
    """The only peer with weights. It holds everything in memory."""
    table = pq.read_table(folder)
    weights = table["weight"].to_numpy()

    def quantiles(column):
        return np.quantile(column.to_numpy(), q, method="inverted_cdf", weights=weights)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return np.stack(list(pool.map(quantiles, table.drop("weight").columns)), axis=1)
