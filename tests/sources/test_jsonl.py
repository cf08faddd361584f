"""JSON Lines give what Python's own parser finds in each line."""

import bz2
import codecs
import gzip
import json
import lzma
import os
import pickle
import random
import re
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from faults import eventually, leftovers

import dask_strata as ds
from dask_strata.pipelines.dataset import feed_for
from dask_strata.sources import copies, text
from dask_strata.sources.csv.options import CsvOptions
from dask_strata.sources.jsonl import kept, parsing

PACKERS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["kept", "parsed again"])
def either(request, monkeypatch):
    if request.param != "kept":
        monkeypatch.setattr(kept, "_MOST_BYTES", 0)


def write(name, rows):
    data = "".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows).encode()
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(PACKERS.get(Path(name).suffix, bytes)(data))
    return name


def columns_of(data, **options):
    feed = feed_for(ds.open_dataset(data, **options)).listed()
    parts = [piece.read(feed.selection, "cpu") for piece in feed.source.pieces]

    def values(part, position):
        return [None] * part.n_rows if (own := part.arrow(position)) is None else own.to_pylist()

    names = feed.schema.names
    return {name: [v for part in parts for v in values(part, i)] for i, name in enumerate(names)}


def random_rows(rng, n):
    """Each field turns up at some row, is null for a while, and changes at a later one."""
    makers = {
        "int": lambda late: rng.randrange(-(2**62), 2**62),
        "widens": lambda late: rng.random() if late else rng.randrange(99),
        "flag": lambda late: rng.random() < 0.5,
        "time": lambda late: "2024-01-01T00:00:00+02:00",
        "words": lambda late: 'é"\n' * rng.randrange(60 if late else 3),
        "list": lambda late: [rng.random() if late else 1 for _ in range(rng.randrange(3))],
        "req": lambda late: {"ms": 1, "size": {"n": rng.randrange(9)}} if late else {"ms": 0.5},
    }
    turns = {name: sorted(rng.randrange(n) for _ in "abc") for name in makers}
    return [
        {"row": i}
        | {
            name: makers[name](i >= late) if i >= filled and rng.random() < 0.9 else None
            for name, (first, filled, late) in turns.items()
            if i >= first and rng.random() < 0.9
        }
        for i in range(n)
    ]


def at(row, name):
    for step in name.split("."):
        row = row.get(step) if isinstance(row, dict) else None
    return row


@pytest.mark.parametrize("seed", range(6))
def test_fields_that_come_late_and_change(seed, either):
    rng = random.Random(seed)
    rows, cut = random_rows(rng, 300), rng.randrange(1, 300)
    files = [write("a.jsonl", rows[:cut]), write("b.ndjson.gz", rows[cut:])]
    found = columns_of(files, partition_size=rng.choice([900, 5000, 10**6]))
    assert {name.split(".")[0] for name in found} == {name for row in rows for name in row}
    assert found == {name: [at(row, name) for row in rows] for name in found}
    assert columns_of(files, columns=["req", "req.ms"]) == {
        "req": pa.array([row.get("req") for row in rows]).to_pylist(),
        "req.ms": found["req.ms"],
    }


def test_types_and_their_order():
    rows = [{"n": 1, "none": None, "x": 1, "o": {}}, {"late": True, "x": 1.0, "n": 2, "t": "a"}]
    assert ds.open_dataset(write("a.json", rows)).dtypes.astype(str).to_dict() == {
        "n": "int64",
        "none": "float64",
        "x": "float64",
        "o": "float64",
        "late": "boolean",
        "t": "string",
    }


@pytest.mark.parametrize("n_files", [1, 2])
@pytest.mark.parametrize("odd", ["-", True, [1], {"code": 7}, 2**64 + 1])
def test_a_field_of_two_kinds_is_text_and_blocks_no_other(odd, n_files, either):
    rows = [{"i": i, "v": odd if i == 150 else i / 2} for i in range(151)]
    files = [write(f"{i}.jsonl", part) for i, part in enumerate([rows[:150], rows[150:]])]
    files = files if n_files == 2 else write("all.jsonl", rows)
    with pytest.warns(UserWarning, match=r"'v' is read as text.*numbers.*\.jsonl"):
        found = columns_of(files, partition_size=1000)
    assert found["v"] == ["-" if row["v"] == "-" else json.dumps(row["v"]) for row in rows]
    assert found["i"] == list(range(151))
    assert found.get("v.code") == ([None] * 150 + [7] if isinstance(odd, dict) else None)
    assert columns_of(files, columns=["i"]) == {"i": list(range(151))}


