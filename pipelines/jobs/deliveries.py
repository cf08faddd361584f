"""Which files are judged as one, what time they stand for, and when they were written."""

import math
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime

import pandas as pd

from dask_strata import urls
from dask_strata.drift.gate import Finding
from dask_strata.drift.measures import Delivery
from dask_strata.errors import InvalidValueError, listing
from dask_strata.pipelines.jobs.spec import Window
from dask_strata.pipelines.jobs.window import moment
from dask_strata.sources.delta.log import DeltaFile
from dask_strata.sources.files import File

_DATE = re.compile(r"(?<![0-9A-Za-z])((?:19|20)\d\d)([-_/]?)(\d\d)\2(\d\d)(?!\d)")
_TIME = re.compile(r"\d{4}-\d\d-\d\d[ T][\d:.]+(Z|[+-][\d:]+)?")
_CALENDAR = ("year", "month", "day", "hour")
_DAY = 86_400


def deliveries(files: Iterable[File], per: str | None) -> list[Delivery]:
    """The partitions of the key `per`, or else each file. The oldest is first, if all are dated."""
    together: dict[tuple[str, bool], list[File]] = {}
    for file in files:
        name = partition_name(file, per)
        together.setdefault((name or file.name, bool(name)), []).append(file)
    found = [
        Delivery(name, [file.name for file in own], _time(own[0], per), is_partition)
        for (name, is_partition), own in together.items()
    ]
    is_dated = not any(math.isnan(own.time) for own in found)
    return sorted(found, key=lambda own: own.time) if is_dated else found


def partition_keys(file: File, per: str | None) -> list[str]:
    """A date names a partition alone. A number, such as a day's, needs the folders above it."""
    keys = [name for name, _, _ in file.hive]
    if per is None or per not in keys:
        return []
    return [per] if moment(file, per) is not None else keys[: keys.index(per) + 1]


def partition_name(file: File, per: str | None) -> str:
    keys = partition_keys(file, per)
    return "/".join(f"{name}={value}" for name, value, _ in file.hive if name in keys)


def check_per(files: Sequence[File], per: str | None) -> None:
    if per and not any(partition_keys(file, per) for file in files):
        raise InvalidValueError(
            f"per is {per!r}, but no file lies in a folder such as {per}=2026-03-01. It must name "
            "a hive key below the source."
        )


def named(given: str, among: Collection[Delivery], *, strict: bool) -> set[str]:
    """The one that has this name, file or partition's folder, or else a path that ends so."""
    paths = [(own.name, path) for own in among for path in (own.name, *own.files)]
    paths += [
        (d.name, path.rpartition("/")[0]) for d in among if d.is_partition for path in d.files
    ]
    end = given.rstrip("/")
    whole = {urls.public(end), os.path.abspath(end)}
    found = {name for name, path in paths if end and path in whole}
    found = found or {name for name, path in paths if path.endswith(f"/{end}")}
    if len(found) > 1:
        raise InvalidValueError(
            f"{given!r} matches {listing(sorted(found), 3)}. Give more of its path."
        )
    if strict and not found:
        names = listing(dict.fromkeys(own.name for own in among), 5)
        raise InvalidValueError(
            f"Cannot accept {given!r}, which matches no held or new file. "
            + (f"Those are {names}." if names else "There is none.")
        )
    return found


def dated_ahead(
    new: Iterable[Delivery], files: Mapping[str, File], window: Window | None, now: datetime
) -> list[Finding]:
    """The breaches of those that lie after tomorrow, by the key of `per` or the window's."""
    found = []
    for own in new:
        times = (moment(files[n], window.key) for n in own.files if n in files) if window else ()
        known = [time.timestamp() for time in times if time is not None]
        known += [own.time] * (own.is_partition and not math.isnan(own.time))
        if (days := int(max(known, default=0) // _DAY - now.timestamp() // _DAY)) > 1:
            found.append(Finding(own.name, None, "future", days, 1, False, True))
    return found


def _time(file: File, per: str | None) -> float:
    """In seconds, by its folders, or else by a date in its path."""
    keys = partition_keys(file, per)
    values = {name: value for name, value, _ in file.hive if name in keys or not keys}
    dates = [time for name in values if (time := moment(file, name)) is not None]
    with suppress(ValueError, TypeError, OverflowError):
        if dates:
            time = dates[-1]
        elif values.keys() >= set(_CALENDAR[:3]):
            time = pd.Timestamp(**{name: int(values[name]) for name in _CALENDAR[:3]})
        elif not keys and (found := _DATE.findall(file.path.removeprefix(file.root))):
            year, _, month, day = found[-1]
            time = pd.Timestamp(int(year), int(month), int(day))
        else:
            return math.nan
        return float(time.timestamp() + 3600 * int(values.get("hour", 0)) * (not time.hour))
    return math.nan


def written_at(file: File) -> datetime | None:
    """When its file system or its table says that it was written, if that can be told."""
    first = file.modified.partition(" ")[0]
    with suppress(ValueError, OverflowError, OSError):
        if found := _TIME.search(file.modified):
            time = datetime.fromisoformat(found[0])
            return time if time.tzinfo else time.replace(tzinfo=UTC)
        unit = 1e3 if isinstance(file, DeltaFile) else 1e9 if file.is_local else 1
        return datetime.fromtimestamp(float(first) / unit, UTC)
    return None
