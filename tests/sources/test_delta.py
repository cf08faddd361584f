import datetime as dt
import json
import os
import pickle
import shutil
import sys
from contextlib import nullcontext
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from commands import strata
from delta_tables import (
    actions,
    alter,
    append,
    commit,
    delete_by_vector,
    deltalake,
    read_by_deltalake,
)

import dask_strata as ds
from dask_strata.pipelines.dataset import feed_for
from dask_strata.sources import logs
from dask_strata.sources.paths import list_files

VECTORS = {"delta.enableDeletionVectors": "true"}


def rows(data, **options):
    return ds.open_dataset(data, **options).to_dask_dataframe().compute()


def records(table):
    return sorted(table.to_pylist(), key=repr)


def assert_as_deltalake_reads(path, version=None):
    flat = whole = read_by_deltalake(path, version)
    while any(map(pa.types.is_struct, flat.schema.types)):
        flat = flat.flatten()
    for expected, columns in [(flat, None), *[(whole, whole.column_names)] * (flat is not whole)]:
        found = rows(path, version=version, columns=columns)
        assert found.columns.tolist() == expected.column_names
        found = pa.Table.from_pandas(found, preserve_index=False).cast(expected.schema)
        assert records(found) == records(expected)
    assert ds.open_dataset(path, version=version).index.n_rows == len(expected)


def test_every_published_table(shared_data):
    tables = sorted((shared_data / "delta").iterdir())
    assert len(tables) >= 5
    for table in tables:
        for version in range(deltalake.DeltaTable(table).version() + 1):
            assert_as_deltalake_reads(table, version)
    assert rows(shared_data / "delta/simple_table")["id"].tolist() == [5, 7, 9]
    assert rows(shared_data / "delta/table-with-dv-small")["value"].tolist() == [*range(1, 9)]
    assert rows(shared_data / "delta/table_with_column_mapping")["Super Name"].count() == 5


@pytest.mark.parametrize("partition_by", [None, "part"])
def test_every_version_of_a_table_that_changes(tmp_path, partition_by):
    def some(start):
        ids = np.arange(start, start + 40)
        return pd.DataFrame({"id": ids, "part": ids % 3, "x": np.sin(ids)})

    append(tmp_path, some(0), partition_by=partition_by)
    append(tmp_path, some(40)).delete("x > 0.5")
    wider = some(80).assign(count=7, name="new")
    append(tmp_path, wider, schema_mode="merge").update({"x": "0"}, predicate="part = 1")
    table = deltalake.DeltaTable(tmp_path)
    table.create_checkpoint()
    table.optimize.compact()
    table.delete()
    append(tmp_path, pd.DataFrame({"part": [1], "x": ["a"]}), mode="overwrite",
           schema_mode="overwrite", partition_by=partition_by)  # fmt: skip
    deltalake.DeltaTable(tmp_path).restore(4)
    for version in range(deltalake.DeltaTable(tmp_path).version() + 1):
        assert_as_deltalake_reads(tmp_path, version)
    x = read_by_deltalake(tmp_path)["x"].to_numpy()
    expected = np.quantile(x, 0.9, method="inverted_cdf")
    assert ds.exact_quantile(tmp_path, 0.9, columns="x")["x"] == expected
    with pytest.raises(ds.StrataError, match="99"):
        ds.open_dataset(tmp_path, version=99)


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        (pa.string(), ["007", "a/b=c %20é", None]),
        (pa.int16(), [-1, 7, None]),
        (pa.bool_(), [True, False, None]),
        (pa.float64(), [0.5, -2.0, None]),
        (pa.date32(), [dt.date(2024, 1, 31), dt.date(1999, 2, 1), None]),
        (
            pa.timestamp("us", "UTC"),
            [dt.datetime(2024, 1, 31, 1, 2, 3), dt.datetime(2001, 1, 1), None],
        ),
        (pa.decimal128(5, 2), [Decimal("1.10"), Decimal("12.00"), None]),
    ],
    ids=lambda value: str(value) if isinstance(value, pa.DataType) else "",
)
def test_partition_values_have_their_declared_types(tmp_path, kind, values):
    append(tmp_path, pa.table({"p": pa.array(values, kind), "v": [0, 1, 2]}), partition_by="p")
    assert_as_deltalake_reads(tmp_path)
    pq.write_table(pa.table({"p": pa.array(values, kind)}), plain := tmp_path / "_plain.parquet")
    assert ds.open_dataset(tmp_path).dtypes["p"] == ds.open_dataset(plain).dtypes["p"]
    assert rows(tmp_path, filters=[("p", "==", values[1])])["v"].tolist() == [1]
    assert rows(tmp_path, filters=[("p", "is", None)])["v"].tolist() == [2]