@pytest.mark.parametrize("columns", [["ms", "req.size", "who", "tags"], ["ms", "req"]])
def test_na_values_leave_numbers_as_numbers(columns, either):
    def rows(no_ms, no_size, nobody):
        return [
            {
                "ms": i / 2 if i % 3 else no_ms,
                "req": {"size": i if i % 5 else no_size},
                "who": "a-b" if i % 7 else nobody,
                "tags": [i, no_ms],
            }
            for i in range(200)
        ]

    marked, clean = write("a.jsonl", rows("-", -1, "-")), write("b.jsonl", rows(None, None, None))
    found = columns_of(marked, na_values=["-", -1], columns=columns, partition_size=2000)
    assert found == columns_of(clean, columns=columns)
    with pytest.warns(UserWarning, match="'ms' is read as text.*na_values"):
        columns_of(marked, columns=["ms"])


def random_value(rng, form):
    """As text, since a dict cannot have a field twice."""
    if rng.random() < 0.2:
        return "null"
    if isinstance(form, dict):
        names = rng.choices([*form], k=rng.randrange(6))
        return "{" + ",".join(f'"{name}" : {random_value(rng, form[name])}' for name in names) + "}"
    if isinstance(form, list):
        return "[" + ",".join(random_value(rng, form[0]) for _ in range(rng.randrange(4))) + "]"
    return json.dumps(rng.choice(form), ensure_ascii=rng.random() < 0.5)


@pytest.mark.parametrize("size", [300, 10**6])
def test_nested_values_in_any_order_and_twice(size, either):
    rng, whole = random.Random(size), (0, -(2**63), 2**63 - 1, 10**18, 1767225600123456789)
    plain = {
        "i": whole,
        "f": (1, 0.1, -1e300, 2**60),
        "b": (True, False),
        "s": ("", "é😀", "\\ud8"),
    }
    form = plain | {"o": plain | {"l": [[plain["s"]]]}, "l": [plain]}
    lines = [line for _ in range(150) if (line := random_value(rng, form)) != "null"]
    rows, name = [*map(json.loads, lines)], write("a.jsonl", lines)
    found = columns_of(name, partition_size=size, columns=[*form, "o.i", "o.s", "o.l"])
    for column, values in found.items():
        assert without_nulls(values) == without_nulls([at(row, column) for row in rows])


def without_nulls(value):
    if isinstance(value, dict):
        return {name: without_nulls(own) for name, own in value.items() if own is not None}
    return [*map(without_nulls, value)] if isinstance(value, list) else value


@pytest.mark.parametrize("order", [1, -1])
def test_no_integer_is_rounded(order, either):
    rows = [{"v": 2**53 + 1, "w": 2**60}, *[{"v": 1, "w": 1}] * 99, {"v": 0.5, "w": 0.5}][::order]
    line = 1 if order == 1 else 101
    for size in (200, 10**6):
        with pytest.raises(ds.StrataError, match=f"{2**53 + 1}.*'v' would round, in line {line},"):
            columns_of(write("a.jsonl", rows), partition_size=size)
        assert max(columns_of("a.jsonl", columns=["w"], partition_size=size)["w"]) == 2**60


def test_what_loggers_write_beyond_the_standard(either):
    lines = ['{"v": NaN}', '{"v": -Infinity, "s": "\\ud83d"}', '{"v": 1, "v": 2}{"v": 3}']
    found = columns_of(write("a.jsonl", lines))
    np.testing.assert_array_equal(found["v"], [np.nan, -np.inf, 2, 3])
    assert found["s"] == [None, "\N{REPLACEMENT CHARACTER}", None, None]


@pytest.mark.parametrize("suffix", PACKERS)
@pytest.mark.parametrize("bad", ['{"v": 1', '{"v": 1,}', "Traceback:", "[1]", "null", '{"v": 01}'])
def test_a_broken_line_is_named(bad, suffix):
    rows = [{"v": i} for i in range(3000)]
    name = write(f"log.jsonl{suffix}", [*rows[:2500], "", bad, *rows[2500:]])
    with pytest.raises(ds.StrataError, match=rf"{name} has .* in line 2,502, starting"):
        columns_of(name, partition_size=5000)


