"""Encoded rows: the only form in which the network sees data. Imports no PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, vstack

TOP_RANK = 65534
"""The code of a numeric column's last knot. Its first knot has code 0."""

MISSING_RANK = 65535
"""The code of a missing numeric value."""

VECTOR_UNIT = 1024
"""The code of a vector's element that lies one standard deviation above its mean."""

TOP_VECTOR_CODE = 16 * VECTOR_UNIT
"""Elements that lie further out, on either side, count as lying here."""

FEW_COLUMNS = 5
"""So few numeric columns may be coordinates, with fine borders between the classes."""

UNKNOWN_CLASS = -1
"""The label of a validation or test row whose class was not in the training rows."""


@dataclass(frozen=True)
class Shape:
    """What the network must know about encoded rows before it sees any.

    Attributes
    ----------
    n_classes
        Training labels lie in ``range(n_classes)``.
    knots
        For each numeric column, how many distinct quantiles its codes are spread over.
    n_codes
        For each categorical column, how many codes it has, the pooled and missing ones included.
    n_sparse
        The number of sparse features.
    bin_means, bin_shares
        If the classes are the bins of a numeric target, each one's mean and share of the weight.
    knot_values
        With at most ``FEW_COLUMNS`` numeric columns, their values at even steps of the code.
    vectors
        For each vector, how many codes it has.
    """

    n_classes: int
    knots: tuple[int, ...] = ()
    n_codes: tuple[int, ...] = ()
    n_sparse: int = 0
    bin_means: tuple[float, ...] = ()
    bin_shares: tuple[float, ...] = ()
    knot_values: NDArray[np.float64] | None = field(default=None, compare=False)
    vectors: tuple[int, ...] = ()


@dataclass(frozen=True)
class Rows:
    """A block of encoded rows, on the host.

    Attributes
    ----------
    ranks
        Rows x numeric columns. A column's knots (its distinct quantiles) are spaced evenly from 0
        to ``TOP_RANK``, and values between knots are interpolated. Spacing the distinct ones keeps
        the tail of a column that is mostly one value from being squeezed into a few codes.
    categories
        Rows x categorical columns, each in ``range(Shape.n_codes[column])``.
    entries
        The sparse features, or None exactly when ``Shape.n_sparse`` is 0. Values are finite
        float32 and of order one.
    labels
        Class numbers, or None for rows that are only to be predicted.
    weights
        Finite and not negative, at any scale. None means 1 for every row.
    vectors
        Rows x the codes of all vectors, or None exactly when ``Shape.vectors`` is empty.
    """

    ranks: NDArray[np.uint16]
    categories: NDArray[np.int32]
    entries: csr_array | None = None
    labels: NDArray[np.int32] | None = None
    weights: NDArray[np.float32] | None = None
    vectors: NDArray[np.int16] | None = None

    def __len__(self) -> int:
        return len(self.ranks)

    @property
    def nbytes(self) -> int:
        """The memory that the arrays take."""
        arrays: list[Any] = [self.ranks, self.categories, self.labels, self.weights, self.vectors]
        if self.entries is not None:
            arrays += [self.entries.indptr, self.entries.indices, self.entries.data]
        return sum(array.nbytes for array in arrays if array is not None)

    def take(self, rows: NDArray[np.integer[Any]]) -> Rows:
        """Return the rows at the given positions, in that order."""
        return Rows(
            self.ranks.take(rows, axis=0),
            self.categories.take(rows, axis=0),
            None if self.entries is None else self.entries[rows],
            None if self.labels is None else self.labels[rows],
            None if self.weights is None else self.weights[rows],
            None if self.vectors is None else self.vectors.take(rows, axis=0),
        )

    @staticmethod
    def none(shape: Shape) -> Rows:
        """Return a block of no rows."""
        return Rows(
            np.zeros((0, len(shape.knots)), np.uint16),
            np.zeros((0, len(shape.n_codes)), np.int32),
            csr_array((0, shape.n_sparse), dtype=np.float32) if shape.n_sparse else None,
            vectors=np.zeros((0, sum(shape.vectors)), np.int16) if shape.vectors else None,
        )

    @staticmethod
    def concat(parts: Sequence[Rows]) -> Rows:
        """Stack one or more blocks that have the same fields."""
        entries = [part.entries for part in parts if part.entries is not None]
        labels = [part.labels for part in parts if part.labels is not None]
        weights = [part.weights for part in parts if part.weights is not None]
        vectors = [part.vectors for part in parts if part.vectors is not None]
        return Rows(
            np.concatenate([part.ranks for part in parts]),
            np.concatenate([part.categories for part in parts]),
            vstack(entries, format="csr") if entries else None,
            np.concatenate(labels) if labels else None,
            np.concatenate(weights) if weights else None,
            np.concatenate(vectors) if vectors else None,
        )


class Buckets(Protocol):
    """One worker rank's rows, as random samples that are each small enough to hold.

    Every epoch reads each bucket once, in a new order, and shuffles its rows. There may be no
    buckets, and a bucket may be empty.
    """

    @property
    def sizes(self) -> Sequence[int]:
        """The number of rows in each bucket."""

    def read(self, bucket: int) -> Rows:
        """Return a bucket's rows, in the same order every time. The caller leaves them as is."""