def test_a_filter_opens_no_other_partition(tmp_path):
    append(tmp_path, pa.table({"p": [1, 2], "v": [10, 20]}), partition_by="p")
    shutil.rmtree(tmp_path / "p=1")
    assert rows(tmp_path, filters=[("p", "==", 2)])["v"].tolist() == [20]
    with pytest.raises(FileNotFoundError, match="p=1"):
        rows(tmp_path)


def test_a_deletion_vector_across_row_groups_partitions_and_filters(tmp_path):
    ids, small = np.arange(3000), deltalake.WriterProperties(max_row_group_size=250)
    table = tmp_path / "a table"
    columns = pa.table({"id": ids, "p": ["a b/c"] * 3000})
    append(table, columns, configuration=VECTORS, writer_properties=small, partition_by="p")
    deleted = np.union1d(np.random.default_rng(0).choice(2800, 700), np.arange(500, 1000))
    delete_by_vector(table, actions(table, "add")[0], deleted)
    kept = np.setdiff1d(ids, deleted)
    assert sorted(read_by_deltalake(table)["id"].to_pylist()) == kept.tolist()
    (tmp_path / "link").symlink_to(table)
    data = ds.open_dataset(tmp_path / "link", partition_size="5kB")
    assert data.npartitions > 3
    np.testing.assert_array_equal(rows(data)["id"], kept)
    assert len(pickle.dumps(feed_for(data).source.pieces[0])) < 2000
    for low, high in [(300, 1900), (500, 1000)]:
        found = rows(table, filters=[("id", ">=", low), ("id", "<", high)])
        np.testing.assert_array_equal(found["id"], kept[(kept >= low) & (kept < high)])


@pytest.mark.parametrize("mode", ["name", "id"])
def test_mapped_columns_are_renamed_swapped_and_dropped(tmp_path, mode):
    columns = {"a": [1, 2], "b": [3.5, 4.5], "c": ["x", "y"], "p": [7, 8], "s": [{"f": 1}, None]}
    configuration = {"delta.columnMapping.mode": mode}
    append(tmp_path, pa.table(columns), configuration=configuration, partition_by="p")
    assert_as_deltalake_reads(tmp_path)
    names = {"a": "b", "b": "a", "p": "p", "s": "new name"}
    alter(tmp_path, lambda old: [f | {"name": names[f["name"]]} for f in old if f["name"] in names])
    assert_as_deltalake_reads(tmp_path)
    assert rows(tmp_path, filters=[("a", ">", 4)])["b"].tolist() == [2]


def test_a_pandas_index_that_became_a_column_has_its_values(tmp_path):
    deltalake.write_deltalake(tmp_path, pd.DataFrame({"x": [1.5, 2.5, 3.5]}, [9, 3, 4]))
    assert_as_deltalake_reads(tmp_path)
    assert rows(tmp_path)["__index_level_0__"].tolist() == [9, 3, 4]


def test_a_table_without_rows_keeps_its_columns(tmp_path):
    append(tmp_path, pa.table({"p": ["a"], "v": [1.5]}), partition_by="p").delete()
    assert rows(tmp_path).dtypes.astype(str).to_dict() == {"p": "string", "v": "float64"}
    assert ds.sketch(tmp_path).compute().count.to_dict() == {"v": 0}
    assert rows(tmp_path, filters=[("p", "==", "a")]).empty


def test_tables_beside_tables_and_files(tmp_path):
    for year in (2023, 2024):
        append(tmp_path / f"year={year}", pa.table({"v": [year, 0]})).delete("v = 0")
    pq.write_table(pa.table({"v": [5]}), tmp_path / "z.parquet")
    found = rows(tmp_path)
    assert (found["v"].tolist(), found["year"].tolist()) == ([2023, 2024, 5], [2023, 2024, pd.NA])
    assert rows(f"{tmp_path}/year=*")["v"].tolist() == [2023, 2024]


@pytest.mark.parametrize("by_vector", [False, True])
def test_the_log_decides_however_a_file_is_reached(tmp_path, monkeypatch, by_vector):
    monkeypatch.chdir(tmp_path)
    orders, columns = tmp_path / "lake/orders", pa.table({"d": ["01"] * 3, "v": [5, 7, 900]})
    table = append(orders, columns, partition_by="d", configuration=VECTORS if by_vector else None)
    delete_by_vector(orders, actions(orders, "add")[0], [2]) if by_vector else table.delete("v>9")
    files = sorted(orders.glob("*/*.parquet"))
    os.mkdir("links"), os.symlink(orders / "d=01", "folder")
    for number, file in enumerate(files):
        os.symlink(file, f"links/{number}.parquet")
    ways = ["lake/**/*.parquet", "lake/**", "lake/orders/*", "lake/orders/d=01", "links", "folder"]
    for way in [*ways, ["lake", "folder", "links"], ["lake/orders", "lake/orders"]]:
        assert rows(way).to_dict("list") == {"d": ["01", "01"], "v": [5, 7]}, way
    with nullcontext() if by_vector else pytest.warns(UserWarning, match="orders' leaves out"):
        assert rows(files)["v"].tolist() == [5, 7]
    assert rows("folder", version=0)["v"].tolist() == [5, 7, 900]
    assert rows("lake/**/*.parquet", format="parquet")["v"].max() == 900


