"""Temporary copies of files that cannot be entered in the middle, such as compressed CSV.

Each partition of such a file has to pass over the others' bytes. Past a few partitions, a process
passes over it once instead, into a copy that it can read by parts. No task knows that it is the
last to read a file, so a copy is dropped once it has lain idle.
"""

import os
import threading
import time
from collections.abc import Hashable, Iterable, Iterator

import pyarrow as pa

from dask_strata.scratch import ScratchFile
from dask_strata.sources.files import File

#: A file of up to so many partitions is read where it is.
MOST_PASSES = 4
COPIES_KEPT = 16
#: A copy may lie idle for this long, and for as long again as it took to make.
_IDLE_SECONDS = 60.0
_CODEC = "zstd"
_FINDING = threading.Lock()
#: The one that was asked for last comes last. Its readers keep a dropped copy open.
_kept: dict[Hashable, "Copy"] = {}
if hasattr(os, "register_at_fork"):
    # A child would share each file's offset, and has no thread to drop them.
    os.register_at_fork(after_in_child=_kept.clear)
    os.register_at_fork(
        before=_FINDING.acquire, after_in_parent=_FINDING.release, after_in_child=_FINDING.release
    )


class Copy:
    """Numbered parts, each a series of compressed fragments. It is complete or empty."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._file: ScratchFile | None = None
        self._places: dict[int, list[int]] = {}
        self._used, self._cost = time.monotonic(), 0.0

    @property
    def is_idle(self) -> bool:
        waited = time.monotonic() - self._used
        return not self._lock.locked() and waited > _IDLE_SECONDS + self._cost

    def fill(self, fragments: Iterable[tuple[int, bytes]]) -> None:
        with self._lock:
            self._used = started = time.monotonic()
            if self._file is not None:
                return
            file, self._places = ScratchFile(), {}
            try:
                for part, data in fragments:
                    place = file.add((pa.compress(data, _CODEC, asbytes=True), len(data)))
                    self._places.setdefault(part, []).append(place)
            except BaseException:
                file.close()
                raise
            self._file, self._used = file, time.monotonic()
            self._cost = self._used - started

    def read(self, part: int) -> Iterator[bytes]:
        assert self._file
        self._used = time.monotonic()
        for place in self._places.get(part, ()):
            yield pa.decompress(*self._file.read(place), _CODEC, asbytes=True)


def copy_of(file: File, settings: Hashable, fragments: Iterator[tuple[int, bytes]]) -> Copy:
    """This process's copy of `file` under `settings`. `fragments` runs only if there is none."""
    # A rewrite can keep a file's size and its time of modification, as `cp -p` and `tar` may.
    key = file, settings, file.is_local and os.stat(file.path).st_ctime_ns
    with _FINDING:
        if not _kept:
            threading.Thread(target=_drop_idle, name="strata-copies", daemon=True).start()
        _kept[key] = copy = _kept.pop(key, Copy())
        if len(_kept) > COPIES_KEPT:
            del _kept[next(iter(_kept))]
    copy.fill(fragments)
    return copy


def _drop_idle() -> None:
    while True:
        time.sleep(1)
        with _FINDING:
            for key in [key for key, copy in _kept.items() if copy.is_idle]:
                del _kept[key]
            if not _kept:
                return
