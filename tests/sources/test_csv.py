import bz2
import csv
import gzip
import io
import json
import lzma
import os
import pickle
import re
import subprocess
import sys
import zipfile
from datetime import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_strata as ds
from dask_strata.graphs.io import indexing
from dask_strata.pipelines.dataset import feed_for
from dask_strata.sources import text as csv_text
from dask_strata.sources.csv import reader as csv_reader
from dask_strata.sources.csv.tokeniser import Dialect


def columns_of(data, **options):
    """Each column as a list, with None for what is missing."""
    feed = feed_for(ds.open_dataset(data, **options))
    frame = pd.concat(piece.read(feed.selection, "cpu").frame for piece in feed.source.pieces)
    return {name: [None if pd.isna(v) else v for v in column] for name, column in frame.items()}


@pytest.fixture
def read(tmp_path):
    def read(*texts, **options):
        files = [tmp_path / f"part{i}.csv" for i in range(len(texts))]
        for file, text in zip(files, texts, strict=True):
            file.write_bytes(text if isinstance(text, bytes) else text.encode())
        data = ds.open_dataset(files, **options)
        # The first read takes what the scan kept, and the second parses the files.
        first = columns_of(data)
        assert first == columns_of(data)
        return first

    return read


CLEAN = 'id,name,amount\n1,"Lee, Zoë",1234.5\n2,NA,\n3,Bo,-2.25\n'
EXPECTED = {"id": [1, 2, 3], "name": ["Lee, Zoë", "NA", "Bo"], "amount": [1234.5, None, -2.25]}
GERMAN = "id;name;amount\n1;Lee, Zoë;1234,5\n2;NA;\n3;Bo;-2,25\n"
AS_PEOPLE_WRITE = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN.replace("id", '"id"'),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "no last line end": CLEAN.rstrip(),
    "blank rows": "\n" + CLEAN.replace("\n2", "\n\n  \n,,\n2") + ",,\n\n",
    "title": "Sales, 2024\n\n" + CLEAN,
    "title from a spreadsheet": "Sales,,\n,,\n" + CLEAN,
    "export details": "Made by,Bo,\nOn,2024-01-01,\n,,\n" + CLEAN,
    "comment": "# made by hand, as is, no warranty\n" + CLEAN,
    "padding": 'id , name , amount\n1 , "Lee, Zoë", 1234.5\n2 , NA , \n3 , Bo , -2.25 \n',
    "indented": ' "id",name,amount\r\n "1",  "Lee, Zoë",1234.5\r\n "2",NA,\n,,\r\n "3",Bo,-2.25',
    "all quoted": '"id","name","amount"\n"1","Lee, Zoë","1234.5"\n"2","NA",""\n"3","Bo","-2.25"\n',
    "last column empty": CLEAN.replace("\n", ",\n"),
    "missing markers": CLEAN.replace("NA,", "NA,#N/A"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "exponent and minus sign": CLEAN.replace("1234.5", "+1.2345E3").replace("-", "\N{MINUS SIGN}"),
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1234", "1.234"),
    "thousands spaces": GERMAN.replace("1234", "1\N{NO-BREAK SPACE}234"),
    "separator line": "sep=;\n" + GERMAN,
    "title with a comma": "Sales, 2024\n" + GERMAN,
    "tabs": GERMAN.replace(";", "\t"),
    "bars": GERMAN.replace(";", "|"),
}


@pytest.mark.slow
@pytest.mark.parametrize("text", AS_PEOPLE_WRITE.values(), ids=AS_PEOPLE_WRITE)
def test_a_file_as_people_write_it_gives_the_clean_result(read, text):
    assert read(text) == EXPECTED


