"""A classifier's features by kind, and where a feed has them. Columns are matched by name."""

import hashlib
import json
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse
from numpy.typing import NDArray

from dask_strata import storage
from dask_strata.columns import types
from dask_strata.columns.blocks import column_block
from dask_strata.device import to_host
from dask_strata.errors import InvalidTypeError, InvalidValueError, UnknownColumnError, listing
from dask_strata.learning.data import text, vectors, vocabulary
from dask_strata.partition import Partition, Positions, Schema, is_sparse, name_index
from dask_strata.sketches.leaf import read_weights

NUMERIC, CATEGORICAL, SPARSE, TEXT, VECTOR = range(5)


@dataclass(frozen=True, eq=False)
class Features:
    """The arrays have one item a feature, in the order of the data that was fitted."""

    names: pd.Index
    kinds: NDArray[np.int8]
    #: Whether data may lack the feature, as some of the files that were fitted did.
    optional: NDArray[np.bool_]
    #: If they come from an array, whose columns have no names but their numbers, its width.
    width: int | None
    #: For each vector, its number of elements.
    lengths: tuple[int, ...] = ()

    @classmethod
    def of(
        cls,
        schema: Schema,
        optional: NDArray[np.bool_],
        width: int | None,
        sample: pd.DataFrame | None,
        measure: Callable[[pd.Index], Mapping[Hashable, int]],
    ) -> Self:
        """Columns of objects are categorical, unless a `sample` shows numbers or times in them.

        Of some columns, `measure` gives the lengths of those that it finds vectors in.
        """
        if not len(schema):
            raise InvalidValueError("The data has no columns to learn from, besides the label.")
        unusable = schema.names[[_is_unusable(dtype) for dtype in schema.dtypes]]
        if len(unusable):
            raise InvalidTypeError(
                f"Column {listing(unusable)} holds nested or complex values, and of those only "
                "lists of numbers can be learnt from. Leave it out with "
                "open_dataset(data, columns=...), or flatten it."
            )
        found = types.of_dtypes(schema.dtypes)
        typed = np.array([*map(vectors.is_vector_dtype, schema.dtypes)])
        unsure = typed | (found == types.NULL)
        for i in np.flatnonzero(found == types.NULL) if sample is not None else ():
            column = sample[schema.names[i]]  # type: ignore[index]
            found[i], unsure[i] = column_block(column).type, vectors.may_hold_vectors(column)
        lengths = measure(schema.names[unsure])
        kinds = np.where(np.isin(found, [types.NULL, types.OTHER]), CATEGORICAL, NUMERIC)
        kinds[schema.in_matrix & schema.sparse] = SPARSE
        kinds[typed | schema.names.isin(list(lengths))] = VECTOR
        own = {name: lengths.get(name, 0) for name in schema.names[kinds == VECTOR]}
        for name, length in own.items():
            vectors.check_length(name, length)
        return cls(schema.names, kinds.astype(np.int8), optional, width, tuple(own.values()))

    def with_text(self, names: pd.Index) -> Self:
        """These features, of which the named ones are read as text."""
        if absent := [name for name in names if name not in self.names]:
            raise UnknownColumnError(
                f"text_columns names {listing(absent)}, which is not a feature. The features are "
                f"{listing(self.names, 20)}."
            )
        named = self.names.isin(names)
        if len(others := self.names[named & (self.kinds != CATEGORICAL)]):
            raise InvalidTypeError(
                f"text_columns names {listing(others)}, which holds numbers or times, not text."
            )
        return replace(self, kinds=np.where(named, TEXT, self.kinds).astype(np.int8))

    def of_kind(self, kind: int) -> pd.Index:
        return self.names[self.kinds == kind]

    def layout(
        self, present: Positions, roles: Mapping[str, int], schema: Schema
    ) -> "FeatureLayout":
        """The layout of a feed that begins with the `present` features, and has these `roles`."""
        places = np.empty(len(self.names), np.int64)
        for kind in (NUMERIC, CATEGORICAL, SPARSE, TEXT, VECTOR):
            places[self.kinds == kind] = np.arange(np.count_nonzero(self.kinds == kind))
        kinds, own = np.full(len(schema), -1, np.int8), np.zeros(len(schema), np.int64)
        kinds[: len(present)], own[: len(present)] = self.kinds[present], places[present]
        named = {role: (position, schema.names[position]) for role, position in roles.items()}
        label, weight, group = map(named.get, ("y", "sample_weight", "groups"))
        return FeatureLayout(kinds, own, label, weight, group)

    def pack(self) -> dict[str, Any]:
        return {
            "names": storage.names_to_json(self.names),
            "kinds": self.kinds.tolist(),
            "optional": self.optional.tolist(),
            "width": self.width,
            "lengths": list(self.lengths),
        }

    @classmethod
    def unpack(cls, meta: Mapping[str, Any]) -> Self:
        names = name_index(storage.names_from_json(meta["names"]))
        kinds, optional = np.array(meta["kinds"], np.int8), np.array(meta["optional"])
        return cls(names, kinds, optional, meta["width"], tuple(meta["lengths"]))

    def digest(self) -> str:
        described = json.dumps(
            [storage.names_to_json(self.names), self.kinds.tolist(), *self.lengths]
        )
        return hashlib.sha256(described.encode()).hexdigest()


