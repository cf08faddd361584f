"""JSON Lines: one scan finds the fields and their types, and keeps what it has parsed."""

import codecs
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from dask_strata import _core
from dask_strata.columns.widening import ColumnType, widened
from dask_strata.errors import InvalidValueError
from dask_strata.sources import kinds, text
from dask_strata.sources.csv.options import CsvOptions
from dask_strata.sources.files import File
from dask_strata.sources.jsonl import parsing
from dask_strata.sources.jsonl.kept import KeptTables
from dask_strata.sources.jsonl.parsing import MOST_FIELDS, BadLineError, Field
from dask_strata.sources.jsonl.shapes import FLOAT, LONG, OBJECT, Path, Shape
from dask_strata.sources.runs import FileRun, table_run
from dask_strata.sources.stretches import Stretch, TextSpan, on_threads, span_size, spans_of

#: The bytes parsed at once. Each column costs some calls, so wide lines take more.
_SHORTEST, _A_FIELD, _LONGEST = 2 * 2**20, 2**15, 8 * 2**20
#: Text that takes more bytes a row is a message, which is seldom read, and so is not kept.
_LONGEST_KEPT = 48
#: A kept column has a cell for each line, even where most lines lack the field.
_MOST_CELLS = 2**22
_FEW_LINES = 2**13
_CONVERT = "Write one object on each line, as `jq -c` does, or load it and pass the frame."


@dataclass(frozen=True)
class Lines(TextSpan):
    options: CsvOptions
    paths: Mapping[str, Path]
    kept: KeptTables

    def _kept(self, stretch: Stretch, names: Sequence[str]) -> dict[str, pa.ChunkedArray]:
        (held, left_out), found = self.kept.read(stretch.kept, set(names)), {}
        for name in names:
            kind = self.columns[name].type
            if name in held:
                if (own := held[name].type) == kind or (own, kind) == (pa.int64(), pa.float64()):
                    # Parsing again finds the line of an integer that would be rounded.
                    with suppress(pa.ArrowInvalid):
                        found[name] = widened(pa.chunked_array([held[name]]), kind)
            elif name not in left_out or kind == pa.null():
                found[name] = pa.chunked_array([pa.nulls(stretch.n_rows, kind)])
        return found

    def _parsed(
        self, data: bytes, start: int, n_rows: int, names: Sequence[str]
    ) -> dict[str, pa.ChunkedArray]:
        wanted = {self.paths[name]: self.columns[name].type for name in names}
        outer = {path[:n] for path in wanted for n in range(1, len(path))} & wanted.keys()
        inner = {path: kind for path, kind in wanted.items() if path not in outer}
        found: dict[Path, pa.ChunkedArray] = {}
        with _naming_lines(self.file, self.options):
            for group in (inner, *({path: wanted[path]} for path in outer)):
                found |= parsing.parsed(data, start, self.options, group)
        return {name: found[self.paths[name]] for name in names}


class _Scanned(NamedTuple):
    stretch: Stretch
    shape: Shape
    #: The fields that have a value in each of its rows.
    full: set[Path]


def read_runs(
    file: File, partition_size: int, options: CsvOptions, kept: KeptTables
) -> list[FileRun]:
    most, stretches = span_size(file, options, partition_size), []
    n_rows, full = 0, set[Path]()
    with _naming_lines(file, options):
        start, shape = _head(file, options)
        size = min(most, _LONGEST, max(_SHORTEST, _A_FIELD * shape.width))
        calls = _placed(_stretches(file, options, start, size), start)
        for found in on_threads(partial(_scan, options=options, kept=kept), calls, size):
            stretches.append(found.stretch)
            if (shape := shape + found.shape).width > MOST_FIELDS:
                raise BadLineError(start, parsing.TOO_WIDE)
            if found.stretch.n_rows:
                full = full & found.full if n_rows else found.full
                n_rows += found.stretch.n_rows
    paths, columns = dict[str, Path](), dict[str, ColumnType]()
    for path, own in shape.paths():
        name, kind = ".".join(path), own.column_type(nulls=path not in full)
        paths[name], columns[name] = path, kind._replace(is_repeated=name in columns)
    file = file.holding(columns)
    whole = Lines(file, options, columns, start, stretches, False, paths, kept)
    if n_rows == 1 and start + whole.n_bytes == file.size:
        _refuse_document(file, shape)
    spans = spans_of(whole, most, lambda own: max(own.n_bytes, own.n_rows * 8 * len(columns)))
    return [table_run(file, columns, spans)]