DAY, OTHER_DAY = datetime(2024, 1, 31), datetime(2024, 2, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("a;b\n1,5;2,5\n3,5;4,5\n", {}, {"a": [1.5, 3.5], "b": [2.5, 4.5]}),
        ("1,5;2\n3,5;4\n", {}, {"column0": [1.5, 3.5], "column1": [2, 4]}),
        ("v\n1,5\n2\n", {}, {"v": [1.5, 2]}),
        ('v\n1\n""\n2\n\n', {}, {"v": [1, None, 2]}),
        ("v,tags\n1,a;b;c\n2,d;e;f\n", {}, {"v": [1, 2], "tags": ["a;b;c", "d;e;f"]}),
        ("1,x\n2,y\n", {}, {"column0": [1, 2], "column1": ["x", "y"]}),
        ("p,q\nr,s\n", {"names": ["a", "b"]}, {"a": ["p", "r"], "b": ["q", "s"]}),
        ("p,q\n1,2\n", {"names": ["a", "b"]}, {"a": [1], "b": [2]}),
        (",v\n0,5\n1,6\n", {}, {"column0": [0, 1], "v": [5, 6]}),
        ("id,2020,2021\n1,5,6\n", {}, {"id": [1], "2020": [5], "2021": [6]}),
        (
            "# name,city\nann,york\nbo,leeds\n",
            {},
            {"name": ["ann", "bo"], "city": ["york", "leeds"]},
        ),
        ("# made by hand\n# x, y\n1,2\n", {}, {"x": [1], "y": [2]}),
        ("# x y\n1.0e+00 nan\n3.0e+00 -4.5e-01\n", {}, {"x": [1, 3], "y": [None, -0.45]}),
        ("1 2\n3 4\n", {}, {"column0": [1, 3], "column1": [2, 4]}),
        ("1 234\n5 678\n", {}, {"column0": [1234, 5678]}),
        ("# by ann,2024\nname,city\nann,york\n", {}, {"name": ["ann"], "city": ["york"]}),
        ("# x y\n1 2\n", {"sep": " "}, {"x": [1], "y": [2]}),
        ("# x\n1\n", {}, {"x": [1]}),
        ("# made,today\nx,y\n1,2\n", {}, {"x": [1], "y": [2]}),
        ("# made,2024-01-31\nx,y\na,b\n", {}, {"x": ["a"], "y": ["b"]}),
        ("# no names here\n1,2\n", {}, {"column0": [1], "column1": [2]}),
        ("##a=1\n#pos\tid\n1\tx\n", {}, {"#pos": [1], "id": ["x"]}),
        ("#f00,1\n#0f0,2\n", {}, {"column0": ["#f00", "#0f0"], "column1": [1, 2]}),
        ("a\tb\ng1\t5\t50\ng2\t7\t70\n", {}, {"column0": ["g1", "g2"], "a": [5, 7], "b": [50, 70]}),
        ('"a" "b"\n"1" 1.5 "x y"\n', {}, {"column0": [1], "a": [1.5], "b": ["x y"]}),
        ('"a"\n"g1",5\n"g2",7\n', {}, {"column0": ["g1", "g2"], "a": [5, 7]}),
        ("Made by;Bo\na;b;c\n\nx;1;2\n", {"skiprows": 1}, {"a": ["x"], "b": [1], "c": [2]}),
        ("Land,1960,1961\nPeru,5.5,6\n", {}, {"Land": ["Peru"], "1960": [5.5], "1961": [6]}),
        ("Land,1990,2000,\nPeru,,6,\n", {}, {"Land": ["Peru"], "1990": [None], "2000": [6]}),
        ("ann,1990\nbo,1985\n", {}, {"column0": ["ann", "bo"], "column1": [1990, 1985]}),
        ("a,b\n1,2,\n3,4\n5,6,,\n7,8,\n", {}, {"a": [1, 3, 5, 7], "b": [2, 4, 6, 8]}),
        ("a,b\n1,2\n3,4\nSource: us\n", {"skipfooter": 1}, {"a": [1, 3], "b": [2, 4]}),
        ('a, b\n1,  "x, ""y"", "\n', {"dtype": {"b": str}}, {"a": [1], "b": ['x, "y", ']}),
        ('a,b\n"x\\"y",C:\\dir\n', {}, {"a": ['x"y'], "b": ["C:\\dir"]}),
        ("v\r\r\n1\r\r\n2\r\r\n", {}, {"v": [1, 2]}),
        ("v\n12E400\n", {"dtype": float}, {"v": [np.inf]}),
        ("v\n01.5\n1e-400\n", {}, {"v": [1.5, 0]}),
        ("d\n31/12/9999\n", {}, {"d": [datetime(9999, 12, 31)]}),
        ("d\n99991231\n", {"date_format": "%Y%m%d"}, {"d": [datetime(9999, 12, 31)]}),
        ("d\n1/31/24 12:00:01.5 am\n", {}, {"d": [DAY.replace(second=1, microsecond=500_000)]}),
        ("0,1\n5,6\n", {"header": True}, {"0": [5], "1": [6]}),
        ("a b\n1 2\n", {"sep": " "}, {"a": [1], "b": [2]}),
        ("a,b\n#1,'x\n#2,y'\n", {}, {"a": ["#1", "#2"], "b": ["'x", "y'"]}),
        ('a,b\n"x\\"y",5" z\n', {}, {"a": ['x"y'], "b": ['5" z']}),
        ('a,b\n"C:\\",1\n', {}, {"a": ["C:\\"], "b": [1]}),
        ('a,b\n"x,1\n', {"quotechar": ""}, {"a": ['"x'], "b": [1]}),
        ("a,b\nx,1\nTotal,1\n", {"skipfooter": 1}, {"a": ["x"], "b": [1]}),
        ("zip\n08123\n90210\n", {}, {"zip": ["08123", "90210"]}),
        ("zip\n08123\n2.0\n", {"dtype": {"zip": "float32"}}, {"zip": [8123, 2]}),
        ("v\n007\nNA\n", {"dtype": int}, {"v": [7, None]}),
        ("v\n 7 \n", {"dtype": str}, {"v": [" 7 "]}),
        ("v\n9007199254740993\nNA\n", {}, {"v": [2**53 + 1, None]}),
        (f"v\n{2**64 - 1}\n1\n", {}, {"v": [2**64 - 1, 1]}),
        (f"v\n{2**64 + 1}\n1\n", {}, {"v": [str(2**64 + 1), "1"]}),
        ('x,y\na,b\n"c",', {"dtype": str}, {"x": ["a", "c"], "y": ["b", None]}),
        ('x\n"\r\r\n"\n","\n","\n', {"dtype": str, "sep": ","}, {"x": [",", ","]}),
        ("v\n0x1F\n", {}, {"v": ["0x1F"]}),
        ("v\n-inf\n1\n", {}, {"v": [-np.inf, 1]}),
        ("v,s\n-9,?\n1,US\n", {"na_values": [-9, "?"]}, {"v": [None, 1], "s": [None, "US"]}),
        ("v\n-9.00\n1.5\n", {"na_values": -9}, {"v": [None, 1.5]}),
        ("v\n-9\n1\n", {"na_values": -9.0}, {"v": [None, 1]}),
        ("d\n24-01-31\n", {"date_format": "%y-%m-%d"}, {"d": [DAY]}),
        ("d\n31-01-24\n", {"dayfirst": True}, {"d": [DAY]}),
        ("d\n01-31-24\n", {}, {"d": [DAY]}),
        ("a,b\n1.234,1\n", {}, {"a": [1.234], "b": [1]}),
        ("a;b\n1,234;0,5\n", {}, {"a": [1.234], "b": [0.5]}),
        ('a,b\n"1,234",0.5\n', {}, {"a": [1234], "b": [0.5]}),
        ("a;b\n1.234;1\n", {"decimal": ","}, {"a": [1234], "b": [1]}),
        ("d\n01/02/2024\n", {"dayfirst": True}, {"d": [OTHER_DAY]}),
        ("d\n02.01.2024\n", {"dayfirst": False}, {"d": [OTHER_DAY]}),
        ("d\n20240131\n", {"date_format": "%Y%m%d"}, {"d": [DAY]}),
        ("d\n2024-01-31T01:00:00+01:00\n", {}, {"d": [pd.Timestamp(DAY, tz="UTC")]}),
        ("d\n2024-01-31 00:00:00.000000001\n", {}, {"d": [pd.Timestamp(DAY) + pd.Timedelta(1)]}),
        ("d\n1/31/2024 3:04 PM\n", {}, {"d": [DAY.replace(hour=15, minute=4)]}),
        ("v\né\n".encode("cp1252"), {"encoding": "cp1252"}, {"v": ["é"]}),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16", "partition_size": 1}, EXPECTED),
    ],
)
def test_guesses_and_the_options_that_override_them(read, text, options, expected):
    assert read(text, **options) == expected


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d",
        "%Y/%m/%d",
        "%d/%m/%Y",
        "%m/%d/%y",
        "%d.%m.%Y",
        "%d-%b-%y",
        "%B %d, %Y",
        "%d %b %Y",
    ],
)
def test_date_spellings(read, form):
    text = f'd\n"{OTHER_DAY:{form}}"\nNA\n"{DAY:{form}}"\n'
    assert read(text, partition_size=1) == {"d": [OTHER_DAY, None, DAY]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("d\n01/02/2024\n", "'01/02/2024'.*dayfirst"),
        ("d\n24-01-31\n", "'24-01-31'.*date_format"),
        ("kg;ver\n1,234;2.5\n2,500;3.1\n", "'1,234'.*decimal"),
        ("kg\tver\n1,234\t2.5\n", "'1,234'.*decimal"),
        ("# source: acme,inc\nname,city\nann,york\n", "may be .*header=True"),
        ('a,b\n1,"oops\n2,x\n3,"y"\n', "never closed.* line 2,"),
        ('a,b\n1,"Hi" you\n', "never closed.* line 2,"),
        ("name,kg\nann,1,5\nbo,2,5\n", "line 2, starting 'ann,1,5'"),
        ("a,b,\n" + "1,2,\n" * 300 + "3,4,5\n", "line 302, starting '3,4,5'"),
        ("Country,2020\nPeru,5\nChad,6\n", "header=True"),
        ("# first name, home town\nann,york\n", "header=True"),
        ("a;b\n1,234;1\n", "'1,234'.*decimal"),
        ("a;b\n1.234;1\n", "'1.234'.*decimal"),
        ("a\tb\n1.234\t0,5\n", "'1.234'.*decimal"),
        ("0,1,2\n5,6,7\n", "header=True"),
        ("25,?,3\n5,6,7\n", "header=True"),
        ("a,b\nx,1\nTotal,1\n", "skipfooter"),
        ("a,b,c\n1,2,3\n4,5", "'4,5'"),
        ("a,b\n1,2\n3,4,5\n6,7,8\n9,9,9\n", "'3,4,5'"),
        ("note\n1,2,3\n4,5,6\n", "skiprows"),
        ('a,b\n1,"x\n2,y\n', "never closed"),
        ("a,b\n" + "1,x\n" * 300 + '1,"x', "never closed"),
        ("a,b\nkg,m\n1,2\n3,4\n", "second row of names.*skiprows"),
        ("a,a\n1,2\n", "duplicate names: 'a'"),
        ("", "0 bytes"),
        ("v\né\n".encode("cp1252"), "encoding"),
        (b"v\n" + b"x\n" * 200_000 + b"\xe9\n", "encoding"),
        (CLEAN.encode("utf-16"), "encoding"),
        (CLEAN.replace("ë", "e").encode("utf-16-le"), "encoding"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_what_is_ambiguous_or_broken_is_named(read, text, message):
    with pytest.raises(ds.StrataError, match=rf"part0\.csv.*{message}"):
        read(text)


def test_bytes_that_the_given_encoding_lacks_are_named(read):
    with pytest.raises(ds.StrataError, match=r"part0\.csv is not CP1252"):
        read(b"v\n\x81\n", encoding="cp1252")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"delimiter": ";"}, "'delimiter' is no option.*'sep'"),
        ({"sep": "ab"}, "sep must be"),
        ({"header": "yes"}, "header must be"),
        ({"skiprows": -1}, "skiprows must be"),
        ({"encoding": "klingon"}, "encoding"),
        ({"names": ["a"]}, "names has 1"),
        ({"dtype": {"nope": str}}, "'nope'"),
        ({"dtype": {"id": "complex"}}, "dtype takes"),
        ({"dtype": {"name": float}}, "'Lee, Zoë'"),
        ({"dtype": {"amount": int}}, "'amount'.*1234.5"),
    ],
)
def test_a_wrong_option_is_named(read, options, message):
    with pytest.raises(ds.StrataError, match=message):
        read(CLEAN, **options)


