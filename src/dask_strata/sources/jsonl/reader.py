"""JSON Lines: one scan finds the fields and their types, and keeps what it has parsed."""

import codecs
import zlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from dask_strata.columns.widening import ColumnType
from dask_strata.errors import InvalidValueError
from dask_strata.sources import kinds, text
from dask_strata.sources.files import File
from dask_strata.sources.jsonl import parsing
from dask_strata.sources.jsonl.kept import KeptTables
from dask_strata.sources.jsonl.parsing import BadLineError, Columns
from dask_strata.sources.jsonl.shapes import MOST_FIELDS, Path, Shape
from dask_strata.sources.runs import FileRun, table_run
from dask_strata.sources.stretches import Stretch, TextSpan, n_threads_for, span_size, spans_of

#: The bytes parsed at once. Each column costs some calls, so wide lines take more.
_SHORTEST, _A_FIELD, _LONGEST = 2 * 2**20, 2**15, 8 * 2**20
#: Text that takes more bytes a row is a message, which is seldom read, and so is not kept.
_LONGEST_KEPT = 56
_CONVERT = "Write one object on each line, as `jq -c` does, or load it and pass the frame."


@dataclass(frozen=True)
class Lines(TextSpan):
    paths: Mapping[str, Path]
    kept: KeptTables

    def _kept(self, stretch: Stretch, names: Sequence[str]) -> dict[str, pa.ChunkedArray]:
        (held, left_out), found = self.kept.read(stretch.kept, set(names)), {}
        for name in names:
            kind = self.columns[name].type
            if name in held:
                with suppress(pa.ArrowInvalid):
                    values = pa.chunked_array([held[name]])
                    if (values.type, kind) == (pa.int64(), pa.float64()):
                        values = values.cast(kind)
                    if values.type == kind and not parsing.may_be_rounded(values):
                        found[name] = values
            elif name not in left_out or kind == pa.null():
                found[name] = pa.chunked_array([pa.nulls(stretch.n_rows, kind)])
        return found

    def _parsed(
        self, data: bytes, start: int, n_rows: int, names: Sequence[str]
    ) -> dict[str, pa.ChunkedArray]:
        wanted = {self.paths[name]: self.columns[name].type for name in names}
        outer = {path[:n] for path in wanted for n in range(1, len(path))} & wanted.keys()
        inner = {path: kind for path, kind in wanted.items() if path not in outer}
        found: Columns = {}
        with _naming_lines(self.file, self.options):
            for group in (inner, *({path: wanted[path]} for path in outer)):
                found |= parsing.parsed(data, start, group)
        return {name: found[self.paths[name]] for name in names}


class _Part(NamedTuple):
    n_rows: int
    columns: Columns
    #: Where nearly all cells would be empty, it has only the columns of its first row.
    is_whole: bool = True


class _Scanned(NamedTuple):
    stretch: Stretch
    #: With all that was known before it.
    shape: Shape
    #: The fields that have a value in each of its rows.
    full: set[Path]


def read_runs(
    file: File, partition_size: int, options: text.TextOptions, kept: KeptTables
) -> list[FileRun]:
    most, stretches = span_size(file, options, partition_size), []
    n_rows, full = 0, set[Path]()
    with _naming_lines(file, options):
        start, shape = _head(file, options)
        for found in _scanned(file, options, start, shape, most, kept):
            stretches.append(found.stretch)
            if found.stretch.n_rows:
                shape, full = found.shape, full & found.full if n_rows else found.full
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


def _head(file: File, options: text.TextOptions) -> tuple[int, Shape]:
    """The offset of the first line, and the shape of the first few."""
    try:
        first = next(_stretches(file, options, 0, parsing.FEW_LINES), b"")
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
    return start, parsing.learnt(Shape(), *parsing.by_python(first[start:], start))


def _refuse_document(file: File, shape: Shape) -> None:
    """Such as pandas' `to_json` writes, which would pass for one row."""
    is_nested = all(own.fields or own.items for own in shape.fields.values())
    if shape.fields and is_nested and kinds.may_be_json_rows(file.path):
        raise InvalidValueError(
            f"{file.name} is one JSON document of objects or arrays, not JSON Lines. {_CONVERT} "
            "If it is a single row, end its line."
        )


