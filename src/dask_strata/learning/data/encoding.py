"""Partitions as the compact rows that the network reads. One encoder serves fit and prediction."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import csr_array, hstack

from dask_strata.columns import types
from dask_strata.device import array_module, to_host
from dask_strata.learning.data import vectors, vocabulary
from dask_strata.learning.data.features import CATEGORICAL, TEXT, VECTOR, FeatureLayout, Features
from dask_strata.learning.data.rows import FEW_COLUMNS, MISSING_RANK, TOP_RANK, Rows, Shape
from dask_strata.learning.data.target import TargetBins, read_target
from dask_strata.learning.data.text import Terms
from dask_strata.learning.data.vectors import VectorScale
from dask_strata.partition import Partition
from dask_strata.sketches.transforms.scale import RankScale

#: A categorical column's codes: missing, rare or unseen, and then one for each category.
MISSING, POOLED, FIRST_CATEGORY = range(3)


@dataclass(frozen=True, eq=False)
class Encoder:
    features: Features
    scale: RankScale
    categories: tuple[pd.Index, ...]
    #: For each sparse feature, the typical size of its non-zero values.
    sparse_units: NDArray[np.float32]
    classes: pd.Index
    #: For each text feature. Their terms follow the sparse features.
    terms: tuple[Terms, ...] = ()
    #: A regressor's bins, whose numbers are its classes.
    target: TargetBins | None = None
    vector_scales: tuple[VectorScale, ...] = ()

    @property
    def shape(self) -> Shape:
        return Shape(
            len(self.classes),
            tuple(self.scale.n_knots.tolist()),
            tuple(FIRST_CATEGORY + len(own) for own in self.categories),
            len(self.sparse_units) + sum(own.width for own in self.terms),
            bin_means=tuple(self.target.means.tolist()) if self.target else (),
            bin_shares=tuple(self.target.shares.tolist()) if self.target else (),
            knot_values=self._knot_values(),
            vectors=tuple(own.n_codes for own in self.vector_scales),
        )

    def _knot_values(self) -> NDArray[np.float64] | None:
        """Each column's middle knot is 0. All are scaled alike, so that no distance overflows."""
        if not 0 < len(self.scale.names) <= FEW_COLUMNS:
            return None
        steps = np.linspace(0, 1, max(2, *self.scale.n_knots))
        values = np.zeros((len(self.scale.names), len(steps)))
        for i in np.flatnonzero(self.scale.n_knots):
            keys, levels, _ = self.scale.segments[i]
            raw = types.raw_of(keys, self.scale.types[i]) / 4
            values[i] = np.interp(steps, levels, raw - raw[len(raw) // 2])
        return np.asarray(values / (np.abs(values).max() or 1))

    def encode(self, partition: Partition, layout: FeatureLayout) -> Rows:
        """The partition's rows. If the layout has a label, only those rows that have one."""
        inputs = self._ranks(partition, layout), self._categories(partition, layout)
        entries, codes = self._entries(partition, layout), self._vectors(partition, layout)
        if layout.label is None:
            return Rows(*inputs, entries, vectors=codes)
        labels, labelled = self._labels(partition, layout)
        weights = layout.weights(partition)
        narrow = None if weights is None else weights.astype(np.float32)
        rows = Rows(*inputs, entries, labels, narrow, codes)
        return rows if labelled.all() else rows.take(np.flatnonzero(labelled))

    def _labels(
        self, partition: Partition, layout: FeatureLayout
    ) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
        """Each row's class, and whether it has one."""
        assert layout.label is not None
        if self.target is not None:
            numbers = read_target(partition, *layout.label)
            return self.target.numbers(numbers), ~np.isnan(numbers)
        codes, values = layout.labels(partition)
        vocabulary.check_comparable(self.classes, values, layout.label[1])
        return np.append(self.class_numbers(values), np.int32(0))[codes], codes >= 0

    def _ranks(self, partition: Partition, layout: FeatureLayout) -> NDArray[np.uint16]:
        shape = (len(self.scale.names), partition.n_rows)
        ranks = np.full(shape, MISSING_RANK, np.uint16)
        if ranks.size:
            for block, shares in self.scale.levels(layout.numeric(partition)):
                xp = array_module(shares)
                codes = xp.where(xp.isnan(shares), MISSING_RANK, xp.rint(shares * TOP_RANK))
                ranks[block.positions] = to_host(codes.astype(np.uint16))
        return np.ascontiguousarray(ranks.T)

    def _categories(self, partition: Partition, layout: FeatureLayout) -> NDArray[np.int32]:
        encoded = np.full((partition.n_rows, len(self.categories)), MISSING, np.int32)
        names = self.features.of_kind(CATEGORICAL)
        for place, (codes, values) in layout.categorical(partition, names):
            vocabulary.check_comparable(self.categories[place], values, names[place])
            found = vocabulary.look_up(self.categories[place], values)
            known = np.where(found < 0, POOLED, FIRST_CATEGORY + found)
            # A missing value's code of -1 picks the last item.
            encoded[:, place] = np.append(known, MISSING)[codes]
        return encoded

    def _vectors(self, partition: Partition, layout: FeatureLayout) -> NDArray[np.int16] | None:
        if not (scales := self.vector_scales):
            return None
        names = self.features.of_kind(VECTOR)
        return vectors.encode(partition, layout.vectors(len(names)), names, scales)

    def _entries(self, partition: Partition, layout: FeatureLayout) -> csr_array | None:
        blocks = [self._sparse(partition, layout)] if len(self.sparse_units) else []
        if self.terms:
            counts = layout.texts(partition, self.features.of_kind(TEXT))
            blocks += map(Terms.weigh, self.terms, counts)
        return hstack(blocks, format="csr") if blocks[1:] else next(iter(blocks), None)

    def _sparse(self, partition: Partition, layout: FeatureLayout) -> csr_array:
        matrix = layout.sparse(partition, len(self.sparse_units))
        ratios = np.divide(matrix.data, self.sparse_units[matrix.indices], dtype=np.float64)
        values = np.arcsinh(ratios, out=ratios).astype(np.float32)
        return csr_array((values, matrix.indices, matrix.indptr), matrix.shape)

    def class_numbers(self, labels: pd.Index) -> NDArray[np.int32]:
        """Unseen labels get negative numbers from a hash, so that all partitions agree on them."""
        numbers = vocabulary.look_up(self.classes, labels)
        unseen = np.array([repr(label) for label in labels[numbers < 0]], object)
        numbers[numbers < 0] = -1 - (pd.util.hash_array(unseen) >> 34).astype(np.int32)
        return numbers

    def pack(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The manifest's values and the parts for `storage.save`."""
        scale, knots = self.scale.pack()
        target, bins = self.target.pack() if self.target else ({}, {})
        contents = {
            **knots,
            **bins,
            **{f"levels.{i}": vocabulary.to_table(own) for i, own in enumerate(self.categories)},
            **{f"terms.{i}": own.to_table() for i, own in enumerate(self.terms)},
            **{
                f"vector.{i}": np.stack([own.centres, own.gains])
                for i, own in enumerate(self.vector_scales)
            },
            "sparse_units": self.sparse_units,
            "labels": vocabulary.to_table(self.classes),
        }
        return {"features": self.features.pack(), "scale": scale, **target}, contents

    @classmethod
    def unpack(cls, meta: Mapping[str, Any], parts: Any) -> Self:
        features = Features.unpack(meta["features"])
        n_categorical = len(features.of_kind(CATEGORICAL))
        n_texts = len(features.of_kind(TEXT))
        return cls(
            features,
            RankScale.unpack(meta["scale"], parts),
            tuple(vocabulary.from_table(parts[f"levels.{i}"]) for i in range(n_categorical)),
            parts["sparse_units"],
            vocabulary.from_table(parts["labels"]),
            tuple(Terms.from_table(parts[f"terms.{i}"]) for i in range(n_texts)),
            target=TargetBins.unpack(meta, parts),
            vector_scales=tuple(
                VectorScale(*parts[f"vector.{i}"]) for i in range(len(features.lengths))
            ),
        )
