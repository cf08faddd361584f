"""Telling what we wrote from the data that it lies among, so that it is never read as more data.

Names only say where to look. The proof is a manifest, a claim of an unfinished write, a part named
after its checksum, or the mark that results get when they are written inside their own input.
"""

import hashlib
import json
import posixpath
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from dask_strata import atomic, object_stores, storage
from dask_strata.errors import FileAccessError, InvalidValueError
from dask_strata.sources import kinds

#: Holds the way up from the results to their input's folder, such as `../..`.
MARK = ".strata-input"
_RESULT_NAME = re.compile(r"(part|[0-9]{6})-[0-9]{6,}\.(parquet|h5ad)")

#: The names in some folders, by their paths.
Folders = dict[str, set[str]]


def mark(draft: str, output: storage.PathLike, inputs: Collection[str]) -> None:
    """Mark the draft of results, if their place `output` is in a resolved folder of `inputs`."""
    fs, root = atomic.located(output)
    real = atomic.resolved(fs, root)
    # The output may itself be a link that leads out of the input.
    for place in (real, f"{atomic.resolved(fs, posixpath.dirname(root))}/link"):
        if around := [folder for folder in inputs if atomic.is_within(place, folder)]:
            way = posixpath.relpath(max(around, key=len), real)
            atomic.write_file(f"{draft}/{MARK}", way.encode(errors="surrogateescape"))
            break


def like_results(paths: Collection[str]) -> set[str]:
    """The paths that are named as the parts of our results are."""
    return {path for path in paths if _RESULT_NAME.fullmatch(posixpath.basename(path))}


def suspect_folders(fs: Any, paths: Collection[str]) -> Folders:
    """The entries of each folder in which one of `paths` is named like our output."""
    folders = kinds.folders_of(
        path
        for path in paths
        if "-" in (name := path.rpartition("/")[2])
        and (_RESULT_NAME.fullmatch(name) or storage.PART_NAME.fullmatch(name))
    )
    if folders and object_stores.is_store(fs):
        return object_stores.files_in(fs, folders)
    return {folder: atomic.entries(fs, folder) for folder in folders}


def unsettled(paths: Collection[str], suspects: Folders) -> set[str]:
    """The folders of results that a listing of `paths`, made before `suspects`, may have split."""
    results = like_results(paths)
    return {
        folder
        for folder in set(map(posixpath.dirname, results))
        if any(map(atomic.SCRATCH.fullmatch, suspects[folder]))
        or like_results([f"{folder}/{name}" for name in suspects[folder]]) - results
    }


def is_marked(fs: Any, path: str) -> bool:
    """Whether this is one of our results, written inside a folder of their own input."""
    return bool(like_results([path]) and fs.exists(f"{posixpath.dirname(path)}/{MARK}"))


def among(
    fs: Any, root: str, paths: Collection[str], suspects: Folders
) -> tuple[set[str], set[str], set[str]]:
    """Among the `paths` found in `root`: our saved things' parts, results, and unfinished files."""
    saved, results, unfinished, listed = set(), set(), set(), None
    for folder, present in suspects.items():
        parts = storage.files_of(fs, folder) if storage.MANIFEST in present else set()
        claimed = atomic.claimed(fs, folder, present)
        if not parts and not claimed:
            parts = _orphans(fs, folder, present)
        saved |= {f"{folder}/{name}" for name in parts}
        unfinished |= {f"{folder}/{name}" for name in claimed - parts}
        if MARK in present:
            listed = listed or {atomic.resolved(fs, f) for f in {root, *kinds.folders_of(paths)}}
            if _lies_in_input(fs, folder, listed):
                results |= like_results([f"{folder}/{name}" for name in present])
    return saved, results, unfinished


def _orphans(fs: Any, folder: str, present: Collection[str]) -> set[str]:
    """The parts of a saved thing whose manifest is damaged or lost."""
    parts = set(filter(storage.PART_NAME.fullmatch, present))
    for name in sorted(name for name in parts if name.endswith(".npy"))[:1]:
        with suppress(FileNotFoundError):
            if hashlib.sha256(fs.cat_file(f"{folder}/{name}")).hexdigest()[:16] in name:
                return parts
    return set()


def refuse_saved(fs: Any, path: str) -> None:
    """Raise if `path` is a part of a saved thing, whose tables are no rows of data."""
    folder, name = posixpath.split(path)
    # A store says "denied" of a missing manifest to those who may not list.
    with suppress(FileAccessError):
        if storage.PART_NAME.fullmatch(name) and name in storage.files_of(fs, folder):
            kind = json.loads(fs.cat_file(f"{folder}/{storage.MANIFEST}"))["kind"]
            raise InvalidValueError(
                f"{atomic.resolved(fs, folder)} is a saved {kind}, not data. "
                "Open it with the load method of its class."
            )


def _lies_in_input(fs: Any, folder: str, listed: Collection[str]) -> bool:
    way = fs.cat_file(f"{folder}/{MARK}").decode(errors="surrogateescape")
    protocol, separator, real = atomic.resolved(fs, folder).rpartition("://")
    source = protocol + separator + posixpath.normpath(posixpath.join(real, way))
    return any(atomic.is_within(source, place) for place in listed)
