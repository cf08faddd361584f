"""Files' columns reach the kernels as Arrow's own buffers, and any column can be had as Arrow."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse

import dask_strata as ds
from dask_strata.columns import types, values
from dask_strata.columns.blocks import arrow_block, block_at, blocks_of
from dask_strata.partition import ArrowColumns
from dask_strata.pipelines.dataset import feed_for


def partition_of(data):
    feed = feed_for(data)
    return feed.source.pieces[0].read(feed.selection, "cpu")


def test_sketches_of_files_make_no_pandas_column(tmp_path, monkeypatch):
    table = pa.table({"n": [2**53 + 1, None, 3], "x": [0.5, 1.5, None], "w": [1, 1, 5]})
    for name in "ab":
        pq.write_table(table, tmp_path / f"{name}.parquet")
    monkeypatch.delattr(ArrowColumns, "values")
    sketch = ds.sketch(tmp_path, weights="w").compute()
    assert (sketch.max.tolist(), sketch.missing.tolist()) == ([2**53 + 1, 1.5], [2, 2])
    assert ds.exact_quantile(tmp_path, 0.5, weights="w").tolist() == [3, 0.5]
    apart = ds.sketch(tmp_path, columns="x", weights=np.array([1, 9, 1] * 2)).compute()
    assert apart.quantile(0.5)["x"] == 1.5


@pytest.mark.parametrize(
    "column",
    [pa.array([1, None, 3]), pa.array([0.5, 2], "f4"), pa.array([7, None], "timestamp[us]")],
)
def test_a_column_of_one_chunk_is_not_copied(tmp_path, column):
    pq.write_table(pa.table({"v": column}), tmp_path / "a.parquet")
    partition = partition_of(tmp_path)
    buffer = partition.arrow(0).chunk(0).buffers()[1]
    for block in [block_at(partition, 0), *blocks_of(partition, np.ones(1, bool))]:
        assert block.values.ctypes.data == buffer.address


@pytest.mark.parametrize(
    "items",
    [
        [True, None, False],
        [-1, None, 2**62],
        [Decimal("1.25"), None, Decimal("-3.50")],
        [dt.date(2024, 2, 29), None, dt.date(1, 1, 1)],
        [dt.time(12), None, dt.time(0, 1)],
        [dt.timedelta(1), None, dt.timedelta(-2)],
    ],
)
@pytest.mark.parametrize("cuts", [[(11, 9)], [(1, 9), (0, 0), (13, 2)], [(4, 0)]])
def test_slices_and_chunks_keep_their_values_and_nulls(items, cuts):
    column = pa.chunked_array([pa.array(items * 9).slice(*cut) for cut in cuts])
    block = arrow_block([column], np.zeros(1, int))
    nulls = np.zeros(len(column), bool) if block.nulls is None else block.nulls
    assert nulls.tolist() == column.is_null().to_pylist()
    found = values.decode(types.keys_of(block.values[~nulls]), block.type)
    assert found.tolist() == column.drop_null().to_pylist()


def test_nat_stored_as_a_number_is_missing(tmp_path):
    pq.write_table(pa.table({"t": pa.array([-(2**63), 5], "timestamp[ns]")}), tmp_path / "a.pq")
    assert ds.sketch(tmp_path).compute().missing["t"] == 1


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (pd.Series(["b", None, "a"], dtype="category"), ["b", None, "a"]),
        (pd.Series([2**64 - 1, None], dtype=object), [2**64 - 1, None]),
        (pd.Series([1, 0], dtype=pd.SparseDtype(int, 0)), [1, 0]),
        (np.array([1, 2], ">i4"), [1, 2]),
        (scipy.sparse.csr_array([[0, 1], [4, 0]]), [0, 4]),
    ],
)
def test_any_column_comes_as_arrow(data, expected):
    partition = partition_of(data)
    assert partition.arrow(0).to_pylist() == expected
    assert partition.arrow(5) is None
    assert block_at(partition, 5).nulls.tolist() == [True] * len(expected)


def test_a_column_of_mixed_objects_is_named():
    with pytest.raises(ds.StrataError, match="'key'"):
        partition_of(pd.DataFrame({"key": ["a", 1]})).arrow(0)
