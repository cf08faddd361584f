"""What a stored sketch answers, against pandas and NumPy on the raw rows."""

import numpy as np
import pandas as pd
import pytest
from oracles import SHAPES, WEIGHTS, cut_up, inverted_cdf, rank_errors

import dask_strata as ds
from dask_strata.sketches.exact.methods import METHODS

Q = np.array([0, 0.001, 0.1, 0.5, 0.77, 0.99, 1])
ZONES = [None, "America/New_York", "Asia/Kolkata", "Europe/London"]


def every(freq, **options):
    return pd.Grouper(key="time", freq=freq, **options)


def logs(rng, n, zone=None, days=4, shape="normal", weights="none", start="2026-03-06"):
    """Uneven, with gaps and missing keys. New York's clocks change on the 8th."""
    minutes = (rng.beta(0.6, 1.5, n) * days * 1440).astype(int)
    minutes += 180 * (minutes // 60 % 11 == 5)
    time = pd.Series(pd.Timestamp(start, tz=zone) + pd.to_timedelta(minutes, "min"))
    frame = pd.DataFrame(
        {
            "time": time,
            "host": rng.choice(["a", "b", None], n, p=[0.9, 0.08, 0.02]),
            "x": SHAPES[shape](rng, n),
            "y": np.where(rng.random(n) < 0.5, np.nan, minutes // 100 + rng.integers(0, 5, n)),
        }
    )
    own = WEIGHTS[weights](rng, n)
    return frame if own is None else frame.assign(w=own)


def sketch_of(frame, by, rng=None, **options):
    data = frame if rng is None else cut_up(frame, 3, rng)
    return ds.sketch(data, by=by, weights="w" if "w" in frame else None, **options).compute()


def grouped(frame, by):
    """The groups that have rows, in order, and the rows of each."""
    groups = frame.groupby(by, dropna=False, observed=True)
    sizes = groups.size()
    numbers = pd.Series(groups.ngroup(), frame.index)
    return sizes.index[sizes > 0], [rows for _, rows in frame.groupby(numbers)]


def check(asked, parts, eps):
    """Each row of the answers stands for one of `parts`."""
    found, errors = asked.quantile(Q), asked.rank_error_at(Q)
    for name in ("x", "y"):
        counts, bounds = (np.ravel(own[name]) for own in (asked.count, asked.rank_error))
        assert counts.tolist() == [rows[name].count() for rows in parts]
        assert np.ravel(asked.missing[name]).tolist() == [rows[name].isna().sum() for rows in parts]
        assert (bounds <= eps).all()
        point = pd.concat(parts)[name].dropna().iloc[0]
        shares = np.ravel(asked.cdf(point)[name])
        means, spreads = (np.ravel(own[name]) for own in (asked.mean, asked.std))
        for i, rows in enumerate(parts):
            values, weights = rows[name].to_numpy(), rows["w"].to_numpy() if "w" in rows else None
            answers, error = (
                own[name].iloc[i * len(Q) : (i + 1) * len(Q)] for own in (found, errors)
            )
            weight = rows[name].notna() * (1 if weights is None else weights)
            if not weight.sum():
                assert answers.isna().all()
                assert np.isnan(shares[i])
                continue
            known, own = values[weight > 0].astype(float), weight[weight > 0].to_numpy()
            if (size := np.abs(known).max()) < 1e100:
                mean = np.average(known, weights=own)
                assert means[i] == pytest.approx(mean, abs=1e-12 * size)
                if own.sum() > 1.001:
                    spread = np.sqrt((own * (known - mean) ** 2).sum() / (own.sum() - 1))
                    assert spreads[i] == pytest.approx(spread, rel=1e-6, abs=1e-12 * size)
            answers = answers.to_numpy(values.dtype)
            assert (rank_errors(values, Q, answers, weights) <= error + 1e-12).all()
            assert (error <= eps * np.minimum(1, 20 * np.minimum(Q, 1 - Q)) + 1e-10).all()
            assert (
                abs(shares[i] - weight[values <= point].sum() / weight.sum()) <= bounds[i] + 1e-12
            )
            if not bounds[i] and (weights is None or not (weights % 1).any()):
                np.testing.assert_array_equal(answers, inverted_cdf(values, Q, weights))


def check_sketch(sketch, frame, by):
    index, parts = grouped(frame, by) if by else (None, [frame])
    if by:
        assert sketch.count.index.to_frame().equals(index.to_frame())
    check(sketch, parts, sketch.eps)


def windows_of(frame, freq, window):
    index, parts = grouped(frame, ["host", every(freq)])
    hosts, times = pd.factorize(index.get_level_values(0))[0], index.get_level_values(1)
    inside = (
        np.flatnonzero((hosts == host) & (times <= time) & (times > time - pd.Timedelta(window)))
        for host, time in zip(hosts, times, strict=True)
    )
    return [pd.concat([parts[i] for i in own]) for own in inside]


def drawn(seed, n):
    rng, shapes = np.random.default_rng(seed), sorted(SHAPES)
    shape, weights = shapes[seed % len(shapes)], sorted(WEIGHTS)[seed % 3]
    return rng, logs(rng, n, ZONES[seed % 4], shape=shape, weights=weights)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16))
