"""From paths, folders, globs and URLs to the data files that they name.

The order is that of the paths given, and within a folder or glob that of the names, with numbers
compared as numbers. A file that might hold rows is never left out without a word,
unless it is our own output. One that the listing shows to be unreadable is listed with its
`problem`, so that a job can go on without it.
"""

import logging
import os
import posixpath
import re
import socket
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from dask_strata import atomic, object_stores, published, urls
from dask_strata.errors import (
    InvalidValueError,
    MissingFileError,
    StrataError,
    listing,
)
from dask_strata.sources import hive, kinds, own_output
from dask_strata.sources.files import File, name_of
from dask_strata.sources.kinds import may_be_data
from dask_strata.sources.membership import Membership, RealPaths, Tables
from dask_strata.sources.walking import Found, Seen, expand, unopened
from dask_strata.storage import PathLike

logger = logging.getLogger(__name__)

_LIST_TRIES = 5
_NUMBERS = re.compile(r"([0-9]+)")


class _Listing(NamedTuple):
    """What one path leads to."""

    fs: Any
    #: The folder that it starts from.
    root: str
    found: Found
    #: The data files, in order.
    formats: dict[str, str]
    tables: dict[str, Membership]
    is_named: bool


def list_files(
    paths: PathLike | Sequence[PathLike],
    format: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    real: RealPaths | None = None,
    earlier: Container[str] = (),
) -> list[File]:
    """The data files under `paths`. Any part of the list opens with the same hive columns.

    A Delta table stands as its log, and a file within a table has its `table`. `logs.data_files`
    reads the logs. `real` learns where the local files lie. In a folder of several formats, that of
    the files named in `earlier` wins, or else that of most files.
    """
    format = None if format is None else kinds.checked_format(format)
    if not isinstance(storage_options, Mapping | None):
        raise InvalidValueError('storage_options must be a mapping, such as {"anon": true}.')
    items = [paths] if isinstance(paths, str | os.PathLike) else paths
    texts = [os.fspath(item) for item in items]
    if not texts or not all(texts):
        raise MissingFileError("No path was given.")
    known = RealPaths() if real is None else real
    listings, tables = list[_Listing](), cache(lambda fs: Tables(fs, known))
    for path in texts:
        try:
            with object_stores.os_errors():
                fs, target = atomic.file_system(path, storage_options or {})
                listings.append(_listing_of(fs, target, path, format, tables(fs), earlier))
        except (OSError, ValueError, ImportError) as error:
            if isinstance(error, StrataError):
                raise
            urls.raise_from(unopened(path, error), error)
    start = len(posixpath.commonpath([_steps(own.root) for own in listings]))
    relatives = [_steps(p)[start:] if "=" in p else "" for own in listings for p in own.formats]
    hives, host = iter(hive.columns_of(relatives)), socket.gethostname()
    return [
        File(
            fs, path, *found[path][:2], own, next(hives), root,
            host=host, is_named=is_named, table=within.get(path), problem=found[path].problem,
        )
        for fs, root, found, formats, within, is_named in listings
        for path, own in formats.items()
    ]  # fmt: skip


def _steps(path: str) -> str:
    return "/" + urls.without_query(path).replace("://", ":/").lstrip("/")


def _listing_of(
    fs: Any, target: str, path: str, format: str | None, tables: Tables, earlier: Container[str]
) -> _Listing:
    root, listed = _listed(fs, target, format, tables.real)
    if is_named := list(listed) == [target]:
        if format is None:
            own_output.refuse_saved(fs, target)
        found, formats = listed, {target: format or kinds.likely_format(target)}
    else:
        found, whole = _with_folders_folded(fs, _in_natural_order(listed), format)
        formats = _data_among(fs, found, whole, urls.public(path), format, earlier)
    plain = [
        p
        for p, own in formats.items()
        if own in ("parquet", "csv", "jsonl") and format != "parquet" and not found[p].problem
    ]
    if plain and root == target:
        tables.saw(root, listed)
    within = {
        member: table
        for member, table in tables.of(plain).items()
        if formats[member] == "parquet" or table.kind in ("Spark", "Databricks")
    }
    for table in within.values():
        _refuse_unread(name_of(fs, table.folder), table.kind)
    return _Listing(fs, root, found, formats, within, is_named)