def _is_unusable(dtype: Any) -> bool:
    nested = isinstance(dtype, pd.ArrowDtype) and pa.types.is_nested(dtype.pyarrow_dtype)
    return bool((nested and not vectors.is_vector_dtype(dtype)) or dtype.kind == "c")


@dataclass(frozen=True, eq=False)
class FeatureLayout:
    """For each column of a feed, its kind (-1 if no feature) and its place among that kind."""

    kinds: NDArray[np.int8]
    places: Positions
    #: The position and the name of each.
    label: tuple[int, Hashable] | None = None
    weight: tuple[int, Hashable] | None = None
    group: tuple[int, Hashable] | None = None
    #: Whether the label is a numeric target, which the survey must sketch.
    is_regression: bool = False
    #: Weights are divided by this, which brings any scale within float32's range.
    weight_unit: float = 1.0

    def numeric(self, partition: Partition) -> Partition:
        """The partition with its numeric features placed first, and dense."""
        places = np.where(self.kinds == NUMERIC, self.places, np.iinfo(np.int64).max)
        matrix, positions = partition.matrix, partition.matrix_positions
        if is_sparse(matrix):
            local = np.flatnonzero(self.kinds[positions] == NUMERIC)
            matrix, positions = matrix[:, local].toarray() if len(local) else None, positions[local]
        return replace(
            partition,
            frame_positions=places[partition.frame_positions],
            matrix=matrix,
            matrix_positions=places[positions],
        )

    def categorical(
        self, partition: Partition, names: pd.Index
    ) -> Iterator[tuple[int, tuple[NDArray[np.intp], pd.Index]]]:
        """The place, the codes and the distinct values of each categorical feature that is here."""
        for position in np.flatnonzero(self.kinds == CATEGORICAL):
            if (column := partition.column(int(position))) is not None:
                place = int(self.places[position])
                yield place, vocabulary.factorize(column, names[place])

    def vectors(self, count: int) -> list[int | None]:
        """The position of each vector, or None if the feed lacks it."""
        found = {self.places[at]: int(at) for at in np.flatnonzero(self.kinds == VECTOR)}
        return [*map(found.get, range(count))]

    def texts(self, partition: Partition, names: pd.Index) -> list[Any]:
        """For each text feature, how often each row has each hashed term, as CSR."""
        columns = {
            self.places[position]: partition.column(int(position))
            for position in np.flatnonzero(self.kinds == TEXT)
        }
        blank = np.full(partition.n_rows, -1), pd.Index([], dtype=object)
        counts = []
        for place, name in enumerate(names):
            own = columns.get(place)
            codes, values = blank if own is None else vocabulary.factorize(own, name)
            try:
                counts.append(text.hashed(codes, values, name))
            except UnicodeEncodeError:
                # pandas confuses texts that it cannot encode, so they are numbered afresh.
                mended = pd.Series(own).map(text.encodable)
                counts.append(text.hashed(*vocabulary.factorize(mended, name), name))
        return counts

    def sparse(self, partition: Partition, width: int) -> Any:
        """The sparse features as CSR on the host, with no entry that is zero or missing."""
        blocks = []
        local = np.flatnonzero(self.kinds[partition.matrix_positions] == SPARSE)
        if len(local):
            matrix = to_host(partition.matrix)
            matrix = matrix if len(local) == matrix.shape[1] else matrix[:, local]
            blocks.append(_placed(matrix, self.places[partition.matrix_positions[local]], width))
        local = np.flatnonzero(self.kinds[partition.frame_positions] == SPARSE)
        if len(local):
            frame = to_host(partition.frame).iloc[:, local]
            all_sparse = all(isinstance(dtype, pd.SparseDtype) for dtype in frame.dtypes)
            matrix = frame.sparse.to_coo() if all_sparse else frame.to_numpy(float, na_value=np.nan)
            blocks.append(_placed(matrix, self.places[partition.frame_positions[local]], width))
        empty = scipy.sparse.csr_array((partition.n_rows, width), dtype=np.float32)
        return sum(blocks[1:], blocks[0]) if blocks else empty

    def labels(self, partition: Partition) -> tuple[NDArray[np.intp], pd.Index]:
        """Each row's position among the distinct labels, or -1 if it has none, and those labels."""
        assert self.label is not None
        column = partition.column(self.label[0])
        if column is None:
            return np.full(partition.n_rows, -1), pd.Index([], dtype=object)
        return vocabulary.factorize(column, self.label[1])

    def weights(self, partition: Partition) -> NDArray[np.float64] | None:
        if self.weight is None:
            return None
        return np.asarray(to_host(read_weights(partition, *self.weight)) / self.weight_unit)


def _placed(matrix: Any, places: Positions, width: int) -> Any:
    rows = scipy.sparse.csr_array(matrix)
    largest = float(np.finfo(np.float32).max)
    with np.errstate(over="ignore"):
        values = rows.data.astype(np.float32)
    np.nan_to_num(values, copy=False, posinf=largest, neginf=-largest)
    features = places.astype(np.int32)[rows.indices]
    placed = scipy.sparse.csr_array((values, features, rows.indptr.copy()), (rows.shape[0], width))
    placed.eliminate_zeros()
    return placed