@pytest.mark.parametrize("step", [1, -1])
def test_files_settle_each_others_types(read, step):
    texts = [
        "v;zip;land;d;x\n1;90210;NA;01/02/2024;1,234\n",
        "v;zip;land;d;x\n2.5;08123;US;31/01/2024;0,5\n",
    ]
    expected = {
        "v": [1, 2.5],
        "zip": ["90210", "08123"],
        "land": ["NA", "US"],
        "d": [OTHER_DAY, DAY],
        "x": [1.234, 0.5],
    }
    assert read(*texts[::step]) == {name: values[::step] for name, values in expected.items()}


@pytest.mark.parametrize("step", [1, -1])
def test_a_file_of_another_dialect_settles_nothing(read, step):
    assert max(read(*["k;x\na;2,5\n", "k,x\nb,1.234\n"][::step])["x"]) == 2.5
    with pytest.raises(ds.StrataError, match="dayfirst"):
        read(*["k;d\na;31/01/2024\n", "k,d\nb,01/02/2024\n"][::step])
    with pytest.raises(ds.StrataError, match="decimal"):
        read(*["k;x\na;1,234\n", "k,x\nb,2.5\n"][::step])
    with pytest.raises(ds.StrataError, match="decimal"):
        read(*["x\n2,5\n", "x\n1.234\n"][::step])


