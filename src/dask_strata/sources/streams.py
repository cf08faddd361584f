"""Numbered parts of what can be decoded only from its start, such as a Parquet row group.

Tasks that read the parts in order hand the open stream on in a `Cursor`. Any other read passes
over the parts before its own. When a process has passed over too many, it makes a temporary copy,
so that time stays linear in any order.
"""

from collections.abc import Callable, Generator, Hashable, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any

import pyarrow as pa

from dask_strata.sources import copies
from dask_strata.sources.files import File

Parts = Generator[pa.Table, None, None]


@dataclass
class _Stream:
    key: Hashable
    parts: Parts
    #: The number of the part that comes next.
    number: int = 0

    def take(self, number: int) -> pa.Table:
        n_passed, self.number = number - self.number, number + 1
        return next(islice(self.parts, n_passed, None))


class Cursor:
    """Where reading stands. It closes when it is dropped, and is empty in another process."""

    def __init__(self, before: "Cursor | None" = None) -> None:
        self.stream: _Stream | None = None
        if before:
            self.stream, before.stream = before.stream, None

    def __reduce__(self) -> tuple[Any, ...]:
        return Cursor, ()


@dataclass
class _Passed:
    n_parts: int = 0


_cursor: ContextVar[Cursor | None] = ContextVar("cursor", default=None)


@contextmanager
def in_order(before: Cursor | None = None) -> Iterator[Cursor]:
    """Say that the block reads parts in ascending order, from where `before` stands."""
    token = _cursor.set(cursor := Cursor(before))
    try:
        yield cursor
    finally:
        _cursor.reset(token)


def read_part(
    file: File, settings: Hashable, decode: Callable[[], Parts], number: int, n_parts: int
) -> pa.Table:
    """One of the `n_parts` that `decode` yields, which `file` and `settings` identify."""
    key = (file, settings)
    if cursor := _cursor.get():
        stream = cursor.stream
        if stream is None or stream.key != key or stream.number > number:
            stream = cursor.stream = _Stream(key, decode())
        return stream.take(number)
    passed = _passed(key)
    passed.n_parts += number
    if n_parts <= copies.MOST_PASSES or passed.n_parts < n_parts:
        with closing(decode()) as parts:
            return _Stream(key, parts).take(number)
    [packed] = copies.copy_of(file, settings, _packed(decode())).read(number)
    return pa.ipc.open_stream(packed).read_all()


@lru_cache(maxsize=copies.COPIES_KEPT)
def _passed(key: Hashable) -> _Passed:
    """Only as many as there are copies, so that none is made only to be pushed out unread."""
    return _Passed()


def _packed(parts: Parts) -> Iterator[tuple[int, Any]]:
    for number, part in enumerate(parts):
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, part.schema) as writer:
            writer.write_table(part)
        yield number, sink.getvalue()
