"""Exact quantiles of columns that a task holds whole."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import SHAPES, columns, inverted_cdf, partitioned

import dask_strata as ds
from dask_strata.graphs import held as planning
from dask_strata.pipelines import exact
from dask_strata.sketches.exact import held

Q = np.append(np.arange(41) / 40, [0.07, 1e-9, 1 - 1e-9])
ROWS = 9000


@pytest.fixture
def by_passes(monkeypatch):
    """The names of the columns that were not answered in one read."""
    names, original = [], exact.quantiles_by_passes

    def watched(source, summary, *args):
        names.extend(summary.names)
        return original(source, summary, *args)

    monkeypatch.setattr(exact, "quantiles_by_passes", watched)
    return names


def test_no_quantiles_give_an_empty_frame():
    assert ds.exact_quantile(pd.DataFrame({"x": np.arange(ROWS)}), []).shape == (0, 1)


@pytest.mark.slow
@settings(max_examples=150)
@given(columns(), st.booleans())
def test_equals_numpy(column, nonzero):
    _, values, _ = column
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planning, "LEAST_ROWS", 0)
        patch.delattr(exact, "quantiles_by_passes")
        found = ds.exact_quantile(values, Q, nonzero=nonzero)[0]
    kept = values[values != 0] if nonzero else values
    if pd.isna(kept).all():
        assert found.isna().all()
    else:
        np.testing.assert_array_equal(found, inverted_cdf(kept, Q))


def typed_frame():
    rng = np.random.default_rng(0)
    numbers, null = rng.integers(-(10**6), 10**6, ROWS), rng.random(ROWS) < 0.3
    kinds = {
        "int16": pa.array(numbers // 100, pa.int16(), mask=null),
        "uint32": pa.array(numbers + 2**31, pa.uint32(), mask=null),
        "uint64": pa.array(np.abs(numbers).astype(np.uint64) << np.uint64(44), mask=null),
        "float": pa.array(np.where(numbers % 5, numbers / 7, np.nan), mask=null),
        "bool": pa.array(numbers > 0, mask=null),
        "decimal": pa.array([Decimal(int(n)) / 100 for n in numbers], mask=null),
        "zoned": pa.array(numbers, pa.timestamp("ms", "Asia/Tokyo"), mask=null),
        "date": pa.array(numbers.astype(np.int32) // 100, pa.date32(), mask=null),
        "never": pa.nulls(ROWS, pa.float32()),
    }
    return pa.table(kinds).to_pandas(types_mapper=pd.ArrowDtype)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["inverted_cdf", "linear", "nearest", "midpoint", "weibull"])
def test_every_type_equals_passes(method, by_passes):
    frame = typed_frame()
    found = ds.exact_quantile(frame, Q, method=method)
    assert not by_passes
    expected = ds.exact_quantile(partitioned(frame), Q, method=method)
    assert by_passes == list(frame)
    pd.testing.assert_frame_equal(found, expected, check_exact=True)


@pytest.fixture
def files(tmp_path):
    """A folder whose files differ in their columns and types, and all its rows."""
    rng = np.random.default_rng(1)
    first = pd.DataFrame({name: make(rng, ROWS) for name, make in SHAPES.items()}).assign(text="a")
    second = pd.DataFrame({"late": rng.normal(size=ROWS), "few": rng.normal(size=ROWS)})
    first.to_parquet(tmp_path / "a.parquet", row_group_size=1000)
    second.to_parquet(tmp_path / "b.parquet")
    values = {**first.drop(columns="text"), **second, "few": pd.concat([first.few, second.few])}
    return tmp_path, {name: inverted_cdf(own.to_numpy(), Q) for name, own in values.items()}


def assert_equal(found, expected):
    assert list(found) == list(expected)
    for name, values in expected.items():
        np.testing.assert_array_equal(found[name], values)


@pytest.mark.usefixtures("client")
def test_drifting_files_on_workers(files, by_passes):
    folder, expected = files
    assert_equal(ds.exact_quantile(folder, Q), expected)
    assert not by_passes


@pytest.mark.parametrize("nonzero", [False, True])
@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "i8", "u4", "u8"])
def test_a_column_that_repeats_in_some_files_only(tmp_path, by_passes, dtype, nonzero):
    rng, kept = np.random.default_rng(3), []
    top = np.iinfo(dtype).max // 100 if dtype[0] in "iu" else 0.37
    low = 0 if dtype[0] == "u" else -100
    for name, values in enumerate([rng.integers(low, 100, ROWS), rng.uniform(low, 100, ROWS)]):
        values, null = (values * float(top)).astype(dtype), rng.random(ROWS) < 0.1
        pq.write_table(pa.table({"x": pa.array(values, mask=null)}), tmp_path / f"{name}.parquet")
        kept.append(values[~null & ((values != 0) | (not nonzero))])
    found = ds.exact_quantile(ds.open_dataset(tmp_path, partition_size=40_000), Q, nonzero=nonzero)
    np.testing.assert_array_equal(found["x"], inverted_cdf(np.concatenate(kept), Q))
    assert not by_passes


def test_no_task_holds_more_than_its_budget(by_passes, monkeypatch):
    rng, n_rows, sizes = np.random.default_rng(2), 2**17, []
    frame = pd.DataFrame(rng.normal(size=(n_rows, 5)).astype(np.float32))
    frame[5] = rng.normal(size=n_rows)
    original = held.quantiles

    def watched(partitions, *args):
        partitions = list(partitions)
        sizes.append(sum(each.frame.memory_usage(index=False).sum() for each in partitions))
        return original(partitions, *args)

    monkeypatch.setattr(held, "quantiles", watched)
    monkeypatch.setattr(planning, "HELD_BYTES", 7 * n_rows)
    found = ds.exact_quantile(frame, Q)
    np.testing.assert_array_equal(found, np.quantile(frame, Q, axis=0, method="inverted_cdf"))
    assert by_passes == [5]
    assert max(sizes) <= 7 * n_rows


def test_objects_are_judged_by_their_values(by_passes):
    numbers = np.arange(ROWS)
    frame = pd.DataFrame(
        {"a": numbers.astype(object), "mixed": [1, "x"] * (ROWS // 2), "b": numbers}
    )
    assert ds.exact_quantile(frame, 1).to_dict() == {"a": ROWS - 1, "b": ROWS - 1}
    assert by_passes == ["a"]
    with pytest.raises(ds.StrataError, match="'mixed'"):
        ds.exact_quantile(frame, 1, columns=["b", "mixed"])