@pytest.mark.slow
def test_damage_is_never_read_as_something_else(either):
    rng = random.Random(0)
    clean = [json.dumps({"a": i, "b": {"c": "x", "d": [1.5]}, "e": True}) for i in range(12)]
    for _ in range(80):
        lines, n = list(clean), rng.randrange(6, 12)
        cut = rng.randrange(1, len(lines[n]))
        lines[n] = lines[n][:cut] + rng.choice(["", lines[n][cut + 1 :], "x" + lines[n][cut:]])
        try:
            rows = [json.loads(line) for line in lines]
        except ValueError:
            with pytest.raises(ds.StrataError, match=f"in line {n + 1},"):
                columns_of(write("a.jsonl", lines))
        else:
            assert columns_of(write("a.jsonl", lines), columns=["a"])["a"] == [
                r.get("a") for r in rows
            ]


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.csv.gz"])
def test_gzip_in_several_members_cut_short_or_damaged(name):
    line, head = ('{{"v": {}}}\n', b"") if "jsonl" in name else ("{}\n", b"v\n")
    data = head + "".join(map(line.format, range(30_000))).encode()
    packed = gzip.compress(data[:70_001]) + gzip.compress(b"") + gzip.compress(data[70_001:])
    Path(name).write_bytes(packed + bytes(9))
    for size in (5000, 40_000):
        assert columns_of(name, partition_size=size) == {"v": [*range(30_000)]}
    flipped = [packed[:at] + bytes([packed[at] ^ 4]) + packed[at:][1:] for at in (0, 9000, -6)]
    for damaged in (packed[:-1], packed[:-9000], packed + b"more", *flipped):
        Path(name).write_bytes(damaged)
        with pytest.raises(ds.StrataError, match=name):
            columns_of(name)


@pytest.mark.parametrize("suffix", [".bz2", ".xz"])
def test_a_damaged_later_stream_is_not_the_end_of_the_file(suffix):
    path, rows = Path(f"a.jsonl{suffix}"), [b'{"v": %d}\n' % i for i in range(20_000)]
    first, second = (PACKERS[suffix](b"".join(own)) for own in (rows[:9000], rows[9000:]))
    for padding in b"", bytes(2**17):
        path.write_bytes(first + padding + PACKERS[suffix](b"") + second + padding)
        assert columns_of(path, partition_size=40_000) == {"v": [*range(20_000)]}
    for damaged in second[:40] + bytes(8) + second[48:], second[1:], second[:-5]:
        path.write_bytes(first + damaged)
        with pytest.raises(ds.StrataError, match="truncated or damaged"):
            columns_of(path)
    path.write_bytes(b"")
    assert columns_of(path) == {}


def test_a_rewrite_that_keeps_the_size_and_the_time_gets_a_new_copy(monkeypatch):
    monkeypatch.setattr(kept, "_MOST_BYTES", 0)
    for value in 1, 2:
        Path("a.jsonl.gz").write_bytes(gzip.compress(b'{"v": %d}\n' % value * 20_000, 0))
        os.utime("a.jsonl.gz", (0, 0))
        assert columns_of("a.jsonl.gz", partition_size=5000) == {"v": [value] * 20_000}


def strictly(line):
    """Python's reading of each object in a line, with half a surrogate pair replaced."""
    while line := line.lstrip(" \t\f"):
        row, end = json.JSONDecoder().raw_decode(line)
        if not isinstance(row, dict):
            raise ValueError(line)
        yield json.loads(re.sub("[\ud800-\udfff]", "\ufffd", json.dumps(row, ensure_ascii=False)))
        line = line[end:]


def is_read_as(found, value):
    if isinstance(found, str) and not isinstance(value, str):
        return repr([*strictly(f'{{"":{found}}}')]) == repr([{"": value}])
    if isinstance(value, dict):
        return all(is_read_as((found or {}).get(k), value.get(k)) for k in {*(found or ()), *value})
    if isinstance(value, list):
        return len(found) == len(value) and all(map(is_read_as, found, value))
    return found == value or (found != found and value != value)


