"""What the name of a file, or a file inside a folder, says of its format."""

import posixpath
import re
from collections.abc import Iterable

from dask_strata import checks

FORMATS = ("parquet", "csv", "h5ad", "zarr", "scdl", "delta")
READ = "dask-strata reads Parquet, CSV, Delta tables, AnnData's h5ad and Zarr, and SCDL"
DELTA_LOG = "_delta_log"
#: Tables whose folders also hold Parquet files that no longer count.
UNREAD_TABLES = ("Iceberg", "Hudi")

_FORMAT_OF_SUFFIX = {
    **dict.fromkeys(("parquet", "parq", "pq"), "parquet"),
    **dict.fromkeys(("csv", "tsv", "tab"), "csv"),
    "h5ad": "h5ad",
    "zarr": "zarr",
}
_COMPRESSED = re.compile(r"\.(gz|gzip|bz2|xz|zst|zstd|lz4|zip|snappy)$")
_UNREAD = {
    suffix: kind
    for kind, suffixes in {
        "JSON": "json",
        "JSON Lines": "jsonl ndjson",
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
MARKS = {
    DELTA_LOG: "delta",
    ".hoodie": "Hudi",
    **dict.fromkeys((".zgroup", ".zarray", "zarr.json"), "zarr"),
    **dict.fromkeys(("row_ptr.npy", "col_ptr.npy", "header.sch"), "scdl"),
}
_ICEBERG_MARK = re.compile(r"/metadata/v?[0-9][0-9a-f-]*(\.gz)?\.metadata\.json(\.gz)?$")


def checked_format(given: object) -> str:
    name = str(given).lower()
    return checks.choice("format", _FORMAT_OF_SUFFIX.get(name, name), FORMATS)


def format_by_suffix(path: str) -> str:
    return _FORMAT_OF_SUFFIX.get(_suffix(path), "")


def likely_format(path: str) -> str:
    is_text = _COMPRESSED.search(path.lower()) or path.lower().endswith((".txt", ".dat", ".data"))
    # JSON would pass for a CSV file of odd columns. But many tools do call a TSV file .xls.
    is_text = is_text and (not unread_kind(path) or _suffix(path) == "xls")
    return format_by_suffix(path) or ("csv" if is_text else "parquet")


def unread_kind(path: str) -> str:
    """What a file is by its name, if that is something that we do not read."""
    return _UNREAD.get(_suffix(path), "")


def whole_folders(paths: Iterable[str], format: str | None) -> dict[str, str]:
    """The kind of each folder that is one thing. Under another `format`, its files are files."""
    found: dict[str, str] = {}
    for path in paths:
        folder, name = posixpath.split(path)
        if name in MARKS and found.get(folder) != "delta":
            found[folder] = MARKS[name]
        elif _ICEBERG_MARK.search(path):
            # A Delta table may keep Iceberg's metadata beside its own.
            found.setdefault(posixpath.dirname(folder), "Iceberg")
    return {f: kind for f, kind in found.items() if format in (None, kind) or kind == "scdl"}


def _suffix(path: str) -> str:
    return _COMPRESSED.sub("", path.lower()).rpartition(".")[2]
