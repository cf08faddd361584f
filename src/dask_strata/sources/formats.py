"""The reader of each format, and the options that each takes."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from dask_strata.errors import InvalidValueError, UnknownColumnError, listing
from dask_strata.extras import require
from dask_strata.sources import footers, scaling
from dask_strata.sources.arrow import datasets
from dask_strata.sources.catalog import Catalog
from dask_strata.sources.cells import anndata_files, anndata_objects, scdl
from dask_strata.sources.cells.matrices import CELL_NAMES, CELL_NAMES_TYPE, MatrixChoice
from dask_strata.sources.csv import reader as csv
from dask_strata.sources.csv.options import CSV_OPTIONS, CsvOptions, text
from dask_strata.sources.delta import log as delta_log
from dask_strata.sources.delta import rows as delta_rows
from dask_strata.sources.files import File
from dask_strata.sources.jsonl import reader as jsonl
from dask_strata.sources.jsonl.kept import KeptTables
from dask_strata.sources.runs import FileRun

_OF_ANNDATA = ("layer", "obsm", "feature_names")
_OPTIONS = {
    "parquet": (),
    "csv": CSV_OPTIONS,
    "jsonl": ("encoding", "compression", "na_values"),
    "h5ad": _OF_ANNDATA,
    "zarr": _OF_ANNDATA,
    "scdl": ("feature_names",),
    "delta": ("version",),
    "AnnData": _OF_ANNDATA,
    "Arrow": (),
}
_MODULES = {"h5ad": "h5py", "zarr": "zarr"}


def unlisted(catalog: Catalog) -> tuple[str, ...]:
    """The cells' names are no column of a file, so they show only where they are asked for."""
    return (CELL_NAMES,) if list(catalog.types.get(CELL_NAMES, ())) == [CELL_NAMES_TYPE] else ()


@dataclass(frozen=True)
class Reader:
    """The checked settings with which files are opened."""

    partition_size: int
    csv_options: CsvOptions
    matrix: MatrixChoice
    row_total: float | None = None
    #: The columns that a filter tests, whose statistics are kept.
    tested: tuple[Hashable, ...] = ()
    #: The memory in which CSV files' values may wait between their scan and their first read.
    room: int = field(default=0, repr=False)
    #: Where those of JSON Lines wait.
    kept: KeptTables = field(default_factory=KeptTables, repr=False)

    @classmethod
    def of(
        cls,
        files: Sequence[File],
        partition_size: int,
        options: Mapping[str, Any],
        row_total: float | None = None,
    ) -> Self:
        if problem := next((file.problem for file in files if file.problem), None):
            raise problem
        formats = dict.fromkeys(file.format for file in files)
        known = [name for format in formats for name in _OPTIONS[format]]
        if unknown := [name for name in options if name not in known]:
            raise InvalidValueError(
                f"{listing(unknown)} is no option for {' or '.join(formats)} files. They take "
                f"{listing([*known, 'partition_size', 'storage_options'], 20)}. "
                "If the files are of another kind, set format."
            )
        for format in formats.keys() & _MODULES.keys():
            require(_MODULES[format])
        of_csv = {name: value for name, value in options.items() if name in CSV_OPTIONS}
        chosen = {k: text(k, v) for k, v in options.items() if k in _OF_ANNDATA and v is not None}
        return cls(partition_size, CsvOptions.of(of_csv), MatrixChoice(**chosen), row_total)

    def catalog(self, files: Sequence[File]) -> Catalog:
        if not self.row_total and all(file.format == "parquet" for file in files):
            return Catalog.of(footers.read_runs(files, self.partition_size, self.tested))
        return Catalog.of(run for file in files for run in self._runs(file))

    def check(self, catalog: Catalog) -> None:
        """Refuse options that name a column which no file has."""
        named = [name for name in self.csv_options.dtype or () if name is not None]
        if unknown := [name for name in named if name not in catalog.types]:
            raise UnknownColumnError(
                f"dtype names {listing(unknown)}, but the columns are {listing(catalog.types, 20)}."
            )

    def _runs(self, file: File) -> list[FileRun]:
        with file.reading():
            runs = self._stored_runs(file, self.partition_size)
        return [scaling.scaled_run(run, self.row_total) for run in runs] if self.row_total else runs

    def _stored_runs(self, file: File, size: int) -> list[FileRun]:
        match file:
            case delta_log.DeltaFile():
                return delta_rows.read_runs(file, size, self.tested)
            case datasets.FragmentFile():
                return datasets.read_runs(file, size)
            case anndata_objects.CellsInMemory():
                return anndata_objects.read_runs(file, size, self.matrix)
            case File(format="csv"):
                return csv.read_runs(file, size, self.csv_options, self.room)
            case File(format="jsonl"):
                return jsonl.read_runs(file, size, self.csv_options, self.kept)
            case File(format="h5ad" | "zarr"):
                return anndata_files.read_runs(file, size, self.matrix)
            case File(format="scdl"):
                return scdl.read_runs(file, size, self.matrix.feature_names)
        return list(footers.read_runs([file], size, self.tested))
