import pandas as pd
import pytest

from dask_strata.errors import InvalidValueError
from dask_strata.pipelines.grouping import key_of_text

COLUMNS = pd.Index(["carrier", "time", "a:b", "time:1h", 3])


@pytest.mark.parametrize("text", ["carrier", "a:b", "time:1h", "absent", "absent:too"])
def test_a_name_is_kept_whole(text):
    assert key_of_text(text, COLUMNS) == text


@pytest.mark.parametrize(
    ("text", "name", "freq"),
    [("time:1D", "time", "D"), ("time: 15min", "time", "15min"), ("a:b:MS", "a:b", "MS")],
)
def test_a_frequency_follows_the_last_colon(text, name, freq):
    key = key_of_text(text, COLUMNS)
    assert (key.key, key.freq.freqstr) == (name, freq)


@pytest.mark.parametrize("freq", ["", "daily", "0D", "5m", "-1h", "9" * 30 + "D"])
def test_a_bad_frequency_is_named(freq):
    with pytest.raises(InvalidValueError, match=f"'{freq}' is not a frequency.*1D"):
        key_of_text(f"time:{freq}", COLUMNS)
