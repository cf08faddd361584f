"""The reader of each format, and the options that each takes."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from dask_strata.errors import InvalidValueError, UnknownColumnError, listing
from dask_strata.extras import require
from dask_strata.sources import h5ad, parquet, scdl
from dask_strata.sources.catalog import Catalog
from dask_strata.sources.csv import reader as csv
from dask_strata.sources.csv.options import CSV_OPTIONS, CsvOptions, text
from dask_strata.sources.files import File
from dask_strata.sources.runs import FileRun

_OPTIONS = {
    "parquet": (),
    "csv": CSV_OPTIONS,
    "h5ad": ("layer", "feature_names"),
    "scdl": ("feature_names",),
}


@dataclass(frozen=True)
class Reader:
    """The checked settings with which files are opened."""

    partition_size: int
    csv_options: CsvOptions
    layer: str = "X"
    feature_names: str | None = None
    #: The columns that a filter tests, whose statistics are kept.
    tested: tuple[Hashable, ...] = ()

    @classmethod
    def of(cls, files: Sequence[File], partition_size: int, options: Mapping[str, Any]) -> Self:
        formats = dict.fromkeys(file.format for file in files)
        known = [name for format in formats for name in _OPTIONS[format]]
        if unknown := [name for name in options if name not in known]:
            raise InvalidValueError(
                f"{listing(unknown)} is no option for {' or '.join(formats)} files. They take "
                f"{listing([*known, 'partition_size', 'storage_options'], 20)}. "
                "If the files are of another kind, set format."
            )
        if "h5ad" in formats:
            require("h5py")
        of_csv = {name: value for name, value in options.items() if name in CSV_OPTIONS}
        others = {k: text(k, v) for k, v in options.items() if k not in of_csv and v is not None}
        return cls(partition_size, CsvOptions.of(of_csv), tested=(), **others)

    def catalog(self, files: Sequence[File]) -> Catalog:
        if all(file.format == "parquet" for file in files):
            return Catalog.of(parquet.read_all_runs(files, self.partition_size, self.tested))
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
            if file.format == "csv":
                return csv.read_runs(file, self.partition_size, self.csv_options)
            if file.format == "h5ad":
                return h5ad.read_runs(file, self.partition_size, self.layer, self.feature_names)
            if file.format == "scdl":
                return scdl.read_runs(file, self.partition_size, self.feature_names)
            return parquet.read_runs(file, self.partition_size, self.tested)
