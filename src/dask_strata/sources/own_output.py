"""Telling what we wrote from the data that it lies among, so that it is never read as more data.

Names only say where to look. The proof is a manifest, a claim of an unfinished write, or the mark
that results get when they are written inside a folder of their own input.
"""

import logging
import posixpath
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

from dask_strata import atomic, storage

logger = logging.getLogger(__name__)

#: Holds the way up from the results to their input's folder, such as `../..`.
MARK = ".strata-input"
_RESULT_NAME = re.compile(r"(part|[0-9]{6})-[0-9]{6,}\.(parquet|h5ad)")


def folders_of(fs: Any, roots: Iterable[str], paths: Iterable[str]) -> set[str]:
    """Where a listing of `roots` that found `paths` has been, with links resolved."""
    return {atomic.resolved(fs, folder) for folder in {*roots, *map(posixpath.dirname, paths)}}


def mark(draft: str, output: storage.PathLike, inputs: Collection[str]) -> None:
    """Mark the draft of results, if their place `output` is in a resolved folder of `inputs`."""
    fs, root = atomic.located(output)
    real = atomic.resolved(fs, root)
    # The output may itself be a link that leads out of the input.
    for place in (real, f"{atomic.resolved(fs, posixpath.dirname(root))}/link"):
        if around := [folder for folder in inputs if atomic.is_within(place, folder)]:
            way = posixpath.relpath(max(around, key=len), real)
            return atomic.write_file(f"{draft}/{MARK}", way.encode(errors="surrogateescape"))


def without_own(fs: Any, root: str, paths: Collection[str]) -> set[str]:
    """`paths`, which a listing of `root` found, less our own output."""
    suspects: dict[str, set[str]] = {}
    for folder, name in map(posixpath.split, paths):
        if _RESULT_NAME.fullmatch(name) or storage.PART_NAME.fullmatch(name):
            suspects.setdefault(folder, set()).add(name)
    whole, unfinished, listed = set(), set(), None
    for folder, names in suspects.items():
        present = atomic.entries(fs, folder)
        ours = storage.files_of(fs, folder) if storage.MANIFEST in present else set()
        unfinished |= {f"{folder}/{name}" for name in atomic.claimed(fs, folder, present) - ours}
        if MARK in present:
            listed = listed or folders_of(fs, [root], paths)
            if _lies_in_input(fs, folder, listed):
                ours |= set(filter(_RESULT_NAME.fullmatch, names))
        whole |= {f"{folder}/{name}" for name in ours}
        if ours:
            logger.info("%s holds output of dask-strata.", folder)
    return set(paths) - unfinished - whole


def _lies_in_input(fs: Any, folder: str, listed: Collection[str]) -> bool:
    way = fs.cat_file(f"{folder}/{MARK}").decode(errors="surrogateescape")
    protocol, separator, real = atomic.resolved(fs, folder).rpartition("://")
    source = protocol + separator + posixpath.normpath(posixpath.join(real, way))
    return any(atomic.is_within(source, place) for place in listed)
