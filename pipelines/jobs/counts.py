"""What a run keeps of some files, so that it need not read them again."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Self

import pandas as pd

from dask_strata.drift.profile import DataProfile, Inventory
from dask_strata.errors import MissingFileError
from dask_strata.index.row_features import RowFeatureIndex
from dask_strata.pipelines.sketching import Sketch, narrowed, summary_in


@dataclass(frozen=True, eq=False)
class Counts:
    sketch: Sketch
    index: RowFeatureIndex
    inventory: Inventory
    #: The sketch by group, if the job has `by`.
    groups: Sketch | None
    #: The sketch of the features and the label, if that is the target of a regression.
    with_target: Sketch | None

    @property
    def profile(self) -> DataProfile:
        return DataProfile(summary_in(self.with_target or self.sketch), self.inventory)

    @property
    def filled(self) -> pd.Index:
        """The sketched columns that hold any value. An empty one may yet turn out to be text."""
        return self.sketch.columns[self.sketch.missing.to_numpy() < self.index.n_rows]

    @property
    def unordered(self) -> pd.Index:
        return self.index.features.difference(self.sketch.columns, sort=False)

    def merge(self, other: "Counts") -> "Counts":
        index = RowFeatureIndex().concat(self.index).concat(other.index)
        both = self.sketch.merge(other.sketch)
        text = self.unordered.append(other.unordered).difference(self.filled.append(other.filled))
        if (blank := both.columns.isin(text)).any():
            both = narrowed(both, both.columns[~blank])
        pairs = (self.groups, other.groups), (self.with_target, other.with_target)
        others = (a and b and a.merge(b) for a, b in pairs)
        return Counts(both, index, Inventory.merged([self.inventory, other.inventory]), *others)

    def without_absent_columns(self) -> "Counts":
        """Less the columns that none of its files has."""
        names = self.inventory.names[self.inventory.held > 0]
        sketch = narrowed(self.sketch, self.sketch.columns.intersection(names, sort=False))
        others = (
            own and narrowed(own, own.columns.intersection(names, sort=False))
            for own in (self.groups, self.with_target)
        )
        return Counts(sketch, self.index, self.inventory.only(names), *others)

    def save(self, folder: Path) -> None:
        for name, part in vars(self).items():
            if part is not None:
                part.save(folder / name)

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls.found_by(lambda name: str(folder / name) if (folder / name).exists() else None)

    @classmethod
    def found_by(cls, place: Callable[[str], str | None]) -> Self:
        """`place` says where each part is stored, if it is."""

        def needed(name: str) -> str:
            if path := place(name):
                return path
            raise MissingFileError(f"The job's output is damaged: a stored {name} is missing.")

        sketch, index = Sketch.load(needed("sketch")), RowFeatureIndex.load(needed("index"))
        others = [Sketch.load(p) if p else None for p in map(place, ["groups", "with_target"])]
        return cls(sketch, index, Inventory.load(needed("inventory")), *others)


def merged(counts: Iterable[Counts]) -> Counts:
    """All as one. Equal numbers of them merge, so that few are held and none is copied often."""
    levels: list[Counts] = []
    for number, latest in enumerate(counts, 1):
        while number % 2 == 0:
            latest, number = levels.pop().merge(latest), number // 2
        levels.append(latest)
    return reduce(Counts.merge, levels)
