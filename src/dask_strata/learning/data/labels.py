"""What the first pass finds out about labels, a numeric target and groups, and what follows.

A numeric target is counted as one label, and sketched.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dask_strata.columns.ragged import Flags, Floats
from dask_strata.errors import InvalidValueError, listing
from dask_strata.learning.data import routing, vocabulary
from dask_strata.learning.data.coverage import ClassSources
from dask_strata.learning.data.features import FeatureLayout
from dask_strata.learning.data.routing import Holdout
from dask_strata.learning.data.target import extremes, read_target, summarise_target
from dask_strata.learning.data.vocabulary import ValueCounts
from dask_strata.learning.train import recipe
from dask_strata.partition import Partition, name_index
from dask_strata.sketches import merging
from dask_strata.sketches.table import TableSummary

ClassWeight = Mapping[Hashable, float] | Literal["balanced"] | None

_NOWHERE = np.iinfo(np.int32).max


def has_label(partition: Partition, layout: FeatureLayout) -> Flags:
    assert layout.label is not None
    if layout.is_regression:
        return ~np.isnan(read_target(partition, *layout.label))
    return layout.labels(partition)[0] >= 0


def weighted_labels(given: Mapping[Hashable, float], classes: pd.Index) -> pd.Index:
    """The keys of a `class_weight`. As in any dict, 0 and 1 are the same as False and True."""
    kind = {"boolean": bool, "integer": int, "floating": float}.get(classes.inferred_type)
    return name_index(kind(key) if kind and key in {0, 1} else key for key in given)


@dataclass(frozen=True, eq=False)
class LabelSurvey:
    counts: ValueCounts
    #: For each label, its weight, and the first partition that has a row of it with any weight.
    #: With groups, it is the first group.
    weights: Floats
    homes: NDArray[np.int32]
    sources: ClassSources
    #: The rows with a label and any weight, by group number.
    groups: ValueCounts | None
    #: A numeric target's sketch, and its lowest and highest values.
    target: TableSummary | None
    extremes: Floats

    @classmethod
    def of(
        cls, partition: Partition, layout: FeatureLayout, weights: Floats | None, turn: int
    ) -> tuple[Self, int, NDArray[np.generic]]:
        """The survey, the number of rows with a label and any weight, and the labels in order.

        `turn` is the partition's place in the order of reading.
        """
        assert layout.label is not None
        target, groups, numbers = None, None, np.empty(0)
        order: NDArray[np.generic]
        if layout.is_regression:
            order = numbers = read_target(partition, *layout.label)
            codes, values = np.where(np.isnan(numbers), -1, 0), pd.Index([0])
            target = summarise_target(numbers, weights)
        else:
            codes, values = layout.labels(partition)
            order = codes.astype(np.int32)
        usable = codes >= 0 if weights is None else (codes >= 0) & (weights > 0)
        homes = np.full(len(values), _NOWHERE, np.int32)
        if layout.group is None:
            homes[codes[usable]] = partition.number
        else:
            own = routing.group_numbers(partition, *layout.group)[usable]
            np.minimum.at(homes, codes[usable], own)
            groups = ValueCounts.of(*vocabulary.factorize(pd.Series(own), layout.group[1]))
        sums = np.bincount(codes[usable], None if weights is None else weights[usable], len(values))
        ends = extremes(numbers[usable] if layout.is_regression else numbers)
        rows = np.bincount(codes[usable], minlength=len(values))
        counts, sources = (
            ValueCounts.of(codes, values),
            ClassSources.of(rows, partition.number, turn),
        )
        found = cls(counts, sums.astype(float), homes, sources, groups, target, ends)
        return found, int(usable.sum()), order

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        counts, places = ValueCounts.merge([part.counts for part in parts])
        homes = np.full(len(counts.rows), _NOWHERE, np.int32)
        np.minimum.at(homes, places, np.concatenate([part.homes for part in parts]))
        weights = np.concatenate([part.weights for part in parts])
        groups = [part.groups for part in parts if part.groups is not None]
        targets = [part.target for part in parts if part.target is not None]
        return cls(
            counts,
            np.bincount(places, weights, len(homes)).astype(float),
            homes,
            ClassSources.merge([part.sources for part in parts], places, len(homes)),
            ValueCounts.merge(groups)[0] if groups else None,
            merging.combine(targets) if targets else None,
            extremes(np.concatenate([part.extremes for part in parts])),
        )

    def sorted(self) -> Self:
        """In the order of the classes."""
        order = vocabulary.sort_order(self.counts.values)
        counts = ValueCounts(self.counts.values.take(order), self.counts.rows[order])
        weights, homes, sources = self.weights[order], self.homes[order], self.sources.take(order)
        return replace(self, counts=counts, weights=weights, homes=homes, sources=sources)

    def share_outside(self, classes: pd.Index) -> float:
        """The share of the rows that are of none of these classes."""
        found, rows = self._places(classes), self.sources.rows
        return float(np.delete(rows, found[found >= 0]).sum() / rows.sum())

    def absent(self, classes: pd.Index, factors: Floats | None) -> Flags:
        """For each class, whether no row of it has any weight."""
        weights = np.append(self.weights, 0)[self._places(classes)]
        return np.asarray((weights == 0) | (False if factors is None else factors == 0))

    def holdout(self, classes: pd.Index, rate: float | None, n_rows: int, seed: int) -> Holdout:
        """Hold out `rate` of the rows, or if it is None, a share that small classes are spared."""
        found = self._places(classes)
        counts = np.where(found < 0, 0, self.counts.rows[found])
        fewest = recipe.MIN_ROWS_TO_HOLD_OUT if rate is None else 2
        rate = recipe.validation_rate(n_rows) if rate is None else rate
        holdout = Holdout(rate, counts >= fewest, self.homes[found])
        if self.groups is None or not rate:
            return holdout
        return replace(holdout, groups=routing.choose_groups(self.groups, self.homes, rate, seed))

    def class_weights(self, classes: pd.Index, given: ClassWeight) -> Floats | None:
        """What scikit-learn's `compute_class_weight` gives, scaled so that the largest is 1."""
        if given is None:
            return None
        if isinstance(given, str):
            if not np.isfinite(self.weights).all():
                raise InvalidValueError("The weights are too large to add up. Scale them down.")
            totals = np.append(self.weights, 0)[self._places(classes)]
            lightest = self.weights[self.weights > 0].min()
            return np.asarray(lightest / np.maximum(totals, lightest))
        named = weighted_labels(given, classes)
        found = vocabulary.look_up(named, classes)
        # A part of the data may lack a class, so a label alone that matches nothing is no mistake.
        if (found < 0).any() and (found >= 0).sum() < len(named):
            raise InvalidValueError(
                f"class_weight names {listing(named.delete(found[found >= 0]))}, which no row has, "
                f"and not {listing(classes[found < 0])}. Give each label as the data has it."
            )
        factors = np.array([*given.values(), 1.0], float)[found]
        if not factors.any():
            raise InvalidValueError("class_weight gives every class a weight of 0.")
        return np.asarray(factors / factors.max())

    def guess(self, classes: pd.Index, factors: Floats | None) -> dict[str, float]:
        """The accuracy and loss of a model that knows only how common each class is."""
        if self.target is not None:
            return {"loss": 1.0}
        return self._guess_among(classes, factors, np.ones(len(classes)))

    def sampled_guess(
        self, classes: pd.Index, factors: Floats | None, sample_rate: float, batch_size: int
    ) -> dict[str, float]:
        """About what `guess` scores among the classes of a sampled step, which is easier."""
        rows = np.append(self.counts.rows, 0)[self._places(classes)]
        absent = (1 - sample_rate) * (1 - rows / self.counts.rows.sum()) ** batch_size
        return self._guess_among(classes, factors, np.maximum(1 - absent, sample_rate))

    def _guess_among(
        self, classes: pd.Index, factors: Floats | None, scored: Floats
    ) -> dict[str, float]:
        """A step raises each class's probability by the inverse of its chance of being `scored`."""
        weights = np.append(self.weights.clip(max=np.finfo(float).max), 0)[self._places(classes)]
        weights = weights / (weights.max() or 1) * (1 if factors is None else factors)
        shares, scored = weights[weights > 0] / weights.sum(), scored[weights > 0]
        # The label is always scored, and the other classes add up to their own share.
        chances = shares / (shares + scored * (1 - shares))
        return {"accuracy": float(chances.max(initial=0)), "loss": float(-shares @ np.log(chances))}

    def _places(self, classes: pd.Index) -> NDArray[np.intp]:
        """Where each class is counted, or -1 if the partitions that were surveyed lack it."""
        if self.target is not None:
            return np.zeros(len(classes), np.intp)
        if classes.equals(self.counts.values):
            return np.arange(len(classes))
        return vocabulary.look_up(self.counts.values, classes).astype(np.intp)
