"""The quick ways of reading plain CSV, against the general ones."""

import numpy as np
import pandas as pd
import pytest

import dask_strata as ds
from dask_strata.sources.csv import plain
from dask_strata.sources.csv import text as csv_text

CELLS = [
    "1",
    "-0",
    "007",
    "-2.5",
    "",
    " ",
    "NA",
    "a",
    '""',
    '"a,b"',
    '"a""b"',
    '"a\r\nb"',
    'a"b',
    ' "a"',
]


def outcome(path):
    try:
        frame = ds.open_dataset(path, sep=",", header=True).to_dask_dataframe().compute()
        return frame.dtypes.tolist(), repr(frame.to_dict("list"))
    except ds.StrataError as error:
        return str(error)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_results_and_errors_are_those_of_the_general_way(tmp_path, monkeypatch):
    rng, paths = np.random.default_rng(0), [tmp_path / f"{i}.csv" for i in range(30)]
    for path in paths:
        width, cells = rng.integers(1, 3), rng.choice(CELLS, 3)
        rows = [",".join(rng.choice(cells, width + (rng.random() < 0.04))) for _ in range(5)]
        path.write_bytes(rng.choice(["\n", "\r\n"]).join([",".join("xy"[:width]), *rows]).encode())
    quick = list(map(outcome, paths))
    monkeypatch.setattr(plain, "is_plainly_quoted", lambda *_: False)
    monkeypatch.setattr(plain, "is_numeric", lambda _: False)
    assert quick == list(map(outcome, paths))


@pytest.mark.parametrize("is_plain", [True, False])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('x,y\na,b\n"c",', {"x": ["a", "c"], "y": ["b", None]}),
        ('x\n"\r\r\n"\n","\n","\n', {"x": [",", ","]}),
    ],
)
def test_quotes_beside_odd_line_ends(tmp_path, monkeypatch, text, expected, is_plain):
    monkeypatch.setattr(plain, "is_plain", lambda *_: is_plain)
    (path := tmp_path / "a.csv").write_bytes(text.encode())
    frame = ds.open_dataset(path, sep=",", header=True, dtype=str).to_dask_dataframe().compute()
    assert frame.to_dict("list") == expected


def test_a_long_file_is_read_in_several_tasks(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_text, "STRETCH", 2**16)
    expected = pd.DataFrame({"n": np.arange(300_000), "s": ["a\nb", "c", "d, e"] * 100_000})
    expected.to_csv(tmp_path / "a.csv", index=False)
    data = ds.open_dataset(tmp_path / "a.csv")
    assert data.npartitions == 2
    pd.testing.assert_frame_equal(data.to_dask_dataframe().compute(), expected, check_dtype=False)
