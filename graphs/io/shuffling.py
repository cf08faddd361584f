"""Bringing together the same item of many results, when they do not all fit in memory.

On a cluster, Dask's own shuffle sends them, and keeps them on the workers' disks. Without one,
they wait in a temporary folder that is removed at once.
"""

import pickle
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
from dask.task_spec import List
from dask.tokenize import tokenize

from dask_strata.errors import FileAccessError
from dask_strata.graphs import run
from dask_strata.graphs.layers import Layer, literal, stack


def through_disk(lists: Layer, length: int, function: Callable[..., Any], *args: Any) -> list[Any]:
    """For each i below `length`, `function([item i of each result of lists], *args)`."""
    if run.current_client() is not None:
        return _on_workers(lists, length, function, args)
    root = dask.config.get("temporary-directory", None)
    with tempfile.TemporaryDirectory(
        prefix="strata-", dir=root, ignore_cleanup_errors=True
    ) as folder:
        token = tokenize(lists.name, folder)
        calls = ((_write, lists.ref(i), Path(folder, str(i))) for i in range(lists.size))
        written = stack("exact_write", token, calls, [lists])
        files = List(*map(written.ref, range(written.size)))
        reads = ((_read, files, i, function, literal(args)) for i in range(length))
        return run.compute(stack("exact_select", token, reads, [written]))


def _write(items: Sequence[Any], path: Path) -> tuple[Path, Any]:
    starts = np.empty(len(items), np.int64)
    try:
        with path.open("wb") as file:
            for i, item in enumerate(items):
                starts[i] = file.tell()
                pickle.dump(item, file, pickle.HIGHEST_PROTOCOL)
    except OSError as error:
        raise FileAccessError(
            f"Cannot keep values in {path.parents[1]}: {error}. Set TMPDIR, or Dask's setting "
            "temporary-directory, to a folder with room for them."
        ) from error
    return path, starts


def _read(
    files: Sequence[tuple[Path, Any]], i: int, function: Callable[..., Any], args: tuple[Any, ...]
) -> Any:
    items = []
    for path, starts in files:
        with path.open("rb") as file:
            file.seek(starts[i])
            items.append(pickle.load(file))
    return function(items, *args)


def _on_workers(
    lists: Layer, length: int, function: Callable[..., Any], args: tuple[Any, ...]
) -> list[Any]:
    import dask.dataframe as dd

    calls = ((_as_rows, lists.ref(i), i) for i in range(lists.size))
    rows = stack("exact_pack", tokenize(lists.name), calls, [lists])
    divisions = (None,) * (rows.size + 1)
    frame = dd.from_graph(dict(rows.graph), _as_rows([], 0), divisions, rows.keys, "exact_pack")
    together = frame.set_index("item", divisions=[*range(length + 1)], shuffle_method="p2p")
    results = together.map_partitions(_apply, function, _Opaque(args), meta=("result", object))
    return list(results.compute())


class _Opaque:
    """Arguments that Dask must not look into."""

    def __init__(self, args: tuple[Any, ...]) -> None:
        self.args = args


def _as_rows(items: Sequence[Any], number: int) -> pd.DataFrame:
    pickled = pd.Series(
        [pickle.dumps(item, pickle.HIGHEST_PROTOCOL) for item in items], dtype=object
    )
    return pd.DataFrame({"item": np.arange(len(items)), "number": number, "pickled": pickled})


def _apply(rows: pd.DataFrame, function: Callable[..., Any], given: _Opaque) -> pd.Series:
    # The shuffle's copies were Arrow's, whose allocator would keep the room from the selection.
    pa.default_memory_pool().release_unused()
    items = [pickle.loads(each) for each in rows.sort_values("number")["pickled"]]
    return pd.Series([function(items, *given.args)], dtype=object, name="result")
