"""Time buckets equal pandas', however the rows are partitioned."""

import datetime as dt

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import cut_up
from pandas.api.typing import SeriesGroupBy

import dask_strata as ds

FIXED = ["15min", "h", "6h", "7h", "48h"]
CALENDAR = ["D", "3D", "W", "2W-WED", "MS", "ME", "2MS", "2ME", "QS", "QE", "YE", "B"]


def counts_by_pandas(frame, grouper):
    sizes = frame.groupby(grouper).size()
    return sizes[sizes > 0]


def assert_same(sketch, expected):
    found = sketch.count["x"]
    assert list(found.items()) == list(expected.items())


@pytest.mark.slow
@settings(max_examples=200)
@given(
    st.integers(0, 2**32),
    st.sampled_from(FIXED + CALENDAR),
    st.sampled_from([None, "UTC", "Europe/Oslo", "Asia/Kathmandu"]),
    st.sampled_from(["s", "ns"]),
    st.sampled_from([{}, {}, {"closed": "right"}, {"closed": "left"}, {"label": "right"}]),
    st.sampled_from([{}, {}, {"origin": "epoch"}, {"offset": "5min"}, {"origin": "start"}]),
)
def test_buckets_equal_pandas(seed, freq, zone, unit, sides, origin):
    rng = np.random.default_rng(seed)
    half_hours = rng.integers(0, 20_000, 200) + rng.integers(-(10**6), 10**6)
    times = pd.DatetimeIndex((half_hours * 1800).astype("M8[s]")).as_unit(unit)
    times = times.tz_localize("UTC").tz_convert(zone) if zone else times
    if zone and times.year.min() < 1987:
        return  # Offsets of odd minutes move even hourly buckets in pandas.
    options = {"key": "t", "freq": freq, **sides, **(origin if freq in FIXED else {})}
    frame = pd.DataFrame({"t": times, "x": 1.0})
    sketch = ds.sketch(cut_up(frame, 3, rng), by=pd.Grouper(**options)).compute()
    assert_same(sketch, counts_by_pandas(frame, pd.Grouper(**options)))


def test_the_day_on_which_clocks_change_has_23_hours():
    times = pd.date_range("2024-03-30", "2024-04-01 23:00", freq="h", tz="Europe/Oslo")
    sketch = ds.sketch(pd.DataFrame({"t": times, "x": 1}), by=pd.Grouper(key="t", freq="D"))
    assert sketch.compute().count["x"].tolist() == [24, 23, 24]


def test_dates_missing_times_and_far_sentinels():
    times = np.array(["2024-01-31", "2024-01-01", "NaT", "9999-12-31"], "M8[s]")
    for column in times, times.astype("M8[D]").astype(object):
        frame = pd.DataFrame({"t": column, "x": [1, 2, 3, 4]})
        found = ds.exact_quantile(frame, 1, by=pd.Grouper(key="t", freq="MS"))["x"]
        assert found.tolist() == [2, 4, 3]
        assert [str(each)[:10] for each in found.index] == ["2024-01-01", "9999-12-01", "NaT"]


@pytest.mark.parametrize("freq", ["7h", "3D", "2W", "2MS", "2ME"])
def test_later_rows_keep_the_buckets_of_the_first(freq):
    frame = pd.DataFrame({"t": pd.date_range("2023-01-03 05:00", periods=900, freq="11h"), "x": 1})
    by = pd.Grouper(key="t", freq=freq)
    sketch = ds.Sketch(by=by).update(frame[500:])
    labels = sketch.count.index
    found = sketch.update(frame[:500]).count["x"]
    assert found.sum() == 900
    assert labels.isin(found.index).all()
    assert found.index.isin(pd.date_range(found.index[0], found.index[-1], freq=freq)).all()


def test_sketches_with_other_buckets_do_not_merge():
    frame = pd.DataFrame({"t": pd.date_range("2024-01-01", periods=9), "x": 1})
    first, second, third = (
        ds.sketch(frame[start:], by=pd.Grouper(key="t", freq="3D")).compute() for start in (0, 1, 3)
    )
    assert first.merge(third).count["x"].tolist() == [3, 6, 6]
    with pytest.raises(ds.StrataError, match="different time buckets"):
        first.merge(second)


def test_days_of_two_zones_do_not_merge():
    times = pd.date_range("2024-01-01", periods=48, freq="h", tz="UTC")
    utc, tokyo = (pd.DataFrame({"t": times.tz_convert(z), "x": 1}) for z in ("UTC", "Asia/Tokyo"))
    sketch = ds.Sketch(by=pd.Grouper(key="t", freq="D")).update(utc)
    with pytest.raises(ds.StrataError, match="zones 'Asia/Tokyo', 'UTC'"):
        sketch.update(tokyo)
    sketch.update(utc.assign(t=times.tz_convert("Etc/UTC")))
    assert sketch.count["x"].tolist() == [48, 48]
    assert len(ds.Sketch(by="t").update(utc).update(tokyo).count) == 48