def test_any_chain_of_merges_filters_and_rollups_keeps_the_guarantee(seed, tmp_path):
    rng, frame = drawn(seed, 12_000)
    levels = [["host", every("15min")], [every("1h"), "host"], ["host", every("D")], ["host"], []]
    eps, pieces = rng.choice([0.1, 0.02]), np.array_split(rng.permutation(len(frame)), 3)
    rows = frame.iloc[pieces.pop()]
    sketch = sketch_of(rows, levels[0], rng, eps=eps)
    for level, by in enumerate(levels[1:]):
        sketch = sketch.rollup(by)
        if pieces and rng.random() < 0.6:
            more = frame.iloc[pieces.pop()]
            sketch = sketch.merge(sketch_of(more, levels[0], eps=eps).rollup(by))
            rows = pd.concat([rows, more])
        if level < 2 and rng.random() < 0.6:
            last = pd.Timestamp("2026-03-09", tz=frame["time"].dt.tz)
            sketch = sketch.filter([[("time", "<", "2026-03-09")], [("host", "==", "b")]])
            rows = rows[(rows["time"] < last) | (rows["host"] == "b")]
        if level == seed % 4:
            sketch.save(tmp_path / "stored")
            sketch = ds.Sketch.load(tmp_path / "stored")
        if level:
            check_sketch(sketch, rows, by)
    assert f"{len(rows):,} rows" in repr(sketch)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(0, 32, 5))
def test_rolling_windows_keep_the_guarantee(seed):
    rng, frame = drawn(seed, 9000)
    frame["time"] = frame["time"].dt.tz_convert("UTC") if seed % 4 else frame["time"]
    sketch, window = sketch_of(frame, ["host", every("6h")], rng, eps=0.05), f"{6 + seed // 2 * 6}h"
    rolling = sketch.rolling(window)
    assert rolling.count.index.equals(sketch.count.index)
    check(rolling, windows_of(frame, "6h", window), 0.05)


@pytest.mark.parametrize("weights", ["none", "uneven"])
def test_both_back_ends_roll_up_and_slide(kernels, weights):
    frame = logs(np.random.default_rng(0), 5000, days=2, weights=weights)
    sketch = sketch_of(frame, ["host", every("1h")], eps=0.1)
    check_sketch(sketch.rollup("host"), frame, ["host"])
    check(sketch.rollup(["host", every("12h")]).rolling("1D"), windows_of(frame, "12h", "1D"), 0.1)


def test_a_rollup_of_exact_groups_is_exact_and_one_of_others_is_small():
    frame = logs(np.random.default_rng(0), 60_000)
    exact = sketch_of(frame, every("1min"), eps=0.01, columns="x")
    assert exact.rank_error["x"].max() == 0
    np.testing.assert_array_equal(exact.rollup().quantile(Q)["x"], inverted_cdf(frame["x"], Q))
    assert exact.rollup(every("D")).rank_error["x"].max() == 0
    pruned = sketch_of(frame, every("1h"), eps=0.05, columns="x")
    assert pruned.rollup().__sizeof__() < pruned.__sizeof__() / 10


