"""The stored form of a summary, and of other things that have a segment for each column."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_strata import storage
from dask_strata.columns.ragged import Ints, Ragged
from dask_strata.columns.types import Types
from dask_strata.partition import name_index
from dask_strata.sketches.groups import stored as stored_groups
from dask_strata.sketches.groups.summary import GroupSummary
from dask_strata.sketches.moments import Moments
from dask_strata.sketches.summary import ENTRY_DTYPES, Summary
from dask_strata.sketches.table import TableSummary

_KIND, _VERSION = "sketch", 3
_ENTRY_PARTS = ("keys", "below", "upto")
_SETTINGS = ("n_rows", "eps", "nonzero", "leaves", "weighted", "rounding")


def pack(
    names: pd.Index, types: Types, segments: Ragged, parts: Sequence[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The manifest's values and the arrays that stand for these columns."""
    meta = {"columns": storage.names_to_json(names), "types": types.tolist()}
    return meta, {"offsets": segments.offsets, **dict(zip(parts, segments.arrays, strict=True))}


def unpack(
    meta: Mapping[str, Any], arrays: Any, parts: Sequence[str]
) -> tuple[pd.Index, Types, Ragged]:
    names = name_index(storage.names_from_json(meta["columns"]))
    segments = Ragged(arrays["offsets"], tuple(arrays[part] for part in parts))
    return names, np.array(meta["types"], object), segments


def save_summary(summary: TableSummary | GroupSummary, path: storage.PathLike) -> None:
    entries = summary.entries or Summary.empty(len(summary.count), ENTRY_DTYPES)
    meta, arrays = pack(summary.names, summary.types, Ragged(entries.offsets, ()), ())
    meta = {name: getattr(summary, name) for name in _SETTINGS} | meta
    meta["whole"], arrays["entries"] = _entry_steps(entries)
    arrays |= {"count": summary.count, "missing": summary.missing}
    if summary.moments is not None:
        arrays |= {"moment_segments": summary.moments.segments, "moments": summary.moments.rows}
    meta["moments"] = summary.moments is not None
    if isinstance(summary, GroupSummary):
        meta["by"], parts = stored_groups.pack(summary)
        arrays |= parts | {"values": pa.table({"keys": _steps(parts["values"])})}
    storage.save(path, _KIND, _VERSION, meta, arrays)


def load_summary(path: storage.PathLike) -> TableSummary | GroupSummary:
    stored = storage.load(path, _KIND, _VERSION)  # Version 2 lacks moments, and 1 groups too.
    if stored.version >= 3:
        stored = replace(stored, contents=stored.contents | _summed(stored))
    names, types, segments = unpack(stored.meta, stored, _ENTRY_PARTS)
    columns = names, types, Summary(segments.offsets, segments.arrays)
    settings = {name: stored.meta[name] for name in _SETTINGS}
    table = TableSummary(*columns, stored["count"], stored["missing"], **settings)
    found = stored_groups.unpack(table, stored.meta["by"], stored) if "by" in stored.meta else table
    if not stored.meta.get("moments"):
        return found
    return replace(found, moments=Moments(stored["moment_segments"], stored["moments"]))


def _steps(numbers: Ints) -> Ints:
    """Each one less the one before, which may wrap. Small steps compress, and keys do not."""
    return np.diff(numbers, prepend=0)


def _entry_steps(entries: Summary) -> tuple[bool, pa.Table]:
    """Whether the bounds are whole numbers. If not, their bits stand for them."""
    keys, *bounds = entries.arrays
    whole = all(own.max(initial=0) < 2**53 and (np.rint(own) == own).all() for own in bounds)
    below, upto = (own.astype(np.int64) if whole else own.view(np.int64) for own in bounds)
    on = upto - below
    return bool(whole), pa.table({"keys": _steps(keys), "gap": _steps(upto) - on, "on": on})


def _summed(stored: storage.Stored) -> dict[str, Any]:
    """The arrays that are stored as steps."""
    keys, gap, on = (column.to_numpy() for column in stored["entries"].columns)
    upto = np.cumsum(gap + on)
    bounds = [
        own.astype(np.float64) if stored.meta["whole"] else own.view(np.float64)
        for own in (upto - on, upto)
    ]
    arrays = dict(zip(_ENTRY_PARTS, [np.cumsum(keys), *bounds], strict=True))
    if "by" in stored.meta:
        arrays["values"] = np.cumsum(stored["values"][0].to_numpy())
    return arrays
