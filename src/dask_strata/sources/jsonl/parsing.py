"""From lines of JSON to columns. `core/src/json.rs` gives the values of each field."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dask_strata import _core
from dask_strata.columns.ragged import Ints
from dask_strata.columns.widening import TEXT
from dask_strata.sources.csv.options import CsvOptions
from dask_strata.sources.jsonl.shapes import OBJECT, Path, Shape, kinds_of

DEEPEST, MOST_FIELDS = 64, 10_000
TOO_WIDE = f"over {MOST_FIELDS:,} fields"
_CAUSES = {
    "broken": "broken JSON ({})",
    "no object": "something that is no JSON object",
    "deep": f"values that are nested over {DEEPEST} levels deep",
    "wide": TOO_WIDE,
    "rounded": "{1}, which the floats of {0!r} would round,",
}
#: An escaped backslash or a whole surrogate pair, or else, in the group, half a pair.
_SURROGATES = re.compile(rb"\\(?:\\|ud[89ab]\w\w\\ud[c-f]\w\w|(ud[89a-f][\da-f]{2}))", re.I)


class BadLineError(Exception):
    """Its arguments are the line's offset in the file, and what it has."""


class Field(NamedTuple):
    """The values that some lines have of one field."""

    kinds: int
    n_nulls: int
    #: For each value, which of its parent's values it lies in.
    places: Ints
    #: Arrow's bits for those that are not null.
    valid: Any
    #: Each integer, boolean, float's bits, or length in `text`.
    words: Ints
    text: Any
    #: The items of its arrays have the name None.
    inner: dict[str | None, "Field"]

    @property
    def n_values(self) -> int:
        return len(self.places) - self.n_nulls

    def shape(self) -> Shape:
        fields = {name: own.shape() for name, own in self.inner.items() if name is not None}
        return Shape(self.kinds, fields, self.inner[None].shape() if None in self.inner else None)

    def paths(self, above: Path = ()) -> Iterator[tuple[Path, "Field"]]:
        """As `Shape.paths`, with places that are the numbers of lines."""
        for name, own in self.inner.items():
            if name is not None:
                yield (path := (*above, name)), (placed := self._placed(own) if above else own)
                yield from placed.paths(path)

    def column(self, kind: pa.DataType, n_rows: int) -> pa.Array:
        """Its values at their places, and nulls between them."""
        if not self.kinds or kind == pa.null():
            return pa.nulls(n_rows, kind)
        valid, children, n_nulls = self.valid, None, n_rows - self.n_values
        if len(self.places) < n_rows:
            flags = np.unpackbits(valid, count=len(self.places), bitorder="little")
            valid = np.packbits(self._spread(flags, n_rows), bitorder="little")
        if kind == TEXT:
            buffers = [np.append(0, self._spread(self.words, n_rows).cumsum()), self.text]
        elif kind == pa.bool_():
            buffers = [np.packbits(self._spread(self.words, n_rows), bitorder="little")]
        elif pa.types.is_struct(kind):
            fields = [(self._placed(self.inner[own.name]), own.type) for own in kind]
            buffers, children = [], [own.column(type_, n_rows) for own, type_ in fields]
        elif pa.types.is_list(kind):
            items = self._placed(self.inner[None])
            buffers = [np.searchsorted(items.places, np.arange(n_rows + 1)).astype(np.int32)]
            own = items._replace(places=np.arange(n := len(items.places)))
            children = [own.column(kind.value_type, n)]
        else:
            buffers = [self._spread(self.words, n_rows)]
        wrapped = [pa.py_buffer(valid) if n_nulls else None, *map(pa.py_buffer, buffers)]
        return pa.Array.from_buffers(kind, n_rows, wrapped, n_nulls, children=children)

    def _spread(self, items: Any, n_rows: int) -> Any:
        if len(items) == n_rows:
            return items
        spread = np.zeros(n_rows, items.dtype)
        spread[self.places] = items
        return spread

    def _placed(self, inner: "Field") -> "Field":
        """One of its `inner` fields, with places that count as its own do."""
        return inner._replace(places=self.places[inner.places])


def lines_of(data: bytes, start: int, options: CsvOptions, wanted: Any = None) -> Field:
    """The lines' objects, with all their fields, or with those that `wanted` lists."""
    missing = options.na_values, options.missing_numbers
    try:
        found = _core.json_fields(data, wanted, (DEEPEST, MOST_FIELDS), missing)
    except ValueError as error:
        offset, cause, *details = error.args
        if cause == "broken":
            mended = _SURROGATES.sub(lambda own: rb"\ufffd" if own[1] else own[0], data)
            if mended != data:
                return lines_of(mended, start, options, wanted)
        elif cause == "rounded":
            details[0] = ".".join(_path_of(details[0], wanted))
        raise BadLineError(start + offset, _CAUSES[cause].format(*details)) from None
    fields = [Field(*own[2:], {}) for own in found]
    for (parent, name, *_), field in zip(found[1:], fields[1:], strict=True):
        fields[parent].inner[name] = field
    return fields[0]


def _path_of(number: int, wanted: Any) -> Path:
    if not number:
        return ()
    parent, name, _ = wanted[number - 1]
    return _path_of(parent, wanted) + (() if name is None else (name,))


def parsed(
    data: bytes, start: int, options: CsvOptions, columns: Mapping[Path, pa.DataType]
) -> dict[Path, pa.ChunkedArray]:
    """Some columns of lines that were scanned. None of them may lie within another."""
    numbers: dict[tuple[str | None, ...], int] = {(): 0}
    wanted: list[tuple[int, str | None, int]] = []

    def want(path: tuple[str | None, ...], kind: pa.DataType | None) -> None:
        if path[:-1] not in numbers:
            want(path[:-1], None)
        wanted.append((numbers[path[:-1]], path[-1], OBJECT if kind is None else kinds_of(kind)))
        numbers[path] = len(wanted)
        if isinstance(kind, pa.ListType):
            want((*path, None), kind.value_type)
        for field in kind if isinstance(kind, pa.StructType) else ():
            want((*path, field.name), field.type)

    for path, kind in columns.items():
        want(path, kind)
    lines = lines_of(data, start, options, wanted)
    return {
        path: pa.chunked_array([field.column(columns[path], lines.n_values)])
        for path, field in lines.paths()
        if path in columns
    }