def test_a_heavy_bucket_leaves_nothing_behind_in_later_windows(kernels):
    time = pd.date_range("2026-01-01", periods=12, freq="20min")
    for heavy, light in (1e300, 1e-200), (1e-315, 5e-324):
        frame = pd.DataFrame({"time": time, "x": np.arange(12.0), "w": [heavy] * 3 + [light] * 9})
        rolling = sketch_of(frame, every("h")).rolling("2h")
        assert rolling.quantile(0.4)["x"].tolist() == [1, 1, 5, 8]
        assert rolling.quantile(1)["x"].tolist() == [2, 5, 8, 11]
        assert rolling.cdf(8)["x"].iloc[-1] == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("zone", "fine", "coarse"),
    [
        ("America/New_York", every("1h"), every("D")),
        ("America/Havana", every("30min"), every("D")),
        ("Asia/Kathmandu", every("1h"), every("W")),
        ("America/New_York", every("D"), every("W")),
        ("America/New_York", every("D"), every("3D")),
        (None, every("D"), every("ME")),
        (None, every("W"), every("2W")),
        (None, every("MS"), every("QE")),
        (None, every("1h", label="right"), every("7h")),
        (None, every("1h", closed="right"), every("D", closed="right", label="right")),
        (None, every("D", closed="right"), every("2D", closed="right", origin="epoch")),
        (None, every("1h"), every("D", offset="6h")),
    ],
)
def test_rolled_up_buckets_are_those_of_a_new_sketch(zone, fine, coarse):
    frame = logs(np.random.default_rng(0), 1500, zone, days=60, start="2026-03-05 13:01")
    frame.loc[::50, "time"] = pd.NaT
    found, wanted = sketch_of(frame, fine).rollup(coarse), sketch_of(frame, coarse)
    pd.testing.assert_frame_equal(found.quantile(Q), wanted.quantile(Q))
    assert found.merge(wanted).count.equals(2 * wanted.count)


@pytest.mark.parametrize(
    ("zone", "fine", "coarse"),
    [
        (None, every("W"), every("MS")),
        (None, every("2D"), every("W")),
        (None, every("D"), every("1h")),
        (None, every("2h"), every("3h")),
        (None, every("7h"), every("D")),
        (None, every("1h", closed="right"), every("D")),
        (None, every("1h", offset="30min"), every("D")),
        ("America/New_York", every("6h"), every("D")),
    ],
)
def test_buckets_that_do_not_nest_are_refused(zone, fine, coarse):
    sketch = sketch_of(logs(np.random.default_rng(0), 500, zone), fine)
    with pytest.raises(ValueError, match="do not nest"):
        sketch.rollup(coarse)


def test_plain_dates_and_categories_serve_as_keys():
    days = ["2026-01-30", "2026-01-31", "2026-02-01", "2026-02-03"]
    size = pd.Categorical(list("SLSM"), list("SML"), ordered=True)
    sketch = sketch_of(pd.DataFrame({"time": days, "size": size, "x": range(4)}), ["time", "size"])
    assert sketch.rollup(every("MS")).max["x"].tolist() == [1, 3]
    assert sketch.rollup("size").count["x"].to_dict() == {"S": 2, "M": 1, "L": 1}
    assert sketch.rollup("size").count.index.tolist() == list("SML")
    assert sketch.filter([("size", ">", "S")]).max["x"].tolist() == [1, 3]
    assert sketch.rolling("3D").count["x"].tolist() == [1, 1, 2, 1]
    assert sketch.rollup("time").rolling("3D").count["x"].tolist() == [1, 2, 3, 2]
    for ask in (lambda: sketch.rollup("x"), lambda: sketch.rollup().filter([("size", "==", "S")])):
        with pytest.raises(ValueError, match="is not a key of the sketch"):
            ask()
    with pytest.raises(ValueError, match="needs one time key"):
        sketch.rollup("size").rolling("1D")