def _stretches(file: File, options: text.TextOptions, start: int, size: int) -> Iterator[bytes]:
    def too_long(offset: int) -> Exception:
        return BadLineError(offset, f"a line of over {text.LONGEST_RECORD >> 20} MiB")

    return text.stretches(file, options, start, size, too_long)


def _scanned(
    file: File, options: text.TextOptions, start: int, shape: Shape, most: int, kept: KeptTables
) -> Iterator[_Scanned]:
    """Each stretch is tried in the shape of those that were done when it was read."""
    size = min(most, _LONGEST, max(_SHORTEST, _A_FIELD * shape.width))
    n_threads = n_threads_for(size)
    coming: deque[tuple[int, Future[_Scanned]]] = deque()

    def done(n_left: int) -> Iterator[_Scanned]:
        nonlocal shape
        while len(coming) > n_left:
            offset, future = coming.popleft()
            if (shape := shape + future.result().shape).width > MOST_FIELDS:
                raise BadLineError(offset, parsing.TOO_WIDE)
            yield future.result()._replace(shape=shape)

    with ThreadPoolExecutor(n_threads, "strata-jsonl") as pool:
        for data in _stretches(file, options, start, size):
            coming.append((start, pool.submit(_scan, data, start, shape, kept)))
            start += len(data)
            yield from done(n_threads)
        yield from done(0)


def _scan(data: bytes, start: int, shape: Shape, kept: KeptTables) -> _Scanned:
    def quickly(part: bytes) -> _Part | None:
        nonlocal shape
        if (found := as_usual(part)) is not None or len(part) < 8 * parsing.FEW_LINES:
            return found
        # A change that lasts shows in the last lines, which saves the search for its first.
        before, last = shape.usual_type, parsing.line_end(part, len(part) - parsing.FEW_LINES)
        with suppress(BadLineError):
            shape = parsing.learnt(shape, *parsing.by_python(part[last:], 0))
        return None if shape.usual_type == before else as_usual(part)

    def as_usual(part: bytes) -> _Part | None:
        most_rows = parsing.MOST_CELLS // (shape.width + 1)
        if len(part) > 16 * most_rows and part.count(b"\n") > most_rows:
            return None
        table = parsing.by_arrow(part, shape.usual_type, "error") if shape.kinds else None
        return None if table is None else _Part(len(table), parsing.columns_in(table, shape.plain))

    def slowly(part: bytes, at: int) -> _Part:
        nonlocal shape
        rows, offsets = parsing.by_python(part, at)
        shape = parsing.learnt(shape, rows, offsets)
        is_whole = len(rows) * shape.width <= 16 * len(part)
        columns = {
            path: parsing.column_of(rows, path, kind)
            for path, kind in shape.plain.items()
            if is_whole or parsing.values_at(rows[:1], path) != [None]
        }
        return _Part(len(rows), columns, is_whole)

    n_rows, full, parts, keeps = 0, set[Path](), list[_Part](), bool(kept)
    for part in parsing.in_parts(data, start, quickly, slowly):
        if part.n_rows:
            filled = {path for path, values in part.columns.items() if not values.null_count}
            n_rows, full = n_rows + part.n_rows, full & filled if n_rows else filled
            keeps &= part.is_whole and n_rows * shape.width <= parsing.MOST_CELLS
            parts += [part] if keeps else []
    place = _keep(parts, shape, kept) if parts and keeps else None
    return _Scanned(Stretch(n_rows, len(data), zlib.crc32(data), place), shape, full)


def _keep(parts: Sequence[_Part], shape: Shape, kept: KeptTables) -> int | None:
    """A field that is neither in the table nor named as left out is missing in all these rows."""
    columns, missing = {}, set()
    for path, kind in shape.plain.items():
        if all(path not in own or own[path].null_count == n for n, own, _ in parts):
            missing.add(path)
            continue
        with suppress(pa.ArrowInvalid):  # An integer may be too large for the floats after it.
            chunks = [
                chunk if chunk.type == kind else chunk.cast(kind)
                for n, own, _ in parts
                for chunk in (own[path].chunks if path in own else [pa.nulls(n, kind)])
            ]
            values = chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)
            if values.get_total_buffer_size() <= _LONGEST_KEPT * len(values):
                columns[".".join(path)] = values
    names = (".".join(path) for path, _ in shape.paths() if path not in missing)
    return kept.add(columns, [name for name in names if name not in columns])


@contextmanager
def _naming_lines(file: File, options: text.TextOptions) -> Iterator[None]:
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
