import datetime as dt
import errno
import importlib.machinery
import itertools
import os
import pickle
import socket
import sys
import types
from decimal import Decimal

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dask_strata as ds
from dask_strata.pipelines.dataset import feed_for
from dask_strata.sources.paths import list_files

Q = [0, 0.1, 0.5, 0.77, 1]


def write(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def rows(data, **options):
    return ds.open_dataset(data, **options).to_dask_dataframe().compute()


def values(series):
    return [None if pd.isna(value) else value for value in series]


@pytest.mark.parametrize("partition_size", [1, "64MiB"])
@pytest.mark.parametrize("step", [1, -1])
def test_a_column_that_a_file_lacks_is_missing_there(tmp_path, step, partition_size):
    files = [
        write(tmp_path / "0.pq", {"a": [1, 2]}),
        write(tmp_path / "1.pq", {"c": [6], "a": [3]}),
    ]
    data = ds.open_dataset(files[::step], partition_size=partition_size)
    frame = data.to_dask_dataframe().compute().sort_values("a")
    assert values(frame["c"]) == [None, None, 6]
    assert data.dtypes.to_dict() == frame.dtypes.to_dict() == {"a": "int64", "c": "Int64"}
    sketch = ds.sketch(data).compute()
    assert (sketch.missing["c"], sketch.quantile(0.5)["c"]) == (2, 6)
    assert data.index.n_feature_sets == 2
    assert data.index.runs["label"].tolist() == [str(file) for file in files[::step]]


NOON = dt.datetime(2024, 1, 2, 12)
WIDENINGS = {
    "integers": ([pa.array([-1], pa.int8()), pa.array([255], pa.uint8())], "int16"),
    "floats": ([pa.array([1], pa.int16()), pa.array([0.5], pa.float32())], "float32"),
    "three": (
        [pa.array([2**24 + 1], pa.int32()), pa.array([0.5], pa.float32()), [2**60]],
        "float64",
    ),
    "unsigned": ([pa.array([2**64 - 1], pa.uint64()), [3]], "uint64"),
    "signed": ([pa.array([2**62], pa.uint64()), [-3]], "int64"),
    "nulls": ([[2**53 + 1, None], [None], pa.array([None], pa.float64())], "Int64"),
    "booleans": ([[True], pa.array([None], pa.string())], "boolean"),
    "text": ([pa.array(["a"]).dictionary_encode(), pa.array(["b"], pa.large_string())], "string"),
    "units": (
        [pa.array([NOON], pa.timestamp("ms")), pa.array([NOON], pa.timestamp("ns"))],
        "M8[ns]",
    ),
    "decimals": ([[Decimal("1.25")], [Decimal("100.5")], [7]], pd.ArrowDtype(pa.decimal128(22, 2))),
    "booleans and integers": ([[True], [2]], "int64"),
    "decimals and floats": ([[Decimal("1.5"), None], [2.5]], "float64"),
    "no rows": ([pa.array([], pa.string()), [1]], "int64"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("columns", "dtype"), WIDENINGS.values(), ids=WIDENINGS)
def test_types_widen_exactly_in_any_order(tmp_path, columns, dtype):
    files = [write(tmp_path / f"{i}.parquet", {"v": v}) for i, v in enumerate(columns)]
    for order in itertools.permutations(files):
        column = rows(list(order))["v"]
        assert column.dtype == dtype
        assert values(column) == [v for file in order for v in pq.read_table(file)["v"].to_pylist()]


def test_dates_and_zones_unite(tmp_path):
    write(
        tmp_path / "0.parquet", {"t": [NOON.date()], "z": pa.array([0], pa.timestamp("ms", "UTC"))}
    )
    write(
        tmp_path / "1.parquet", {"t": [NOON], "z": pa.array([0], pa.timestamp("us", "Asia/Tokyo"))}
    )
    frame = rows(tmp_path)
    assert frame["t"].tolist() == [dt.datetime(2024, 1, 2), NOON]
    assert frame["z"].tolist() == [pd.Timestamp(0, tz="UTC")] * 2


@pytest.mark.parametrize(
    "columns",
    [
        ([1], ["one"]),
        ([True], ["yes"]),
        ([2**53 + 1], [0.5]),
        ([2**63 - 1], [0.5]),
        (pa.array([2**63], pa.uint64()), [-1]),
        ([Decimal("1000000000000000.01")], [0.1]),
        ([NOON], [NOON.replace(tzinfo=dt.UTC)]),
        ([dt.datetime(9999, 1, 1)], pa.array([1], pa.timestamp("ns"))),
    ],
)
def test_a_conflict_names_the_column_and_both_files(tmp_path, columns):
    for name, column in zip(("left", "right"), columns, strict=True):
        write(tmp_path / f"{name}.parquet", {"price": column, "fine": [1]})
    with pytest.raises(ds.StrataError) as caught:
        rows(tmp_path)
    assert all(word in str(caught.value) for word in ("'price'", "left.parquet", "right.parquet"))
    assert rows(tmp_path, columns=["fine"])["fine"].tolist() == [1, 1]


def test_folders_give_hive_columns_and_pass_over_markers(tmp_path):
    root = tmp_path / "above=1" / "events[1]"
    folders = ["year=10/city=S%C3%A3o", "year=9/city=7", "year=__HIVE_DEFAULT_PARTITION__/city=x"]
    for i, folder in enumerate(folders):
        write(root / folder / "part.snappy.parquet", {"v": [i]})
    write(root / "_temporary" / "draft.parquet", {"v": [99]})
    for marker in ("_SUCCESS", ".part.crc", "README.md"):
        (root / marker).touch()
    frame = rows(root)
    assert {name: values(column) for name, column in frame.items()} == {
        "v": [1, 0, 2],
        "year": [9, 10, None],
        "city": ["7", "São", "x"],
    }
    assert rows(list_files(root)[:1]).to_dict("list") == {"v": [1], "year": [9], "city": ["7"]}


def test_globs_lists_links_and_urls(tmp_path, monkeypatch):
    files = [
        write(tmp_path / "d" / f"k={i}" / "p.parquet", {"v": [i], "k": [i + 0.5]}) for i in (1, 2)
    ]
    (tmp_path / "d" / "loop").symlink_to(tmp_path / "d")
    (tmp_path / "linked").mkdir()
    for i, file in enumerate(files):
        (tmp_path / "linked" / f"00000{i}_0").symlink_to(file)
        fsspec.filesystem("memory").put_file(str(file), f"/{tmp_path.name}/{i}.parquet")
    monkeypatch.chdir(tmp_path)
    places = ["d", "d/k=*", "d/k=?/*.parquet", files, "linked", f"file://{tmp_path}/d"]
    opened = [ds.open_dataset(place) for place in [*places, f"memory://{tmp_path.name}"]]
    monkeypatch.chdir("/")
    for data in opened:
        assert rows(data).to_dict("list") == {"v": [1, 2], "k": [1.5, 2.5]}


def test_no_file_of_a_folder_is_left_out_silently(tmp_path):
    write(tmp_path / "a.parquet", {"v": [1]})
    write(tmp_path / "b.backup", {"v": [2]})
    with pytest.warns(UserWarning, match="b.backup"):
        ds.open_dataset(tmp_path)
    (tmp_path / "b.backup").unlink()
    (tmp_path / "c.csv").write_text("v\n3\n")
    with pytest.raises(ds.StrataError, match="Set format"):
        ds.open_dataset(tmp_path)
    assert rows(tmp_path, format="csv")["v"].tolist() == [3]
    assert rows(sorted(tmp_path.iterdir()))["v"].tolist() == [1, 3]


def test_big_files_split_and_tiny_ones_share(tmp_path):
    big = write(tmp_path / "big.parquet", {"v": np.arange(10_000)}, row_group_size=1000)
    data = ds.open_dataset(big, partition_size="22kB")
    assert data.npartitions == 5
    assert data.to_dask_dataframe().divisions == (0, 2000, 4000, 6000, 8000, 9999)
    np.testing.assert_array_equal(rows(data)["v"], np.arange(10_000))
    assert len(pickle.dumps(feed_for(data).source.pieces[0])) < 1500
    tiny = [write(tmp_path / "tiny" / f"{i}.parquet", {"v": [i]}) for i in range(200)]
    assert ds.open_dataset(tiny).npartitions == 2
    assert rows(tmp_path / "tiny")["v"].tolist() == list(range(200))


def test_opening_reads_only_footers_and_a_pass_only_its_columns(tmp_path):
    file = write(tmp_path / "a.parquet", {"bad": np.arange(5000), "good": np.arange(5000)})
    content = bytearray(file.read_bytes())
    content[4:1000] = b"\xff" * 996
    file.write_bytes(content)
    assert ds.open_dataset(file).index.n_rows == 5000
    assert ds.sketch(file, columns=["good"]).compute().max["good"] == 4999
    with pytest.raises(ds.StrataError, match=r"a\.parquet"):
        ds.sketch(file).compute()


def test_pandas_indexes_are_columns_only_if_named(tmp_path):
    pd.DataFrame({"v": [1, 2]}, index=[7, 3]).to_parquet(tmp_path / "a.parquet")
    pd.DataFrame({"v": [3], "id": [9]}).set_index("id").to_parquet(tmp_path / "b.parquet")
    frame = rows(tmp_path)
    assert (frame.columns.tolist(), frame.index.tolist()) == (["v", "id"], [0, 1, 2])


def test_a_named_index_that_only_counts_is_a_column_too(tmp_path):
    frame = pd.DataFrame({"v": [1, 2, 3]}, pd.RangeIndex(9, 3, -2, name="id"))
    frame.to_parquet(tmp_path / "a.parquet", row_group_size=2)
    assert rows(tmp_path, columns=["id"], partition_size=1)["id"].tolist() == [9, 7, 5]


def test_a_file_of_no_rows_is_valid(tmp_path):
    empty = write(tmp_path / "0.parquet", {"v": pa.array([], pa.int32()), "w": pa.array([], "f4")})
    assert (rows(empty).shape, ds.open_dataset(empty).index.n_rows) == ((0, 2), 0)
    assert ds.sketch(empty).compute().count.to_dict() == {"v": 0, "w": 0}
    write(tmp_path / "1.parquet", {"v": [5]})
    sketch = ds.sketch(tmp_path).compute()
    assert (sketch.count.to_dict(), sketch.missing["w"]) == ({"v": 1, "w": 0}, 1)


@pytest.mark.parametrize("opened_first", [False, True])
@pytest.mark.parametrize("keep", [0, 100, None], ids=["zero bytes", "truncated", "vanished"])
def test_a_broken_file_is_named(tmp_path, keep, opened_first):
    write(tmp_path / "fine.parquet", {"v": [1]})
    file = write(tmp_path / "broken.parquet", {"v": [2]})
    if keep is None or opened_first:
        data = ds.open_dataset(tmp_path)
        assert not opened_first or data.npartitions == 1
    else:
        data = tmp_path
    file.unlink() if keep is None else file.write_bytes(file.read_bytes()[:keep])
    with pytest.raises(ds.StrataError, match=r"broken\.parquet"):
        ds.sketch(data).compute()


@pytest.mark.parametrize("protocol", ["file", "memory"])
def test_a_file_rewritten_at_the_same_size_and_time_is_refused(tmp_path, protocol):
    old, new = (write(tmp_path / f"{v}", {"v": [v]}).read_bytes() for v in (1, 2))
    fs, file = fsspec.filesystem(protocol), tmp_path / "a.parquet"
    fs.pipe(str(file), old)
    file.touch()
    os.utime(file, ns=(1, 1))
    data = ds.open_dataset(f"{protocol}://{file}")
    assert (rows(data)["v"].tolist(), len(old)) == ([1], len(new))
    fs.pipe(str(file), new)
    os.utime(file, ns=(1, 1))
    with pytest.raises(ds.StrataError, match=r"a\.parquet has changed"):
        rows(data)


def test_a_rewrite_under_the_same_footer_shows_in_the_time(tmp_path, monkeypatch):
    plain = {"compression": None, "use_dictionary": False}
    os.utime(file := write(tmp_path / "a.parquet", {"v": [0, 1, 9]}, **plain), ns=(1, 1))
    data = ds.open_dataset(file)
    assert data.npartitions == 1
    write(file, {"v": [0, 8, 9]}, **plain)
    with pytest.raises(ds.StrataError, match=r"a\.parquet has changed"):
        rows(data)
    # Each machine may have a copy of its own, made at another time.
    write(file, {"v": [0, 1, 9]}, **plain)
    monkeypatch.setattr(socket, "gethostname", lambda: "another")
    assert rows(data)["v"].tolist() == [0, 1, 9]


@pytest.mark.parametrize("number", [errno.EIO, errno.EMFILE, errno.ECONNRESET])
def test_a_fault_of_the_machine_is_not_called_damage(tmp_path, monkeypatch, number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    file = write(tmp_path / "a.parquet", {"v": [1]})
    monkeypatch.setattr(pa, "OSFile", fail)
    with pytest.raises(OSError, match=rf"a\.parquet: .*{os.strerror(number)}$") as caught:
        rows(file)
    assert pickle.loads(pickle.dumps(caught.value)).errno in (number, errno.EIO)


def test_spark_timestamps_past_2262_do_not_wrap(tmp_path):
    end = dt.datetime(9999, 12, 31)
    file = write(tmp_path / "a.parquet", {"t": [end]}, use_deprecated_int96_timestamps=True)
    assert rows(file)["t"].tolist() == [end]


@pytest.mark.slow
def test_files_of_many_writers_give_numpys_quantiles(shared_data):
    checked = 0
    for file in sorted((shared_data / "parquet-testing").glob("*.parquet")):
        table = pq.ParquetFile(file, coerce_int96_timestamp_unit="us").read()
        data = ds.open_dataset(file)
        nested = [field.name for field in table.schema if pa.types.is_nested(field.type)]
        while any(map(pa.types.is_struct, table.schema.types)):
            table = table.flatten()
        assert (data.index.n_rows, data.columns.tolist()) == (len(table), table.column_names)
        if nested:
            with pytest.raises(ds.StrataError, match=nested[0]):
                ds.sketch(data, columns=nested[:1])
        ordered = [
            field.name
            for field in table.schema
            if pa.types.is_primitive(field.type) or pa.types.is_decimal(field.type)
        ]
        if not ordered:
            continue
        found = ds.sketch(data, eps=1e-5).compute().quantile(Q)
        assert found.columns.tolist() == ordered, file.name
        for name in ordered:
            present = np.sort(table[name].drop_null().to_numpy())
            present = present[present == present]
            if len(present):
                ranks = np.quantile(np.arange(len(present)), Q, method="inverted_cdf")
                assert found[name].values.tolist() == present[ranks].tolist(), (file, name)
                checked += 1
    assert checked > 150


def test_cudf_is_asked_for_plain_numbers_only(tmp_path, monkeypatch):
    def read_parquet(path, columns, row_groups, use_pandas_metadata, dataset_kwargs):
        asked.append(columns)
        return pq.ParquetFile(path).read_row_groups(row_groups, columns).to_pandas()

    asked, cudf = [], types.ModuleType("cudf")
    cudf.__spec__, cudf.read_parquet = importlib.machinery.ModuleSpec("cudf", None), read_parquet
    monkeypatch.setitem(sys.modules, "cudf", cudf)
    (tmp_path / "k=3").mkdir()
    frame = pd.DataFrame({"v": [0.5, 1.5], "s": ["a", "b"], "id": [8.0, 5.0]}).set_index("id")
    frame.to_parquet(tmp_path / "k=3" / "a.parquet", row_group_size=1)
    for names in (["k", "id", "v"], ["v", "s"]):
        feed = feed_for(ds.open_dataset(tmp_path, columns=names, partition_size=1))
        host, device = (feed.source.pieces[1].read(feed.selection, d) for d in ("cpu", "cuda"))
        pd.testing.assert_frame_equal(device.frame[names], host.frame[names])
        assert feed.schema.names[device.frame_positions].tolist() == list(device.frame.columns)
    assert asked == [["v", "id"]]


@pytest.mark.gpu
def test_cudf_reads_what_the_host_reads(tmp_path):
    cudf = pytest.importorskip("cudf")
    write(tmp_path / "k=3" / "a.parquet", {"v": [0.5, None], "n": [2**53 + 1, None]})
    feed = feed_for(tmp_path)
    host, device = (feed.source.pieces[0].read(feed.selection, d) for d in ("cpu", "cuda"))
    assert isinstance(device.frame, cudf.DataFrame)
    assert device.frame.to_arrow().to_pydict() == pa.table(host.frame).to_pydict()
