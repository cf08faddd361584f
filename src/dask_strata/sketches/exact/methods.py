"""NumPy's definitions of a quantile.

A method is the *place* of its answer among n sorted values, counted from 0. A whole place is a
value, and any other is a blend of the two around it. Each is computed as NumPy computes it, so that
a place which is nearly whole rounds to the same side.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dask_strata import checks
from dask_strata.columns import types
from dask_strata.columns.ragged import Floats
from dask_strata.columns.types import Keys
from dask_strata.errors import InvalidValueError
from dask_strata.sketches.summary import ranks_of


class _Method(NamedTuple):
    place: Callable[[Any, Floats], Any]
    blends: bool


def _middle(place: Any) -> Any:
    return (np.floor(place) + np.ceil(place)) / 2


def _continuous(alpha: float, beta: float) -> _Method:
    """Hyndman and Fan's family."""
    return _Method(lambda n, q: n * q + (alpha + q * (1 - alpha - beta)) - 1, True)


_TABLE = {
    "inverted_cdf": _Method(lambda n, q: np.ceil(n * q) - 1, False),
    "averaged_inverted_cdf": _Method(lambda n, q: _middle(n * q) - 0.5, True),
    "closest_observation": _Method(lambda n, q: np.rint(n * q) - 1, False),
    "interpolated_inverted_cdf": _continuous(0, 1),
    "hazen": _continuous(0.5, 0.5),
    "weibull": _continuous(0, 0),
    "linear": _Method(lambda n, q: (n - 1) * q, True),
    "median_unbiased": _continuous(1 / 3, 1 / 3),
    "normal_unbiased": _continuous(3 / 8, 3 / 8),
    "lower": _Method(lambda n, q: np.floor((n - 1) * q), False),
    "higher": _Method(lambda n, q: np.ceil((n - 1) * q), False),
    "midpoint": _Method(lambda n, q: _middle((n - 1) * q), True),
    "nearest": _Method(lambda n, q: np.rint((n - 1) * q), False),
}
METHODS = tuple(_TABLE)


def checked(method: Any, *, weighted: bool) -> str:
    name = checks.choice("method", method, METHODS)
    if weighted and name != "inverted_cdf":
        raise InvalidValueError(f"With weights, method must be 'inverted_cdf', not {name!r}.")
    return name


def blends(method: str) -> bool:
    """Whether an answer may lie between two values."""
    return _TABLE[method].blends


def _place(method: str, q: Floats, total: Any) -> Floats:
    return np.asarray(np.maximum(np.minimum(_TABLE[method].place(total, q), total - 1), 0))


def wanted_ranks(method: str, q: Floats, total: Any, *, weighted: bool) -> Floats:
    """One row of ranks, or two for a method that blends."""
    if method == "inverted_cdf":
        return ranks_of(q, total, weighted=weighted)[None]
    place = _place(method, q, total)
    return np.stack([np.floor(place), np.ceil(place)] if blends(method) else [place]) + 1


def result_type(method: str, type_: str) -> str:
    """Blends of numbers are float64. Times stay times, rounded to their unit."""
    return "float64" if blends(method) and types.widen(type_, "float64") == "float64" else type_


def answers(method: str, q: Floats, total: Any, found: Keys, type_: str) -> Keys:
    """Keys of `result_type`, from the keys that were `found` at the `wanted_ranks`."""
    if len(found) == 1:
        return np.asarray(found[0])
    share = share_of_higher(method, q, total)
    if result_type(method, type_) != "float64":
        apart = (found[1] - found[0]).view(np.uint64)
        return np.asarray(found[0] + np.rint(apart * share).astype(np.uint64).view(np.int64))
    low, high = types.convert(types.raw_of(found, type_), type_, "float64")
    return np.asarray(types.keys_of(blended(low, high, share)))


def share_of_higher(method: str, q: Any, total: Any) -> Floats:
    place = _place(method, q, total)
    return np.asarray(place - np.floor(place))


def blended(low: Floats, high: Floats, share: Floats) -> Floats:
    """As in NumPy, but a blend with one infinity is that infinity, and no difference overflows."""
    with np.errstate(all="ignore"):
        apart = high - low
        blend = np.where(share < 0.5, low + apart * share, high - apart * (1 - share))
        if (is_finite := np.isfinite(apart)).all():
            return blend
        far = np.where(low == high, low, low * (1 - share) + high * share)
    return np.where(is_finite, blend, far)
