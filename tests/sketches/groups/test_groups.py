"""Quantiles by group, against pandas and NumPy."""

import datetime as dt
import pickle
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import columns, cut_up, inverted_cdf, partitioned, rank_errors
from pandas.testing import assert_frame_equal

import dask_strata as ds
from dask_strata.graphs import exact_groups, groups
from dask_strata.pipelines.grouping import group_keys, grouped_columns

Q = [0, 1e-4, 0.01, 0.25, 0.5, 0.51, 0.95, 0.9999, 1]
KEYS = {
    "small": lambda rng, n: rng.integers(-2, 3, n).astype(np.int8),
    "many": lambda rng, n: rng.integers(0, n, n).astype(np.int32),
    "far apart": lambda rng, n: rng.choice([-(2**63), -7, 2**40, 2**63 - 1], n),
    "unsigned": lambda rng, n: rng.choice(np.array([0, 2**63, 2**64 - 1], np.uint64), n),
    "zipf": lambda rng, n: rng.zipf(1.5, n),
    "floats": lambda rng, n: rng.choice([0.5, -np.inf, np.nan, 0.0, 1e300], n),
    "flags": lambda rng, n: rng.random(n) < 0.1,
    "text": lambda rng, n: pd.Series(rng.choice(np.array(["", "é", "=1", "ab", None]), n)),
    "times": lambda rng, n: pd.to_datetime(rng.choice([0, 10**15, np.nan], n), utc=True),
    "dates": lambda rng, n: rng.choice([dt.date(2024, 2, 29), dt.date(1, 1, 1)], n),
    "decimals": lambda rng, n: rng.choice([Decimal("1.50"), Decimal("-0.25")], n),
    "ordered": lambda rng, n: pd.Categorical.from_codes(rng.integers(-1, 2, n), ["z", "a", "m"]),
}


def by_pandas(frame, by, names=("x",)):
    return frame.groupby(by, dropna=False, observed=True)[list(names)]


@pytest.fixture
def tight(monkeypatch):
    """Little enough memory that ranges go through the disk, and large groups through passes."""
    monkeypatch.setattr(exact_groups, "HELD_SHARE", 0)
    monkeypatch.setattr(exact_groups, "RANGE_BYTES", 30_000)


@pytest.mark.slow
@settings(max_examples=80)
@given(
    st.integers(0, 2**32),
    st.lists(st.sampled_from(sorted(KEYS)), min_size=1, max_size=3, unique=True),
    st.sampled_from([1, 40, 3000]),
    st.sampled_from(["linear", "lower", "higher", "midpoint"]),
    st.sampled_from([0.3, Q]),
)
def test_keys_of_every_kind_give_the_frame_that_pandas_gives(seed, by, n, method, q):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({name: KEYS[name](rng, n) for name in by})
    frame["x"] = np.where(rng.random(n) < 0.2, np.nan, rng.normal(size=n))
    frame["y"] = rng.integers(0, 100, n).astype(float)
    data, grouped = cut_up(frame, 4, rng), by_pandas(frame, by, "xy")
    found = ds.exact_quantile(data, q, by=by, method=method)
    assert_frame_equal(found, grouped.quantile(q, method), check_index_type=False)
    sketch = ds.sketch(data, by=by).compute()
    for own, expected in (sketch.count, grouped.count()), (sketch.max, grouped.max()):
        assert_frame_equal(own, expected, check_index_type=False)
    np.testing.assert_array_equal(sketch.missing.add(sketch.count)["x"], grouped.size())


def weighted_frame(column, n_groups):
    rng, values, weights = column
    frame = pd.DataFrame({"k": rng.zipf(1.7, len(values)) % n_groups, "x": values})
    return frame if weights is None else frame.assign(w=weights), None if weights is None else "w"


def each_group(frame):
    """The groups that have values with any weight."""
    for key, rows in frame.groupby("k"):
        values, weights = rows["x"].to_numpy(), rows["w"].to_numpy() if "w" in rows else None
        if (~pd.isna(values) & (True if weights is None else weights > 0)).any():
            yield key, values, weights


