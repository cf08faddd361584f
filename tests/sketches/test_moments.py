import datetime as dt
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse

import dask_strata as ds
from dask_strata.sketches.backends import kernels_for

NAMES = "sum", "mean", "std"
FIXTURES = Path(__file__).parents[1] / "fixtures"


def sketched(frame, parts=3, **options):
    return ds.sketch(dd.from_pandas(frame, npartitions=parts), **options).compute()


def exactly(values, weights=None):
    """The sum, mean and standard deviation, in fractions."""
    values = [Fraction(value) for value in np.asarray(values).tolist()]
    weights = [1] * len(values) if weights is None else [*map(Fraction, weights.tolist())]
    total = sum(w * x for w, x in zip(weights, values, strict=True))
    mean = total / sum(weights)
    squares = sum(w * (x - mean) ** 2 for w, x in zip(weights, values, strict=True))
    return total, mean, float(squares / (sum(weights) - 1)) ** 0.5


@pytest.fixture(scope="module")
def frame():
    rng, n = np.random.default_rng(0), 9000
    frame = pd.DataFrame({
        "k": rng.choice(5, n, p=[0.7, 0.25, 0.03, 0.01, 0.01]),
        "wide": rng.lognormal(size=n) * rng.choice([-1, 0, 1], n),
        "narrow": rng.normal(size=n).astype("float32"),
        "repeats": rng.integers(-3, 9, n).astype("int16"),
        "whole": rng.integers(-(10**12), 10**12, n),
        "unsigned": rng.integers(0, 10**6, n).astype("uint64"),
        "flag": rng.random(n) < 0.3,
    })  # fmt: skip
    frame.loc[(rng.random(n) < 0.1) | (frame.k == 4), "wide"] = np.nan
    frame.loc[17, "k"] = 9
    return frame


def assert_like_pandas(sketch, frame, by):
    expected = frame.astype(float).groupby(frame[by]) if by else frame.astype(float)
    for name in NAMES:
        found = getattr(sketch, name)
        wanted = getattr(expected, name)()[sketch.columns]
        np.testing.assert_allclose(found.astype(float), wanted, rtol=1e-10, atol=1e-12)
        assert all(map(pd.Index.equals, found.axes, sketch.count.axes))


@pytest.mark.parametrize("by", [None, "k"])
@pytest.mark.parametrize("nonzero", [False, True])
def test_they_are_pandas_own(kernels, frame, by, nonzero):
    sketch = sketched(frame, by=by, eps=0.02, nonzero=nonzero)
    counted = frame.astype(float).mask(frame == 0) if nonzero else frame
    assert_like_pandas(sketch, counted.assign(k=frame.k) if by else counted, by)


@pytest.mark.parametrize("by", [None, "k"])
@pytest.mark.parametrize("dictionary", [False, True])
def test_pages_merges_and_storing_keep_them(frame, tmp_path, by, dictionary):
    frame[:5000].to_parquet(tmp_path / "a.parquet", use_dictionary=dictionary, row_group_size=3000)
    first = ds.sketch(tmp_path / "a.parquet", by=by, eps=0.02).compute()
    first.save(tmp_path / "first")
    rest = ds.Sketch(by=by, eps=0.02).update(frame[5000:8990].iloc[:, ::-1]).update(frame[8990:])
    assert_like_pandas(ds.Sketch.load(tmp_path / "first").merge(rest), frame, by)


@pytest.mark.parametrize("by", [None, "k"])
def test_weights_count_as_repeated_rows(kernels, frame, by):
    weights = np.random.default_rng(1).integers(0, 4, len(frame)) + (frame.k == 9)
    sketch = sketched(frame.assign(w=weights), by=by, weights="w", eps=0.02)
    assert_like_pandas(sketch, frame.loc[frame.index.repeat(weights)], by)


@pytest.mark.parametrize("weighted", [False, True])
def test_unstored_zeros_count(kernels, weighted):
    matrix = scipy.sparse.random(400, 3, 0.2, "csr", random_state=0)
    weights = np.arange(400) % 3 if weighted else np.ones(400, int)
    sketch = ds.sketch(matrix, weights=weights if weighted else None).compute()
    assert_like_pandas(sketch, pd.DataFrame(matrix.toarray().repeat(weights, axis=0)), None)


