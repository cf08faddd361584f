"""`open_dataset`: any data as one lazy table.

Opening lists the files and checks the options. Footers and headers are read on first use.
"""

import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import dask
import pandas as pd
from dask.delayed import Delayed
from dask.utils import parse_bytes

from dask_strata import checks
from dask_strata.columns import structs
from dask_strata.errors import InvalidTypeError, InvalidValueError, listing
from dask_strata.graphs.io.feeds import Feed, SourceFeed
from dask_strata.graphs.io.indexing import open_files
from dask_strata.index.row_features import RowFeatureIndex
from dask_strata.pipelines.arrays.labelled import is_xarray
from dask_strata.pipelines.roles import as_names, is_name
from dask_strata.pipelines.views.hook import HtmlView
from dask_strata.sources import frames
from dask_strata.sources.arrow import datasets, tables
from dask_strata.sources.cells.anndata_objects import as_file, is_anndata
from dask_strata.sources.files import File
from dask_strata.sources.filters.conditions import Filter
from dask_strata.sources.formats import Reader
from dask_strata.sources.logs import data_files
from dask_strata.sources.memory import open_memory, type_name
from dask_strata.sources.runs import PARTITION_SIZE
from dask_strata.sources.scaling import checked_total
from dask_strata.sources.struct_frames import frame_with_fields, table_with_fields


class Dataset(HtmlView):
    """Partitions of rows, with their columns united by name. Make one with `open_dataset`.

    See Also
    --------
    open_dataset : Make one.
    RowFeatureIndex : Its `index`.

    Examples
    --------
    >>> import dask_strata as ds
    >>> import pandas as pd
    >>> data = ds.open_dataset(pd.DataFrame({"x": [1, 2, 3]}))
    >>> data.index.n_rows
    3
    >>> data.to_dask_dataframe().compute().x.tolist()
    [1, 2, 3]
    """

    def __init__(self, feed: Feed | Callable[[], Feed]) -> None:
        self._given = feed

    @property
    def _feed(self) -> Feed:
        if callable(self._given):
            self._given = self._given()
        return self._given

    @cached_property
    def _listed(self) -> Feed:
        return self._feed.listed()

    @property
    def columns(self) -> pd.Index:
        """Every column of any file. A matrix's features come before its `obs` columns."""
        return self._listed.schema.names

    @property
    def dtypes(self) -> pd.Series:
        """The type in which each column is read."""
        return pd.Series(self._listed.schema.dtypes, self.columns, copy=True)

    @property
    def npartitions(self) -> int:
        """It depends on the files, `filters` and `partition_size` alone."""
        return self._feed.npartitions

    @cached_property
    def index(self) -> RowFeatureIndex:
        """Which rows have which features. The label of a run of rows is its file.

        Under a filter or for a Dask collection, the rows may have to be read to count them.

        A feature set's first column is `name`, followed by the columns of `var`. In an SCDL folder
        a label is `folder::label`. A file of no rows keeps its label in `runs`, and adds no set.
        """
        return self._listed.row_features()

    def to_dask_dataframe(self) -> Any:
        """The rows as a Dask DataFrame. Features of a sparse matrix become sparse columns.

        Rows of files are numbered from 0, as predictions are. A feature that a file lacks takes a
        stored NaN in each row. Past 2**24 of those in a partition this refuses: use `to_matrices`.
        """
        return self._listed.to_frame()

    def to_matrices(self) -> list[Delayed]:
        """For each partition, a delayed pair of its matrix and the names of that matrix's columns.

        A matrix is sparse if it was stored so, and has only the features that its rows have.
        """
        schema = self._feed.schema
        if not schema.in_matrix.any():
            raise InvalidTypeError("This dataset has no matrix. Use to_dask_dataframe().")
        feed = self._feed.select(schema.names[schema.in_matrix])
        layer = feed.map("read_matrix", frames.as_named_matrix, feed.schema)
        return [layer.delayed(i) for i in range(layer.size)]

    def __repr__(self) -> str:
        if callable(self._given):
            return "<Dataset: files not read yet>"
        return (
            f"<Dataset: {self.npartitions:,} partitions, {len(self.columns):,} columns "
            f"({listing(self.columns, 5)})>"
        )