@pytest.mark.slow
def test_mutated_bytes_are_read_as_python_reads_them():
    rng, options, n, n_read = random.Random(0), CsvOptions.of({}), 4000, 0
    form = {"n": (0, -12, 10**18), "f": (0.5, -1e-7), "s": ("", 'é"😀'), "": (True, False)}
    form |= {"o": dict(form), "l": [[form["n"]]], "m": [{"s": form["s"]}]}
    pieces = ["", *'{}[]",:\\ \t\n\r\0\f09-+.eu', "null", "NaN", "-Infinity", "\\ud83d", "e999"]
    for _ in range(n):
        while (line := random_value(rng, form)) == "null":
            pass
        # The lines before it teach the parser what to expect.
        mutant = line
        for _ in range(rng.randrange(1, 3)):
            cut = rng.randrange(len(mutant) + 1)
            mutant = mutant[:cut] + rng.choice(pieces) + mutant[cut + rng.randrange(3) :]
        data, rows, start = f"{line}\n{mutant}\n{line}".encode(), [], 0
        try:
            for own in data.splitlines(keepends=True):
                rows += strictly(own.decode().rstrip("\r\n"))
                start += len(own)
        except ValueError:
            with pytest.raises(parsing.BadLineError) as refusal:
                parsing.lines_of(data, 0, options)
            assert refusal.value.args[0] == start, data
            continue
        fields = parsing.lines_of(data, 0, options).shape().fields
        for name in {name for row in rows for name in row} | {*fields}:
            try:
                [found] = parsing.parsed(data, 0, options, {(name,): fields[name].type}).values()
            except parsing.BadLineError as error:
                if "would round" not in error.args[1]:
                    raise
            else:
                assert is_read_as(found.to_pylist(), [row.get(name) for row in rows]), data
        n_read += 1
    assert n / 20 < n_read < n / 2


def test_a_line_that_is_not_utf8_is_named():
    Path("a.jsonl").write_bytes(b'{"s": "a"}\n' * 9000 + '{"s": "é"}\n'.encode("cp1252"))
    with pytest.raises(ds.StrataError, match=r"not UTF-8 .* line 9,001,"):
        columns_of("a.jsonl")
    assert columns_of("a.jsonl", encoding="cp1252")["s"][-1] == "é"


@pytest.mark.parametrize(
    "saved",
    [
        lambda data: codecs.BOM_UTF8 + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\r"),
        lambda data: b"\n" * 500 + data.replace(b"\n", b" \n\n \t\n"),
        lambda data: data.replace(b"\n", b"\n" + codecs.BOM_UTF8),
        bytes.rstrip,
    ],
)
def test_files_as_they_are_saved(saved, either):
    rows = [{"v": i, "s": "a"} for i in range(50)]
    Path("b.jsonl").write_bytes(saved(Path(write("a.jsonl", rows)).read_bytes()))
    assert columns_of("b.jsonl", partition_size=200) == columns_of("a.jsonl")
    assert ds.open_dataset("b.jsonl", partition_size=200).dtypes["v"] == "int64"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"orient": "records"}, "a JSON array"),
        ({"orient": "records", "indent": 2}, "a JSON array"),
        ({"indent": 2}, "pretty-printed"),
        ({}, "one JSON document"),
        ({"orient": "split"}, "one JSON document"),
    ],
)
def test_other_json_is_refused_with_its_cause(options, cause):
    pd.DataFrame({"v": [1, 2]}).to_json("a.json", **options)
    with pytest.raises(ds.StrataError, match=rf"a\.json .*{cause}"):
        columns_of("a.json")


@pytest.mark.slow
def test_limits(monkeypatch):
    def nested(depth):
        return '{"a":' * depth + "1" + "}" * depth

    assert columns_of(write("a.jsonl", [nested(64)])) == {".".join("a" * 64): [1]}
    before = [{"a": None}] * 2000
    for deep in (nested(65), nested(10**5), '{"a":' + "[" * 10**5 + "]" * 10**5 + "}"):
        with pytest.raises(ds.StrataError, match="over 64 levels deep in line 2,001,"):
            columns_of(write("a.jsonl", [*before, deep]))
    with pytest.raises(ds.StrataError, match="over 10,000 fields"):
        columns_of(write("a.jsonl", [*before, *({f"user{i}": 1} for i in range(50_000))]))
    monkeypatch.setattr(text, "LONGEST_RECORD", 2**20)
    with pytest.raises(ds.StrataError, match="starts with a JSON array"):
        columns_of(write("a.json", [before * 100]))
    with pytest.raises(ds.StrataError, match="over 1 MiB in line 2,001,"):
        columns_of(write("a.jsonl", [*before, {"a": "x" * 2**23}]))


