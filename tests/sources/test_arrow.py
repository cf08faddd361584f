import datetime as dt
import pickle
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

import dask_strata as ds
from dask_strata.pipelines.dataset import feed_for
from dask_strata.sources import memory
from dask_strata.sources.arrow import tables

pl = pytest.importorskip("polars")

Q = [0, 0.3, 0.5, 1]
TABLE = pa.table(
    {
        "x": [2.5, None, float("nan"), -1.0, 7.0],
        "n": pa.array([1, 2, None, 2**53 + 1, 5]),
        "small": pa.array([1, 2, 3, 4, 5], pa.uint8()),
        "flag": [True, None, False, True, True],
        "time": pa.array([dt.datetime(2024, 1, d) for d in range(1, 6)], pa.timestamp("us", "UTC")),
        "day": [dt.date(2024, 2, d) for d in range(1, 6)],
        "price": pa.array([Decimal(f"{d}.10") for d in range(5)], pa.decimal128(5, 2)),
        "text": ["a", None, "a text too long to lie in a view", "b", "a"],
        "kind": pa.array(["u", "v", "u", None, "v"]).dictionary_encode(),
        "list": [[1], [], None, [2, 3], [4]],
    }
)


class OnlyAStream:
    def __init__(self, table):
        self.table = table

    def __arrow_c_stream__(self, requested_schema=None):
        return self.table.__arrow_c_stream__(requested_schema)


KINDS = {
    "table": lambda table: table,
    "chunks": lambda table: pa.concat_tables([table[:2], table[2:2], table[2:]]),
    "batch": lambda table: table.to_batches()[0],
    "reader": lambda table: table.to_reader(2),
    "polars": pl.from_arrow,
    "duckdb": lambda table: duckdb.connect().from_arrow(table),
    "dataset": pyarrow.dataset.dataset,
    "any": OnlyAStream,
}


def rows(data, **options):
    return ds.open_dataset(data, **options).to_dask_dataframe().compute()


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_type_gives_what_its_parquet_file_gives(tmp_path, kind):
    pq.write_table(TABLE, file := tmp_path / "a.parquet")
    data = ds.open_dataset(KINDS[kind](TABLE))
    assert data.columns.tolist() == TABLE.column_names
    assert rows(data).astype(object).isna().equals(rows(file).astype(object).isna())
    found, expected = (ds.sketch(each).compute() for each in (data, file))
    assert found.quantile(Q).to_dict() == expected.quantile(Q).to_dict()
    assert found.quantile(1)["n"] == 2**53 + 1
    for key, kept in [("text", "a"), ("kind", "v")]:
        found, expected = (ds.exact_quantile(d, 0.5, by=key, columns="small") for d in (data, file))
        assert found["small"].tolist() == expected["small"].tolist()
        assert rows(data, filters=[(key, "==", kept)])[key].tolist() == [kept, kept]


def test_nothing_is_copied_and_a_task_takes_only_its_rows(monkeypatch):
    monkeypatch.setattr(memory, "_CPU_MAX_VALUES", 20_000)
    frame = pl.DataFrame({"x": np.arange(100_000.0), "text": ["some words, " * 2] * 100_000})
    feed = feed_for(frame).select(["x"])
    piece = feed.source.pieces[1]
    read = piece.read(feed.selection, "cpu").column(0).to_numpy()
    assert np.shares_memory(read, frame["x"].to_numpy())
    pickled = pickle.dumps(piece)
    assert len(pickled) < frame.estimated_size() / 5
    np.testing.assert_array_equal(pickle.loads(pickled).read(feed.selection, "cpu").column(0), read)


@pytest.mark.parametrize("kind", ["polars", "parquet", "ipc"])
def test_text_inside_lists_and_structs_is_filtered(tmp_path, kind):
    tags = [["a", "a text too long to lie in a view"], None, ["b", None]]
    frame = pl.DataFrame(
        {
            "x": [1, 2, 3],
            "list": tags,
            "array": pl.Series(tags, dtype=pl.Array(pl.String, 2)),
            "struct": [{"tags": own, "bytes": b"c"} for own in tags],
        }
    )
    data, file = frame, tmp_path / "file"
    if kind == "parquet":
        frame = frame.drop("array")  # Arrow cannot read a missing one back.
        pq.write_table(pa.table(frame), data := file)
    elif kind == "ipc":
        frame.write_ipc(file)
        data = pyarrow.dataset.dataset(file, format="ipc")
    else:
        frame = data = frame.with_columns(kinds=pl.col("list").cast(pl.List(pl.Categorical)))
    for expected, columns in [
        (frame, frame.columns),
        (frame.unnest("struct", separator="."), None),
    ]:
        found = rows(data, columns=columns, filters=[("x", "!=", 1)])
        found = pa.Table.from_pandas(found, preserve_index=False)
        assert found.to_pylist() == expected.filter(pl.col("x") != 1).to_dicts()


def test_runs_of_equal_values_are_values():
    values = pa.array([4, 4, None, None, 9, 4])
    table = pa.table({"x": pyarrow.compute.run_end_encode(values)})
    assert rows(table)["x"].tolist() == [4, 4, pd.NA, pd.NA, 9, 4]
    assert ds.exact_quantile(table, [0.5, 1])["x"].tolist() == [4, 9]


def test_a_polars_type_that_arrow_lacks_is_named():
    frame = pl.DataFrame({"x": [1.5], "wide": pl.Series([1], dtype=pl.Int128)})
    with pytest.raises(ds.StrataError, match=r"'wide' .* is Int128.* Cast it"):
        ds.sketch(frame)


