"""The first pass of a fit: all that must be known before any row is encoded, from a single read.

Surveys merge as a tree. None grows with the rows, but for one count a class and one a partition.
"""

import hashlib
import sys
import time
import zlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dask_strata.columns import types
from dask_strata.errors import InvalidValueError
from dask_strata.learning.data import text
from dask_strata.learning.data.encoding import Encoder
from dask_strata.learning.data.features import (
    CATEGORICAL,
    NUMERIC,
    SPARSE,
    TEXT,
    VECTOR,
    FeatureLayout,
    Features,
)
from dask_strata.learning.data.labels import LabelSurvey
from dask_strata.learning.data.target import TargetBins
from dask_strata.learning.data.vectors import Moments, VectorScale, check_not_printed
from dask_strata.learning.data.vocabulary import MOST_COUNTED, ValueCounts
from dask_strata.partition import Partition, is_sparse
from dask_strata.sketches import merging
from dask_strata.sketches.leaf import summarise
from dask_strata.sketches.table import TableSummary
from dask_strata.sketches.transforms.scale import RankScale

_EPS = 1e-3
_KNOTS = 1025
#: Sparse features whose sizes differ by less than this are taken to have one unit.
_ALIKE = 4
_LARGEST = np.finfo(np.float32).max
#: About what a Python string takes besides its pointer.
_OBJECT_BYTES = 56
_BYTES_A_SECOND = 30e6


@dataclass(frozen=True, eq=False)
class DataSurvey:
    summary: TableSummary
    categories: list[ValueCounts]
    #: For each sparse feature, the number of its non-zeros and the sum of their logarithms.
    sparse: NDArray[np.float64]
    labels: LabelSurvey
    #: The rows with a label and any weight, by partition, and the largest weight.
    rows: dict[int, int]
    top_weight: float
    #: By partition, a checksum of the order of its labels.
    checksums: dict[int, int]
    #: Whether every partition was small enough to keep.
    kept: bool
    #: The most seconds by which a task took longer than its size explains, such as to load kernels.
    warm_up: float
    #: For each text feature, the rows that have each term. And how many terms all rows have.
    terms: list[ValueCounts]
    n_terms: int
    vectors: list[Moments]

    def __sizeof__(self) -> int:
        values = sum(
            len(counts.rows) for counts in (self.labels.counts, *self.categories, *self.terms)
        )
        arrays = self.sparse.nbytes + sum(3 * own.mean.nbytes for own in self.vectors)
        return sys.getsizeof(self.summary) + arrays + _OBJECT_BYTES * values


@dataclass(frozen=True, eq=False)
class Kept:
    """A partition that waits for the second pass."""

    partition: Partition
    nbytes: int

    def __sizeof__(self) -> int:
        return self.nbytes


@dataclass(frozen=True, eq=False)
class Census:
    """What the scatter must know of the rows."""

    read: int
    unlabelled: int
    rows: dict[int, int]
    #: In the order of the classes.
    labels: LabelSurvey
    top_weight: float
    encoded_bytes: int
    kept: bool
    #: The same for the same rows, however they were partitioned.
    digest: str
    checksums: dict[int, int]
    #: The categorical features that look like free text.
    free_text: list[Hashable]


def survey(
    partition: Partition, features: Features, layout: FeatureLayout, keep_bytes: int, turn: int
) -> tuple[DataSurvey, Kept | None]:
    """The partition's survey, and the partition itself if it takes at most `keep_bytes`."""
    began = time.monotonic()
    numeric, categorical = features.of_kind(NUMERIC), features.of_kind(CATEGORICAL)
    undeclared = np.full(len(numeric), types.NULL, object)
    summary = summarise(layout.numeric(partition), numeric, undeclared, _EPS).on_host()
    categories = [ValueCounts.none()] * len(categorical)
    for place, (codes, values) in layout.categorical(partition, categorical):
        categories[place] = ValueCounts.of(codes, values).commonest(MOST_COUNTED)

    weights = layout.weights(partition)
    labels, usable, order = LabelSurvey.of(partition, layout, weights, turn)

    names = features.of_kind(VECTOR)
    columns = zip(layout.vectors(len(names)), names, features.lengths, strict=True)
    moments = [Moments.of(partition, *column) for column in columns]
    # pandas does not count what its objects hold.
    elements = 0 if partition.is_arrow else partition.n_rows * sum(features.lengths)
    size = _nbytes(partition) + 8 * elements
    # Hashing text is slow for its size, and is no warm-up.
    hashing = time.monotonic()
    texts = layout.texts(partition, features.of_kind(TEXT))
    terms = [text.count_terms(counts).commonest(MOST_COUNTED) for counts in texts]
    began += time.monotonic() - hashing
    found = DataSurvey(
        summary, categories, _sparse_sums(partition, features, layout),
        labels, {partition.number: usable},
        1.0 if weights is None else float(weights.max(initial=0)),
        {partition.number: zlib.crc32(order.data)}, size <= keep_bytes,
        max(time.monotonic() - began - size / _BYTES_A_SECOND, 0.0),
        terms, sum(counts.nnz for counts in texts), moments,
    )  # fmt: skip
    return found, Kept(partition, size) if found.kept else None