@pytest.mark.parametrize(
    ("by", "filters", "cuts"),
    [
        (every("D"), [("time", ">=", "2026-03-08"), ("time", "<", "2026-03-09")], False),
        (every("D"), [("time", ">=", "2026-03-09 04:00Z")], False),
        (every("D"), [("time", ">=", "2026-03-09 05:00Z")], True),
        (every("D"), [("time", ">", "2026-03-08")], True),
        (every("D"), [("time", "<=", "2026-03-08")], True),
        (every("D"), [("time", "==", "2026-03-08")], True),
        (every("D"), [("time", "!=", "2026-03-08 12:00")], True),
        (every("D"), [("time", ">", "2026-03-08 10:00"), ("time", "<", "2026-03-08 11:00")], True),
        (every("D"), [("time", ">", "2020-03-08 10:00"), ("host", "is", None)], False),
        (every("D"), [[("time", "is", None)], [("host", "not in", ["a"])]], False),
        (every("W"), [("time", ">=", "2026-03-09")], False),
        (every("W"), [("time", ">=", "2026-03-08")], True),
        (every("h", label="right"), [("time", "<", "2026-03-07 09:00")], False),
        (every("h", closed="right"), [("time", "<=", "2026-03-07 09:00")], False),
        (every("h", closed="right"), [("time", "<", "2026-03-07 09:00")], True),
    ],
)
def test_a_filter_keeps_what_it_keeps_of_the_rows_or_is_refused(by, filters, cuts):
    frame = logs(np.random.default_rng(0), 2000, "America/New_York")
    frame.loc[::50, "time"] = pd.NaT
    sketch = sketch_of(frame, ["host", by])
    if cuts:
        with pytest.raises(
            ValueError, match=r"would cut a time bucket.* is \('time', '>=?', '2026"
        ):
            sketch.filter(filters)
        return
    found = sketch.filter(filters)
    wanted = ds.sketch(ds.open_dataset(frame, filters=filters), by=["host", by]).compute()
    pd.testing.assert_frame_equal(found.quantile(Q), wanted.quantile(Q), check_index_type=False)
    assert repr(found) == repr(wanted)


@pytest.mark.parametrize("kind", ["date32[pyarrow]", "M8[ns]", "str", "category"])
def test_a_filter_may_name_a_day_where_the_rows_had_dates(kind, tmp_path):
    days = pd.Series(pd.date_range("2026-03-02", periods=14).repeat(5))
    frame = pd.DataFrame({"time": days.astype(kind), "x": range(70)})
    sketch_of(frame, every("D"), np.random.default_rng(0)).save(tmp_path / "daily")
    daily, plain = ds.Sketch.load(tmp_path / "daily"), sketch_of(frame, "time")
    for sign, compare in {"==": days.eq, "!=": days.ne, "<=": days.le, ">": days.gt}.items():
        for day in ("2026-03-08", "2026-03-08 12:00"):
            wanted = frame.x[compare(pd.Timestamp(day))].sum()
            assert daily.filter([("time", sign, day)]).sum["x"].sum() == wanted
    for weekly in (daily.rollup(every("W")), plain.rollup(every("W"))):
        assert weekly.filter([("time", "<=", "2026-03-08")]).count["x"].tolist() == [35]
        with pytest.raises(ValueError, match="would cut"):
            weekly.filter([("time", "==", "2026-03-08")])


def test_one_time_of_day_among_dates_is_not_cut_off(tmp_path):
    frame = pd.DataFrame({"time": [pd.Timestamp("2026-03-08")] * 100, "x": 1})
    dated = sketch_of(frame, every("D"))
    frame.loc[99, "time"] += pd.Timedelta("1s")
    dated.merge(sketch_of(frame, every("D"), np.random.default_rng(0))).save(tmp_path / "both")
    both, plain = ds.Sketch.load(tmp_path / "both"), sketch_of(frame, "time")
    for sketch in (both, both.rollup(every("W")), plain.rollup(every("D")), dated.update(frame)):
        with pytest.raises(ValueError, match="would cut"):
            sketch.filter([("time", "<=", "2026-03-08")])