def test_one_column_and_no_rows():
    for column in (pl.Series("0", [3, 1, 2]), pa.array([3, 1, 2]), pa.chunked_array([[3], [1, 2]])):
        assert ds.exact_quantile(column, 0.5).tolist() == [2]
    for empty in (TABLE[:0], pl.from_arrow(TABLE[:0])):
        assert ds.sketch(empty).compute().count["x"] == 0


@pytest.mark.parametrize("bytes_in_memory", [2**29, 100])
def test_a_stream_is_read_once(monkeypatch, bytes_in_memory):
    monkeypatch.setattr(tables, "_STREAM_BYTES_IN_MEMORY", bytes_in_memory)
    table = pa.table({"x": np.arange(1001)})
    for stream in (table.to_reader(10), OnlyAStream(table.to_reader(10))):
        assert ds.exact_quantile(stream, 0.5)["x"] == 500
        with pytest.raises(ds.StrataError, match="only once"):
            ds.sketch(stream)
    codes = ds.QuantileBinner(2).fit_transform(table.to_reader(10))
    assert np.bincount(codes["x"]).tolist() in ([501, 500], [500, 501])


def test_a_stream_that_breaks_is_no_shorter_table():
    def batches():
        yield pa.record_batch({"x": [1]})
        raise OSError("the connection was lost")

    stream = pa.RecordBatchReader.from_batches(pa.schema({"x": "int64"}), batches())
    with pytest.raises(ds.StrataError, match="connection was lost"):
        ds.sketch(stream)


@pytest.mark.parametrize("estimator", [ds.QuantileBinner, ds.QuantileTransformer])
@pytest.mark.parametrize("kind", ["table", "polars"])
def test_transforms_give_the_kind_that_came(estimator, kind):
    data, fitted = KINDS[kind](TABLE), ["x", "small"]
    found = estimator(columns=fitted).fit_transform(data)
    assert type(found) is type(data)
    expected = estimator().fit_transform(TABLE.select(fitted).to_pandas())
    for name in fitted:
        np.testing.assert_array_equal(found[name].to_numpy(), expected[name])
    others = [name for name in TABLE.column_names if name not in fitted]
    assert found.select(others).equals(data.select(others))
    for output, library in [("pandas", pd), ("polars", pl)]:
        wrapped = estimator().set_output(transform=output).fit_transform(data.select(fitted))
        assert isinstance(wrapped, library.DataFrame)
        np.testing.assert_array_equal(wrapped["small"], expected["small"])


def test_weights_may_be_a_polars_series():
    frame = pl.DataFrame({"x": [1, 2, 3], "w": [1.0, 1.0, 5.0]})
    assert ds.sketch(frame.select("x"), weights=frame["w"]).compute().quantile(0.5)["x"] == 3


@pytest.mark.parametrize("format", ["parquet", "ipc"])
def test_a_pyarrow_dataset_keeps_its_partitions_schema_and_filter(tmp_path, format):
    table = pa.table({"x": np.arange(600), "year": np.repeat(np.int16([2023, 2024]), 300)})
    years = pyarrow.dataset.partitioning(table.select(["year"]).schema)
    pyarrow.dataset.write_dataset(
        table, tmp_path, format=format, partitioning=years, max_rows_per_group=50
    )
    dataset = pyarrow.dataset.dataset(tmp_path, format=format, partitioning=years)
    expected = table.to_pandas().astype({"x": "Int64"})
    pd.testing.assert_frame_equal(rows(dataset, partition_size="2kB"), expected)
    assert rows(dataset, filters=[("year", "==", 2024)])["x"].tolist() == [*range(300, 600)]
    few = dataset.filter(pyarrow.dataset.field("x") < 5)
    assert ds.sketch(few).compute().count["x"] == 5
    assert len(ds.QuantileBinner(4).fit_transform(dataset).compute()) == 600


@pytest.mark.parametrize("kind", ["pandas", "dask", "polars", "file"])
def test_any_column_can_be_the_index(tmp_path, kind):
    import dask.dataframe as dd

    frame = pd.DataFrame({"x": [4.0, 1, 3, 2], "id": [40, 10, 30, 20], "k": [1, 0, 1, 1]})
    frame.to_parquet(file := tmp_path / "a.parquet")
    given = {"pandas": frame, "dask": dd.from_pandas(frame, 2), "polars": pl.from_pandas(frame)}
    data = ds.open_dataset(given.get(kind, file), index="id", filters=[("k", "==", 1)])
    pd.testing.assert_frame_equal(rows(data), frame.query("k == 1").set_index("id"))
    assert ds.sketch(data).compute().columns.tolist() == ["x", "k"]
    codes = ds.QuantileBinner(3, columns="x").fit_transform(data).compute()
    assert codes["x"].to_dict() == {40: 2, 30: 1, 20: 0}
    assert rows(given.get(kind, file), index="id", columns="x").index.tolist() == [40, 10, 30, 20]
    with pytest.raises(ds.StrataError, match="no column 'ID'"):
        rows(given.get(kind, file), index="ID")


@pytest.mark.parametrize("in_memory", [0, 2**29])
def test_a_stream_may_hold_empty_slices(monkeypatch, in_memory):
    monkeypatch.setattr("dask_strata.sources.arrow.tables._STREAM_BYTES_IN_MEMORY", in_memory)
    batch = pa.record_batch({"k": list("abab"), "v": [1, 2, None, 4]})
    stream = lambda *batches: pa.RecordBatchReader.from_batches(batch.schema, batches)  # noqa: E731
    found = ds.exact_quantile(stream(batch, batch.slice(4, 0), batch[:1]), 1, by="k")
    assert found["v"].to_dict() == {"a": 1, "b": 4}
    assert ds.sketch(stream(batch.slice(2, 0))).compute().count["v"] == 0
