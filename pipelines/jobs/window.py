"""A job's window: which files are recent enough to be published, by the time in their folders.

It follows from the listing alone, so a file outside it is never opened.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Self

import pandas as pd

from dask_strata.errors import InvalidValueError
from dask_strata.pipelines.jobs.spec import Window
from dask_strata.sources import hive
from dask_strata.sources.files import File

_MONTH = re.compile(r"[0-9]{4}-[0-9]{2}")


def moment(file: File, key: str) -> pd.Timestamp | None:
    """The time that a file's hive value stands for. One with a zone is given in UTC, without it."""
    return next((_parsed(str(value)) for name, value, _ in file.hive if name == key), None)


@lru_cache(2**16)
def _parsed(text: str) -> pd.Timestamp | None:
    with suppress(ValueError, OverflowError):
        time = datetime.fromisoformat(f"{text}-01" if _MONTH.fullmatch(text) else text)
        return pd.Timestamp(time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time)
    return None


def future(window: Window | None, files: Sequence[File], now: datetime) -> list[File]:
    """The files that are dated after tomorrow."""
    if not window:
        return []
    last = now.date() + timedelta(days=1)
    return [file for file in files if _dated(file, window.key).date() > last]


def _dated(file: File, key: str) -> pd.Timestamp:
    if (time := moment(file, key)) is None:
        raise InvalidValueError(
            f"The window needs every file in a folder such as {key}=2026-03-01, with an ISO 8601 "
            f"date or time, but {file.name} is in none. Move the file, or change the window's key."
        )
    return time


@dataclass(frozen=True)
class Span:
    """The window as it stands: it has what is dated after `start`, or all if there is none."""

    key: str = ""
    start: pd.Timestamp | None = None

    @classmethod
    def of(cls, window: Window | None, files: Sequence[File], now: datetime) -> Self:
        """Ending at the newest of `files` that is not in the `future`."""
        if not window:
            return cls()
        ahead = {file.path for file in future(window, files, now)}
        newest = max((_dated(f, window.key) for f in files if f.path not in ahead), default=None)
        return cls(window.key, newest and newest - window.length.as_unit("s"))

    def holds(self, file: File) -> bool:
        return not self._is_past(moment(file, self.key))

    def has_passed(self, name: str) -> bool:
        """Whether a file that is gone would be outside, by the folders in its name."""
        return self._is_past(_parsed(hive.texts_in(name).get(self.key) or ""))

    def _is_past(self, time: pd.Timestamp | None) -> bool:
        return bool(time and self.start and time <= self.start)
