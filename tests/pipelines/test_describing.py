import numpy as np
import pandas as pd

import dask_strata as ds

# With 4n + 1 rows, pandas' quartiles are observed values too.
FRAME = pd.DataFrame(
    {"k": list("ab") * 5 + ["c"] * 5, "x": np.arange(15.0) ** 2, "n": np.arange(15)}
)


def test_it_is_shaped_like_pandas():
    found, expected = ds.sketch(FRAME[:13]).compute().describe(), FRAME[:13].describe()
    assert list(found.index) == [
        "count",
        "missing",
        "sum",
        "mean",
        "std",
        "min",
        "25%",
        "50%",
        "75%",
        "max",
        "rank_error",
    ]
    pd.testing.assert_frame_equal(found.drop(["missing", "sum", "rank_error"]), expected)
    assert ds.Sketch().describe(0.999).index[6] == "99.9%"


def test_groups_are_shaped_like_pandas():
    found = ds.sketch(FRAME, by="k").compute().describe()
    pd.testing.assert_frame_equal(
        found.drop(columns=["missing", "sum", "rank_error"], level=1),
        FRAME.groupby("k").describe(),
        check_dtype=False,
    )
    assert ds.Sketch(by="k").describe().empty


def test_no_large_integer_or_time_changes():
    when = pd.Timestamp("2024-01-01 00:00:00.000000001", tz="Europe/Oslo")
    values = {"big": 2**53 + 1, "when": when, "plain": when.tz_localize(None), "x": 0.5}
    frame = pd.DataFrame({name: pd.array([value, None]) for name, value in values.items()})
    whole = ds.sketch(frame).compute().describe()
    grouped = ds.sketch(frame.assign(k=[1, 2]), by="k").compute().describe()
    for name, value in values.items():
        assert list(whole[name].drop(["sum", "mean", "std"])) == [1, 1, *[value] * 5, 0]
        assert grouped[name, "50%"].astype(object)[1] == value
        assert pd.isna(grouped[name, "50%"][2])
