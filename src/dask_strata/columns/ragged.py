"""Flat arrays that hold a segment of items for each column, with offsets to tell them apart."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dask_strata import device
from dask_strata.extras import require

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


def offsets_of(lengths: Any) -> Ints:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def indices_of(starts: Ints, lengths: Ints) -> Ints:
    """The indices of the segments that begin at `starts`, one segment after another."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


@dataclass(frozen=True, eq=False)
class Ragged:
    """Column `c` owns the items `offsets[c]:offsets[c + 1]` of every one of `arrays`.

    The offsets are on the host. The arrays may be on a GPU, where only kernels can gather or take
    segments. They are pickled from the host, and go back to a GPU if the reading process has one.
    """

    offsets: Ints
    arrays: tuple[NDArray[Any], ...]

    @classmethod
    def empty(cls, n_segments: int, dtypes: Sequence[Any]) -> Self:
        return cls(
            np.zeros(n_segments + 1, np.int64), tuple(np.empty(0, dtype) for dtype in dtypes)
        )

    @classmethod
    def single(cls, *arrays: NDArray[Any]) -> Self:
        """One segment."""
        return cls(np.array([0, len(arrays[0])]), arrays)

    @classmethod
    def of_rows(cls, matrix: NDArray[Any]) -> Self:
        """A segment for each row."""
        return cls(np.arange(len(matrix) + 1) * matrix.shape[1], (matrix.ravel(),))

    @classmethod
    def of_segments(cls, segments: Sequence[Sequence[Any]], dtypes: Sequence[Any]) -> Self:
        """From one tuple of arrays a column."""
        arrays = (
            np.concatenate([np.empty(0, dtype), *(segment[i] for segment in segments)])
            for i, dtype in enumerate(dtypes)
        )
        return cls(offsets_of([len(segment[0]) for segment in segments]), tuple(arrays))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, column: int | np.integer[Any]) -> tuple[NDArray[Any], ...]:
        start, stop = self.offsets[column : column + 2]
        return tuple(array[start:stop] for array in self.arrays)

    def __iter__(self) -> Iterator[tuple[NDArray[Any], ...]]:
        return (self[column] for column in range(len(self)))

    def __sizeof__(self) -> int:
        return self.offsets.nbytes + sum(array.nbytes for array in self.arrays)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (_arrived, (self.on_host(),)) if self.on_gpu else super().__reduce_ex__(protocol)

    @property
    def on_gpu(self) -> bool:
        return device.on_gpu(self.arrays[0])

    def on_host(self) -> Self:
        return self.moved(device.to_host) if self.on_gpu else self

    def moved(self, put: Callable[[Any], Any]) -> Self:
        """The same segments, on the device to which `put` copies."""
        return type(self)(self.offsets, tuple(map(put, self.arrays)))

    @property
    def size(self) -> int:
        return int(self.offsets[-1])

    @property
    def lengths(self) -> Ints:
        return self.offsets[1:] - self.offsets[:-1]

    def places(self, columns: Ints) -> Ints:
        """The indices of these columns' items."""
        return indices_of(self.offsets[columns], self.offsets[columns + 1] - self.offsets[columns])

    def take(self, columns: Ints) -> Self:
        places = self.places(columns)
        offsets = offsets_of(self.offsets[columns + 1] - self.offsets[columns])
        return type(self)(offsets, tuple(array[places] for array in self.arrays))

    def between(self, first: int, stop: int) -> Self:
        """Some neighbouring segments, which share these arrays."""
        offsets = self.offsets[first : stop + 1]
        arrays = tuple(array[offsets[0] : offsets[-1]] for array in self.arrays)
        return type(self)(offsets - offsets[0], arrays)

    def with_first(self, array: NDArray[Any]) -> Self:
        return type(self)(self.offsets, (array, *self.arrays[1:]))

    def ends(self, array: NDArray[Any], *, last: bool) -> NDArray[Any]:
        """Each column's first or last item of a flat `array`, or 0 where it has none."""
        filled = self.lengths > 0
        result = np.zeros(len(self), array.dtype)
        places = (self.offsets[1:] - 1 if last else self.offsets[:-1])[filled]
        result[filled] = device.to_host(array[places])
        return result


def _arrived(segments: Ragged) -> Ragged:
    """Back on a GPU, so that the same kernels merge them wherever a task runs."""
    return segments if device.cuda_problem() else segments.moved(require("cupy").asarray)
