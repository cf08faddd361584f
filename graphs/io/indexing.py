"""Footers and headers are read in parallel, and reduced to one catalog as a tree."""

import hashlib
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import replace

from dask.tokenize import tokenize

from dask_strata.graphs import run
from dask_strata.graphs.layers import FAN_IN, literal, stack, tree
from dask_strata.graphs.memory import MEMORY_LIMIT
from dask_strata.sources.base import Source
from dask_strata.sources.catalog import Catalog
from dask_strata.sources.files import File
from dask_strata.sources.filters.conditions import Filter
from dask_strata.sources.filters.skipping import files_to_open
from dask_strata.sources.formats import Reader, unlisted
from dask_strata.sources.jsonl.kept import KeptTables

# A local footer takes less time than a task's round trip. Any other header takes more.
_LOCAL_FOOTERS_A_TASK, _MOST_FOOTERS_A_TASK = 64, 256
_HEADERS_A_TASK = 4
_MOST_ROOM = 2 * 2**30


def open_files(
    files: Sequence[File],
    reader: Reader,
    columns: Collection[Hashable] | None = None,
    filter: Filter | None = None,
) -> Source:
    """The source that `files` make, of which only `columns` and the filter's will be read."""
    tested = tuple(filter.names) if filter else ()
    kept = KeptTables(keeps=not run.current_client())
    reader = replace(reader, tested=tested, room=_room(files), kept=kept)
    wanted = None if columns is None else {*columns, *tested}
    opened = (files_to_open(files, filter) or files[:1]) if filter else files
    token = _token(opened, reader)
    catalog = _catalog(opened, reader, token)
    if len(opened) < len(files):
        # A file's own column wins over its folder's, and a named column may be in skipped files.
        folders = {name for file in files for name, *_ in file.hive}.intersection(tested)
        named = [*(wanted or tested), *(name for name in reader.csv_options.dtype or () if name)]
        if not (catalog.has(named) and all(map(catalog.from_folders, folders))):
            token = _token(files, reader)
            catalog = _catalog(files, reader, token)
    reader.check(catalog)
    token = tokenize(token, filter) if filter else token
    source = catalog.source(token, reader.partition_size, wanted, filter)
    return replace(source, files=[file for file in files if file.fs], unlisted=unlisted(catalog))


def _room(files: Sequence[File]) -> int:
    """None for files that exceed it, or on a cluster, where another worker may read the rows."""
    room = min(MEMORY_LIMIT // 8, _MOST_ROOM)
    return 0 if run.current_client() or sum(file.size for file in files) > room else room


def _catalog(files: Sequence[File], reader: Reader, token: str) -> Catalog:
    if not files[0].fs or (len(files) <= _LOCAL_FOOTERS_A_TASK and all(map(_is_quick, files))):
        return reader.catalog(files)
    calls = ((Reader.catalog, literal(reader), literal(batch)) for batch in _batches(files))
    layer = tree(stack("index_headers", token, calls), "index", Catalog.joined)
    catalog: Catalog = run.compute(layer)[0]
    return catalog


def _token(files: Sequence[File], reader: Reader) -> str:
    stamps = "\0".join([f"{f.name}\0{f.size} {f.modified} {f.format} {f.hive}" for f in files])
    digest = hashlib.sha256(stamps.encode(errors="surrogatepass")).hexdigest()
    systems = {id(file.fs): file.fs for file in files}
    return str(tokenize(digest, set(systems.values()), repr(reader)))


def _is_quick(file: File) -> bool:
    return file.is_local and file.format in ("parquet", "delta")


def _batches(files: Sequence[File]) -> Iterator[list[File]]:
    batch: list[File] = []
    load = 0.0
    n_quick = min(max(-(-len(files) // FAN_IN), _LOCAL_FOOTERS_A_TASK), _MOST_FOOTERS_A_TASK)
    for file in files:
        batch.append(file)
        load += 1 / (n_quick if _is_quick(file) else _HEADERS_A_TASK)
        load += file.size / 2**20 if file.format in ("csv", "jsonl") else 0
        if load >= 1:
            yield batch
            batch, load = [], 0.0
    if batch:
        yield batch
