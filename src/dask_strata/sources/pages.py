"""Handing Parquet files to the compiled core, which counts flat ordered columns on their pages."""

import json
import socket
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache, lru_cache, partial
from itertools import starmap
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pyarrow as pa

from dask_strata import _core
from dask_strata.columns import types
from dask_strata.columns.ragged import Flags, Ints
from dask_strata.partition import Pages, Positions, Selection
from dask_strata.sources.files import File

#: The columns of a file that the core can count, packed, since every span carries them.
Layout = bytes
#: There, the type of a column whose dictionaries the core may read.
CODED_TEXT = "text"


class Paged(NamedTuple):
    """Where a span's rows lie on the pages of its file."""

    file: File
    layout: Layout
    #: The footer's size and checksum.
    footer: tuple[int, int]
    groups: Sequence[int]
    #: Among the rows of those row groups. Only those that are `kept` are the span's.
    start: int
    n_rows: int
    kept: Flags | None = None


def layout_of(columns: Mapping[str, tuple[int, str]]) -> Layout:
    """From each column's number in the file, and its type."""
    return zlib.compress(json.dumps(columns).encode(), 1)


@lru_cache(maxsize=64)
def columns_of(layout: Layout) -> Mapping[str, tuple[int, str]]:
    return dict(json.loads(zlib.decompress(layout)))


def is_stored_raw(kind: pa.DataType) -> bool:
    """Whether the numbers on the pages of such a column are its raw values."""
    family = types.family(types.of_arrow(kind))
    if pa.types.is_decimal(kind):
        return family == "decimal"
    return (
        family in ("bool", "int", "uint", "float", "timestamp", "duration") or kind == pa.date32()
    )


@cache
def _keeps_keys(stored: str, wide: str) -> bool:
    families = {types.family(stored), types.family(wide)}
    if stored == wide or "uint64" in (stored, wide):
        return stored == wide
    alike = families == {"float"} or families <= {"bool", "int", "uint"}
    return alike and types.widen(stored, wide) == wide


class Countable(NamedTuple):
    """The columns that stay on their pages."""

    #: By type, their positions and their numbers among all of them.
    by_type: Mapping[str, tuple[Positions, Positions]]
    #: For each kind of file, where it has each of them, if it does.
    leaves: Sequence[Sequence[int | None]]
    positions: Collection[int]


def countable(kinds: Sequence[tuple[Layout, Mapping[Any, int]]], wanted: Selection) -> Countable:
    """Those of the `unordered` columns that every kind of file lacks or has on suitable pages.

    A kind is a layout, and the names of its wanted columns with their positions.
    """
    declared, leaves = types.of_dtypes(wanted.schema.dtypes), list[dict[int, int]]()
    present, unsuitable = set[int](), set[int]()
    for layout, own in kinds:
        stored, found = columns_of(layout), {}
        for name, position in own.items():
            if name in stored and _keeps_keys(stored[name][1], declared[position]):
                found[position] = stored[name][0]
            else:
                unsuitable.add(position)
        present.update(found)
        leaves.append(found)
    positions, pairs = sorted(present & wanted.unordered - unsuitable), defaultdict(list)
    for column, position in enumerate(positions):
        pairs[declared[position]].append((position, column))
    by_type = {type_: tuple(np.array(own).T.copy()) for type_, own in pairs.items()}
    return Countable(by_type, [[*map(own.get, positions)] for own in leaves], set(positions))


def pages_of(spans: Sequence[Paged], kinds: Iterable[int], columns: Countable) -> list[Pages]:
    """`kinds` has the number of each span's kind of file."""
    origin = origins()
    given = [
        (origin(file), footer, groups, start, n_rows, columns.leaves[kind])
        for (file, _, footer, groups, start, n_rows, _), kind in zip(spans, kinds, strict=True)
    ]
    opened, kept = _core.Spans(given, partial(blame, [span.file for span in spans])), None
    if any(span.kept is not None for span in spans):
        kept = np.concatenate(
            [np.ones(s.n_rows, bool) if s.kept is None else s.kept for s in spans]
        )
    return [Pages(at, type_, opened, own, kept) for type_, (at, own) in columns.by_type.items()]


def dictionaries_of(span: Paged, names: Iterable[str]) -> dict[str, pa.ChunkedArray]:
    """Those of some columns that are text in codes. The span is whole row groups."""
    stored = columns_of(span.layout)
    leaves = {n: stored[n][0] for n in names if n in stored and stored[n][1] == CODED_TEXT}
    if not leaves:
        return {}
    given = origins()(span.file), span.footer, span.groups, 0, span.n_rows, list(leaves.values())
    opened = _core.Spans([given], partial(blame, [span.file]))
    found = {name: opened.texts(column) for column, name in enumerate(leaves)}
    return {n: pa.chunked_array(starmap(_dictionary, own)) for n, own in found.items() if own}


def _dictionary(offsets: Ints, text: Any, indices: Any) -> pa.DictionaryArray:
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(text)]
    values = pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)
    codes = pa.array(indices) if indices.min() >= 0 else pa.array(indices, mask=indices < 0)
    return pa.DictionaryArray.from_arrays(codes, values, safe=False)


def origins() -> Callable[[File], Any]:
    """A function that says how the core gets a file's bytes."""
    host = socket.gethostname()

    def origin(file: File) -> Any:
        if not file.is_local:
            return file.size, partial(_fetched, file)
        # A Delta table's log gives its files stamps of its own, and never writes one twice.
        timed = file.host == host and file.format != "delta"
        return file.path, file.size, int(file.modified) if timed else None

    return origin


def _fetched(file: File, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
    with file.open(cache_type="none") as stream:
        found = []
        for start, end in ranges:
            stream.seek(start)
            found.append(stream.read(end - start))
        return found


def blame(files: Sequence[File], number: int, cause: Exception | None) -> NoReturn:
    """Raise what the core met in one of the files. None means that it has changed."""
    with files[number].reading():
        raise cause or files[number].changed()