def _refuse_unread(table: str, kind: str) -> None:
    if kind in kinds.UNREAD_TABLES:
        raise InvalidValueError(
            f"{table} is an Apache {kind} table, whose folder may hold replaced and deleted "
            f"rows. {kinds.READ}. Pass the Arrow table or stream that {kind}'s own library gives, "
            "or set format to 'parquet' to read every file."
        )


def _listed(fs: Any, target: str, format: str | None, real: RealPaths) -> tuple[str, Found]:
    """What `expand` finds now, less our own output."""
    fs.invalidate_cache()
    if within := published.version_at(fs, target):
        return _of_version(fs, *within)
    root, found = expand(fs, target, format, real)
    if target in found:
        return root, found
    for _ in range(_LIST_TRIES):
        suspects = own_output.suspect_folders(fs, found)
        kept = _without_own_output(fs, root, found, suspects)
        if not object_stores.is_store(fs) or not (folders := own_output.unsettled(kept, suspects)):
            return root, kept
        # Results that are whole by now may have been arriving during the listing.
        before, (root, found) = own_output.like_results(found), expand(fs, target, format, real)
        changed = before ^ own_output.like_results(found)
        if folders.isdisjoint(map(posixpath.dirname, changed)):
            return root, kept
    raise OSError("results are being written there. Open it when they are whole.")


def _of_version(fs: Any, version: published.Version, pattern: str) -> tuple[str, Found]:
    """Objects never change, and their paths sort as the versions that wrote them do."""
    found = {version.path_of(n): Seen(version.entries[n].size) for n in version.matching(pattern)}
    if not found:
        raise FileNotFoundError("the published version has nothing there.")
    folders: own_output.Folders = defaultdict(set)
    for folder, name in map(posixpath.split, found):
        folders[folder].add(name)
    root = f"{version.root}/{published.OBJECTS}"
    return root, _without_own_output(fs, root, found, folders)


def _without_own_output(fs: Any, root: str, found: Found, suspects: own_output.Folders) -> Found:
    saved, results, unfinished = own_output.among(fs, root, found, suspects)
    ours = saved | results | unfinished
    if not any(path not in ours and may_be_data(posixpath.basename(path)) for path in found):
        ours -= results - unfinished  # With nothing else there, the results are what was meant.
        if not results and (parts := saved & found.keys()):
            own_output.refuse_saved(fs, min(parts))
            raise FileNotFoundError(
                "it holds no data files, but parts of something that dask-strata saved, whose "
                "manifest.json is damaged or missing."
            )
        if unfinished and not results:
            raise FileNotFoundError(
                "it holds no data files but those of a write that has not finished. "
                "If that was stopped, run it again."
            )
    if folders := sorted(set(map(posixpath.dirname, ours))):
        logger.info("Left out what dask-strata wrote in %s.", listing(map(urls.public, folders)))
    return {path: stamp for path, stamp in found.items() if path not in ours} if ours else found


def _in_natural_order(found: Found) -> Found:
    paths = sorted(found)
    start = os.path.commonprefix(paths[:1] + paths[-1:]).rfind("/") + 1  # noqa: RUF071

    def key(path: str) -> list[Any]:
        parts: list[Any] = _NUMBERS.split(path[start:])
        parts[1::2] = map(int, parts[1::2])
        return parts

    return {path: found[path] for path in sorted(paths, key=key)}


def _with_folders_folded(fs: Any, found: Found, format: str | None) -> tuple[Found, dict[str, str]]:
    """`found` with one entry for the parts of each store or table, and the formats of those."""
    if not (whole := kinds.whole_folders(found, format)):
        return found, {}

    @cache
    def outermost(folder: str) -> str | None:
        parent = posixpath.dirname(folder)
        around = None if parent == folder else outermost(parent)
        return around or (folder if folder in whole else None)

    groups: dict[str, list[Seen]] = {}
    for path, stamp in found.items():
        groups.setdefault(outermost(posixpath.dirname(path)) or path, []).append(stamp)
    folded, formats = {}, {}
    for place, parts in groups.items():
        path = f"{place}/{kinds.DELTA_LOG}" if whole.get(place) == "delta" else place
        sizes, times, problems = zip(*parts, strict=True)
        folded[path] = Seen(sum(sizes), max(times), next(filter(None, problems), None))
        if place in whole:
            _refuse_unread(name_of(fs, place), whole[place])
            formats[path] = whole[place]
    return folded, formats