def check_guarantee(sketch, frame):
    found, proven, q = sketch.quantile(Q)["x"], sketch.rank_error_at(Q)["x"], np.array(Q)
    for key, values, weights in each_group(frame):
        answers = found[key].to_numpy().astype(values.dtype)
        assert (rank_errors(values, q, answers, weights) <= proven[key] + 1e-12).all()
        assert (proven[key] <= sketch.eps * np.minimum(1, 20 * np.minimum(q, 1 - q)) + 1e-10).all()
        assert proven[key].max() <= sketch.rank_error["x"][key] <= sketch.eps


@pytest.mark.slow
@given(
    columns(), st.sampled_from([1, 12]), st.sampled_from([1, 3, 20]), st.sampled_from([0.1, 1e-3])
)
@pytest.mark.usefixtures("kernels")
def test_each_group_has_the_whole_guarantee(column, n_groups, n_parts, eps):
    frame, weights = weighted_frame(column, n_groups)
    data = cut_up(frame, n_parts, column[0])
    check_guarantee(ds.sketch(data, by="k", weights=weights, eps=eps).compute(), frame)


def check_exact(column, n_groups):
    frame, weights = weighted_frame(column, n_groups)
    found = ds.exact_quantile(cut_up(frame, 3, column[0]), Q, by="k", weights=weights)["x"]
    for key, values, own in each_group(frame):
        answers = found[key].to_numpy().astype(values.dtype)
        if own is None or (own % 1 == 0).all():
            np.testing.assert_array_equal(answers, inverted_cdf(values, Q, own))
        else:
            assert rank_errors(values, np.array(Q), answers, own).max() < 1e-12


@pytest.mark.slow
@given(columns(), st.sampled_from([1, 12]))
@pytest.mark.usefixtures("kernels")
def test_exact_answers_equal_numpy(column, n_groups):
    check_exact(column, n_groups)


@pytest.mark.slow
@settings(max_examples=30)
@given(columns(), st.sampled_from([1, 12]))
@pytest.mark.usefixtures("tight", "kernels")
def test_exact_answers_equal_numpy_in_little_memory(column, n_groups):
    check_exact(column, n_groups)


@pytest.mark.usefixtures("tight")
def test_no_task_holds_more_than_a_range_and_nothing_stays_on_disk(monkeypatch, tmp_path):
    rng, sizes, original = np.random.default_rng(0), [], exact_groups.exact.selected
    frame = pd.DataFrame({"k": rng.zipf(1.2, 100_000) % 5000, "x": rng.normal(size=100_000)})

    def watched(pieces, *args):
        sizes.append(sum(8 * piece.values.size for piece in pieces))
        return original(pieces, *args)

    monkeypatch.setattr(exact_groups.exact, "selected", watched)
    with dask.config.set({"temporary-directory": str(tmp_path)}):
        found = ds.exact_quantile(cut_up(frame, 5, rng), Q, by="k", method="linear")
    assert_frame_equal(found, by_pandas(frame, "k").quantile(Q))
    assert max(sizes) <= 2 * exact_groups.RANGE_BYTES < 8 * frame["k"].value_counts().max()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("width", [1, 17])
def test_groups_are_weighed_with_or_without_their_values(width, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(9000, width))).add_prefix("x")
    frame.assign(k=(keys := rng.zipf(2, 9000) % 7)).to_parquet(tmp_path / "rows.parquet")
    data = grouped_columns(tmp_path, group_keys("k"), None, None, eps=0.1, nonzero=False)
    sizes = exact_groups._weighed(replace(data, feed=data.feed.counting(width)))
    found = dict(zip(sizes.keys[0].to_pylist(), sizes.sizes, strict=True))
    assert found == dict(enumerate(8 * width * np.bincount(keys)))


@pytest.mark.slow
@pytest.mark.parametrize("memory", ["ample", "tight"])
def test_workers_give_the_same_answers_and_bytes(client, request, memory, tmp_path):
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({"k": rng.zipf(1.3, 60_000).astype(str), "x": rng.normal(size=60_000)})
    data = cut_up(frame.assign(w=rng.random(60_000)), 10, rng)
    if memory == "tight":
        request.getfixturevalue("tight")
    found = ds.exact_quantile(data, Q, by="k", columns="x", method="linear")
    assert_frame_equal(found, by_pandas(frame, "k").quantile(Q), check_index_type=False)
    ds.sketch(data, by="k", weights="w", eps=0.05).compute().save(tmp_path / "workers")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(groups, "_MOST_RANGES", 1)
        alone = ds.sketch(data, by="k", weights="w", eps=0.05)
    alone.compute(scheduler="synchronous").save(tmp_path / "here")
    there, here = ((tmp_path / name / "manifest.json").read_text() for name in ("workers", "here"))
    assert there == here