@pytest.mark.parametrize("by", [None, "k"])
@pytest.mark.parametrize("weighted", [False, True])
def test_nothing_cancels_far_from_zero(kernels, by, weighted):
    rng, n = np.random.default_rng(2), 2500
    noise = rng.integers(0, 100, n)
    frame = pd.DataFrame({
        "billion": 1e9 + rng.normal(size=n), "last digits": 1e15 + noise / 8,
        "highest": 2**63 - 1 - noise, "lowest": -(2**63) + noise,
        "unsigned": 2**64 - 1 - noise.astype("uint64"), "constant": 0.1,
        "any": rng.integers(-(2**63), 2**63 - 1, n),
    })  # fmt: skip
    weights = rng.lognormal(0, 3, n) if weighted else None
    sketch = sketched(frame.assign(k=0), by=by, weights=weights, eps=0.05)
    for column in frame:
        found = [np.ravel(getattr(sketch, name)[column])[0] for name in NAMES]
        total, mean, std = exactly(frame[column], weights)
        assert found[:2] == pytest.approx([float(total), float(mean)], rel=1e-14)
        assert found[2] == pytest.approx(std, rel=1e-11, abs=1e-30)


@pytest.mark.parametrize("repeats", [1, 3])
def test_whole_sums_are_exact_or_floats(kernels, repeats):
    large = np.random.default_rng(3).integers(2**61, 2**62, 300)
    column = np.tile(np.r_[large, 2**60 + 1, -large], repeats)
    frame = pd.DataFrame({"fits": column, "passes": np.abs(column), "x": 0.5})
    found = sketched(frame).sum
    assert int(found["fits"]) == repeats * (2**60 + 1)
    assert found["passes"] == float(sum(frame.passes.tolist()))
    for dtype in ("int64", "uint64"):
        most = np.iinfo(dtype).max
        assert ds.sketch(np.array([most - 5, 5], dtype)).compute().sum.tolist() == [most]
        assert ds.sketch(np.array([most - 5, 6], dtype)).compute().sum.tolist() == [most + 1.0]
    assert sketched(pd.DataFrame({"n": [1, 2, 3], "x": 0.5})).sum.dtype == float


@pytest.mark.filterwarnings("ignore:invalid value encountered in")
def test_infinities_and_too_few_values(kernels):
    far = np.full(2048, 1e9)
    columns = {
        "up": [1, np.inf, 2], "down": [-np.inf, -np.inf], "both": [np.inf, 0, -np.inf], "one": [3],
        "none": [], "late": np.r_[far[:1024], np.inf, far],
    }  # fmt: skip
    frame = pd.DataFrame({name: pd.Series(own, dtype=float) for name, own in columns.items()})
    for parts in (1, 2):
        assert_like_pandas(sketched(frame, parts), frame, None)
    for name in NAMES:
        assert getattr(ds.Sketch(), name).empty
        assert getattr(ds.Sketch(by="k"), name).empty


def test_the_largest_floats_overflow_only_their_spread(kernels):
    frame = pd.DataFrame({"apart": [1.5e308, -1.5e308, 8.0], "alike": 1e200})
    sketch = ds.sketch(frame).compute()
    assert sketch.sum.tolist() == [8, 3e200]
    assert sketch.std.tolist() == [np.inf, 0]


def test_times_keep_their_nanoseconds(kernels):
    start = pd.Timestamp("2026-03-01 00:00:00.000000001", tz="Europe/Oslo")
    steps = pd.to_timedelta([0, 100, 200, None], "ns")
    frame = pd.DataFrame({"when": start + steps, "took": steps, "k": [0, 0, 0, 1]})
    whole, grouped = sketched(frame), sketched(frame, by="k")
    for found in (whole.mean, grouped.mean.loc[0]):
        assert [found.when, found.took] == [start + steps[1], steps[1]]
    for found in (whole.std, grouped.std.loc[0]):
        assert [found.when, found.took] == [steps[1], steps[1]]
    assert grouped.sum.took.equals(frame.groupby("k").took.sum())
    assert grouped.sum.when.isna().all()
    assert grouped.mean.loc[1].isna().all()


