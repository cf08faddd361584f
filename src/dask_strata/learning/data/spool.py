"""One worker rank's rows, in random buckets: in memory while they fit a budget, else on disk.

A bucket's rows and their order depend only on the parcels, not on when they arrived or on whether
they were spooled. The file has no name, so that even a killed process leaves nothing behind.
"""

import io
import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from dask_strata.errors import FileAccessError
from dask_strata.learning.data.rows import Rows

Origins = NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class Parcel:
    """The rows that one partition sends to one worker rank, with the bucket of each."""

    partition: int
    rows: Rows
    buckets: NDArray[np.int32]
    n_buckets: int

    def __sizeof__(self) -> int:
        return self.rows.nbytes + self.buckets.nbytes


class Spool:
    """Takes parcels from any thread until it is sealed, and then serves as `rows.Buckets`."""

    def __init__(self, budget: int, folder: str | None = None) -> None:
        self._budget = budget
        self._folder = folder
        self._lock = threading.Lock()
        self._open = True
        self._partitions: set[int] = set()
        self._waiting: list[Parcel] = []
        self._waiting_bytes = 0
        self._sizes = np.zeros(0, np.int64)
        self._held: dict[int, Rows] = {}
        self._file: IO[bytes] | None = None
        #: For each write to the file, where each bucket's rows begin, or -1.
        self._runs: list[NDArray[np.int64]] = []

    @property
    def sizes(self) -> Sequence[int]:
        return [int(size) for size in self._sizes if size]

    def add(self, parcel: Parcel) -> None:
        with self._lock:
            # Dask runs a task again if it has lost the result, and lets a cancelled one finish.
            if not self._open or parcel.partition in self._partitions or not len(parcel.rows):
                return
            self._partitions.add(parcel.partition)
            counts = np.bincount(parcel.buckets, minlength=parcel.n_buckets)
            self._sizes = self._sizes + counts if len(self._sizes) else counts
            self._waiting.append(parcel)
            self._waiting_bytes += parcel.__sizeof__()
            # Sorting the parcels into buckets takes as much memory again.
            if 2 * self._waiting_bytes > self._budget:
                self._write()

    def seal(self) -> int:
        """Take no more parcels. Returns the number of rows."""
        with self._lock:
            self._open = False
            if self._file is None:
                self._held.update((bucket, rows) for bucket, rows, _ in self._sorted())
            else:
                self._write()
            return int(self._sizes.sum())

    def read(self, bucket: int) -> Rows:
        bucket = int(np.flatnonzero(self._sizes)[bucket])
        with self._lock:
            if self._file is None:
                return self._held[bucket]
            pieces = [_load(self._file, run[bucket]) for run in self._runs if run[bucket] >= 0]
        rows = Rows.concat([rows for rows, _ in pieces])
        origins = np.concatenate([origins for _, origins in pieces])
        del pieces
        return rows.take(np.argsort(origins, kind="stable"))

    def close(self) -> None:
        with self._lock:
            self._open = False
            self._waiting, self._held = [], {}
            if self._file is not None:
                self._file.close()

    def _sorted(self) -> Iterator[tuple[int, Rows, Origins]]:
        """Empty the waiting parcels into buckets, with the partition that each row came from."""
        parcels = sorted(self._waiting, key=lambda parcel: parcel.partition)
        self._waiting, self._waiting_bytes = [], 0
        if not parcels:
            return
        rows = Rows.concat([parcel.rows for parcel in parcels])
        buckets = np.concatenate([parcel.buckets for parcel in parcels])
        origins = np.concatenate([np.full(len(p.rows), p.partition, np.int32) for p in parcels])
        del parcels
        ends = np.cumsum(np.bincount(buckets))
        for bucket, chosen in enumerate(np.split(np.argsort(buckets, kind="stable"), ends[:-1])):
            if len(chosen):
                yield bucket, rows.take(chosen), origins[chosen]

    def _write(self) -> None:
        starts = np.full(len(self._sizes), -1, np.int64)
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(  # noqa: SIM115 (closed by `close`)
                    buffering=0, prefix="strata-spool-", dir=self._folder
                )
            for bucket, rows, origins in self._sorted():
                starts[bucket] = self._file.seek(0, os.SEEK_END)
                _dump(self._file, rows, origins)
        except OSError as error:
            raise FileAccessError(
                f"Cannot spool rows in {self._folder or tempfile.gettempdir()}: {error}. Make room "
                "there, or point the Dask setting temporary-directory at a larger disk."
            ) from error
        self._runs.append(starts)


def rows_to_bytes(rows: Rows) -> bytes:
    file = io.BytesIO()
    _dump(file, rows, np.zeros(0, np.int32))
    return file.getvalue()


def rows_from_bytes(data: bytes) -> Rows:
    return _load(io.BytesIO(data), 0)[0]


def _dump(file: IO[bytes], rows: Rows, origins: Origins) -> None:
    csr = rows.entries
    sparse = (None,) * 4 if csr is None else (csr.shape, csr.data, csr.indices, csr.indptr)
    arrays = [origins, rows.ranks, rows.categories, rows.labels, rows.weights, *sparse]
    file.write(bytes(array is not None for array in arrays))
    for array in arrays:
        if array is not None:
            np.save(file, array, allow_pickle=False)


def _load(file: IO[bytes], start: int) -> tuple[Rows, Origins]:
    file.seek(start)
    arrays: list[Any] = [np.load(file) if present else None for present in file.read(9)]
    origins, ranks, categories, labels, weights, size, *sparse = arrays
    entries = None if size is None else csr_array(tuple(sparse), tuple(size))
    return Rows(ranks, categories, entries, labels, weights), origins
