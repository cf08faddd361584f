"""What the name of a file, or a file inside a folder, says of its format."""

import posixpath
import re
from collections.abc import Collection, Iterable

from dask_strata import checks, urls

FORMATS = ("parquet", "csv", "jsonl", "h5ad", "zarr", "scdl", "delta")
READ = "dask-strata reads Parquet, CSV, JSON Lines, Delta tables, AnnData's h5ad and Zarr, and SCDL"
DELTA_LOG, SPARK_LOG = "_delta_log", "_spark_metadata"
#: The folders that say which of the files around them count. Where a table has two, the first wins.
TABLE_LOGS = {DELTA_LOG: "delta", ".hoodie": "Hudi", "metadata": "Iceberg", SPARK_LOG: "Spark"}
UNREAD_TABLES = ("Iceberg", "Hudi", "Paimon", "Hive ACID")
#: Tables that are known by the paths of their files. What stands before the match is the folder.
_TABLE_FILES = re.compile(
    r"/(?:(?P<Paimon>bucket-[0-9]+/data-[0-9a-f-]{36}-[0-9]+\.)"
    r"|(?P<Hive_ACID>(?:base|delta_[0-9]{7,})_[0-9]{7,}(?:_v?[0-9]+)?/(?:bucket_|[0-9]{6}_))"
    r"|(?P<Databricks>part-[0-9]+-tid-[0-9]+-))[^/]*$"
)

_NOT_DATA = re.compile(
    r"^(readme|(licen[cs]e|notice)([.-]|$)|deletion_vector_.*\.bin$)"
    r"|\.(md|json|ya?ml|crc|log|html|png|py|tmp)$"
)
_JSON_NOTE = re.compile(r".*(manifest|metadata|schema|config|info|datapackage|^record)\.json")
#: Hive and Athena give their files none. Others end them with a number, as in `part-0.c000`.
_NO_SUFFIX = re.compile(r"[^.]*(\.c?[0-9]*)*")
_FORMAT_OF_SUFFIX = {
    **dict.fromkeys(("parquet", "parq", "pq"), "parquet"),
    **dict.fromkeys(("csv", "tsv", "tab"), "csv"),
    "h5ad": "h5ad",
    "zarr": "zarr",
}
#: These are no reason to refuse a folder of another format, in which logs often lie.
_JSON = ("jsonl", "ndjson", "json")
_COMPRESSIONS = {"gz", "gzip", "bz2", "xz", "zst", "zstd", "lz4", "zip", "snappy"}
_COMPRESSED = re.compile(rf"\.({'|'.join(_COMPRESSIONS)})$")
_HIDDEN = re.compile(r"/(\.|~\$|lost\+found|_[^/=]*(/|\Z))")
_UNREAD = {
    suffix: kind
    for kind, suffixes in {
        "Arrow IPC": "arrow feather ipc",
        "ORC": "orc",
        "Avro": "avro",
        "a spreadsheet": "xlsx xlsm xls ods",
        "a database": "sqlite sqlite3 db duckdb",
        "NumPy data": "npy npz",
        "a pickle": "pkl pickle",
        "HDF5": "h5 hdf5 hdf",
        "NetCDF": "nc",
        "Loom": "loom",
        "MuData": "h5mu",
        "Matrix Market": "mtx",
        "R data": "rds rda rdata",
        "a statistics package's data": "sav dta sas7bdat",
        "XML": "xml",
    }.items()
    for suffix in suffixes.split()
}
#: What shows that the folder around it is one thing. Listings keep these, though some are hidden.
_STORE_MARKS = {
    **dict.fromkeys((".zgroup", ".zarray", "zarr.json"), "zarr"),
    **dict.fromkeys(("row_ptr.npy", "col_ptr.npy", "header.sch"), "scdl"),
}
MARKS = {*_STORE_MARKS, *TABLE_LOGS} - {"metadata"}
_ICEBERG_MARK = re.compile(r"/metadata/v?[0-9][0-9a-f-]*(\.gz)?\.metadata\.json(\.gz)?$")


def checked_format(given: object) -> str:
    name = "jsonl" if str(given).lower() in _JSON else str(given).lower()
    return checks.choice("format", _FORMAT_OF_SUFFIX.get(name, name), FORMATS)


def format_by_suffix(path: str) -> str:
    return _FORMAT_OF_SUFFIX.get(_suffix(path), "")