def test_a_part_of_a_table_is_only_that_part(tmp_path):
    table = append(tmp_path / "y=1", pa.table({"p": [1, 2, 3], "v": [1, 2, 3]}), partition_by="p")
    table.delete("p = 3")
    assert rows(f"{tmp_path}/*/p=[23]").to_dict("list") == {"p": [2], "v": [2], "y": [1]}
    with pytest.raises(ds.StrataError, match=r"table '.*y=1' leaves out .*set format to 'parquet'"):
        rows(tmp_path / "y=1/p=3")


def test_a_compaction_between_the_listing_and_the_log_loses_no_row(tmp_path, monkeypatch):
    def listing(*arguments):
        found = list_files(*arguments)
        table.optimize.compact()
        return found

    append(tmp_path, pa.table({"v": [1]}))
    table = append(tmp_path, pa.table({"v": [2]}))
    monkeypatch.setattr(logs, "list_files", listing)
    assert sorted(rows(f"{tmp_path}/*.parquet")["v"]) == [1, 2]


@pytest.mark.slow
def test_results_inside_a_table_are_not_its_files(tmp_path):
    append(tmp_path, pa.table({"v": [1.5, 2.5]}))
    strata("bin", tmp_path, "-o", tmp_path / "codes")
    assert rows(tmp_path / "codes")["v"].tolist() == [0, 1]


def test_a_mapping_mode_means_nothing_at_reader_version_1(tmp_path):
    append(tmp_path, pa.table({"v": [1, 2]}))
    mapped = {"delta.columnMapping.id": 1, "delta.columnMapping.physicalName": "col-1"}
    metadata = actions(tmp_path, "metaData")[-1]
    schema = json.loads(metadata["schemaString"])
    schema["fields"][0]["metadata"] = mapped
    metadata |= {"configuration": {"delta.columnMapping.mode": "name"}}
    commit(tmp_path, "SET", {"metaData": metadata | {"schemaString": json.dumps(schema)}})
    assert rows(tmp_path)["v"].tolist() == [1, 2]
    assert_as_deltalake_reads(tmp_path)


def test_a_column_without_a_field_id_is_the_writers_own(tmp_path):
    append(tmp_path, pa.table({"v": [1, 2]}), configuration={"delta.columnMapping.mode": "id"})
    [added] = actions(tmp_path, "add")
    stored = pq.ParquetFile(tmp_path / added["path"]).read()
    stored = stored.append_column("_change_type", pa.nulls(2, pa.string()))
    pq.write_table(stored, file := tmp_path / added["path"])
    commit(tmp_path, "UPDATE", {"add": added | {"size": file.stat().st_size}})
    assert rows(tmp_path).to_dict("list") == {"v": [1, 2]}


def test_without_the_extra(tmp_path, monkeypatch):
    append(tmp_path, pa.table({"v": [1]}))
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(ImportError, match=r'format.*pip install "deltalake>='):
        ds.open_dataset(tmp_path)
    assert rows(tmp_path, format="parquet")["v"].tolist() == [1]


@pytest.mark.parametrize("feature", ["someFutureFeature", "variantShredding", "catalogManaged"])
def test_a_feature_that_we_lack_is_named(tmp_path, feature):
    append(tmp_path, pa.table({"v": [1]}))
    features = {"readerFeatures": [feature], "writerFeatures": [feature]}
    commit(
        tmp_path,
        "UPGRADE",
        {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}},
    )
    with pytest.raises(ds.StrataError, match=f"(?i){feature}|catalog-managed"):
        ds.open_dataset(tmp_path)


def test_mistakes(tmp_path):
    append(table := tmp_path / "table", pa.table({"v": [1]}))
    [file] = table.glob("*.parquet")
    with pytest.raises(ds.StrataError, match="'version' is no option for parquet"):
        ds.open_dataset(file, format="parquet", version=0)
    with pytest.raises(ds.StrataError, match="version must be"):
        ds.open_dataset(table, version="latest")
    with pytest.raises(ds.StrataError, match="as its folder"):
        ds.open_dataset(file, format="delta")
    os.truncate(file, 100)
    with pytest.raises(ds.StrataError, match=file.name):
        rows(table)
    os.truncate(next(table.glob("_delta_log/*.json")), 100)
    with pytest.raises(ds.StrataError, match=r"log of the Delta table .*table"):
        ds.open_dataset(table)