def test_lines_are_parsed_once_and_again_in_another_process(monkeypatch):
    data = ds.open_dataset(write("a.jsonl", [{"v": i, "k": "ab"[i % 2]} for i in range(5000)]))
    [piece], wanted = feed_for(data).source.pieces, feed_for(data).selection
    calls, parsed = [], parsing.parsed
    monkeypatch.setattr(parsing, "parsed", lambda *a: calls.append(a) or parsed(*a))
    for _ in range(2):
        assert ds.exact_quantile(data, 1, by="k")["v"].tolist() == [4998, 4999]
    assert not calls
    assert pickle.loads(pickle.dumps(piece)).read(wanted, "cpu").frame.v.tolist() == [*range(5000)]
    assert len(calls) == 1


@pytest.mark.parametrize("empty", ["logs/b.jsonl", "logs/b.jsonl.gz"])
def test_a_log_that_was_just_rotated_has_no_rows(empty):
    write("logs/a.jsonl", [{"v": 1}])
    Path(empty).touch()
    assert columns_of("logs") == {"v": [1]}
    assert ds.open_dataset("logs").dtypes["v"] == "int64"


def test_no_temporary_folder_is_needed(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/nonexistent")
    assert columns_of(write("a.jsonl", [{"v": 1}])) == {"v": [1]}


def test_a_file_that_grows_after_opening_is_refused():
    data = ds.open_dataset(write("a.jsonl", [{"v": 1}]))
    assert list(data.columns) == ["v"]
    write("a.jsonl", [{"v": 1}, {"v": 2}])
    with pytest.raises(ds.StrataError, match="has changed"):
        ds.sketch(data).compute()


def test_which_files_of_a_folder_are_read():
    write("in/1.json", [{"v": 1}]), write("in/2.json.gz", [{"v": 2}])
    write("in/record.json", ["{", '"v": 9', "}"])
    assert columns_of("in") == {"v": [1, 2]}
    write("in/3.jsonl", [{"v": 3}])
    with pytest.warns(UserWarning, match=r"Left out .*1\.json.*2\.json\.gz"):
        assert columns_of("in") == {"v": [3]}
    pd.DataFrame({"v": [4]}).to_parquet("in/4.parquet")
    with pytest.warns(UserWarning, match=r"Left out .*3\.jsonl"):
        assert columns_of("in") == {"v": [4]}
    assert columns_of("in", format="jsonl") == {"v": [1, 2, 3]}
    assert columns_of("in/*.json") == {"v": [1]}
    assert columns_of(write("access.log", [{"v": 5}]), format="ndjson") == {"v": [5]}


def test_parquet_without_suffixes_beside_json_is_still_parquet():
    write("in/stats.json", [{"v": 1}])
    pd.DataFrame({"v": [4]}).to_parquet("in/000000_0")
    with pytest.warns(UserWarning, match=r"Left out .*stats\.json"):
        assert columns_of("in") == {"v": [4]}


@pytest.mark.slow
def test_on_workers(client, tmp_path):
    rows = random_rows(random.Random(1), 2000)
    files = [tmp_path / write("a.jsonl.gz", rows[:1500]), tmp_path / write("b.jsonl", rows[1500:])]
    data = ds.open_dataset(files, partition_size=5000)
    expected = pd.json_normalize(rows)[["row", "widens", "req.ms"]].astype(float)
    before = client.run(leftovers)
    found = ds.exact_quantile(data, [0.1, 0.9], columns=expected.columns, method="linear")
    np.testing.assert_allclose(found, expected.quantile([0.1, 0.9]))
    assert client.run(leftovers) != before
    # A minute passes.
    client.run(lambda: [setattr(own, "_used", own._used - 60) for own in [*copies._kept.values()]])
    eventually(lambda: client.run(leftovers) == before)