@pytest.mark.parametrize("note", ["# note {}, with commas, too", "#", "#key{},value", "##{}"])
@pytest.mark.parametrize("n_lines", [36, 3000])
def test_any_number_of_comments_above_the_header(read, note, n_lines):
    assert read("".join(note.format(i) + "\n" for i in range(n_lines)) + CLEAN) == EXPECTED


def test_the_world_banks_download(read):
    text = (
        '\ufeff"Data Source","World Development Indicators",\r\n\r\n'
        '"Last Updated Date","2024-06-28",\r\n\r\n'
        '"Country Name","Country Code","Indicator Name","1960","1961","1962",\r\n'
        '"Aruba","ABW","Population, total","54608","55811","",\r\n'
        '"Chad","TCD","Population, total","","3088690","",\r\n'
    )
    found = read(text)
    assert list(found)[2:] == ["Indicator Name", "1960", "1961", "1962"]
    assert (found["1960"], found["1961"]) == ([54608, None], [55811, 3088690])


def test_padded_digits_stay_text_and_a_number_bounds_them(read):
    found = read("month,x\n01,1\n09,2\n12,3\n", filters=[("month", ">=", 7)])
    assert found == {"month": ["09", "12"], "x": [2, 3]}


def test_lots_that_look_like_huge_numbers_are_groups_of_text(tmp_path):
    (file := tmp_path / "lots.csv").write_text("lot,kg\n12E400,1\n77E500,2\n")
    with pytest.warns(UserWarning, match="12E400"):
        sketch = ds.sketch(file, by="lot").compute()
    assert sketch.max["kg"].to_dict() == {"12E400": 1, "77E500": 2}


