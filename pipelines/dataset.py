"""`open_dataset`: any data as one lazy table.

Opening lists the files and checks the options. Footers and headers are read on first use.
"""

import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import dask
import pandas as pd
from dask.delayed import Delayed
from dask.utils import parse_bytes

from dask_strata import checks
from dask_strata.errors import InvalidTypeError, InvalidValueError, listing
from dask_strata.graphs.io.feeds import Feed, SourceFeed
from dask_strata.graphs.io.indexing import open_files
from dask_strata.index.row_features import RowFeatureIndex
from dask_strata.pipelines.roles import as_names
from dask_strata.pipelines.views.hook import HtmlView
from dask_strata.sources import frames
from dask_strata.sources.files import File, list_files
from dask_strata.sources.filters.conditions import Filter
from dask_strata.sources.formats import Reader
from dask_strata.sources.memory import open_memory
from dask_strata.sources.runs import PARTITION_SIZE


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

    @property
    def columns(self) -> pd.Index:
        """Every column of any file. A matrix's features come before its `obs` columns."""
        return self._feed.schema.names

    @property
    def dtypes(self) -> pd.Series:
        """The type in which each column is read."""
        return pd.Series(self._feed.schema.dtypes, self.columns, copy=True)

    @property
    def npartitions(self) -> int:
        return self._feed.npartitions

    @cached_property
    def index(self) -> RowFeatureIndex:
        """Which rows have which features. The label of a run of rows is its file.

        Under a filter or for a Dask collection, the rows may have to be read to count them.
        """
        return self._feed.row_features()

    def to_dask_dataframe(self) -> Any:
        """The rows as a Dask DataFrame. Features of a sparse matrix become sparse columns."""
        return self._feed.to_frame()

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
    return isinstance(data, Dataset) or is_paths(data) or dask.is_dask_collection(data)


def feed_for(data: Any) -> Feed:
    """The feed through which every stage reads `data`."""
    return open_dataset(data)._feed


def open_dataset(
    data: Any,
    *,
    columns: Iterable[Hashable] | None = None,
    filters: Sequence[Any] | None = None,
    format: str | None = None,
    **reader_options: Any,
) -> Dataset:
    """Open files, a Dask collection or data in memory as one lazy table.

    Parameters
    ----------
    data
        A path, folder, glob or fsspec URL, or a list of them; a Dask, pandas or cuDF DataFrame;
        a Dask, NumPy or CuPy array; a SciPy sparse matrix; or a `Dataset`.
    columns
        The columns to keep, in this order. By default, every column of any file.
    filters
        The rows to keep: a list of `(column, operator, value)`, all of which must hold, or a list
        of such lists, any of which must. The columns need not be among `columns`.
    format
        "parquet", "csv", "h5ad" or "scdl". By default, the files' names decide.
    **reader_options
        `storage_options` for fsspec, `partition_size` ("64MiB" by default), and the options of
        the format, which docs/sources.md lists.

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
    filter = Filter.of(filters)
    if is_paths(data):
        files, reader = _listed(data, format, **reader_options)
        return Dataset(partial(_feed_of_files, files, reader, names, filter))
    if format is not None or reader_options:
        raise InvalidValueError(
            f"{listing(reader_options or ['format'])} can be set only for files, "
            f"not for a {type(data).__name__}."
        )
    if isinstance(data, Dataset):
        if names is None and filter is None:
            return data
        feed = data._feed
    elif dask.is_dask_collection(data):
        from dask_strata.graphs.io.dask_feeds import feed_of

        feed = feed_of(data)
    else:
        feed = SourceFeed(open_memory(data))
    if filter:
        filter.check(feed.schema)
        feed = feed.filtered(filter)
    return Dataset(feed if names is None else feed.select(names))


def _listed(
    paths: Any,
    format: str | None,
    /,
    storage_options: Mapping[str, Any] | None = None,
    partition_size: int | str = PARTITION_SIZE,
    **options: Any,
) -> tuple[Sequence[File], Reader]:
    if isinstance(partition_size, str):
        try:
            partition_size = parse_bytes(partition_size)
        except ValueError as error:
            raise InvalidValueError(f"partition_size must be like '64MiB': {error}.") from error
    size = checks.whole_number("partition_size", partition_size, 1, 2**50)
    is_listed = isinstance(paths, list | tuple) and paths and isinstance(paths[0], File)
    files = paths if is_listed else list_files(paths, format, storage_options)
    return files, Reader.of(files, size, options)


def _feed_of_files(
    files: Sequence[File], reader: Reader, names: pd.Index | None, filter: Filter | None
) -> Feed:
    feed = SourceFeed(open_files(files, reader, names, filter))
    return feed if names is None else feed.select(names)
