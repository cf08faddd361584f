"""Checks of the settings that users pass."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

from dask_strata.errors import InvalidValueError, listing


def whole_number(name: str, value: Any, low: int, high: int) -> int:
    """`value` as an int from `low` to `high`, both included."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InvalidValueError(
            f"{name} must be a whole number from {low:,} to {high:,}, not {value!r}."
        )
    return int(value)


def number(name: str, value: Any, low: float, high: float) -> float:
    """`value` as a float from `low` to `high`, both included."""
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high:
        raise InvalidValueError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}.")
    return float(value)


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        listed = listing(choices, len(choices))
        raise InvalidValueError(f"{name} must be one of {listed}, not {value!r}.")
    return value