@pytest.mark.parametrize(("room", "n_parses"), [(2**40, 1), (0, 2)])
def test_a_file_is_parsed_once_where_there_is_room(tmp_path, work, monkeypatch, room, n_parses):
    monkeypatch.setattr(indexing, "_room", lambda files: room)
    (file := tmp_path / "a.csv").write_text("n,x,s\n" + "1,2.5,a\n" * 100_000)
    data = ds.open_dataset(file)
    assert len(pickle.dumps(feed_for(data).source.pieces)) < 10_000
    assert ds.sketch(data).compute().count["x"] == 100_000
    assert round(sum(work["sizes"]) / file.stat().st_size, 1) == n_parses


@pytest.mark.slow
def test_a_long_file_of_quoted_line_breaks_is_read_in_several_tasks(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_reader, "_LONGEST", 2**16)
    expected = pd.DataFrame({"n": np.arange(300_000), "s": ["a\nb", "c", "d, e"] * 100_000})
    expected.to_csv(tmp_path / "a.csv", index=False)
    data = ds.open_dataset(tmp_path / "a.csv")
    assert data.npartitions == 2
    for _ in range(2):
        found = data.to_dask_dataframe().compute()
        pd.testing.assert_frame_equal(found, expected, check_dtype=False)


def test_numbers_against_text_names_both_files(read):
    with pytest.raises(
        ds.StrataError, match=r"'v' is text in .*part1.csv but int64 in .*part0.csv"
    ):
        read("v\n1\n", "v\nx\n")


