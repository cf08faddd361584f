"""A command's table as a CSV or Parquet file. It neither replaces nor joins the input.

A path that the same `FILES` would read next time is refused before any work, and so is one that
exists, without `--overwrite`. The file is written whole or not at all, and only its path and number
of rows are printed.

- `quantile` has a row for each group and `q`: the keys, `q`, and the data's columns, each in its
  own type.
- `describe` has a row for each group and column: the keys, `column`, `type`, `count`, `missing`,
  each quantile such as `50%`, `rank_error`, `sum`, `mean` and `std`.

Of two columns with one name, the first gets a `_` after it. In `describe`'s Parquet, quantiles are
text if no one type holds them all, as with times beside numbers: choose with `--columns`. In a CSV
file, a key or name that a spreadsheet would take for a formula gets a `'` before it. Negative
numbers stay numbers.
"""

import csv
import datetime as dt
import glob
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import PurePosixPath
from typing import Any

import pandas as pd
from fsspec.utils import get_protocol, glob_translate

from dask_strata import atomic
from dask_strata.errors import InvalidValueError, OccupiedPathError
from dask_strata.graphs.io.writing import refuse_input
from dask_strata.sketches.results import distinct_names
from dask_strata.sources.files import File, listed_folders
from dask_strata.sources.kinds import may_be_data

#: How a spreadsheet's formula starts. A negative number is none.
_FORMULA = re.compile(r"(?!-[0-9]+(\.[0-9]*)?\Z)(\s*[=+\-@]|[\t\r])")
_PARQUET_OBJECTS = [{str}, {bytes}, {Decimal}, {dt.date}, {dt.time}, set()]


@dataclass(frozen=True)
class TableFile:
    path: str
    overwrite: bool

    def check(self, inputs: Sequence[str], files: Sequence[File]) -> None:
        """Refuse now what could not be written after the work. `inputs` were listed as `files`."""
        path = self.path
        if not path.lower().endswith((".csv", ".parquet")):
            raise InvalidValueError(
                f"--output takes a file ending in .csv or .parquet, not {path!r}."
            )
        refuse_input(path, files)
        self._check_free()
        for source in inputs:
            if get_protocol(source) == get_protocol(path) and _would_list(source, path, files):
                raise InvalidValueError(
                    f"{path} would be read as a part of {source} next time. Write it elsewhere."
                )
        atomic.check_creatable(posixpath.dirname(path) or ".")

    def write(self, frame: pd.DataFrame) -> None:
        frame = frame.set_axis(distinct_names([*map(str, frame.columns)]), axis=1)
        content = _csv(frame) if self.path.lower().endswith(".csv") else _parquet(frame)
        self._check_free()
        atomic.write_file(self.path, content)

    def _check_free(self) -> None:
        fs, target = atomic.located(self.path)
        with atomic.writing(self.path):
            fs.invalidate_cache()
            if fs.isdir(target):
                raise OccupiedPathError(f"{self.path} exists as a folder. Choose another path.")
            if not self.overwrite and fs.lexists(target):
                raise OccupiedPathError(
                    f"{self.path} exists. Choose another path, or add --overwrite."
                )


def _would_list(source: str, path: str, files: Sequence[File]) -> bool:
    (fs, target), pattern = atomic.located(path), atomic.located(source)[1]
    if not may_be_data(posixpath.basename(target)):
        return False
    real = atomic.resolved(fs, target)
    # These have the folders that links inside the input lead to.
    folders = listed_folders([file for file in files if file.root == pattern])
    if any(atomic.is_within(real, folder) for folder in folders):
        return True
    root = posixpath.dirname(re.split(r"[*?[]", pattern)[0])
    if not glob.has_magic(pattern):
        return atomic.is_within(target, pattern)
    matches = re.compile(glob_translate(pattern[len(root) :].lstrip("/"))).match
    for place, start in ((target, root), (real, atomic.resolved(fs, root))):
        below = PurePosixPath(place[len(start) :].lstrip("/"))
        if atomic.is_within(place, start) and any(
            map(matches, map(str, [below, *below.parents[:-1]]))
        ):
            return True
    return False


def _csv(frame: pd.DataFrame) -> bytes:
    frame = frame.rename(columns=_inert)
    for name in frame.select_dtypes(["object", "string", "category"]):
        # Not `map`, which would turn large integers beside floats into floats.
        frame[name] = pd.Series([_inert(cell) for cell in frame[name]], frame.index, object)
    return str(frame.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC)).encode()


def _inert(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _parquet(frame: pd.DataFrame) -> bytes:
    for name in frame.columns[frame.dtypes == "object"]:
        # Values of several types have no Parquet type but text.
        if set(map(type, frame[name].dropna())) not in _PARQUET_OBJECTS:
            frame[name] = frame[name].map(str, na_action="ignore").astype("string")
    return bytes(frame.to_parquet(index=False))