def is_paths(data: Any) -> bool:
    """Whether `data` names files: a path, folder, glob or URL, or a list of them."""
    items = data if isinstance(data, list | tuple) else [data]
    return all(isinstance(item, str | os.PathLike | File) for item in items)


def is_lazy(data: Any) -> bool:
    """Whether results for `data` should be lazy too."""
    is_stored = is_paths(data) or tables.is_dataset(data)
    return isinstance(data, Dataset) or is_stored or dask.is_dask_collection(data)


def feed_for(data: Any) -> Feed:
    """The feed through which every stage reads `data`."""
    return open_dataset(data)._feed


def open_dataset(
    data: Any,
    *,
    columns: Iterable[Hashable] | None = None,
    filters: Sequence[Any] | None = None,
    index: Hashable | None = None,
    row_total: float | None = None,
    format: str | None = None,
    **reader_options: Any,
) -> Dataset:
    """Open files, a Dask collection or data in memory as one lazy table.

    Opening lists the files, so a missing path or a wrong option fails at once. Footers and headers
    are read on first use, in parallel and on the cluster if there is one.

    Parameters
    ----------
    data
        A path, folder, glob or fsspec URL, or a list of them; a Dask, pandas or cuDF DataFrame; a
        Polars frame, a pyarrow dataset or anything with `__arrow_c_stream__`; an `AnnData`; a Dask,
        NumPy or CuPy array; a SciPy sparse matrix; or a `Dataset`. An array's columns are named
        from 0. Masked values are missing, and masked integers are read as floats.
    columns
        The columns to keep, in this order. By default, every column of any file. The others need
        not agree between files. A struct's fields are columns such as "request.ms", and its own
        name keeps it whole.
    filters
        The rows to keep: a list of `(column, operator, value)`, all of which must hold, or a list
        of such lists, any of which must. The columns need not be among `columns`. See
        [filters][dask_strata.sources.filters].
    index
        The column that is the index of frames and predictions, such as "obs_names" for cells. It is
        no feature, and need not be among `columns`.
    row_total
        Scale each row of a matrix to this sum, taken over all its features and before `columns`
        chooses any. Sparse stays sparse, a row of zeros stays so, and negative values are an error.
    format
        "parquet", "csv", "jsonl", "delta", "h5ad", "zarr" or "scdl". By default, the names decide.
        In a folder of several formats, it picks one.
    **reader_options
        `storage_options` for fsspec; `partition_size` ("64MiB"), near which large files are split,
        while small ones share a partition; and the options of [CSV][dask_strata.sources.csv],
        [JSON Lines][dask_strata.sources.jsonl], [Delta][dask_strata.sources.delta] or
        [cells][dask_strata.sources.cells].

    See Also
    --------
    Dataset : What this returns.
    sketch : Summarise its columns.

    Examples
    --------
    >>> import dask_strata as ds
    >>> import pandas as pd
    >>> pd.DataFrame({"x": [1, 2]}).to_parquet("day-1.parquet")
    >>> pd.DataFrame({"x": [3], "y": [0.5]}).to_parquet("day-2.parquet")
    >>> list(ds.open_dataset("day-*.parquet").columns)
    ['x', 'y']
    """
    names = None if columns is None else as_names(columns)
    if names is not None and not names.is_unique:
        raise InvalidValueError(f"columns repeats {listing(names[names.duplicated()].unique())}.")
    if index is not None and not (is_name(index) or isinstance(index, tuple)):
        raise InvalidValueError(f"index must be one column's name, not {index!r:.200}.")
    filter, total = Filter.of(filters), checked_total(row_total)
    if files := _files(data, {**reader_options, "format": format}):
        reader = _reader(files, total, **reader_options)
        return Dataset(partial(_feed_of_files, files, reader, names, filter, index))
    if format is not None or reader_options:
        raise InvalidValueError(
            f"{listing(reader_options or ['format'])} can be set only for files, "
            f"not for a {type_name(data)}."
        )
    if isinstance(data, Dataset) and all(each is None for each in (names, filter, index, total)):
        return data
    wanted = None if names is None else {*names, index, *(filter.names if filter else ())}
    feed = _feed_of_object(data, total, wanted)
    if filter:
        filter.check(feed.schema)
        feed = feed.filtered(filter)
    return Dataset(_shaped(feed, names, index))