@pytest.mark.parametrize(
    "cells",
    [
        ["1", "2", "about 3"],
        ["$1.50"],
        ["12 %"],
        ["12E400"],
        ["12E3", "012E3"],
        ["0.5", "1 234 567 890 123 456 789"],
        ["2.5", "007"],
        ["0.5", str(2**53 + 1)],
        ["2024-01-31", "2024-02-01", "2024-02-30"],
    ],
)
def test_numbers_that_must_stay_text_are_reported(read, cells):
    with pytest.warns(
        UserWarning, match=rf"'v' is read as text.*part0.csv.*{re.escape(cells[-1])}"
    ):
        assert read("\n".join(["v", *cells])) == {"v": cells}


def test_integers_then_a_decimal_and_na_in_a_sketch(tmp_path):
    (tmp_path / "a.csv").write_text("v\n1\n2\n")
    (tmp_path / "b.csv").write_text("v\n2.5\nNA\n")
    (tmp_path / "c.csv").write_text("v\n")
    sketch = ds.sketch(tmp_path).compute()
    assert ds.open_dataset(tmp_path).dtypes["v"] == "float64"
    assert (sketch.quantile(0.5)["v"], sketch.count["v"], sketch.missing["v"]) == (2, 3, 1)


def test_a_decimal_a_million_rows_down_in_bounded_stretches(tmp_path, work):
    (tmp_path / "late.csv").write_text("v\n" + "1\n" * 1_000_000 + "2.5\n")
    data = ds.open_dataset(tmp_path / "late.csv", partition_size=2**19)
    sketch = ds.sketch(data).compute()
    assert (data.npartitions, sketch.max["v"], sketch.count["v"]) == (4, 2.5, 1_000_001)
    assert max(work["sizes"]) <= 2**19 + 8


def test_names_that_differ_only_in_case_between_files_are_reported(read, recwarn):
    assert read("v,V\n1,2\n") == {"v": [1], "V": [2]}
    assert not recwarn
    with pytest.warns(UserWarning, match=r"'v' of .*part0.csv and 'V' of .*part1.csv"):
        assert read("v\n1\n", "V\n2\n") == {"v": [1, None], "V": [None, 2]}


@pytest.mark.parametrize("size", [1, 2**20])
def test_empty_lines_in_a_file_of_one_column_are_reported(read, recwarn, size):
    assert read('v\n"a\n\nb"\nc\n\n', partition_size=size) == {"v": ["a\n\nb", "c"]}
    text = "v\r\n\r\n1\r\n\r\n2\r\n"
    assert read(text, partition_size=size, skip_blank_lines=False) == {"v": [None, 1, None, 2]}
    assert read(text, partition_size=size, skip_blank_lines=True) == {"v": [1, 2]}
    assert not recwarn
    with pytest.warns(UserWarning, match=r"empty lines of .*part0.csv.*skip_blank_lines"):
        assert read(text, partition_size=size) == {"v": [1, 2]}


