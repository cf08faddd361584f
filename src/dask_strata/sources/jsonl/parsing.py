"""From lines of JSON to columns.

Arrow parses them, but only into types that it is given: left to infer, it would turn text into
times, and allocate without limit. What it refuses is cut into shorter parts, down to a few lines.
Python's parser takes those, and finds a new field, a value of another kind, or the broken line.
"""

import codecs
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from dask_strata.columns.widening import TEXT
from dask_strata.sources.jsonl.shapes import DEEPEST, MOST_FIELDS, Path, Shape

FEW_LINES, _N_PARTS = 2**13, 6
#: Arrow stores each field of each line, even where most lines lack it.
MOST_CELLS = 2**22
_OPENS_AN_OBJECT, _LINE_END = re.compile(rb"\s*\{"), re.compile(rb"[\r\n]|\Z")
_DECODER = json.JSONDecoder()
TOO_DEEP = f"values that are nested over {DEEPEST} levels deep"
TOO_WIDE = f"over {MOST_FIELDS:,} fields"
#: By path, some columns of some lines.
Columns = dict[Path, pa.ChunkedArray]


class BadLineError(Exception):
    """Its arguments are the line's offset in the file, and what it has."""


def in_parts(
    data: bytes, start: int, quickly: Callable[[bytes], Any], slowly: Callable[[bytes, int], Any]
) -> Iterator[Any]:
    """The results for parts of `data`, in order. `quickly` may give None, to refuse a part."""
    if (found := quickly(data)) is not None:
        yield found
    elif len(data) < 2 * FEW_LINES or line_end(data, FEW_LINES) == len(data):
        yield slowly(data, start)
    else:
        at, step = 0, max(len(data) // _N_PARTS, FEW_LINES)
        if line_end(data, step) == len(data):
            step = FEW_LINES
        while at < len(data):
            end = line_end(data, at + step)
            yield from in_parts(data[at:end], start + at, quickly, slowly)
            at = end


def line_end(data: bytes, offset: int) -> int:
    found = _LINE_END.search(data, offset)
    assert found
    return found.end()


def by_arrow(data: bytes, fields: pa.DataType, others: str) -> pa.Table | None:
    """None if some line does not fit. `others` is "error" or "ignore", for further fields."""
    if not _OPENS_AN_OBJECT.match(data):
        return None
    try:
        return pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(pa.schema(fields), unexpected_field_behavior=others),
        )
    except pa.ArrowInvalid:
        return None


def columns_in(table: pa.Table, paths: Mapping[Path, Any]) -> Columns:
    """Those of the `paths` that the table has."""
    found: Columns = {}
    level: list[tuple[Path, Any]] = []
    level += zip(((name,) for name in table.column_names), table.columns, strict=True)
    for path, values in level:
        if path in paths:
            found[path] = values
        elif pa.types.is_struct(values.type):
            level += zip(((*path, f.name) for f in values.type), values.flatten(), strict=True)
    return found


def by_python(data: bytes, start: int) -> tuple[list[Any], list[int]]:
    """The lines' objects, and the offset of each."""
    rows, offsets = [], []
    for line in data.splitlines(keepends=True):
        # Files that were joined end to end keep their marks, and may share a line.
        text = line.removeprefix(codecs.BOM_UTF8).decode().strip()
        while text:
            try:
                row, end = _DECODER.raw_decode(text)
            except RecursionError:
                raise BadLineError(start, TOO_DEEP) from None
            except ValueError as error:
                cause = getattr(error, "msg", str(error)).removesuffix(" at")
                raise BadLineError(start, f"broken JSON ({cause[:80]})") from None
            if type(row) is not dict:
                raise BadLineError(start, "something that is no JSON object")
            rows.append(row)
            offsets.append(start)
            text = text[end:].lstrip().removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}")
        start += len(line)
    return rows, offsets


def learnt(shape: Shape, rows: Sequence[Any], offsets: Sequence[int]) -> Shape:
    """`shape` with that of these rows."""
    try:
        if (wider := shape + Shape.of(rows)).width <= MOST_FIELDS:
            return wider
        cause = TOO_WIDE
    except (RecursionError, OverflowError) as error:
        cause = TOO_DEEP if isinstance(error, RecursionError) else TOO_WIDE
    if (half := len(rows) // 2) == 0:
        raise BadLineError(offsets[0], cause)
    return learnt(learnt(shape, rows[:half], offsets[:half]), rows[half:], offsets[half:])


def column_of(rows: Sequence[Any], path: Path, kind: pa.DataType) -> pa.ChunkedArray:
    values = values_at(rows, path)
    with suppress(pa.ArrowException, UnicodeError, OverflowError):
        return pa.chunked_array([pa.array(values, kind)])
    return pa.chunked_array([pa.array([_fitted(value, kind) for value in values], kind)])


def values_at(values: Sequence[Any], path: Path) -> Sequence[Any]:
    for name in path:
        values = [own.get(name) if type(own) is dict else None for own in values]
    return values


def _fitted(value: Any, kind: pa.DataType) -> Any:
    if value is None or kind == pa.null():
        return None
    if kind == TEXT:
        text = value if type(value) is str else json.dumps(value, ensure_ascii=False)
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if pa.types.is_struct(kind):
        return {field.name: _fitted(value.get(field.name), field.type) for field in kind}
    if pa.types.is_list(kind):
        return [_fitted(item, kind.value_type) for item in value]
    return float(value) if kind == pa.float64() else value


def may_be_rounded(values: pa.ChunkedArray) -> bool:
    """Whether these are floats, of which some may have been integers that they do not equal."""
    if values.type != pa.float64():
        return False
    least, most = pc.min_max(values).as_py().values()
    return least is not None and bool(max(-least, most) >= 2**53)


def parsed(data: bytes, start: int, wanted: Mapping[Path, pa.DataType]) -> Columns:
    """Some columns of lines that were scanned. None of them may lie within another."""
    fields = _struct_of(wanted)

    def quickly(part: bytes) -> Columns | None:
        table = by_arrow(part, fields, "ignore")
        found = None if table is None else columns_in(table, wanted)
        return None if not found or any(map(may_be_rounded, found.values())) else found

    def slowly(part: bytes, at: int) -> Columns:
        rows, offsets = by_python(part, at)
        found = {path: column_of(rows, path, kind) for path, kind in wanted.items()}
        for path in (path for path, values in found.items() if may_be_rounded(values)):
            for value, offset in zip(values_at(rows, path), offsets, strict=True):
                if type(value) is int and float(value) != value:
                    name = ".".join(path)
                    raise BadLineError(
                        offset, f"{value}, which the floats of {name!r} would round,"
                    )
        return found

    parts = list(in_parts(data, start, quickly, slowly))
    return {
        path: pa.chunked_array([chunk for part in parts for chunk in part[path].chunks], kind)
        for path, kind in wanted.items()
    }


def _struct_of(wanted: Mapping[Path, pa.DataType]) -> pa.DataType:
    if () in wanted:
        return wanted[()]
    inner: dict[str, dict[Path, pa.DataType]] = {}
    for path, kind in wanted.items():
        inner.setdefault(path[0], {})[path[1:]] = kind
    return pa.struct([(name, _struct_of(own)) for name, own in inner.items()])
