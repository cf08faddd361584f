import datetime as dt

import pandas as pd
import pyarrow as pa
import pytest

import dask_strata as ds
from dask_strata.columns.iso_times import iso_times

ZONED = [
    "2024-03-01T23:30:00Z",
    "2024-03-01T23:30:00.5-05:00",
    "2024-03-02 01:00:00+0530",
    "2024-03-01T23:30+02",
    "2024-03-01T23:30:00.123456789Z",
    "20240301T233000Z",
]


@pytest.mark.parametrize("texts", [ZONED, ZONED[:2], ["2024-03-01", "2024-03-01T10:00:00.25"]])
def test_times_are_those_of_pandas(texts):
    found = iso_times("t", pa.array([None, *texts], pa.large_string())).to_pandas()
    assert pd.isna(found[0])
    assert found[1:].tolist() == [pd.Timestamp(text) for text in texts]


def test_dates_stay_dates():
    assert iso_times("t", pa.array(["9999-12-31"])).to_pylist() == [dt.date(9999, 12, 31)]


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("2024-03-01 10:00:00,123", "2024-03-01 10:00:00.123"),
        (" 2024-03-01t10:00:00z", "2024-03-01 10:00:00Z"),
        ("2024-03-01 10:00:00 +0100", "2024-03-01 09:00:00Z"),
        ("2016-12-31T23:59:60Z", "2016-12-31 23:59:59.999999Z"),
        ("2024-03-01T10:00:00.1234567891", "2024-03-01 10:00:00.123456789"),
    ],
)
def test_other_spellings(text, meant):
    assert iso_times("t", pa.array([text])).to_pandas()[0] == pd.Timestamp(meant)


@pytest.mark.parametrize("bad", ["01/02/2024", "2024-02-30T00:00:00Z", "", "2024-03-01T10:00:00"])
def test_bad_text_is_shown(bad):
    with pytest.raises(ds.StrataError, match=f"Column 't' holds .*'{bad}'"):
        iso_times("t", pa.array([None, *ZONED, bad, *ZONED]))
