"""Which of a table's files only hold older files' rows again, after a compaction or a delete.

A job would otherwise take a compacted file for a huge new day, in which a bad day is diluted.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from dask_strata.errors import StrataError
from dask_strata.sources.delta.log import DeltaFile, commits, live_files
from dask_strata.sources.files import File

#: A file's name and its `modified`, which a new deletion vector changes.
Key = tuple[str, str]
#: The files that one commit took out of the table, and those that it put in.
Change = tuple[str, list[File], list[File]]

_COMPACTIONS = ("OPTIMIZE", "REORG")
#: Each takes two readings of the log.
_MOST_COMMITS = 100


def rewritten(
    files: Sequence[File], known: set[Key], options: Mapping[str, Any]
) -> dict[str, list[File]]:
    """By name, each of the live `files` that was made of `known` ones, wholly or in part.

    Its value is the files that were appended since and compacted into it. They can still be read.
    """
    logs = dict.fromkeys(file.log for file in files if isinstance(file, DeltaFile))
    gone = known - set(map(_key, files)) if logs else set()
    added: dict[Key, list[File]] = {key: [] for key in gone}
    for log in filter(None, logs):
        folder = log.name.rpartition("/")[0] + "/"
        own = {key for key in gone if key[0].startswith(folder)}
        for change in reversed(list(_changes(log, own, options)) if own else []):
            added |= _origins(change, added)
    found = {f.name: added[_key(f)] for f in files if _key(f) in added}
    # Vacuuming deletes them.
    return {name: own for name, own in found.items() if all(f.fs.exists(f.path) for f in own)}


def _key(file: File) -> Key:
    return file.name, file.modified


def _changes(log: File, gone: set[Key], options: Mapping[str, Any]) -> Iterator[Change]:
    """The commits that may have removed files, from the last back to the first that took `gone`."""
    others = (commit for commit in commits(log, options) if not _is_append(commit))
    for commit in islice(others, _MOST_COMMITS):
        try:
            before, after = (
                {_key(file): file for file in live_files(log, commit["version"] - back, options)}
                for back in (1, 0)
            )
        except StrataError:
            # The log no longer reaches so far back.
            return
        removed = [file for key, file in before.items() if key not in after]
        yield commit.get("operation", ""), removed, [after[key] for key in after.keys() - before]
        if gone <= before.keys():
            return


def _is_append(commit: Mapping[str, Any]) -> bool:
    parameters = commit.get("operationParameters") or {}
    return not commit["version"] or "Append" in map(parameters.get, ("mode", "outputMode"))


def _origins(change: Change, added: Mapping[Key, list[File]]) -> Iterator[tuple[Key, list[File]]]:
    operation, removed, written = change
    by_partition: dict[str, list[File]] = {}
    for file in removed:
        by_partition.setdefault(repr(file.hive), []).extend(added.get(_key(file), [file]))
    for file in written:
        own = by_partition.get(repr(file.hive))
        # Deleting from appended rows may be what mends them, so those are judged as they now are.
        if own is not None and (operation in _COMPACTIONS or (operation == "DELETE" and not own)):
            yield _key(file), own