def test_buckets_do_not_count_from_a_first_time_that_is_not_known():
    frame = logs(np.random.default_rng(0), 50, start="2026-03-06 00:20")
    coarse = every("6h", origin="start")
    with pytest.raises(ValueError, match="not its earliest time"):
        sketch_of(frame, every("h")).rollup(coarse)
    found = sketch_of(frame, every("h", origin="start")).rollup(coarse).count
    pd.testing.assert_frame_equal(found, sketch_of(frame, coarse).count)


@pytest.mark.parametrize("kind", ["M8[ns]", "str"])
def test_a_filter_does_not_hide_which_key_is_the_time(kind):
    days = pd.Series(pd.date_range("2026-03-02", periods=3)).astype(kind)
    frame = pd.DataFrame({"host": ["a", None, None], "time": days, "x": 1})
    sketch = sketch_of(frame, ["host", "time"])
    assert sketch.filter([("host", "is", None)]).rolling("2D").count["x"].tolist() == [1, 2]
    assert sketch.filter([("host", "==", "b")]).rolling("2D").count.empty
    with pytest.raises(ValueError, match="up to 292 years"):
        sketch.rolling("99999999999999h")


def test_a_series_of_points_is_not_matched_by_the_numbers_of_its_rows():
    array = np.random.default_rng(0).random((100, 3))
    sketch, column = ds.sketch(array).compute(), pd.Series(array[:, 0])
    for points in (column[column > 0.1], sketch.quantile([0, 0.5, 1])[0]):
        np.testing.assert_allclose(
            sketch.cdf(points), (array <= points.values[:, None, None]).mean(1)
        )
    limits = {2: 1.0, 7: 0.5}
    for given in (limits, pd.Series(limits).rename_axis("column"), pd.Series(limits).iloc[:1]):
        np.testing.assert_array_equal(sketch.cdf(given), [np.nan, np.nan, 1])


@pytest.mark.parametrize("eps", [0.001, 0.5])
def test_a_sketch_without_groups_left_answers_everything(kernels, eps, tmp_path):
    by = ["host", every("D")]
    whole = sketch_of(logs(np.random.default_rng(0), 300), by, eps=eps)
    whole.filter([("host", "==", "z")]).save(tmp_path / "none")
    for none in ds.Sketch.load(tmp_path / "none"), ds.Sketch(by=by):
        none = none.filter([("time", ">=", "2026-01-01")])
        assert none.rollup(every("W")).quantile(Q, method="linear").empty
        assert none.rolling("2D").to_frame(Q).empty
        assert none.rolling("2D").cdf({"a": 1}).empty
        assert none.distance(whole).empty
        assert none.rollup().count.sum() == 0
        assert none.rollup().quantile().isna().all()
        assert none.merge(whole).count.equals(whole.count)


@pytest.mark.parametrize("zone", ["America/New_York", "America/Havana"])
def test_windows_of_days_and_months_follow_the_calendar(zone):
    time = pd.date_range("2026-01-01 12:00", "2026-12-31 12:00", freq="D", tz=zone)
    frame = pd.DataFrame({"time": time.insert(0, pd.NaT), "x": 1})
    daily = sketch_of(frame, every("D"))
    for window in "7D", "1W", pd.Timedelta(days=7):
        assert daily.rolling(window).count["x"].tolist() == [*range(1, 7), *[7] * 359]
    for freq in "MS", "ME":
        months = daily.rollup(every(freq))
        wanted = months.count["x"].iloc[:-1].rolling(3, min_periods=1).sum()
        assert months.rolling(f"3{freq}").count["x"].tolist() == wanted.tolist()
    for window in "36h", "1MS", "-1D", 7, "soon", None:
        with pytest.raises(ValueError, match="window"):
            daily.rolling(window)


