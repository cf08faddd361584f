"""The row feature index: which rows have which features.

Rows fall into runs. A run has a label and a feature set. Each distinct set is stored once, and
neighbouring runs differ in their set or their label. A run of no rows has only its label.
"""

import json
import os
from array import array
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from itertools import pairwise
from json.encoder import encode_basestring_ascii
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from dask_strata import checks, storage
from dask_strata.errors import InvalidTypeError, OutOfRangeError, UnknownColumnError, listing
from dask_strata.index.feature_set import FeatureSet, Recognizer, choose_columns
from dask_strata.partition import Positions, name_index

_KIND, _VERSION = "row feature index", 1
_MOST_ROWS = 2**63 - 1
_NO_SET = -1
_SETS_SHOWN = 10


class RowFeatureIndex:
    """Maps each row of a dataset to the features that it has, and to a label such as its file.

    Equal sets of features are stored once, wherever they recur and also when they hold NaN.

    See Also
    --------
    Dataset.index : The index of a dataset's files.

    Examples
    --------
    >>> import dask_strata as ds
    >>> index = ds.RowFeatureIndex().append(2, ["a", "b"], "first").append(1, ["b"], "second")
    >>> index.widths([0, 2]).tolist()
    [2, 1]
    >>> index.lookup(2)[1]
    'second'
    """

    def __init__(self) -> None:
        self._stops = array("q")
        self._set_ids = array("i")
        # Each run's label as JSON, end to end: a Python string a run would outweigh all the rest.
        self._labels = bytearray()
        self._label_ends = array("q", [0])
        self._sets: list[FeatureSet] = []
        self._id_of: dict[str, int] = {}
        self._recognizer = Recognizer()
        self._union: pd.Index | None = None
        self._last_frame: tuple[int, Any] = (_NO_SET, None)

    @property
    def n_rows(self) -> int:
        """The number of rows."""
        return self._stops[-1] if self._stops else 0

    @property
    def n_feature_sets(self) -> int:
        """The number of distinct sets of features."""
        return len(self._sets)

    @property
    def n_values(self) -> int:
        """The sum of all the rows' widths, counting the zeros that a sparse matrix leaves out."""
        return sum(int(n) * s.width for n, s in zip(self._rows_by_set(), self._sets, strict=True))

    @property
    def features(self) -> pd.Index:
        """The names of all the features, in the order in which they first appear."""
        if self._union is None:
            union: dict[Hashable, None] = {}
            for feature_set in self._sets:
                union.update(dict.fromkeys(feature_set.names().tolist()))
            self._union = name_index(union)
        return self._union

    @property
    def runs(self) -> pd.DataFrame:
        """A row a run: `start`, `stop`, `feature_set` (-1 if it has no rows), `width`, `label`."""
        stops, ids = np.array(self._stops), np.array(self._set_ids)
        labels = pd.Series([self._label(run) for run in range(len(ids))], dtype=object)
        starts = stops - np.diff(stops, prepend=0)
        columns = {"start": starts, "stop": stops, "feature_set": ids, "width": self._widths()[ids]}
        return pd.DataFrame({**columns, "label": labels})

    def append(self, n_rows: int, features: Any, label: Hashable = None) -> Self:
        """Add `n_rows` rows, in place, and return the index.

        `features` is a list of names, or a DataFrame or mapping of columns with a row a feature,
        named by its index or else its first column. A label is text, a number or a tuple.
        """
        most = _MOST_ROWS - self.n_rows
        if type(n_rows) is not int or not 0 <= n_rows <= most:
            n_rows = checks.whole_number("n_rows", n_rows, 0, most)
        if type(label) is str:
            encoded = encode_basestring_ascii(label).encode()
        else:
            plain = os.fspath(label) if isinstance(label, os.PathLike) else label
            encoded = json.dumps(storage.names_to_json([plain])[0]).encode()
        if not isinstance(features, FeatureSet):
            features = self._recognizer.feature_set(features, self._known)
        self._add(n_rows, features, encoded)
        return self

    def concat(self, other: "RowFeatureIndex") -> Self:
        """Add the rows of `other`, in place, and return the index."""
        if not isinstance(other, RowFeatureIndex):
            raise InvalidTypeError(f"concat takes a RowFeatureIndex, not {type(other).__name__}.")
        checks.whole_number("The number of rows", self.n_rows + other.n_rows, 0, _MOST_ROWS)
        other = RowFeatureIndex().concat(self) if other is self else other
        n_runs = len(self._stops)
        for run, (n_rows, set_id, label) in enumerate(other._each_run()):
            self._add(n_rows, other._sets[set_id] if n_rows else None, label)
            if len(self._stops) > n_runs:
                # Once one run stands alone, the rest have the neighbours that they had.
                self._add_after(other, run)
                break
        return self

    def select(self, names: Iterable[Hashable]) -> "RowFeatureIndex":
        """A new index of the same rows, with only these features."""
        wanted, chosen = name_index(names), RowFeatureIndex()
        sets = [feature_set.keeping(wanted) for feature_set in self._sets]
        for n_rows, set_id, label in self._each_run():
            chosen._add(n_rows, sets[set_id] if n_rows else None, label)
        return chosen

    def lookup(
        self, row: int, columns: Iterable[Hashable] | None = None
    ) -> tuple[pd.DataFrame, Hashable]:
        """The features of one row, with all their columns or only `columns`, and its label."""
        if np.ndim(row):
            raise InvalidTypeError("lookup takes one row. For many, use feature_set_ids.")
        run = int(self._runs_of(row))
        return self.feature_set(self._set_ids[run], columns), self._label(run)

    def feature_set_ids(self, rows: ArrayLike) -> NDArray[np.int32]:
        """The number of each row's feature set. Sets count from 0, as they first appear."""
        runs = self._runs_of(rows)
        return np.frombuffer(self._set_ids, np.int32)[runs]

    def feature_set(self, set_id: int, columns: Iterable[Hashable] | None = None) -> pd.DataFrame:
        """One feature set, with a row a feature."""
        feature_set = self._set(set_id)
        last_id, frame = self._last_frame
        if last_id != set_id:
            frame = feature_set.frame()
            self._last_frame = (set_id, frame)
        return (frame if columns is None else choose_columns(frame, columns)).copy()

    def positions(self, set_id: int) -> Positions:
        """Where each feature of a set stands in `features`."""
        return np.asarray(self.features.get_indexer(self._set(set_id).names()), np.int64)

    def widths(self, rows: ArrayLike) -> NDArray[np.int64]:
        """How many features each row has."""
        return self._widths()[self.feature_set_ids(rows)]

    def value_counts(self) -> pd.Series:
        """For each feature, how many rows have it."""
        counts = np.zeros(len(self.features), np.int64)
        for set_id, n_rows in enumerate(self._rows_by_set()):
            counts[self.positions(set_id)] += n_rows
        return pd.Series(counts, self.features)

    def rows_with(self, feature: Hashable) -> list[range]:
        """The rows that have a feature, as ranges in order, none of which touch."""
        has_it = np.array([feature in s.names() for s in self._sets], bool)
        if not has_it.any():
            raise UnknownColumnError(f"No row has the feature {feature!r}.")
        ids = np.array(self._set_ids)
        bounds = np.append(0, np.array(self._stops)[ids != _NO_SET])
        edges = np.flatnonzero(np.diff(has_it[ids[ids != _NO_SET]], prepend=False, append=False))
        return [range(start, stop) for start, stop in bounds[edges].reshape(-1, 2).tolist()]

    def save(self, path: storage.PathLike) -> None:
        """Write the index to a folder, whole or not at all."""
        labels = [self._labels[a:b].decode() for a, b in pairwise(self._label_ends)]
        runs = {
            "stop": np.array(self._stops),
            "feature_set": np.array(self._set_ids),
            "label": pa.array(labels, pa.large_string()),
        }
        meta = {"feature_sets": [{"digest": s.digest, "width": s.width} for s in self._sets]}
        parts = {f"features_{i}": s.table for i, s in enumerate(self._sets)}
        storage.save(path, _KIND, _VERSION, meta, {"runs": pa.table(runs), **parts})

    @classmethod
    def load(cls, path: storage.PathLike) -> Self:
        """Open a saved index. A feature set is read when it is first asked for."""
        stored, index = storage.load(path, _KIND, _VERSION, later=("features_",)), cls()
        for i, entry in enumerate(stored.meta["feature_sets"]):
            read = partial(storage.read_part, stored.path, stored.parts[f"features_{i}"])
            index._id_of[entry["digest"]] = i
            index._sets.append(FeatureSet(entry["digest"], entry["width"], read))
        runs = stored["runs"]
        labels = runs["label"].cast(pa.large_binary()).to_pylist()
        index._stops.extend(runs["stop"].to_pylist())
        index._set_ids.extend(runs["feature_set"].to_pylist())
        index._labels = bytearray().join(labels)
        index._label_ends.extend(np.cumsum([len(label) for label in labels], dtype=int).tolist())
        return index

    def __len__(self) -> int:
        return self.n_rows

    def __repr__(self) -> str:
        return (
            f"<RowFeatureIndex: {self.n_rows:,} rows, {len(self._stops):,} runs, "
            f"{self.n_feature_sets:,} feature sets>"
        )

    def _repr_html_(self) -> str:
        sets = self._sets[:_SETS_SHOWN]
        columns = {
            "rows": [f"{n_rows:,}" for n_rows in self._rows_by_set()[:_SETS_SHOWN]],
            "width": [f"{s.width:,}" for s in sets],
            "features": [listing(s.names(), 5) for s in sets],
        }
        table = pd.DataFrame(columns).rename_axis(columns="feature set").to_html(escape=True)
        return f"<div><p><b>{repr(self)[1:-1]}</b></p>{table}</div>"

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_union": None, "_last_frame": (_NO_SET, None)}

    def _add(self, n_rows: int, features: FeatureSet | None, label: bytes) -> None:
        set_id = _NO_SET
        if n_rows and features is not None:
            set_id = self._id(features)
        elif label == b"null":
            return
        same_label = self._stops and self._labels[self._label_ends[-2] :] == label
        if same_label and set_id in (_NO_SET, self._set_ids[-1]):
            self._stops[-1] += n_rows
            return
        self._stops.append(self.n_rows + n_rows)
        self._set_ids.append(set_id)
        self._labels += label
        self._label_ends.append(len(self._labels))

    def _add_after(self, other: "RowFeatureIndex", run: int) -> None:
        """Add the runs of `other` that follow `run`, as they are."""
        ids, start = [*map(self._id, other._sets), _NO_SET], other._label_ends[run + 1]
        rows, labels = self.n_rows - other._stops[run], len(self._labels) - start
        self._stops.extend([stop + rows for stop in other._stops[run + 1 :]])
        self._set_ids.extend([ids[set_id] for set_id in other._set_ids[run + 1 :]])
        self._label_ends.extend([end + labels for end in other._label_ends[run + 2 :]])
        self._labels += other._labels[start:]

    def _id(self, features: FeatureSet) -> int:
        set_id = self._id_of.setdefault(features.digest, len(self._sets))
        if set_id == len(self._sets):
            self._sets.append(features)
            self._union = None
        return set_id

    def _known(self, features: FeatureSet) -> FeatureSet:
        set_id = self._id_of.get(features.digest)
        return features if set_id is None else self._sets[set_id]

    def _each_run(self) -> Iterator[tuple[int, int, bytes]]:
        """Each run's number of rows, set and encoded label."""
        rows, labels = pairwise([0, *self._stops]), pairwise(self._label_ends)
        for (start, stop), set_id, (a, b) in zip(rows, self._set_ids, labels, strict=True):
            yield stop - start, set_id, bytes(self._labels[a:b])

    def _label(self, run: int) -> Hashable:
        encoded = self._labels[self._label_ends[run] : self._label_ends[run + 1]]
        return storage.names_from_json([json.loads(encoded)])[0]

    def _set(self, set_id: int) -> FeatureSet:
        if not 0 <= set_id < len(self._sets):
            raise OutOfRangeError(f"There is no feature set {set_id}: there are {len(self._sets)}.")
        return self._sets[set_id]

    def _widths(self) -> NDArray[np.int64]:
        """Each set's width, and last a 0 for the runs that have no set."""
        return np.array([*(s.width for s in self._sets), 0], np.int64)

    def _rows_by_set(self) -> NDArray[np.int64]:
        counts = np.zeros(len(self._sets) + 1, np.int64)
        np.add.at(counts, np.array(self._set_ids), np.diff(np.array(self._stops), prepend=0))
        return counts[:-1]

    def _runs_of(self, rows: ArrayLike) -> NDArray[np.intp]:
        wanted = np.asarray(rows)
        if wanted.size:
            huge = wanted.dtype == object and all(type(row) is int for row in wanted.flat)
            if wanted.dtype.kind not in "iu" and not huge:
                raise InvalidTypeError(f"Rows must be whole numbers, not {wanted.dtype}.")
            for row in (int(wanted.min()), int(wanted.max())):
                if not 0 <= row < self.n_rows:
                    raise OutOfRangeError(
                        f"Row {row} is out of range: the index has {self.n_rows:,} rows."
                    )
        stops = np.frombuffer(self._stops, np.int64)
        return np.searchsorted(stops, wanted.astype(np.int64, copy=False), side="right")