def _files(data: Any, options: Mapping[str, Any]) -> Sequence[File]:
    """The files of `data`, or what stands for them. Other data has none."""
    if is_paths(data):
        is_listed = isinstance(data, list | tuple) and data and isinstance(data[0], File)
        return list(data) if is_listed else data_files(data, options)
    if options["format"] is not None:
        return []
    if is_anndata(data):
        return [as_file(data)]
    return datasets.files_of(data) if tables.is_dataset(data) else []


def _reader(
    files: Sequence[File],
    row_total: float | None,
    /,
    storage_options: Mapping[str, Any] | None = None,
    partition_size: int | str = PARTITION_SIZE,
    **options: Any,
) -> Reader:
    if isinstance(partition_size, str):
        try:
            partition_size = parse_bytes(partition_size)
        except ValueError as error:
            raise InvalidValueError(f"partition_size must be like '64MiB': {error}.") from error
    size = checks.whole_number("partition_size", partition_size, 1, 2**50)
    return Reader.of(files, size, options, row_total)


def _feed_of_files(
    files: Sequence[File],
    reader: Reader,
    names: pd.Index | None,
    filter: Filter | None,
    index: Hashable | None,
) -> Feed:
    read = names if names is None or index is None else [*names, index]
    source = open_files(files, reader, read, filter)
    return _shaped(_listing_fields(SourceFeed(source, unlisted=source.unlisted)), names, index)


def _feed_of_object(data: Any, row_total: float | None, wanted: set[Hashable] | None) -> Feed:
    if is_xarray(data):
        raise InvalidTypeError(
            f"Only sketch, exact_quantile and quantile_along take an {type_name(data)}. Here, give "
            "its .data or its .to_dask_dataframe()."
        )
    if isinstance(data, pd.DataFrame) or (hasattr(type(data), "divisions") and data.ndim == 2):
        data = frame_with_fields(data, wanted)
    if dask.is_dask_collection(data):
        from dask_strata.graphs.io.dask_feeds import feed_of

        return _listing_fields(feed_of(data, row_total))
    if not (isinstance(data, Dataset) or tables.speaks_arrow(data)):
        return _listing_fields(SourceFeed(open_memory(data, row_total)))
    if row_total is not None:
        raise InvalidValueError(
            f"row_total cannot be set for a {type_name(data)}. Set it where a matrix, an AnnData "
            "or their files are opened."
        )
    if isinstance(data, Dataset):
        return data._feed
    table = table_with_fields(tables.table_of(data), wanted)
    return _listing_fields(SourceFeed(tables.open_arrow(table)))


def _listing_fields(feed: Feed) -> Feed:
    """A struct shows only where it is named, and otherwise its fields stand for it."""
    found = structs.structs_in(feed.source_schema)
    return replace(feed, unlisted=(*feed.unlisted, *found)) if found else feed


def _shaped(feed: Feed, names: pd.Index | None, index: Hashable | None) -> Feed:
    if index is not None:
        feed.schema.positions([index])
        feed = feed.indexed_by(index)
    return feed if names is None else feed.select(names)
