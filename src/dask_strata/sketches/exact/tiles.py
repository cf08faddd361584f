"""Exact quantiles along the axes of a *tile*: a part of an array that holds whole series."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_strata.columns import types
from dask_strata.columns.blocks import from_array
from dask_strata.columns.ragged import Floats, Ints, Ragged, indices_of, offsets_of
from dask_strata.columns.series import Series
from dask_strata.device import Device, array_module
from dask_strata.errors import InvalidValueError
from dask_strata.sketches.backends import kernels_for
from dask_strata.sketches.exact import methods

#: So many answers are blended at a time, and stay in cache.
_BLENDED = 2**15


@dataclass(frozen=True, eq=False)
class Question:
    q: Floats
    method: str
    #: The axes that are reduced. Pieces and groups run along the first.
    axes: tuple[int, ...]
    #: Each group's places along that axis, or None for one group of all.
    groups: Ragged | None
    #: That of the answers.
    dtype: np.dtype[Any]
    #: So many arrays are asked together, and share the memory.
    n_arrays: int = 1

    @property
    def n_groups(self) -> int:
        return 1 if self.groups is None else len(self.groups)

    def of_cells(self, by_axis: Sequence[Any]) -> tuple[Any, ...]:
        """The items of the axes that stay."""
        return tuple(own for axis, own in enumerate(by_axis) if axis not in self.axes)


def grouped_steps(codes: Ints, n_groups: int, window: int) -> Ragged:
    """Each step lends the `window` around it to the group of its code, unless that is negative."""
    order = np.argsort(codes, kind="stable")[(codes < 0).sum() :]
    starts = np.maximum(order - window // 2, 0)
    lengths = np.minimum(order + window // 2 + 1, len(codes)) - starts
    firsts = offsets_of(np.bincount(codes[order], minlength=n_groups))
    return Ragged(offsets_of(lengths)[firsts], (indices_of(starts, lengths),))


def plain(values: Any) -> Any:
    """`values` with NaN or NaT for what is masked, and with times of any unit as plain ticks."""
    if isinstance(values, np.ma.MaskedArray):
        is_whole = values.dtype.kind in "biu"
        values = _as_floats(values) if is_whole else values
        values = values.filled(
            np.array("NaT" if values.dtype.kind in "Mm" else "nan", values.dtype)
        )
    if not values.dtype.isnative:
        values = values.astype(values.dtype.newbyteorder("="))
    return values.view("m8[ns]") if values.dtype.kind in "Mm" else values


def _as_floats(whole: Any) -> Any:
    floats = whole.astype(np.float64)
    for value in np.ma.compressed(whole[np.ma.filled(abs(floats) >= 2**53, False)]).tolist():
        if float(value) != value:
            raise InvalidValueError(
                f"Integers that may be missing become floats, which cannot hold {value}. "
                "Convert the array with astype(float) to round them."
            )
    return floats


def checked_weights(weights: Any) -> Any:
    weights = plain(weights).astype(np.float64, copy=False)
    if weights.size and not 0 <= float(weights.min()) <= float(weights.max()) < np.inf:
        bad = float(weights[~((weights >= 0) & (weights < np.inf))][0])
        advice = "missing. Fill those with 0" if np.isnan(bad) else bad
        raise InvalidValueError(f"weights must be finite and not negative, but one is {advice}.")
    return weights


def joined(blocks: Sequence[Any], axes: Sequence[int], counts: Sequence[int]) -> list[Any]:
    """Plain pieces along the first of `axes`, from a grid of so many blocks along each."""
    if any(isinstance(own, np.ma.MaskedArray) for own in blocks):
        blocks = [*map(np.ma.asarray, blocks)]
    pieces = [*map(plain, blocks)]
    for axis, n in zip(axes[:0:-1], counts[:0:-1], strict=True):
        if n > 1:
            xp = array_module(pieces[0])
            pieces = [xp.concatenate(pieces[i : i + n], axis) for i in range(0, len(pieces), n)]
    return [own for own in pieces if own.size]


def quantiles(pieces: Sequence[Any], weights: Any, question: Question, device: Device) -> Any:
    """Quantiles by groups by the axes that stay. `weights` broadcast to the pieces, end to end."""
    series = _series(pieces, weights, question)

    def ranks_of(total: Floats) -> Floats:
        if not np.isfinite(total).all():
            raise InvalidValueError("The sum of the weights is too large for a float64.")
        q, weighted = question.q[:, None], weights is not None
        ranks = methods.wanted_ranks(question.method, q, total, weighted=weighted)
        return ranks.reshape(-1, len(total))

    total, found = kernels_for(device).select_along(series, ranks_of)
    found = found.reshape(-1, len(question.q), total.size)
    shape = len(question.q), question.n_groups, *question.of_cells(pieces[0].shape)
    own = answers(question, total.ravel(), found, series.type).reshape(shape)
    return array_module(pieces[0]).asarray(own)


def _series(pieces: Sequence[Any], weights: Any, question: Question) -> Series:
    axes, groups, shape = question.axes, question.groups, list(pieces[0].shape)
    shape[axes[0]] = sum(own.shape[axes[0]] for own in pieces)
    kept, rest = question.of_cells(range(len(shape))), math.prod(shape[own] for own in axes[1:])
    # Reduced axes that lie side by side and in order stay where they are, and need no copy.
    before = [own for own in kept if own < axes[0]]
    order, outer = (*before, *axes, *kept[len(before) :]), math.prod(shape[own] for own in before)
    raw = []
    for own in pieces:
        values = own.transpose(order).reshape(outer, own.shape[axes[0]] * rest, -1)
        type_ = values.dtype.name
        if type_ not in ("float32", "float64", "int32", "int64"):
            type_, values, _ = from_array(values)
        raw.append(values)
    if groups and rest > 1:
        steps = groups.arrays[0][:, None] * rest + np.arange(rest)
        groups = Ragged(groups.offsets * rest, (steps.ravel(),))
    if weights is not None:
        weights = checked_weights(weights)
        if all(weights.shape[own] == 1 for own in kept):
            shape = [size if own in axes else 1 for own, size in enumerate(shape)]
        weights = array_module(weights).broadcast_to(weights, tuple(shape))
        weights = weights.transpose(*kept, *axes).reshape(-1, shape[axes[0]] * rest)
    return Series(type_, raw, groups, weights)


def answers(question: Question, total: Any, found: Any, type_: str) -> Any:
    """Quantiles by segments, from the raw values that were `found` at each row of wanted ranks."""
    if type_ == "uint64":
        found = (found ^ types.LOWEST).view(np.uint64)
    dtype = question.dtype
    result = np.empty(found.shape[1:], dtype)
    out = result.view(np.int64) if dtype.kind in "Mm" else result
    if len(found) == 1:
        out[...] = _as_floats(found[0]) if dtype.kind == "f" != found.dtype.kind else found[0]
    else:
        width = max(1, _BLENDED // len(question.q))
        for some in (slice(first, first + width) for first in range(0, len(total), width)):
            share = methods.share_of_higher(question.method, question.q[:, None], total[some] * 1.0)
            if dtype.kind in "Mm":
                out[:, some] = _blended_ticks(found[0, :, some], found[1, :, some], share)
            else:
                low, high = found[:, :, some].astype(np.float64)
                out[:, some] = methods.blended(low, high, share)
    if not total.all():
        np.copyto(result, missing(dtype), where=total == 0)
    return result


def _blended_ticks(low: Ints, high: Ints, share: Floats) -> Any:
    """Rounded towards the nearer of the two, as in NumPy."""
    step = ((high - low).view(np.uint64) * np.minimum(share, 1 - share)).astype(np.uint64)
    return np.where(share < 0.5, low + step.view(np.int64), high - step.view(np.int64))


def missing(dtype: np.dtype[Any]) -> Any:
    """The answer of a series that has no values."""
    if dtype.kind in "biu":
        raise InvalidValueError(
            f"A series has no weight or only masked values, and {dtype} cannot be missing. "
            "Convert the array with astype(float)."
        )
    return np.array("NaT" if dtype.kind in "Mm" else "nan", dtype)