@pytest.mark.parametrize("first_use", [columns_of, lambda data: data.columns])
def test_a_file_rewritten_at_the_same_size_is_refused(tmp_path, first_use):
    (file := tmp_path / "table.csv").write_text("a,b\n1,2\n")
    os.utime(file, (0, 0))
    first_use(data := ds.open_dataset(file))
    file.write_text("b,a\n2,1\n")
    with pytest.raises(ds.StrataError, match=r"table\.csv has changed"):
        columns_of(data)


@pytest.fixture
def work(monkeypatch):
    """The sizes of the texts that Arrow is given, and the most columns asked of it."""
    done, table = {"sizes": [], "columns": 0}, Dialect._table

    def counted(dialect, data, shape):
        done["sizes"].append(len(data))
        done["columns"] = max(done["columns"], shape.width)
        assert shape.width < 1000
        return table(dialect, data, shape)

    monkeypatch.setattr(Dialect, "_table", counted)
    return done


@pytest.mark.slow
@pytest.mark.parametrize(("line", "end"), [(2, "\n"), (150, "\r\n"), (90_000, "\r")])
def test_an_open_quote_is_refused_by_its_line_in_linear_work(tmp_path, work, line, end):
    lines = ["a,b", *(f"{i},x" for i in range(260_000))]
    lines[line - 1] = '1,"oops'
    (file := tmp_path / "table.csv").write_bytes(end.join(lines).encode())
    with pytest.raises(ds.StrataError, match=f"never closed.* line {line:,}, starting '1,\"oops"):
        columns_of(file)
    assert work["columns"] <= 3
    assert sum(work["sizes"]) < 5 * file.stat().st_size


@pytest.mark.slow
def test_separators_inside_a_long_quoted_cell_are_no_columns(read, work):
    cell = "x,\n" * 200_000
    assert read(f'a,b\n1,"{cell}y"\n') == {"a": [1], "b": [f"{cell}y"]}
    assert work["columns"] <= 3


def test_a_line_of_too_many_cells_is_refused_unparsed(read, work):
    with pytest.raises(ds.StrataError, match=r"300,001 cells.* line 1,"):
        read("1," * 300_000)
    assert work["columns"] == 1


def test_an_endless_line_is_refused_at_the_limit(tmp_path, work, monkeypatch):
    monkeypatch.setattr(csv_text, "LONGEST_RECORD", limit := 2**22)
    (file := tmp_path / "table.csv.gz").write_bytes(gzip.compress(b"1," * 2**19) * 1000)
    sizes, chunks = [], csv_text.chunks
    monkeypatch.setattr(
        csv_text, "chunks", lambda *a: (sizes.append(len(c)) or c for c in chunks(*a))
    )
    with pytest.raises(ds.StrataError, match="row of over 4 MiB, in line 1,"):
        columns_of(file)
    assert sum(sizes) < 1.1 * limit
    assert sum(work["sizes"]) < 3.5 * limit


@pytest.mark.slow
def test_a_full_temporary_folder_is_no_fault_of_the_file(tmp_path):
    rows = "".join(f"{x}\n" for x in np.random.default_rng(0).random(50_000))
    (file := tmp_path / "table.csv.gz").write_bytes(gzip.compress(rows.encode(), 1))
    # A limit on the size of files makes the same writes fail, and needs no mount.
    script = (
        "import resource; from dask_strata.pipelines.cli import main;"
        "from dask_strata.graphs.io import indexing; indexing._MOST_ROOM = 0;"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5)); main()"
    )
    ended = subprocess.run(
        [sys.executable, "-B", "-c", script, "describe", file, "--option", "partition_size=20000"],
        capture_output=True,
        cwd=tmp_path,
        text=True,
    )
    assert ended.returncode == 1
    assert "TMPDIR" in ended.stderr
    assert not re.search("damaged|Traceback", ended.stderr)


