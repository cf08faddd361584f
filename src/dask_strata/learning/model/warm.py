"""What a warm start takes over from an earlier model. Imports no PyTorch.

The encoding stays, and gains only new classes, categories and bins. So before its first step, the
new model scores every old class as the earlier one did.
"""

import hashlib
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dask_strata.learning.data import vocabulary
from dask_strata.learning.data.encoding import FIRST_CATEGORY, POOLED, Encoder
from dask_strata.learning.data.features import CATEGORICAL
from dask_strata.learning.data.vocabulary import MOST_CATEGORIES, ValueCounts
from dask_strata.learning.model import stored
from dask_strata.learning.model.snapshot import NEIGHBOURS, Snapshot, member_name

_MOST_SHARED_WEIGHTS = 2**21


def extended(earlier: Encoder, surveyed: Encoder, label: Hashable) -> Encoder:
    """The `earlier` encoder, with what is new in the one that a survey of more rows gave."""
    names = earlier.features.of_kind(CATEGORICAL)
    categories = tuple(
        _united(old, new, name)[:MOST_CATEGORIES]
        for old, new, name in zip(earlier.categories, surveyed.categories, names, strict=True)
    )
    if earlier.target is None or surveyed.target is None:
        classes = _united(earlier.classes, surveyed.classes, label)
        classes = classes.take(vocabulary.sort_order(classes))
        return replace(earlier, categories=categories, classes=classes)
    target = earlier.target.widened(surveyed.target)
    classes = pd.Index(np.arange(len(target.means)))
    return replace(earlier, categories=categories, classes=classes, target=target)


def _united(old: pd.Index, new: pd.Index, name: Hashable) -> pd.Index:
    vocabulary.check_comparable(old, new, name)
    new = new[vocabulary.look_up(old, new) < 0]
    if len(new) and old.dtype.kind in "iuf" and new.dtype.kind in "iuf":
        old, new = _of_one_type(old, new)
    parts = [ValueCounts(own, np.ones(len(own), np.int64)) for own in (old, new)]
    return ValueCounts.merge(parts)[0].values


def _of_one_type(old: pd.Index, new: pd.Index) -> tuple[pd.Index, pd.Index]:
    """Numbers keep their type if they can. Integers turn into floats where some are missing."""
    for dtype in (old.dtype, np.result_type(old.dtype, new.dtype)):
        with np.errstate(all="ignore"):
            first, second = (pd.Index(own.to_numpy().astype(dtype)) for own in (old, new))
        if first.tolist() == old.tolist() and second.tolist() == new.tolist():
            return first, second
    return old, new


def digest(snapshot: Snapshot) -> str:
    """What tells one earlier model from another."""
    found = hashlib.sha256()
    for name in sorted(snapshot.body):
        found.update(np.ascontiguousarray(snapshot.body[name]).data)
    return found.hexdigest()


@dataclass(frozen=True, eq=False)
class WarmStart:
    """The weights to begin with."""

    #: The earlier model, without any kept rows.
    snapshot: Snapshot
    #: For each row of the table of categories, the earlier row that it begins as.
    category_rows: NDArray[np.intp]
    #: For each class, its number in the earlier model, or -1.
    origins: NDArray[np.int32]
    #: For each class, whether the new rows lack it.
    absent: NDArray[np.bool_]

    @classmethod
    def of(
        cls, earlier: Encoder, snapshot: Snapshot, encoder: Encoder, absent: NDArray[np.bool_]
    ) -> Self:
        """`encoder` is what `extended` made of `earlier`, whose weights are `snapshot`."""
        rows, first = [np.zeros(0, np.intp)], 0
        for old, new in zip(earlier.categories, encoder.categories, strict=True):
            # A new category was read as rare until now.
            own = np.arange(FIRST_CATEGORY + len(new))
            rows.append(first + np.where(own < FIRST_CATEGORY + len(old), own, POOLED))
            first += FIRST_CATEGORY + len(old)
        meta, body = (
            {name: own[name] for name in own if not name.startswith(NEIGHBOURS)}
            for own in (snapshot.meta, snapshot.body)
        )
        if earlier.target is None or encoder.target is None:
            origins = vocabulary.look_up(earlier.classes, encoder.classes)
        else:
            origins = earlier.target.numbers(encoder.target.means)
        return cls(Snapshot(meta, body, snapshot.ranges), np.concatenate(rows), origins, absent)

    def for_classes(self, start: int, stop: int) -> Self:
        """With only those of the earlier class weights that these classes need, unless small."""
        if self.is_small:
            return self
        own = self.origins[start:stop]
        own = own[own >= 0]
        low, high = (int(own.min()), int(own.max()) + 1) if len(own) else (0, 0)
        return replace(self, snapshot=stored.overlapping(self.snapshot, low, high))

    def body(self, member: int, names: Iterable[str]) -> dict[str, NDArray[np.float32]]:
        """These arrays of one member, counting round the members."""
        member %= self.snapshot.meta["architecture"]["members"]
        body = {name: self.snapshot.body[member_name(member, name)] for name in names}
        if "categories" in body:
            body["categories"] = body["categories"][self.category_rows]
        return body

    def classes(
        self, member: int, start: int, stop: int
    ) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
        """The old classes in a range, counted from its start, and a member's weights of them."""
        n_members, width = (self.snapshot.meta["architecture"][n] for n in ("members", "embedding"))
        old = np.flatnonzero(self.origins[start:stop] >= 0)
        origins, weights = self.origins[start + old], np.empty((len(old), width), np.float32)
        for part in self.snapshot.ranges:
            if (here := (part.start <= origins) & (origins < part.stop)).any():
                own = part.arrays["classes"].reshape(-1, n_members, width)[:, member % n_members]
                # An ensemble's class weights are its members', divided by their number.
                weights[here] = own[origins[here] - part.start] * n_members
        return old, weights

    @property
    def is_small(self) -> bool:
        """Whether every worker rank gets the whole of the earlier model, as an ensemble's must."""
        own, n_classes = (
            self.snapshot.meta["architecture"],
            self.snapshot.meta["shape"]["n_classes"],
        )
        return bool(n_classes * own["embedding"] * own["members"] <= _MOST_SHARED_WEIGHTS)

    @property
    def architecture(self) -> dict[str, Any]:
        """That of one member."""
        return {**self.snapshot.meta["architecture"], "members": 1}
