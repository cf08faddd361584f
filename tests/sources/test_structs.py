"""The fields of structs are columns, in every source, as pandas' json_normalize gives them."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from commands import strata

import dask_strata as ds

pytestmark = pytest.mark.usefixtures("here")


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def records(n=300):
    rng = np.random.default_rng(0)
    for i in range(n):
        size = {"bytes": int(rng.integers(1, 99))} if i % 5 else None
        request = {"ms": rng.exponential(), "path": f"/{i % 3}", "size": size}
        yield {"id": i, "req": request if i % 7 else None, "a.b": i % 4}


ROWS = list(records())
TABLE = pa.Table.from_pylist(ROWS)
LISTED = ["id", "req.ms", "req.path", "req.size.bytes", "a.b"]
FLAT = pd.json_normalize(ROWS)[LISTED]


def parquet():
    pq.write_table(TABLE, "t.parquet", row_group_size=64)
    return "t.parquet"


def delta():
    pytest.importorskip("deltalake").write_deltalake("table", TABLE)
    return "table"


def frame():
    return TABLE.to_pandas(types_mapper=pd.ArrowDtype)


SOURCES = {
    "parquet": parquet,
    "delta": delta,
    "dataset": lambda: pyarrow.dataset.dataset(parquet()),
    "arrow": lambda: TABLE,
    "polars": lambda: pytest.importorskip("polars").from_arrow(TABLE),
    "pandas": frame,
    "dask": lambda: dd.from_pandas(frame(), 3),
}


@pytest.fixture(params=SOURCES)
def data(request, here):
    return SOURCES[request.param]()


def rows_of(data, **options):
    found = ds.open_dataset(data, **options).to_dask_dataframe().compute()
    return pa.Table.from_pandas(found, preserve_index=False).to_pylist()


def test_fields_are_columns(data):
    opened = ds.open_dataset(data)
    assert list(opened.columns) == list(opened.index.features) == LISTED
    assert rows_of(data) == pa.Table.from_pandas(FLAT).to_pylist()
    counts = ds.sketch(data).compute().count
    assert counts.to_dict() == FLAT.drop(columns="req.path").count().to_dict()


def test_a_struct_is_selected_by_its_name(data):
    assert rows_of(data, columns=["req"]) == [{"req": row["req"]} for row in ROWS]
    both = rows_of(data, columns=["req.ms", "req.size"])
    assert both[1] == {"req.ms": ROWS[1]["req"]["ms"], "req.size": ROWS[1]["req"]["size"]}


def test_fields_as_keys_weights_filters_and_index(data):
    kept = ds.open_dataset(data, filters=[("req.size.bytes", ">", 20)])
    found = ds.exact_quantile(kept, 0.5, columns="req.ms", by="req.path", weights="req.size.bytes")
    for path, own in FLAT[FLAT["req.size.bytes"] > 20].groupby("req.path"):
        weights = own["req.size.bytes"]
        median = np.quantile(own["req.ms"], 0.5, weights=weights, method="inverted_cdf")
        assert found["req.ms"][path] == median
    indexed = ds.open_dataset(data, index="req.path").to_dask_dataframe().compute()
    assert indexed.index[1:3].tolist() == ["/1", "/2"]


def test_a_field_is_read_without_its_siblings():
    path = parquet()
    sibling = pq.read_metadata(path).row_group(0).column(1)
    assert sibling.path_in_schema == "req.ms"
    with open(path, "r+b") as file:
        file.seek(sibling.dictionary_page_offset)
        file.write(b"\xff" * sibling.total_compressed_size)
    most = ds.exact_quantile(path, 1, columns="req.size.bytes")
    assert most["req.size.bytes"] == FLAT["req.size.bytes"].max()
    with pytest.raises(ds.StrataError, match="damaged"):
        ds.exact_quantile(path, 1, columns="req.ms")


def test_a_large_file_by_a_field():
    n = 300_000
    keys, values = pa.array(np.array(["a", "b", "c"])[np.arange(n) % 3]), np.arange(n) * 1.0
    table = pa.table({"s": pa.StructArray.from_arrays([keys, pa.array(values)], ["k", "v"])})
    for size in (n, 1000):
        pq.write_table(table, "t.parquet", row_group_size=size)
        assert ds.exact_quantile("t.parquet", 0, by="s.k")["s.v"].tolist() == [0, 1, 2]


def test_fields_unite_between_files():
    pq.write_table(pa.table({"s": [{"a": 1}]}), "1.parquet")
    pq.write_table(pa.table({"s": [{"b": "x", "a": 2.5}]}), "2.parquet")
    assert rows_of(".") == [{"s.a": 1, "s.b": None}, {"s.a": 2.5, "s.b": "x"}]
    assert rows_of(".", columns=["s"]) == [{"s": {"a": 1, "b": None}}, {"s": {"a": 2.5, "b": "x"}}]


def test_a_field_that_a_delta_table_gains():
    write = pytest.importorskip("deltalake").write_deltalake
    write("t", pa.table({"i": [0], "s": [{"a": 1}]}))
    later = pa.table({"i": [1], "s": [{"a": 2, "b": 3}], "n": [{"c": 4}]})
    write("t", later, mode="append", schema_mode="merge")
    assert sorted(rows_of("t"), key=lambda row: row["i"]) == [
        {"i": 0, "s.a": 1, "s.b": None, "n.c": None},
        {"i": 1, "s.a": 2, "s.b": 3, "n.c": 4},
    ]


def test_a_name_that_is_both_a_column_and_a_field():
    table = pa.table({"s": [{"a": 1, "b": 2}], "s.a": [3]})
    pq.write_table(table, "t.parquet")
    for data in ("t.parquet", table, table.to_pandas(types_mapper=pd.ArrowDtype)):
        with pytest.raises(ds.StrataError, match=r"'s\.a' names both a column and a field"):
            ds.sketch(data)
        assert rows_of(data, columns=["s.b"]) == [{"s.b": 2}]


def test_the_bin_command_bins_fields_and_keeps_structs():
    strata("bin", parquet(), "-o", "fields", "--bins", "4")
    assert pq.read_table("fields").column_names == LISTED
    assert set(pq.read_table("fields")["req.ms"].to_pylist()) <= {0, 1, 2, 3, 4, 255}
    strata("bin", "t.parquet", "-o", "kept", "--keep", "req")
    assert pq.read_table("kept").column_names == TABLE.column_names
    assert pq.read_table("kept")["req"].to_pylist() == TABLE["req"].to_pylist()