def test_no_table_of_a_zip_is_left_out(tmp_path):
    with zipfile.ZipFile(file := tmp_path / "tables.zip", "w") as archive:
        archive.writestr("a.csv", "v\n1\n")
        archive.writestr("b.csv", "v\n2\n")
    with pytest.raises(ds.StrataError, match=r"'a.csv', 'b.csv'.*zip://"):
        columns_of(file)
    assert columns_of(f"zip://*.csv::{file}") == {"v": [1, 2]}


def test_a_compressed_file_of_many_partitions_is_unpacked_once_more(tmp_path, monkeypatch):
    rows = [(i, f"é\n{i}") for i in range(60)]
    text = "n,s\n" + "".join(f'{n},"{s}"\n' for n, s in rows)
    (file := tmp_path / "table.csv.gz").write_bytes(gzip.compress(text.encode("utf-16")))
    monkeypatch.setattr(indexing, "_MOST_ROOM", 0)
    data = ds.open_dataset(file, partition_size=20, encoding="utf-16")
    assert data.npartitions > 5
    calls, opened = [], csv_text._opened
    monkeypatch.setattr(csv_text, "_opened", lambda *a: calls.append(a) or opened(*a))
    monkeypatch.setattr(csv_text, "CHUNK", 50)
    frame = data.to_dask_dataframe().compute(scheduler="threads")
    assert list(frame.itertuples(index=False)) == rows
    assert len(calls) == 1


def zipped(data):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("README.txt", "About the table")
        archive.writestr("__MACOSX/._table.csv", "")
        archive.writestr("table.csv", data)
    return buffer.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        ("gz", gzip.compress),
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
        ("zip", zipped),
        ("zst", lambda data: pa.compress(data, "zstd", asbytes=True)),
    ],
)
def test_compressed_files_whole_and_truncated(tmp_path, suffix, compress):
    file = tmp_path / f"table[1].CSV.{suffix}"
    file.write_bytes(compress(CLEAN.encode()))
    assert columns_of(tmp_path, partition_size=2) == EXPECTED
    assert columns_of(file, encoding="latin-1")["id"] == EXPECTED["id"]
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ds.StrataError, match=suffix):
        columns_of(file)


CELL = st.text('ab",;\n\r\\é #', max_size=5).map(lambda text: f"x{text}y")


@pytest.mark.slow
@settings(max_examples=30)
@given(
    st.lists(
        st.tuples(st.integers(-(2**63), 2**63 - 1), CELL, st.floats(allow_nan=False)),
        min_size=1,
        max_size=8,
    ),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([1, 100, 2**20]),
)
def test_what_pythons_writer_wrote_comes_back(tmp_path_factory, records, sep, line_end, size):
    file = tmp_path_factory.mktemp("csv") / "table.csv"
    with file.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.writer(
            stream, delimiter=sep, lineterminator=line_end, quoting=csv.QUOTE_NONNUMERIC
        )
        writer.writerows([("n", "s", "x"), *records])
    assert (
        list(zip(*columns_of(file, partition_size=size, decimal=".").values(), strict=True))
        == records
    )


@pytest.mark.slow
def test_csv_spectrum(shared_data):
    files = sorted((shared_data / "csv-spectrum" / "csvs").iterdir())
    assert len(files) == 11
    for file in files:
        expected = json.loads((file.parents[1] / "json" / f"{file.stem}.json").read_bytes())
        assert pd.DataFrame(columns_of(file, dtype=str)).to_dict("records") == expected


@pytest.mark.slow
def test_adult_as_it_was_published(shared_data):
    file = shared_data / "raw" / "adult.test.gz"
    expected = pd.read_csv(file, skiprows=1, header=None, skipinitialspace=True, na_values="?")
    found = columns_of(file, skiprows=1, header=False, na_values="?")
    assert list(found.values()) == [
        [None if pd.isna(v) else v for v in column] for _, column in expected.items()
    ]
