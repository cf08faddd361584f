"""The values that a scan has parsed, kept on disk so that no read need parse them again."""

import shutil
import tempfile
import threading
from contextlib import suppress
from typing import Any

import pyarrow as pa

from dask_strata.scratch import ScratchFile

_MOST_BYTES = 16 * 2**30


class KeptTables:
    """It takes tables for as long as there is room, and is empty in another process."""

    def __init__(self, *, keeps: bool = False) -> None:
        self._keeps, self._lock = keeps, threading.Lock()
        self._file: ScratchFile | None = None
        self._room = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptTables, ()

    def __bool__(self) -> bool:
        """Whether it may take another."""
        return self._keeps

    def add(self, table: pa.Table, note: Any) -> int | None:
        """The place at which to `read` both, or None if they were not kept."""
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        data = sink.getvalue()
        with self._lock:
            # Without a temporary folder, the lines are only parsed again.
            with suppress(OSError):
                if self._keeps and self._file is None:
                    self._room = min(
                        shutil.disk_usage(tempfile.gettempdir()).free // 4, _MOST_BYTES
                    )
                    self._file = ScratchFile()
                self._room -= len(data)
                if self._keeps and self._file and self._room >= 0:
                    return self._file.add((data, note))
            self._keeps = False
            return None

    def read(self, place: int | None) -> tuple[pa.Table, Any] | None:
        if place is None or self._file is None:
            return None
        try:
            data, note = self._file.read(place)
        except OSError:  # A write that failed is tried again before each read.
            return None
        return pa.ipc.open_stream(data).read_all(), note
