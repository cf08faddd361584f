"""Models and checkpoints as NumPy arrays, with class weights held by class range.

Nothing here depends on how many shards wrote a snapshot, so it loads on any number. Imports no
PyTorch.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

Arrays = Mapping[str, NDArray[Any]]

TRAINING = "training"
"""A checkpoint is its best model so far, plus a meta key and arrays whose names start so."""

NEIGHBOURS = "neighbours"
"""A model's meta key for the vote's settings, and the start of its arrays' names."""


def member_name(member: int, name: str) -> str:
    """Return what an ensemble calls one member's array."""
    return f"member{member}.{name}" if member else name


@dataclass(frozen=True)
class ClassRange:
    """Arrays whose first axis runs over the classes from ``start`` up to ``stop``.

    They are only ever read, a slice at a time, so they may be memory maps.
    """

    start: int
    stop: int
    arrays: Arrays


@dataclass(frozen=True)
class Snapshot:
    """A model or a checkpoint, or one worker rank's piece of it.

    Attributes
    ----------
    meta
        Plain JSON values, the same in every piece.
    body
        What all worker ranks share. Only the piece of rank 0 carries it.
    ranges
        Class ranges in order, none of them empty.
    """

    meta: Mapping[str, Any]
    body: Arrays
    ranges: Sequence[ClassRange]

    @property
    def nbytes(self) -> int:
        """The size of all arrays."""
        groups = [self.body, *(part.arrays for part in self.ranges)]
        return sum(array.nbytes for group in groups for array in group.values())

    @staticmethod
    def join(pieces: Sequence[Snapshot]) -> Snapshot:
        """Put together the pieces that the worker ranks made at one step, copying no array."""
        body = {name: array for piece in pieces for name, array in piece.body.items()}
        ranges = [part for piece in pieces for part in piece.ranges]
        return Snapshot(pieces[0].meta, body, sorted(ranges, key=lambda part: part.start))

    def cut(self, start: int, stop: int) -> Snapshot:
        """Return the body with only the classes from ``start`` up to ``stop``, as views."""
        ranges = []
        for part in self.ranges:
            low, high = max(start, part.start), min(stop, part.stop)
            if low < high:
                rows = slice(low - part.start, high - part.start)
                ranges.append(ClassRange(low, high, {k: a[rows] for k, a in part.arrays.items()}))
        return Snapshot(self.meta, self.body, ranges)

    def model(self) -> Snapshot:
        """Return the best model of a checkpoint, without what only training needs."""
        ranges = [ClassRange(part.start, part.stop, _model(part.arrays)) for part in self.ranges]
        return Snapshot(_model(self.meta), _model(self.body), ranges)


def _model(named: Mapping[str, Any]) -> dict[str, Any]:
    return {name: named[name] for name in named if not name.startswith(TRAINING)}
