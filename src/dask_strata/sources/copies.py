"""Temporary copies of files that cannot be entered in the middle, such as compressed CSV.

Each partition of such a file has to pass over the others' bytes. Past a few partitions, a process
passes over it once instead, into a copy that it can read by parts. A copy has no name on disk, so
it goes with its process however that ends.
"""

import errno
import tempfile
import threading
import weakref
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache

import pyarrow as pa

from dask_strata.errors import MACHINE_ERRNOS, FileAccessError
from dask_strata.sources.files import File

#: A file of up to so many partitions is read where it is.
MOST_PASSES = 4
COPIES_KEPT = 16
_CODEC = "zstd"
_FINDING = threading.Lock()


@contextmanager
def in_tmpdir() -> Iterator[None]:
    """Blame the temporary folder for a write that fails, and not the file that is being read."""
    try:
        yield
    except OSError as error:
        raise FileAccessError(
            error.errno if error.errno in MACHINE_ERRNOS else errno.EIO,
            f"Cannot write to the temporary folder {tempfile.tempdir or ''}: "
            f"{error.strerror or error}. Set TMPDIR to a folder with room.",
        ) from error


class Copy:
    """Numbered parts, each a series of compressed fragments. It is complete or empty."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        with in_tmpdir():
            self._stream = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._stream.close)
        #: By part, each fragment's offset, stored size and own size.
        self._places: dict[int, list[tuple[int, int, int]]] | None = None

    def fill(self, fragments: Iterable[tuple[int, bytes]]) -> None:
        with self._lock:
            if self._places is not None:
                return
            places: dict[int, list[tuple[int, int, int]]] = {}
            self._stream.seek(0)
            try:
                for part, data in fragments:
                    packed = pa.compress(data, _CODEC)
                    place = (self._stream.tell(), len(packed), len(data))
                    places.setdefault(part, []).append(place)
                    self._write(memoryview(packed))
            except BaseException:
                self._stream.truncate(0)
                raise
            self._places = places

    def _write(self, data: memoryview) -> None:
        with in_tmpdir():
            while data:
                data = data[self._stream.write(data) :]

    def read(self, part: int) -> Iterator[bytes]:
        for offset, n_stored, size in (self._places or {}).get(part, ()):
            with self._lock:
                self._stream.seek(offset)
                packed = self._stream.read(n_stored)
            yield pa.decompress(packed, size, _CODEC, asbytes=True)


def copy_of(file: File, settings: Hashable, fragments: Iterator[tuple[int, bytes]]) -> Copy:
    """This process's copy of `file` under `settings`. `fragments` runs only if there is none."""
    with _FINDING:
        copy = _kept(file, settings)
    copy.fill(fragments)
    return copy


@lru_cache(maxsize=COPIES_KEPT)
def _kept(file: File, settings: Hashable) -> Copy:
    return Copy()