def test_windows_are_pandas_own_where_time_is_the_first_key():
    frame = logs(np.random.default_rng(0), 600, "America/New_York").dropna(subset="host")
    frame["time"] = frame["time"].dt.floor("h")
    rolling = sketch_of(frame, [every("h"), "host"]).rolling("5h")
    rows = frame.sort_values("time").set_index("time").groupby("host")["x"].rolling("5h")
    wanted = rows.quantile(0.9).groupby(["time", "host"]).last()
    pd.testing.assert_series_equal(rolling.quantile(0.9, method="linear")["x"], wanted)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_is_exact_or_within_its_error(method):
    frame = logs(np.random.default_rng(0), 900, shape="zipf")
    for by in None, "host":
        found = sketch_of(frame, by).quantile(Q, method=method)
        pd.testing.assert_frame_equal(found, ds.exact_quantile(frame, Q, by=by, method=method))
    ranks = np.random.default_rng(0).permutation(20_000)
    sketch = sketch_of(pd.DataFrame({"x": ranks}), None, eps=0.02)
    missed = np.abs(sketch.quantile(Q, method=method)["x"] - np.quantile(ranks, Q, method=method))
    error = sketch.rank_error_at(Q, method=method)["x"]
    assert 0 < missed.max() < 400
    # A rank on the border between two rows is served by either.
    assert (missed <= error * len(ranks) + (method == "inverted_cdf") + 1e-6).all()


def test_weights_have_one_method():
    sketch = sketch_of(logs(np.random.default_rng(0), 50, weights="whole"), every("D"))
    for asked in sketch, sketch.rollup(), sketch.rolling("1D"):
        with pytest.raises(ValueError, match="With weights"):
            asked.quantile(method="linear")


def test_thresholds_are_matched_by_their_labels():
    frame, by = logs(np.random.default_rng(0), 900), ["host", every("D")]
    sketch, (index, parts) = sketch_of(frame, by), grouped(frame, by)

    def same(given, limit, asked=sketch, parts=parts):
        wanted = [
            [np.nan if pd.isna(t := limit(i, c)) else (p[c].dropna() <= t).mean() for c in "xy"]
            for i, p in enumerate(parts)
        ]
        np.testing.assert_allclose(asked.cdf(given), wanted)

    hosts = {"b": 20, None: 0.1, "a": -1.5, "gone": 0}
    of_host = [hosts[None if pd.isna(host) else host] for host, _ in index]
    medians = sketch.quantile()
    same({"y": 9, "x": 0.5}, lambda _, c: {"y": 9, "x": 0.5}[c])
    same(pd.Series({"y": 9}), lambda _, c: {"y": 9}.get(c))
    same(hosts, lambda i, _: of_host[i])
    same(pd.Series(hosts).rename_axis("host"), lambda i, _: of_host[i])
    same(medians["x"][::-1], lambda i, _: medians["x"].iloc[i])
    same(medians["x"].swaplevel(), lambda i, _: medians["x"].iloc[i])
    same({index[1]: 0.3}, lambda i, _: 0.3 if i == 1 else None)
    same(medians.iloc[::-1, ::-1], lambda i, c: medians[c].iloc[i])
    same(
        medians, lambda i, c: medians[c].iloc[i], sketch.rolling("2D"), windows_of(frame, "D", "2D")
    )
    pd.testing.assert_frame_equal(sketch.cdf(pd.Series([0.5, 9])), sketch.cdf([0.5, 9]))
    for given, problem in [
        ({"z": 1}, "name no column or group"),
        (medians.add_prefix("_"), "name no column"),
        (medians.reset_index(drop=True), "name no group"),
        ({"x": "2026-01-01"}, "cannot be compared"),
        (pd.Series([1, 2], ["a", "a"]), "two thresholds"),
    ]:
        with pytest.raises(ValueError, match=problem):
            sketch.cdf(given)


