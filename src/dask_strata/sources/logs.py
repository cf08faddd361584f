"""The files that hold the rows under some paths.

However a path reaches a file, the log of the table that it lies in decides whether it is read.
However many paths reach it, it is read once.
"""

import json
import os
import re
import warnings
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any
from urllib.parse import unquote

from dask_strata import atomic, checks, object_stores
from dask_strata.errors import InvalidValueError, MissingFileError, listing
from dask_strata.sources import hive, kinds
from dask_strata.sources.delta.log import live_files
from dask_strata.sources.files import File
from dask_strata.sources.membership import RealPaths
from dask_strata.sources.paths import list_files

#: What a table's log makes of a file in its folder, or None if that is no part of the table.
Log = Callable[[File], File | None]

_BATCH = re.compile(r"([0-9]+)(\.compact)?")
_WRITE = re.compile(r"-tid-([0-9]+)-")


def data_files(paths: Any, options: Mapping[str, Any], earlier: Container[str] = ()) -> list[File]:
    """`options` are those of `open_dataset`, and `earlier` is as for `list_files`."""
    storage, version = options.get("storage_options"), options.get("version")
    version = None if version is None else checks.whole_number("version", version, 0, 2**63 - 1)
    logs: dict[tuple[Any, str], Log] = {}
    real = RealPaths()

    def log_of(file: File) -> Log:
        assert file.table
        if (key := (file.fs, file.table.folder)) not in logs:
            read = {"Spark": _spark, "Databricks": _databricks}.get(file.table.kind)
            logs[key] = read(file) if read else _delta(file, version, storage or {}, real)
        return logs[key]

    listed = list_files(paths, options.get("format"), storage, real, earlier)
    if [log_of(file) for file in listed if file.table and not file.is_named]:
        # A commit may have come between the listing and the log, with files that only the log has.
        listed = list_files(paths, options.get("format"), storage, real, earlier)
    files, dead = list[File](), list[File]()
    for file in listed:
        if file.format == "delta":
            if file.problem:
                raise file.problem
            files += live_files(file, version, storage or {})
        elif live := log_of(file)(file) if file.table else file:
            files.append(live)
        else:
            dead.append(file)
    if not files:
        raise MissingFileError(_left_out(dead))
    if named := [file for file in dead if file.is_named]:
        warnings.warn(_left_out(named), stacklevel=4)
    return _each_once(files, real)


def _left_out(files: Sequence[File]) -> str:
    tables = {f.name_of(f.table.folder): None for f in files if f.table}
    return (
        f"The log of the table {listing(tables)} leaves out {listing(f.name for f in files)}, as "
        "replaced, deleted or never committed. To read raw files, set format to 'parquet'."
    )


def _delta(first: File, version: int | None, options: Mapping[str, Any], real: RealPaths) -> Log:
    assert first.table
    inside = hive.texts_in(first.table.relative)
    above = tuple(item for item in first.hive if item[0] not in inside)
    path = f"{first.table.folder}/{kinds.DELTA_LOG}"
    log = File(first.fs, path, 0, "", "delta", above, first.root)
    place = real.__getitem__ if log.is_local else str
    live = {place(file.path): file for file in live_files(log, version, options)}
    return lambda file: live.get(place(file.path))


def _spark(first: File) -> Log:
    """A streaming sink logs each batch's files. A compact batch repeats all those before it."""
    assert first.table
    fs, log = first.fs, f"{first.table.folder}/{kinds.SPARK_LOG}"
    with atomic.reading(first.name_of(log)):
        names = filter(None, map(_BATCH.fullmatch, atomic.entries(fs, log)))
        batches = sorted((int(name[1]), name[0]) for name in names)
        start = max((number for number, name in batches if "." in name), default=0)
        wanted = [name for number, name in batches if number >= start]
        texts = [fs.cat_file(f"{log}/{name}") for name in wanted]
    paths: set[str] = set()
    try:
        if len(wanted) != (batches[-1][0] + 1 - start if batches else 0):
            raise ValueError("a batch is missing")
        for text in texts:
            version, *lines = text.splitlines()
            if version != b"v1":
                raise ValueError("its version is not v1")
            for entry in map(json.loads, lines):
                (paths.add if entry["action"] == "add" else paths.discard)(unquote(entry["path"]))
    except (ValueError, KeyError, TypeError) as error:
        raise _unreadable(first, error) from error

    # The log has whole URLs, from where the folder was when it was written.
    @cache
    def ends(depth: int) -> set[str]:
        return {"/".join(path.split("/")[-depth - 1 :]) for path in paths}

    def live(file: File) -> File | None:
        assert file.table
        own = file.table.relative
        return replace(file, table=None) if own in ends(own.count("/")) else None

    return live


def _databricks(first: File) -> Log:
    """Each write leaves `_started_ID` beside its files, and then `_committed_ID`, which lists them.

    Both are cleared away in time, so a file of which they say nothing counts.
    """
    assert first.table
    fs, folder = first.fs, first.table.folder
    with atomic.reading(first.name_of(folder)):
        try:
            marks = {name for name in atomic.entries(fs, folder) if name[0] == "_"}
        except PermissionError:  # One may have leave to get a file, but not to list.
            marks = set()
        commits = [f"{folder}/{name}" for name in marks if name.startswith("_committed_")]
        texts = object_stores.each(fs, fs.cat_file, commits)
    try:
        entries = [json.loads(text) for text in texts.values()]
        added = {name for entry in entries for name in entry["added"]}
        removed = {name for entry in entries for name in entry["removed"]}
    except (ValueError, KeyError, TypeError) as error:
        raise _unreadable(first, error) from error

    def live(file: File) -> File | None:
        assert file.table
        own, write = file.table.relative, _WRITE.search(file.table.relative)
        is_logged = write and {f"_started_{write[1]}", f"_committed_{write[1]}"} & marks
        is_dead = own in removed or (is_logged and own not in added)
        return None if is_dead else replace(file, table=None)

    return live


def _unreadable(file: File, error: Exception) -> InvalidValueError:
    assert file.table
    return InvalidValueError(
        f"Cannot read the log of the {file.table.kind} table {file.name_of(file.table.folder)}: "
        f"{error}. To read raw files, uncommitted ones too, set format to 'parquet'."
    )


def _each_once(files: Sequence[File], real: RealPaths) -> list[File]:
    """In the place where it comes first, and by the path that gives it the most hive columns."""
    kept: dict[Hashable, File] = {}
    for file in files:
        key = _identity(file, real)
        if key not in kept or len(file.hive) > len(kept[key].hive):
            kept[key] = file
    seen: dict[str, int] = {}
    for key, file in kept.items():
        name = file.name
        seen[name] = number = seen.get(name, 0) + 1
        if number > 1:
            kept[key] = replace(file, number=number)
    return list(kept.values())


def _identity(file: File, real: RealPaths) -> Hashable:
    if file.is_local:
        # DVC and git-annex link equal files of different partitions to one copy.
        place = real[file.path]
        is_shared = file.hive and place != file.path and os.path.islink(file.path)
        return (place, repr(file.hive)) if is_shared else place
    # At an address such as `/download`, a token may be what says which file is meant.
    is_told = file.modified or kinds.format_by_suffix(file.path)
    return file.fs, file.name if is_told else file.path, file.size, file.etag