@pytest.mark.parametrize("freq", ["MS", "W", "3D"])
def test_dates_in_hive_folders_and_other_text_have_buckets(freq, tmp_path):
    frame = pd.DataFrame({"day": pd.date_range("2024-01-20", periods=9, freq="2D"), "x": 1})
    spelt = frame.assign(day=frame["day"].dt.strftime("%Y-%m-%d"))
    spelt.to_parquet(tmp_path, partition_cols=["day"])
    by = pd.Grouper(key="day", freq=freq)
    for data in tmp_path, spelt, spelt.astype({"day": "category"}):
        sketch = ds.sketch(data, by=by).compute()
        assert_same(sketch, counts_by_pandas(frame, pd.Grouper(key="day", freq=freq)))
    with pytest.raises(ds.StrataError, match=r"'day' holds the text '01/02/2024"):
        ds.exact_quantile(spelt.assign(day="01/02/2024"), by=by)


@pytest.mark.parametrize(
    ("end", "freq", "zone"),
    [("max", "W", None), ("max", "ME", None), ("min", "D", None), ("min", "h", None),
     ("max", "D", "Asia/Tokyo")],
)  # fmt: skip
def test_a_bucket_beyond_the_range_of_its_type_is_refused(end, freq, zone):
    ticks = [getattr(pd.Timestamp, end).value, pd.Timestamp("2024-05-05").value]
    table = pa.table({"t": pa.array(ticks, pa.timestamp("ns", zone)), "x": [1, 2]})
    with pytest.raises(ValueError, match=f"buckets of {freq}.* cannot hold"):
        ds.exact_quantile(table, by=pd.Grouper(key="t", freq=freq))


def test_buckets_may_count_from_the_year_1():
    days = [dt.date(1, 1, 1), dt.date(2024, 5, 5), dt.date(9999, 12, 31)]
    frame = pd.DataFrame({"t": np.array(days, "M8[us]"), "x": [1, 2, 3]})
    found = ds.exact_quantile(frame, by=pd.Grouper(key="t", freq="7D"))
    assert [each.date() for each in found.index] == [
        day - dt.timedelta((day - days[0]).days % 7) for day in days
    ]


@pytest.mark.slow
@pytest.mark.parametrize("closed", ["left", "right"])
@pytest.mark.parametrize("freq", ["2B", "3D", "2W", "5MS", "2BME", "3SMS", "2QE", "3YS"])
def test_times_that_lie_decades_apart_get_pandas_buckets(freq, closed):
    times = ["1990-03-03 05:00", "1990-03-09", "2005-07-31", "2005-08-01 01:00", "2031-01-01"]
    frame = pd.DataFrame({"t": pd.to_datetime(times, format="ISO8601"), "x": range(5)})
    by = lambda: pd.Grouper(key="t", freq=freq, closed=closed)  # noqa: E731
    expected = frame.groupby(by())["x"].max().dropna().to_dict()
    stream = ds.Sketch(by=by()).update(frame[:1]).update(frame[4:]).update(frame[1:4])
    assert stream.max["x"].to_dict() == expected


def test_no_business_days_are_made_up_to_the_year_9999(monkeypatch):
    days = np.array(["2024-05-06", "9999-12-14", "9999-12-15"], "M8[D]")
    made, size = [], SeriesGroupBy.size
    monkeypatch.setattr(SeriesGroupBy, "size", lambda own: made.append(own.ngroups) or size(own))
    frame = pd.DataFrame({"t": days.astype("M8[us]"), "x": [1, 2, 3]})
    found = ds.exact_quantile(frame, by=pd.Grouper(key="t", freq="2B"))
    starts = np.busday_offset(days, -(np.busday_count(days[0], days) % 2))
    assert [each.date() for each in found.index] == np.unique(starts).tolist()
    assert 0 < sum(made) < 100


def test_no_buckets_are_made_between_times_that_lie_far_apart(monkeypatch):
    days = [dt.date(1, 1, 1), dt.date(2024, 5, 5), dt.date(2024, 5, 6), dt.date(9999, 12, 20)]
    made, size = [], SeriesGroupBy.size
    monkeypatch.setattr(SeriesGroupBy, "size", lambda own: made.append(own.ngroups) or size(own))
    frame = pd.DataFrame({"t": np.array(days, "M8[us]"), "x": [1, 2, 3, 4]})
    found = ds.exact_quantile(frame, by=pd.Grouper(key="t", freq="W"))
    sundays = [day + dt.timedelta(6 - day.weekday()) for day in days]
    assert [each.date() for each in found.index] == sundays
    assert 0 < sum(made) < 100


@pytest.mark.parametrize("freq", ["D", "7D"])
@pytest.mark.parametrize("lines", ["", ",5\n,7\n"])
def test_a_file_without_any_time_has_the_missing_key(tmp_path, freq, lines):
    (tmp_path / "a.csv").write_text("t,x\n2024-01-31,1\n")
    (tmp_path / "b.csv").write_text("t,x\n" + lines)
    by, blank = pd.Grouper(key="t", freq=freq), pd.read_csv(tmp_path / "b.csv")
    dated, undated = (ds.sketch(tmp_path / f"{name}.csv", by=by).compute() for name in "ab")
    expected = [(pd.Timestamp("2024-01-31"), 1), *[(pd.NaT, len(blank))] * bool(lines)]
    assert list(undated.merge(dated).count["x"].items()) == expected
    assert list(dated.update(tmp_path / "b.csv").count["x"].items()) == expected
    with pytest.raises(TypeError, match="only timestamps and dates"):
        ds.exact_quantile(pd.DataFrame({"t": [1.5, np.nan], "x": 1}), by=by)