def _data_among(
    fs: Any,
    found: Found,
    whole: Mapping[str, str],
    given: str,
    format: str | None,
    earlier: Container[str],
) -> dict[str, str]:
    """The files of a folder or glob that hold its rows, and their formats.

    Those that cannot be read with the rest are among them, and get their problem in `found`.
    """
    owns, others = dict[str, str](), list[str]()
    for path in (path for path, seen in found.items() if not seen.problem):
        own = whole.get(path) or kinds.format_by_suffix(path)
        # What is hidden was never listed, unless it is a mark, and no mark has a format's suffix.
        if own or may_be_data(posixpath.basename(path)):
            owns[path] = own
        if not own:
            others.append(path)
    if any(owns.values()) and format in (None, "parquet"):
        owns |= _parquet_by_content(fs, found, [p for p in others if p in owns and found[p].size])
    by_format: dict[str, list[str]] = defaultdict(list)
    for path, own in owns.items():
        by_format["parquet" if own == "delta" and format is None else own].append(path)
    known = {
        p for p, seen in found.items() if earlier and not seen.problem and name_of(fs, p) in earlier
    }
    if format is None and (others or len(by_format) > 1):
        _take_strays(fs, found, by_format, given, known)
    unknown = [path for path in by_format.pop("", []) if not found[path].problem]
    may_be_lines = format == "jsonl" or not (format or by_format)
    if may_be_lines and (
        lines := kinds.json_lines_among(others, unknown, known, asked=bool(format))
    ):
        by_format["jsonl"], taken = lines, set(lines)
        others, unknown = ([path for path in own if path not in taken] for own in (others, unknown))
        if format is None and known:
            _take_strays(fs, found, by_format, given, known)
    bad = {path: whole.get(path, "") for path, seen in found.items() if seen.problem}
    if format and format in by_format and not known.isdisjoint(unknown):
        # One file that is named like the format must not oust those that were read as it.
        taken, unknown = {*by_format[format], *unknown}, []
        by_format[format] = [path for path in found if path in taken]
    format = format or next(iter(by_format), None)
    chosen = by_format.get(format or "", [] if format == "delta" else unknown)
    if not chosen and not bad:
        unread = sorted(set(map(kinds.unread_kind, found)) - {""})
        seen = f" It holds {' and '.join(unread)}, but {kinds.READ}." if unread else ""
        raise MissingFileError(f"{given} holds no {format or 'data'} files.{seen}")
    left_out = [*filter(kinds.may_be_json_rows, others), *(unknown if format in by_format else ())]
    if left_out:
        warnings.warn(
            f"Left out of {given}, as they are not named like {format or 'data'} files: "
            f"{listing(name_of(fs, path) for path in left_out)}. {kinds.READ}. To read such files "
            "under other names, list them.",
            stacklevel=7,
        )
    return {path: whole.get(path) or format or kinds.likely_format(path) for path in chosen} | bad


def _take_strays(
    fs: Any, found: Found, by_format: dict[str, list[str]], given: str, known: Collection[str]
) -> None:
    """Leave one format. Files whose names tell none win only if they are `known` from earlier."""
    formats = {path: own for own, paths in by_format.items() for path in paths}
    votes = Counter(formats.get(path, "") for path in sorted(known))
    votes = votes or Counter(filter(None, formats.values()))
    winner = max(votes, key=lambda own: (votes[own], own == "parquet"), default="")
    for own in by_format.keys() - {winner, ""}:
        for path in by_format.pop(own):
            problem = InvalidValueError(
                f"{given} holds files of several formats: {name_of(fs, path)} is {own}, and others "
                f"are {winner or 'not'}. Set format, or list the files."
            )
            found[path] = found[path]._replace(problem=problem)


def _parquet_by_content(fs: Any, found: Found, paths: list[str]) -> dict[str, str]:
    """The format of those of `paths` that have no suffix, but start as Parquet does."""
    if not (paths := list(filter(kinds.lacks_suffix, paths))):
        return {}

    def start_of(path: str) -> bytes:
        try:
            return bytes(fs.cat_file(path, start=0, end=4))
        except (PermissionError, FileNotFoundError) as error:
            found[path] = found[path]._replace(problem=unopened(name_of(fs, path), error))
            return b""

    starts = object_stores.each(fs, start_of, paths)
    return {path: "parquet" for path, start in starts.items() if start.startswith(b"PAR1")}