@pytest.mark.slow
def test_very_many_partitions_are_merged_before_they_are_split(monkeypatch):
    rng = np.random.default_rng(2)
    frame = pd.DataFrame({"k": rng.integers(0, 9, 50_000), "x": rng.normal(size=50_000)})
    data = cut_up(frame, 100, rng)
    for most in 3, 512:
        monkeypatch.setattr(groups, "_MOST_SPLIT", most)
        sketch = ds.sketch(data, by="k", eps=0.05).compute()
        assert sketch.count["x"].sum() == 50_000
        check_guarantee(sketch, frame)


def test_a_range_travels_without_the_keys_of_the_others():
    frame = pd.DataFrame({"k": np.arange(100_000), "x": 1.0})
    whole = ds.sketch(frame, by="k").compute()._summary
    assert len(pickle.dumps(whole.between(0, 1000))) < len(pickle.dumps(whole)) / 50


def test_known_answers():
    first = pd.DataFrame({"k": list("abab"), "x": [1, 10, 2, 20]})
    data = partitioned(first, first.assign(x=[3, 30, 4, 40]))
    found = ds.exact_quantile(data, [0.25, 0.75], by="k", method="linear")
    assert found["x"].tolist() == [1.75, 3.25, 17.5, 32.5]
    nulls = pd.DataFrame({"k": [*"aabb", None], "x": [1, 3, 10, 30, 0]})
    found = ds.exact_quantile(nulls, by="k", method="linear")
    assert found["x"].tolist() == [2, 20, 0]
    assert found.index.isna().tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("keys", "index", "counts"),
    [
        ([pa.array([1], pa.int32()), pa.array([1], pa.int64()), None], [1, pd.NA], [2, 1]),
        ([pa.array(list(each)).dictionary_encode() for each in ("ab", "cb")], [*"abc"], [1, 2, 1]),
        ([pa.array([-0.0]), pa.array([0.0]), pa.array([0])], [0.0], [3]),
    ],
)
def test_groups_go_by_value_across_files_and_merges(keys, index, counts, tmp_path):
    paths = [tmp_path / f"{i}.parquet" for i in range(len(keys))]
    for path, key in zip(paths, keys, strict=True):
        table = {"x": [1.0]} if key is None else {"k": key, "x": np.ones(len(key))}
        pa.table(table).to_pandas().to_parquet(path)
    streamed = ds.Sketch(by="k")
    for path, key in zip(paths, keys, strict=True):
        streamed.update(pd.read_parquet(path).assign(**({"k": None} if key is None else {})))
    whole = ds.sketch(ds.open_dataset(paths, partition_size=1), by="k").compute()
    for sketch in whole, streamed:
        assert (sketch.count.index.tolist(), sketch.count["x"].tolist()) == (index, counts)


@pytest.mark.parametrize(
    "values",
    [
        pd.array([1, 2, None], "Int64"),
        pd.array([2**60 + 1, 2**60 + 3, None], "Int64"),
        pd.array([True, False, None], "boolean"),
        np.float32([1, 2, np.nan]),
        pd.to_datetime(["2024-01-01", "2024-01-02", None], utc=True),
        [Decimal("1.5"), Decimal("2.5"), None],
        [dt.date(2024, 1, 1), dt.date(2024, 1, 2), None],
    ],
    ids=str,
)
def test_a_group_without_values_appears_as_missing(values):
    frame = pd.DataFrame({"k": [1, 2, 3], "x": values})
    sketch = ds.sketch(frame, by="k").compute()
    assert sketch.count["x"].tolist() == [1, 1, 0]
    for found in sketch.quantile(0.5), ds.exact_quantile(frame, by="k"):
        assert found["x"].tolist()[:2] == frame["x"].tolist()[:2]
        assert pd.isna(found["x"][3])