def relabelled(index: RowFeatureIndex, labels: Iterable[str]) -> RowFeatureIndex:
    """`index` with another label for each run."""
    result = RowFeatureIndex()
    for label, (n_rows, set_id, _) in zip(labels, index._each_run(), strict=True):
        result._add(n_rows, index._sets[set_id] if n_rows else None, json.dumps(label).encode())
    return result


def split(index: RowFeatureIndex, key: Callable[[Any], int]) -> dict[int, RowFeatureIndex]:
    """The runs of `index` by the `key` of their labels. Any other key has an empty index."""
    parts = defaultdict[int, RowFeatureIndex](RowFeatureIndex)
    for run, (n_rows, set_id, label) in enumerate(index._each_run()):
        parts[key(index._label(run))]._add(n_rows, index._sets[set_id] if n_rows else None, label)
    return parts


def narrowed(index: RowFeatureIndex, counts: Iterable[tuple[int, int]]) -> RowFeatureIndex:
    """`index` with fewer rows. Each pair is a row, and a number of rows that its run keeps."""
    pairs = np.array([pair for pair in counts if pair[1]], np.int64).reshape(-1, 2)
    kept, result = np.zeros(len(index._stops), np.int64), RowFeatureIndex()
    np.add.at(kept, index._runs_of(pairs[:, 0]), pairs[:, 1])
    for n_rows, (_, set_id, label) in zip(kept.tolist(), index._each_run(), strict=True):
        result._add(n_rows, index._sets[set_id] if n_rows else None, label)
    return result