def likely_format(path: str) -> str:
    if _suffix(path) in _JSON:
        return "jsonl"
    name = _name(path)
    is_text = _COMPRESSED.search(name) or name.endswith((".txt", ".dat", ".data"))
    # XML would pass for a CSV file of odd columns. But many tools do call a TSV file .xls.
    is_text = is_text and (not unread_kind(path) or _suffix(path) == "xls")
    return format_by_suffix(path) or ("csv" if is_text else "parquet")


def unread_kind(path: str) -> str:
    """What a file is by its name, if that is something that we do not read."""
    return _UNREAD.get(_suffix(path), "")


def lacks_suffix(path: str) -> bool:
    return bool(_NO_SUFFIX.fullmatch(_COMPRESSED.sub("", _name(path))))


def is_hidden(relative: str) -> bool:
    """Markers such as `_SUCCESS`, the drafts of writers, spreadsheets' locks, and `lost+found`."""
    return bool(_HIDDEN.search("/" + relative))


def may_be_data(relative: str) -> bool:
    """Whether a file inside a folder or an archive may hold rows that we can read."""
    if is_hidden(relative):
        return False
    return bool(format_by_suffix(relative)) or not _NOT_DATA.search(_name(relative))


def may_be_json_rows(path: str) -> bool:
    return _name(path).endswith(".json") and not _JSON_NOTE.fullmatch(_name(path))


def json_lines_among(
    paths: Iterable[str], unknown: Collection[str], known: Collection[str], *, asked: bool
) -> list[str]:
    """The JSON Lines of a folder that holds no other format, or in which they were `asked` for.

    A `.json` file is often a note on the data, so it counts only where nothing else may be meant.
    `unknown` are the files that may be data, though their names tell no format, and `known` are
    those that were read as data before.
    """
    found = {
        path: _suffix(path) == "json"
        for path in paths
        if _suffix(path) in _JSON and not _JSON_NOTE.fullmatch(_COMPRESSED.sub("", _name(path)))
    }
    asked = asked or any(map(found.get, known))
    if asked or (all(found.values()) and all(_suffix(path) == "json" for path in unknown)):
        return list(found)
    return [path for path, may_be_note in found.items() if not may_be_note]


def tables_among(paths: Iterable[str]) -> dict[str, str]:
    """The kind of each folder that one of `paths` shows to be a table."""
    logs = {
        posixpath.split(posixpath.dirname(path) if _ICEBERG_MARK.search(path) else path)
        for path in _like_marks(paths)
        if posixpath.basename(path) in MARKS or _ICEBERG_MARK.search(path)
    }
    ranked = reversed(TABLE_LOGS.items())
    return {folder: kind for log, kind in ranked for folder, name in logs if name == log}


def tables_by_files(paths: Iterable[str]) -> dict[str, str]:
    """The kind of each folder that the path of one of its data files shows to be a table."""
    found = filter(None, map(_TABLE_FILES.search, paths))
    return {one.string[: one.start()]: str(one.lastgroup).replace("_", " ") for one in found}


def whole_folders(paths: Collection[str], format: str | None) -> dict[str, str]:
    """The kind of each folder that is one thing. Under another `format`, its files are files."""
    paths = _like_marks(paths)
    found = {f: _STORE_MARKS[n] for f, n in map(posixpath.split, paths) if n in _STORE_MARKS}
    found |= {folder: kind for folder, kind in tables_among(paths).items() if kind != "Spark"}
    return {f: kind for f, kind in found.items() if format in (None, kind) or kind == "scdl"}


def folders_of(paths: Iterable[str]) -> set[str]:
    """`posixpath.dirname` for many files in few folders."""
    return set(map(posixpath.dirname, {path[: path.rfind("/") + 1] for path in paths}))


def _like_marks(paths: Iterable[str]) -> list[str]:
    """A quick first sieve."""
    endings = (*MARKS, ".json", ".json.gz")
    return [path for path in paths if path.endswith(endings)]


def _name(path: str) -> str:
    return urls.without_query(path).rpartition("/")[2].lower()


def _suffix(path: str) -> str:
    stem, dot, suffix = _name(path).rpartition(".")
    if suffix in _COMPRESSIONS:
        _, dot, suffix = stem.rpartition(".")
    return suffix if dot else ""