@pytest.mark.slow
@pytest.mark.parametrize("nonzero", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("memory", ["ample", "tight"])
def test_sparse_columns(nonzero, weighted, memory, request):
    rng = np.random.default_rng(3)
    dense = rng.normal(size=(9000, 4)) * (rng.random((9000, 4)) < [0, 0.1, 0.9, 1])
    dense[rng.random(dense.shape) < 0.01] = np.nan
    dense[:, 0] = keys = rng.zipf(2, 9000) % 7
    weights = rng.integers(0, 4, 9000).astype(float) if weighted else None
    if memory == "tight":
        request.getfixturevalue("tight")
    data, options = scipy.sparse.csr_array(dense), {"weights": weights, "nonzero": nonzero}
    found = ds.exact_quantile(data, Q, by=0, **options)
    sketch = ds.sketch(data, by=0, **options).compute()
    for column in 1, 2, 3:
        values = np.where(nonzero & (dense[:, column] == 0), np.nan, dense[:, column])
        for key in range(7):
            own, own_weights = (
                values[keys == key],
                None if weights is None else weights[keys == key],
            )
            np.testing.assert_array_equal(found[column][key], inverted_cdf(own, Q, own_weights))
            assert sketch.count[column][key] == (~np.isnan(own)).sum()
            assert sketch.missing[column][key] == np.isnan(dense[keys == key, column]).sum()
            answers = sketch.quantile(Q)[column][key]
            assert rank_errors(own, np.array(Q), answers, own_weights).max() <= 1e-3


def test_cells_that_lack_a_gene_miss_it_in_their_group(tmp_path):
    anndata = pytest.importorskip("anndata")
    for name, gene, values in ("a", "g", [0, 4, 6]), ("b", "h", [1, 2]):
        matrix = scipy.sparse.csr_matrix(np.float32(values)[:, None])
        obs = pd.DataFrame({"type": "B"}, [f"{name}{i}" for i in range(len(values))])
        anndata.AnnData(matrix, obs, pd.DataFrame(index=[gene])).write(tmp_path / f"{name}.h5ad")
    sketch = ds.sketch(tmp_path, by="type").compute()
    assert (sketch.quantile(0.5)["g"]["B"], sketch.missing["g"]["B"]) == (4, 2)
    assert ds.exact_quantile(tmp_path, by="type").to_dict() == {"g": {"B": 4}, "h": {"B": 1}}


def test_hive_folders_and_intervals_are_keys(tmp_path):
    frame = pd.DataFrame({"month": [1, 1, 2, 10], "x": [1.0, 3, 5, 70]})
    frame.to_parquet(tmp_path / "hive", partition_cols=["month"])
    assert ds.exact_quantile(tmp_path / "hive", 1, by="month")["x"].to_dict() == {
        1: 3,
        2: 5,
        10: 70,
    }
    frame["band"] = pd.cut(frame["x"], [0, 4, 10, 100])
    found = ds.exact_quantile(frame, 1, by="band", columns="x")["x"]
    assert list(found.items()) == [("(0, 4]", 3), ("(4, 10]", 5), ("(10, 100]", 70)]


def test_uuids_come_back_as_text(tmp_path):
    ids = [UUID(int=2**127), None, UUID(int=255), UUID(int=255)]
    keys = pa.array([each and each.bytes for each in ids], pa.uuid())
    pq.write_table(pa.table({"id": keys, "x": [1, 2, 3, 4]}), tmp_path / "a.parquet")
    found = ds.exact_quantile(tmp_path, 1, by="id")["x"]
    assert found.tolist() == [4, 1, 2]
    assert found.index[:2].tolist() == [str(ids[2]), str(ids[0])]


def stored_example():
    rng = np.random.default_rng(4)
    keys = {"k": pd.Categorical.from_codes(rng.zipf(3, 600) % 3 - 1, ["z", "a"], ordered=True)}
    keys["t"] = (
        pd.Timestamp("2024-03-30", tz="Europe/Oslo") + pd.to_timedelta(range(600), "min") * 9
    )
    return pd.DataFrame({**keys, "x": rng.normal(size=600)}), ["k", pd.Grouper(key="t", freq="48h")]


@pytest.mark.slow
def test_sketches_update_merge_save_and_load(tmp_path):
    frame, by = stored_example()
    streamed = ds.Sketch(by=by, eps=0.1)
    assert streamed.quantile([0.5]).shape == (0, 0)
    for rows in np.array_split(np.arange(600), 5):
        streamed.update(frame.iloc[rows])
    streamed.save(tmp_path / "sketch")
    loaded = ds.Sketch.load(tmp_path / "sketch")
    assert_frame_equal(loaded.quantile(Q), streamed.quantile(Q))
    later = frame.assign(y=1).drop(columns="x")
    both = loaded.merge(ds.sketch(later, by=by, eps=0.1).compute()).update(frame)
    sizes = by_pandas(frame, by).size()
    expected = pd.DataFrame({"x": 2 * sizes, "y": sizes})
    assert_frame_equal(both.count, expected, check_index_type=False, check_categorical=False)
    np.testing.assert_array_equal(both.missing, expected[["y", "x"]])
    shares = by_pandas(frame.assign(x=frame["x"] <= 0.3), by).mean()
    assert ((both.cdf(0.3) - shares)["x"].abs() <= both.rank_error["x"] + 1e-15).all()


@pytest.mark.parametrize("name", ["sketch-2", "sketch-3"])
def test_each_stored_version_of_a_sketch_by_group_opens(name):
    frame, by = stored_example()
    old = ds.Sketch.load(Path(__file__).parents[2] / "fixtures" / name)
    assert_frame_equal(
        old.min, by_pandas(frame, by).min(), check_index_type=False, check_categorical=False
    )
    np.testing.assert_array_equal(old.update(frame).count, 2 * by_pandas(frame, by).count())


def test_no_rows_give_no_groups():
    frame = pd.DataFrame({"k": ["a"], "x": [1.0]})[:0]
    for found in (
        ds.exact_quantile(frame, Q, by="k"),
        ds.sketch(frame, by="k").compute().quantile(Q),
    ):
        assert (found.shape, found.index.names) == ((0, 1), ["k", None])


def test_a_group_takes_the_lesser_room_of_its_values_and_entries():
    rng = np.random.default_rng(5)
    for values, size in (rng.normal(size=100_000), 900_000), (rng.integers(0, 5, 100_000), 30_000):
        frame = pd.DataFrame({"k": rng.integers(0, 100, 100_000), "x": values})
        assert ds.sketch(frame, by="k").compute().__sizeof__() < size


@pytest.mark.slow
@pytest.mark.parametrize("memory", ["ample", "tight"])
def test_too_many_answers_are_refused(monkeypatch, memory, request):
    if memory == "tight":
        request.getfixturevalue("tight")
    monkeypatch.setattr("dask_strata.sketches.results.MOST_ANSWERS", 40_000)
    frame = pd.DataFrame({"k": np.arange(30_000), "x": 1.0})
    data = partitioned(*(frame[start : start + 3000] for start in range(0, 30_000, 3000)))
    assert len(ds.exact_quantile(data, 0.5, by="k")) == 30_000
    for call in lambda: ds.exact_quantile(data, [0, 1], by="k"), ds.sketch(data, by="k").compute:
        with pytest.raises(ds.StrataError, match="The most is 40,000 answers"):
            call()


@pytest.mark.parametrize(
    ("by", "message"),
    [
        ("nope", "no column 'nope'"),
        ([], "names no column"),
        (["k", "k"], "repeats 'k'"),
        (np.arange(2), "make them a column"),
        ("lists", "cannot be a key"),
        (pd.Grouper(key="k", freq="D"), "only timestamps and dates"),
    ],
)
def test_unusable_keys_are_refused(by, message):
    frame = pd.DataFrame({"k": [1, 2], "x": [1.0, 2.0], "lists": [[1], [2]]})
    with pytest.raises(ds.StrataError, match=message):
        ds.exact_quantile(frame, by=by)


def test_sketches_that_group_otherwise_do_not_mix():
    frame = pd.DataFrame({"k": [1, 2], "x": [1.0, 2.0]})
    grouped = ds.sketch(frame, by="k").compute()
    with pytest.raises(ds.StrataError, match="by 'k' cannot be merged with one by no key"):
        grouped.merge(ds.sketch(frame).compute())
    with pytest.raises(ds.StrataError, match="'k' is int64 and text"):
        grouped.update(frame).update(frame.assign(k="a"))
    assert grouped.count["x"].tolist() == [2, 2]
