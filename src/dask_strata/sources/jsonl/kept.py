"""The values that a scan has parsed, kept on disk so that no read need parse them again."""

import shutil
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from dask_strata.columns.widening import TEXT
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

    def add(self, columns: Mapping[str, pa.Array], left_out: Sequence[str]) -> int | None:
        """The place at which to `read` them, or None if they were not kept."""
        # Text is most of the bytes, and most reads want only numbers.
        texts = {name: values for name, values in columns.items() if values.type == TEXT}
        numbers = {name: values for name, values in columns.items() if name not in texts}
        groups = [pa.record_batch(own) for own in (numbers, texts) if own]
        packed = [(own.schema, own.serialize()) for own in groups]
        with self._lock:
            # Without a temporary folder, the lines are only parsed again.
            with suppress(OSError):
                if self._keeps and self._file is None:
                    free = shutil.disk_usage(tempfile.gettempdir()).free
                    self._room, self._file = min(free // 4, _MOST_BYTES), ScratchFile()
                self._room -= sum(len(data) for _, data in packed)
                if self._keeps and self._file and self._room >= 0:
                    places = [(own.serialize(), self._file.add(data)) for own, data in packed]
                    return self._file.add((places, left_out))
            self._keeps = False
            return None

    def read(self, place: int | None, names: set[str]) -> tuple[dict[str, pa.Array], set[str]]:
        """Those of the named columns that were kept, and the names that were left out."""
        # A write that failed is tried again before each read.
        with suppress(OSError):
            if place is not None and self._file:
                places, left_out = self._file.read(place)
                found: dict[str, pa.Array] = {}
                for described, at in places:
                    if not names.isdisjoint((schema := pa.ipc.read_schema(described)).names):
                        batch = pa.ipc.read_record_batch(self._file.read(at), schema)
                        found |= {name: batch[name] for name in schema.names if name in names}
                return found, set(left_out)
        return {}, names