def _head(file: File, options: CsvOptions) -> tuple[int, Shape]:
    """The offset of the first line, and the shape of the first few."""
    try:
        first = next(_stretches(file, options, 0, _FEW_LINES), b"")
    except BadLineError:
        # An array is often one line, of any length.
        if not (first := next(text.chunks(file, options, 0, [80]))).lstrip().startswith(b"["):
            raise
    if b"\0" in first[:4]:
        raise text.not_decodable(file, options, "it starts with a zero byte")
    start = len(codecs.BOM_UTF8) if first.startswith(codecs.BOM_UTF8) else 0
    top = first[start:].lstrip()
    if top.startswith(b"["):
        raise InvalidValueError(
            f"{file.name} starts with a JSON array, but JSON Lines have one object on each line. "
            "Convert it with `jq -c '.[]'`, or load it and pass the frame."
        )
    if top and top.splitlines()[0].rstrip() == b"{":
        raise InvalidValueError(f"{file.name} is pretty-printed JSON, not JSON Lines. {_CONVERT}")
    return start, parsing.lines_of(first[start:], start, options).shape()


def _refuse_document(file: File, shape: Shape) -> None:
    """Such as pandas' `to_json` writes, which would pass for one row."""
    is_nested = all(own.fields or own.items for own in shape.fields.values())
    if shape.fields and is_nested and kinds.may_be_json_rows(file.path):
        raise InvalidValueError(
            f"{file.name} is one JSON document of objects or arrays, not JSON Lines. {_CONVERT} "
            "If it is a single row, end its line."
        )


def _stretches(file: File, options: CsvOptions, start: int, size: int) -> Iterator[bytes]:
    def too_long(offset: int) -> Exception:
        return BadLineError(offset, f"a line of over {text.LONGEST_RECORD >> 20} MiB")

    return text.stretches(file, options, start, size, too_long)


def _placed(stretches: Iterator[bytes], start: int) -> Iterator[tuple[bytes, int]]:
    for data in stretches:
        yield data, start
        start += len(data)


def _scan(data: bytes, start: int, options: CsvOptions, kept: KeptTables) -> _Scanned:
    lines = parsing.lines_of(data, start, options)
    n_rows, shape, place = lines.n_values, lines.shape(), None
    fields = {path: own for path, own in lines.paths() if own.n_values}
    if kept and 0 < n_rows * len(fields) <= _MOST_CELLS:
        place = _keep(fields, shape, n_rows, kept)
    full = {path for path, own in fields.items() if own.n_values == n_rows}
    return _Scanned(Stretch(n_rows, len(data), _core.checksum(data), place), shape, full)


def _keep(fields: Mapping[Path, Field], shape: Shape, n_rows: int, kept: KeptTables) -> int | None:
    """A field that is neither in the table nor named as left out is missing in all these rows."""
    columns, left_out = {}, []
    for path, own in shape.paths():
        if (field := fields.get(path)) is None:
            continue
        is_plain = (
            own.kinds < OBJECT and not own.mixed and len(field.text) <= _LONGEST_KEPT * n_rows
        )
        if is_plain and not (own.kinds & LONG and own.kinds & FLOAT):
            columns[".".join(path)] = field.column(own.type, n_rows)
        else:
            left_out.append(".".join(path))
    return kept.add(columns, left_out)


@contextmanager
def _naming_lines(file: File, options: CsvOptions) -> Iterator[None]:
    try:
        yield
    except BadLineError as error:
        offset, cause = error.args
        if cause == parsing.TOO_WIDE:
            raise InvalidValueError(
                f"{file.name} has {cause}. If their names are data, such as users' ids or rows' "
                f"numbers, make those the values of one field. {_CONVERT}"
            ) from None
        raise InvalidValueError(
            f"{file.name} has {cause} in {text.line_at(file, options, offset)}. Mend or remove "
            "that line. JSON Lines have one whole object on each."
        ) from None
