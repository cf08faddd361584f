"""Folders of results. The workers write a file a partition."""

import io
import re
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from dask_strata import atomic, storage
from dask_strata.columns.structs import whole_unless
from dask_strata.device import to_host
from dask_strata.errors import FileAccessError, OccupiedPathError
from dask_strata.extras import require
from dask_strata.graphs import run
from dask_strata.graphs.io.feeds import Feed
from dask_strata.partition import Partition
from dask_strata.sources import own_output
from dask_strata.sources.cells.matrices import CELL_NAMES
from dask_strata.sources.files import File, any_within, listed_folders
from dask_strata.sources.kinds import may_be_data

#: Present while a folder takes parts. A worker that does not see it writes nothing.
OPEN = ".open"
#: In a folder of codes, the bins that gave them.
BINNER = "_binner"
_RESULT = re.compile(
    rf"part-[0-9]{{6,}}\.(parquet|h5ad)|{BINNER}|{atomic.SUCCESS}|{re.escape(own_output.MARK)}"
)


@contextmanager
def results_folder(path: str, feed: Feed, overwrite: bool) -> Iterator[str]:
    """A folder for results of `feed`. If it lies among that data, it never counts as more.

    With `overwrite` they replace earlier results, and nothing else. Notes may stay beside them.
    """
    fs, root = atomic.located(path)

    def earlier() -> set[str]:
        return set(filter(_RESULT.fullmatch, atomic.content(fs, root))) if overwrite else set()

    def check() -> None:
        with atomic.writing(path):
            are_ours = _are_results(fs, root, earlier())
        if not are_ours or not atomic.is_vacant(path, _is_other_data):
            raise OccupiedPathError(
                f"{path} exists and is not a folder of earlier results. Choose another path."
            )
        if not overwrite and not atomic.is_vacant(path):
            raise OccupiedPathError(
                f"{path} exists and is not empty. Choose another path, or add --overwrite."
            )

    if overwrite:
        refuse_input(path, feed.files)
    with atomic.new_content(path, check, earlier) as draft:
        yield draft
        own_output.mark(draft, path, listed_folders(feed.files))


def _is_other_data(name: str) -> bool:
    return may_be_data(name) and not _RESULT.fullmatch(name)


def _are_results(fs: Any, root: str, names: set[str]) -> bool:
    """Others name their parts as we do. But codes have their bins, and predictions their column."""
    if BINNER in names or not (parts := own_output.like_results(names)):
        return True
    with suppress(pa.ArrowInvalid), fs.open(f"{root}/{min(parts)}") as file:
        return "prediction" in pq.read_schema(file).names
    return False


def refuse_input(path: str, files: Sequence[File]) -> None:
    """Refuse to overwrite a file or a folder that some of `files` are read from."""
    fs, root = atomic.located(path)
    with atomic.writing(path):
        if fs.exists(root) and any_within(files, root):
            raise OccupiedPathError(f"{path} holds this command's input. Choose another path.")


def write_parts(feed: Feed, folder: str, stems: Sequence[str] = ()) -> int:
    """Write frames as Parquet or sparse matrices as h5ad, named by `stems`, and count the rows."""
    if len(stored := whole_unless(feed.schema, ())) < len(feed.schema):
        feed = feed.select(stored)
    # An h5ad file names its rows by their numbers.
    if is_h5ad := bool(feed.schema.in_matrix.any()):
        require("anndata")
    named = is_h5ad or feed.empty_index.name is not None
    # The folder's name is new each time, so no earlier result can stand in for this one.
    layer = feed.map(
        "write",
        _write_part,
        list(feed.schema.names),
        folder,
        stems,
        numbered=named,
        in_order=True,
    )
    storage.write_file(f"{folder}/{OPEN}", b"")
    try:
        # Dask's own threads would write on after a failure, into a folder that is being removed.
        with ThreadPoolExecutor(run.local_threads()) as pool:
            return sum(run.compute(layer, pool=pool))
    finally:
        atomic.remove(*storage.located(f"{folder}/{OPEN}"))


def _write_part(
    partition: Partition, names: list[Hashable], folder: str, stems: Sequence[str]
) -> int:
    frame = to_host(partition.frame).set_axis([names[i] for i in partition.frame_positions], axis=1)
    if partition.matrix is None:
        content, suffix = _parquet(frame), "parquet"
    else:
        features = [names[i] for i in partition.matrix_positions]
        content, suffix = _h5ad(to_host(partition.matrix), features, frame), "h5ad"
    fs, root = atomic.located(folder)
    with atomic.writing(folder):
        fs.invalidate_cache(root)
        is_open = fs.exists(f"{root}/{OPEN}")
    if not is_open:
        raise FileAccessError(
            f"A worker does not see {folder}. Output must go to storage that all workers share, "
            "and that no other command is writing to."
        )
    stem = stems[partition.number] if stems else f"part-{partition.number:06}"
    storage.write_file(f"{folder}/{stem}.{suffix}", content)
    return partition.n_rows


def _parquet(frame: pd.DataFrame) -> bytes:
    if frame.index.name is not None:
        frame = frame.reset_index(drop=frame.index.name in frame.columns)
    # pandas needs its notes to read large integers beside nulls, and fails on those of Arrow types.
    noted = frame.loc[:, [not isinstance(dtype, pd.ArrowDtype) for dtype in frame.dtypes]]
    notes = pa.Schema.from_pandas(noted, preserve_index=False).metadata
    table = pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata(notes)
    return storage.encoded(table)[0]


def _h5ad(matrix: Any, features: list[Hashable], annotations: pd.DataFrame) -> bytes:
    anndata, buffer = require("anndata"), io.BytesIO()
    genes = pd.DataFrame(index=pd.Index(map(str, features), dtype=object))
    named = annotations.get(CELL_NAMES, annotations.index)
    cells = annotations.set_axis(pd.Index(map(str, named), dtype=object))
    # As anndata's own writer does: older readers know no other text that may be missing.
    for name in cells.select_dtypes(["object", "string"]):
        cells[name] = pd.Categorical(cells[name].astype(object))
    with require("h5py").File(buffer, "w") as file:
        anndata.io.write_elem(file, "/", anndata.AnnData(matrix, obs=cells, var=genes))
    return buffer.getvalue()