def _sparse_sums(
    partition: Partition, features: Features, layout: FeatureLayout
) -> NDArray[np.float64]:
    width = int(np.count_nonzero(features.kinds == SPARSE))
    if not width:
        return np.zeros((2, 0))
    matrix = layout.sparse(partition, width)
    terms = (None, np.log(np.abs(matrix.data)))
    return np.stack([np.bincount(matrix.indices, each, width) for each in terms], dtype=float)


def _nbytes(partition: Partition) -> int:
    """Dask's own estimate samples at random, but a partition that is read again must not differ."""
    frame, matrix = partition.table, partition.matrix
    objects = sum(dtype == np.dtype(object) for dtype in frame.dtypes) * partition.n_rows
    arrays: Any = [matrix.data, matrix.indices] if is_sparse(matrix) else [matrix]
    matrix_bytes = sum(array.nbytes for array in arrays if array is not None)
    sizes = [array.nbytes for array in frame.arrays] if partition.is_arrow else frame.memory_usage()
    return int(sum(sizes) + _OBJECT_BYTES * objects + matrix_bytes)


def combine(parts: Sequence[DataSurvey]) -> DataSurvey:
    if len(parts) == 1:
        return parts[0]
    return DataSurvey(
        merging.combine([part.summary for part in parts]),
        _commonest([part.categories for part in parts]),
        np.sum([part.sparse for part in parts], axis=0),
        LabelSurvey.merge([part.labels for part in parts]),
        {number: count for part in parts for number, count in part.rows.items()},
        max(part.top_weight for part in parts),
        {number: each for part in parts for number, each in part.checksums.items()},
        all(part.kept for part in parts),
        max(part.warm_up for part in parts),
        _commonest([part.terms for part in parts]),
        sum(part.n_terms for part in parts),
        [sum(own[1:], own[0]) for own in zip(*(part.vectors for part in parts), strict=True)],
    )


def _commonest(parts: Sequence[list[ValueCounts]]) -> list[ValueCounts]:
    columns = zip(*parts, strict=True)
    return [ValueCounts.merge(column)[0].commonest(MOST_COUNTED) for column in columns]


def all_labels(parts: Sequence[DataSurvey], others: Sequence[LabelSurvey]) -> LabelSurvey:
    """The labels of the partitions that were surveyed, and of `others`."""
    return LabelSurvey.merge([*(part.labels for part in parts), *others]).sorted()


def finish(
    parts: Sequence[DataSurvey], features: Features, classes: pd.Index | None = None
) -> tuple[Encoder, Census]:
    """`classes` are given where they are known of more partitions than were surveyed."""
    whole = combine(parts)
    read, usable = whole.summary.n_rows, sum(whole.rows.values())
    if not usable:
        raise InvalidValueError(
            f"There is nothing to learn from: of the {read:,} rows read, none has a label and a "
            "weight above zero."
        )
    for name, counts in zip(features.of_kind(CATEGORICAL), whole.categories, strict=True):
        check_not_printed(name, counts)
    non_zeros, logs = whole.sparse
    labels = whole.labels.sorted()
    target = (
        None if labels.target is None else TargetBins.of(labels.target, labels.extremes, usable)
    )
    if classes is None:
        classes = labels.counts.values if target is None else pd.Index(np.arange(len(target.means)))
    encoder = Encoder(
        features,
        RankScale.evenly(whole.summary, _KNOTS),
        tuple(counts.categories() for counts in whole.categories),
        _sparse_units(non_zeros, logs),
        classes,
        tuple(text.Terms.of(counts, read) for counts in whole.terms),
        target=target,
        vector_scales=tuple(map(VectorScale.of, whole.vectors)),
    )
    free_text = features.of_kind(CATEGORICAL)[[*map(text.is_free_text, whole.categories)]]
    row_bytes = 2 * len(whole.summary.names) + 4 * len(whole.categories) + 8 + 8 * bool(len(logs))
    row_bytes += 2 * sum(own.n_codes for own in encoder.vector_scales)
    n_entries = int(non_zeros.sum()) + whole.n_terms
    census = Census(
        read, read - int(labels.counts.rows.sum()), whole.rows, labels,
        whole.top_weight, row_bytes * usable + 8 * n_entries, whole.kept,
        _digest(whole, labels), whole.checksums, free_text.tolist(),
    )  # fmt: skip
    return encoder, census


def _sparse_units(non_zeros: NDArray[np.float64], logs: NDArray[np.float64]) -> NDArray[np.float32]:
    """The geometric mean of all non-zeros, unless a feature's own is far from it.

    That mean is near the median of counts, and merges exactly.
    """
    own, common = logs / np.maximum(non_zeros, 1), logs.sum() / max(non_zeros.sum(), 1)
    units = np.exp(np.clip(common, own - np.log(_ALIKE), own + np.log(_ALIKE)))
    return np.asarray(units.clip(np.finfo(np.float32).smallest_subnormal, _LARGEST), np.float32)


def _digest(whole: DataSurvey, labels: LabelSurvey) -> str:
    """A digest of what is counted exactly: the classes, and each column's gaps and extremes."""
    summary, classes = whole.summary, labels.counts.values
    entries = [*summary.entries, *(() if labels.target is None else labels.target.entries)]
    ends = [keys[[0, -1]] for keys, *_ in entries if len(keys)]
    counts = [labels.counts.rows, summary.count, summary.missing, whole.sparse[0], *ends]
    some_labels = repr(classes[:: len(classes) // 1000 + 1].tolist()).encode()
    return hashlib.sha256(b"".join([some_labels, *(each.tobytes() for each in counts)])).hexdigest()