def test_thresholds_keep_each_columns_type():
    time = pd.date_range("2026-01-01", periods=4, tz="Asia/Tokyo")
    big, small = 2**60 + np.arange(4), np.float32([0.1, 0.2, 0.3, 0.4])
    frame = pd.DataFrame(
        {"t": time, "big": big, "small": small, "u": np.arange(4, dtype=np.uint64)}
    )
    sketch = sketch_of(frame, None)
    shares = sketch.cdf(sketch.quantile([0.25, 0.75]))
    assert shares.to_dict("list") == {name: [0.25, 0.75] for name in frame}
    assert sketch.cdf(sketch.quantile()).tolist() == [0.5] * 4
    assert sketch.cdf(pd.Series({"small": 0.1, "u": -0.5})).tolist()[2:] == [0.25, 0]
    numbered = sketch_of(pd.DataFrame({"k": [0, 1, 2], "x": 5}), "k")
    assert numbered.cdf(pd.Series([4, 5, 6]))["x"].tolist() == [0, 1, 1]
    assert len(numbered.cdf(pd.Series([4, 5]))) == 6


def test_a_flat_frame_has_the_keys_and_q():
    sketch = sketch_of(pd.DataFrame({"k": list("aab"), "x": [1, 2, 5]}), "k")
    wanted = {"k": list("aabb"), "q": [0.5, 1] * 2, "x": [1, 2, 5, 5]}
    assert sketch.to_frame([0.5, 1]).to_dict("list") == wanted
    assert sketch.rollup().to_frame(0.75, method="linear").to_dict("list") == {
        "q": [0.75],
        "x": [3.5],
    }
    assert sketch_of(pd.DataFrame({"q": [7]}), None).to_frame().to_dict("list") == {
        "q_": [0.5],
        "q": [7],
    }


@pytest.mark.parametrize("eps", [0.001, 0.05])
def test_distances_are_those_of_the_rows(eps):
    rng = np.random.default_rng(0)
    old, new = logs(rng, 900), logs(rng, 700, shape="zipf")[["y", "x", "host"]]
    new = new[new["host"] != "b"]
    a, b = (sketch_of(rows, "host", eps=eps) for rows in (old, new))
    found, whole = a.distance(b), a.rollup().distance(b.rollup())
    assert found.index.get_level_values(-1).tolist() == list("xyxy")
    assert (found["error"].max() > 0) == (eps > 0.001)
    pairs = [[rows[rows["host"].isin([host])] for rows in (old, new)] for host in ("a", None)]
    samples = [[rows[c].dropna() for rows in pair] for pair in [*pairs, (old, new)] for c in "xy"]
    for (one, other), (distance, error) in zip(
        samples, [*found.values, *whole.values], strict=True
    ):
        steps = np.r_[one, other][:, None]
        true = np.abs((one.values <= steps).mean(1) - (other.values <= steps).mean(1)).max()
        assert abs(distance - true) <= error + 1e-12
    with pytest.raises(ValueError, match="Roll them up"):
        a.distance(b.rollup())


@pytest.mark.parametrize("weights", sorted(WEIGHTS))
def test_a_stored_sketch_is_small_and_loses_no_bit(weights, tmp_path):
    frame = logs(np.random.default_rng(0), 30_000, shape="int64", weights=weights)
    sketch = sketch_of(frame, "host", eps=0.002)
    sketch.save(tmp_path)
    before, after = sketch._summary, ds.Sketch.load(tmp_path)._summary
    for old, new in zip(before.by_column, after.by_column, strict=True):
        assert [own.tobytes() for own in old.arrays] == [own.tobytes() for own in new.arrays]
    if weights != "uneven":
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 0.7 * sketch.__sizeof__()


@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
def test_dates_that_stand_for_unknown_ones_do_not_get_in_the_way(zone):
    time = pd.Series(np.array(["0001-01-05", "2026-01-01", "2026-01-02", "9999-12-30"], "M8[s]"))
    time = time if zone is None else time.dt.tz_localize("UTC").dt.tz_convert(zone)
    daily = sketch_of(pd.DataFrame({"time": time, "x": 1}), every("D"))
    assert daily.rolling("7D").count["x"].tolist() == [1, 1, 2, 1]
    assert daily.rollup(every("YS")).count["x"].tolist() == [1, 2, 1]
    assert len(daily.filter([("time", ">=", "2026-01-02")]).count) == 2