def test_decimals_dates_and_long_durations():
    table = pa.table({
        "price": [Decimal("0.10"), Decimal("0.20"), Decimal("0.60")],
        "day": [dt.date(2026, 1, 1), dt.date(2026, 1, 2), None],
        "clock": [dt.time(1), dt.time(2), dt.time(3)],
        "age": pa.array([200 * 365 * 86_400 * 10**9] * 3, pa.duration("ns")),
    })  # fmt: skip
    sketch = ds.sketch(table.to_pandas(types_mapper=pd.ArrowDtype)).compute()
    assert sketch.sum.price == Decimal("0.90")
    assert sketch.sum.age.days == 600 * 365
    assert list(sketch.mean[:3]) == [0.3, pd.Timestamp("2026-01-01 12:00"), dt.time(2)]
    assert sketch.std.price == pytest.approx(np.std([0.1, 0.2, 0.6], ddof=1))
    assert sketch.std.clock == pd.Timedelta("1h")
    assert sketch.describe().loc["mean"].tolist() == sketch.mean.tolist()


@pytest.mark.parametrize("by", [None, "k"])
@pytest.mark.parametrize(
    ("first", "second", "mean"),
    [
        (Decimal("1.5"), Decimal("2.125"), 1.8125),
        (Decimal("1.5"), 2.5, 2.0),
        (np.uint64(1), -4, -1.5),
        (np.timedelta64(1, "s"), np.timedelta64(2, "ms"), pd.Timedelta("501ms")),
        (dt.date(2026, 1, 1), pd.Timestamp("2026-01-01 01:00"), pd.Timestamp("2026-01-01 00:30")),
    ],
)
def test_they_widen_with_their_columns(by, first, second, mean):
    frames = [pd.DataFrame({"k": 0, "x": [value] * 50}) for value in (first, second)]
    a, b = (ds.sketch(frame, columns="x", by=by).compute() for frame in frames)
    found = a.merge(b).mean
    assert found.x[0] == mean if by else found.x == mean


@pytest.mark.parametrize("name", ["sketch-1-untailed", "sketch-2"])
def test_a_sketch_stored_without_them_has_none_wherever_it_goes(tmp_path, name):
    old = ds.Sketch.load(FIXTURES / name)
    old.merge(old).save(tmp_path / "again")
    sketches = [old, ds.Sketch.load(tmp_path / "again")]
    if name != "sketch-2":
        sketches.append(ds.sketch(old.quantile([0.5])).compute().merge(old))
    for sketch in sketches:
        for statistic in NAMES:
            assert pd.isna(getattr(sketch, statistic)).to_numpy().all()
        assert sketch.describe().size


def test_any_ranges_pool_and_an_infinity_spoils_only_its_own():
    rng = np.random.default_rng(4)
    values = 1e9 + rng.integers(100, size=200).astype(float)
    values[60] = np.inf
    rows = np.column_stack([np.ones(200), values, np.zeros(200), np.zeros(200)])
    stops = np.r_[np.arange(1, 201), rng.integers(1, 201, 200)]
    starts = np.maximum(stops - np.r_[np.full(200, 7), rng.integers(1, 30, 200)], 0)
    found = kernels_for("cpu").pool(rows, starts, stops)
    windows = [values[start:stop] - 1e9 for start, stop in zip(starts, stops, strict=True)]
    with np.errstate(invalid="ignore"):
        wanted = [(len(x), (x + 1e9).sum(), 0, x.var() * len(x)) for x in windows]
    finite = np.isfinite(found[:, 1])
    np.testing.assert_array_equal(found[:, :3], np.array(wanted)[:, :3])
    np.testing.assert_allclose(found[finite], np.array(wanted)[finite], rtol=1e-12)
