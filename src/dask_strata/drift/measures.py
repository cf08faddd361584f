"""How one file differs from the earlier ones, column by column, and how far chance alone reaches.

Chance is what a random sample of the earlier rows would give, if it had the file's size.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from dask_strata import storage
from dask_strata.columns import types
from dask_strata.columns.ragged import Floats, Ints, Ragged
from dask_strata.drift.common import CommonValues
from dask_strata.drift.hiding import hidden
from dask_strata.drift.profile import DataProfile, by_names, united
from dask_strata.partition import name_index
from dask_strata.sketches.alignment import align
from dask_strata.sketches.drift import ks_distance
from dask_strata.sketches.table import TableSummary

#: How often chance alone may pass its reach, in any column of a file.
FALSE_ALARMS = 1e-3
#: An ordered column's usual range leaves out this share of the earlier values at each end.
TAIL = 0.001
#: The share of a value that was seen fewer times is too uncertain to compare.
_FEWEST_SEEN = 5
_KIND, _VERSION = "drift history", 2
#: Each has its `<name>_chance` beside it.
DIFFERENCES = ("distance", "unfamiliar", "lost_values", "surge", "missing")
#: The share of rows that have a value, and the share of those that lack the commonest one.
SHARES = ("filled", "varied")
FIGURES = (*DIFFERENCES, *(f"{name}_chance" for name in DIFFERENCES), *SHARES)


class Delivery(NamedTuple):
    """The files that are judged as one: a hive partition, or a file alone."""

    name: str = ""
    files: Sequence[str] = ()
    #: The time that it stands for, in seconds from 1970, or NaN.
    time: float = math.nan
    is_partition: bool = False


@dataclass(frozen=True, eq=False)
class Measures:
    """The `FIGURES` of some deliveries, each as deliveries by columns. NaN was not measured."""

    names: pd.Index
    rows: Ints
    figures: Mapping[str, Floats]
    times: Floats
    #: Each one's name, or nothing for a file.
    partitions: Sequence[str]

    @classmethod
    def empty(cls) -> Self:
        figures = dict.fromkeys(FIGURES, np.empty((0, 0)))
        return cls(pd.Index([]), np.empty(0, np.int64), figures, np.empty(0), [])

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """The last of all `parts`, as many as limits are learnt from. A partition counts once."""
        names = united([part.names for part in parts])
        partitions = [name for part in parts for name in part.partitions]
        places = {name or place: place for place, name in enumerate(partitions)}
        last = sorted(places.values())[-files_remembered(len(names)) :]
        figures = {
            figure: np.concatenate([part.of(figure, names) for part in parts])[last]
            for figure in FIGURES
        }
        rows = np.concatenate([part.rows for part in parts])[last]
        times = np.concatenate([part.times for part in parts])[last]
        return cls(names, rows, figures, times, [partitions[place] for place in last])

    def of(self, figure: str, names: pd.Index) -> Floats:
        return by_names(self.figures[figure], self.names, names, np.nan)

    def save(self, path: storage.PathLike) -> None:
        figures = np.array([self.figures[figure] for figure in FIGURES], np.float32)
        meta = {"columns": storage.names_to_json(self.names), "figures": FIGURES}
        parts = {"rows": self.rows, "figures": figures, "times": self.times}
        storage.save(path, _KIND, _VERSION, meta | {"partitions": self.partitions}, parts)

    @classmethod
    def load(cls, path: storage.PathLike) -> Self:
        stored = storage.load(path, _KIND, _VERSION)
        figures = dict.fromkeys(FIGURES, np.full(stored["figures"].shape[1:], np.nan, np.float32))
        figures |= zip(stored.meta["figures"], stored["figures"], strict=True)
        names = name_index(storage.names_from_json(stored.meta["columns"]))
        rows = stored["rows"]
        if stored.version == 1:
            return cls(names, rows, figures, np.full(len(rows), np.nan), [""] * len(rows))
        return cls(names, rows, figures, stored["times"], stored.meta["partitions"])

    def __sizeof__(self) -> int:
        return sum(figure.nbytes for figure in self.figures.values())


def files_remembered(n_columns: int) -> int:
    """Fewer for very wide data, so that a figure of all files and columns stays near 1 MB."""
    return min(max(2**18 // max(n_columns, 1), 20), 120)


def surprise(n_columns: int) -> float:
    """Chance is bounded at a probability of e to the minus this, for each column."""
    return math.log(2 * max(n_columns, 1) / FALSE_ALARMS)


def measure(file: DataProfile, earlier: DataProfile, delivery: Delivery | None = None) -> Measures:
    """The measures of one delivery, for the columns of the earlier ones."""
    names, n_rows = earlier.inventory.names, file.summary.n_rows
    found = {figure: np.full(len(names), np.nan) for figure in FIGURES}
    if n_rows:
        odds = surprise(len(names))
        for places, figures in (_ordered(file, earlier, odds), _unordered(file, earlier, odds)):
            for figure, values in figures.items():
                found[figure][places] = values
        before = earlier.inventory.missing_shares(names)
        found["filled"] = by_names(file.inventory.filled, file.inventory.names, names) / n_rows
        found["missing"] = np.abs(1 - found["filled"] - before)
        sample = _sample(n_rows, np.maximum(earlier.inventory.held, 1))
        found["missing_chance"] = _share_chance(before, sample, odds)
    figures = {figure: values[None].astype(np.float32) for figure, values in found.items()}
    name, _, time, is_partition = delivery or Delivery()
    return Measures(names, np.array([n_rows]), figures, np.array([time]), [name * is_partition])


def effective_counts(profile: DataProfile, summary: TableSummary) -> Floats:
    """How many values of equal weight would tell as much as those of the profile's `summary`."""
    return np.asarray(summary.count * (profile.inventory.effective_rows / max(summary.n_rows, 1)))


def _ordered(
    file: DataProfile, earlier: DataProfile, odds: float
) -> tuple[Ints, dict[str, Floats]]:
    new, old = align([file.summary, earlier.summary])
    shared = np.flatnonzero(new.has_values & old.has_values)
    new, old = new.take(shared), old.take(shared)
    if not len(shared):
        return shared, {}
    seen = effective_counts(earlier, old)
    sample = _sample(effective_counts(file, new), seen)
    low, high = old.quantiles(np.array([TAIL, 1 - TAIL]))[0].T
    ends = Ragged.of_rows(np.stack([np.maximum(low, types.LOWEST + 1) - 1, high], axis=1))
    below, upto = new.shares(ends).reshape(-1, 2).T
    outside = np.where(low > types.LOWEST, below, 0) + 1 - upto
    expected = np.minimum(2 * TAIL + 2 / seen, 1)
    _, under, through = new.entries.arrays
    commonest = np.maximum.reduceat(through - under, new.entries.offsets[:-1]) / new.total
    error = new.rank_error + old.rank_error
    gain, had = _largest_gain(new, old)
    return earlier.inventory.names.get_indexer(new.names), {
        "distance": ks_distance(new, old)["distance"].to_numpy(),
        # The inequality of Dvoretzky, Kiefer and Wolfowitz.
        "distance_chance": np.sqrt(odds / (2 * sample)) + error,
        "unfamiliar": outside,
        "unfamiliar_chance": expected + _share_chance(expected, sample, odds) + 2 * error,
        "surge": gain,
        "surge_chance": _share_chance(had, sample, odds) + 2 * error,
        "varied": np.where(new.entries.lengths > 1, np.minimum(1 - commonest, 1), 0),
    }


def _largest_gain(new: TableSummary, old: TableSummary) -> tuple[Floats, Floats]:
    """For each column, the most share that any one value has gained, and the share that it had."""
    (keys, under, through), offsets = new.entries.arrays, new.entries.offsets
    starts, lengths = offsets[:-1], new.entries.lengths
    below = old.shares(Ragged(offsets, (np.maximum(keys, types.LOWEST + 1) - 1,)))
    had = old.shares(Ragged(offsets, (keys,))) - np.where(keys > types.LOWEST, below, 0)
    gains = (through - under) / np.repeat(new.total, lengths) - had
    most = np.maximum.reduceat(gains, starts)
    had = np.maximum.reduceat(np.where(gains == np.repeat(most, lengths), had, 0), starts)
    return np.maximum(most, 0), np.minimum(had, 1)


def _unordered(
    file: DataProfile, earlier: DataProfile, odds: float
) -> tuple[Ints, dict[str, Floats]]:
    pairs = shared_common(file, earlier)
    rows = [_categories(new, old, odds) for new, old in pairs.values()]
    places = earlier.inventory.names.get_indexer(name_index(pairs))
    return places, {figure: column.to_numpy() for figure, column in pd.DataFrame(rows).items()}


def shared_common(new: DataProfile, earlier: DataProfile) -> dict[object, list[CommonValues]]:
    """The common values, new and earlier, of the columns where there is something to compare."""
    return {
        name: hidden([own, old], new.inventory.salt)
        for name, old in earlier.inventory.common.items()
        if (own := new.inventory.common.get(name)) and own.total and len(old.counts)
    }


def _categories(new: CommonValues, old: CommonValues, odds: float) -> dict[str, float]:
    distance, _, noise = category_distance(new, old)
    sample = _sample(new.total, old.total)
    before = old.counts_of(new.values) / old.total
    unfamiliar = new.counts[before == 0].sum() / new.total
    gains = new.counts / new.total - before
    gain = gains.max(initial=0)
    had = before[gains == gain].max(initial=0)
    # After Good and Turing, new values are as likely as those that were seen once.
    expected = 1 - old.counts[old.counts > 1].sum() / old.total
    # Only values count that a sample would not lack, nor its summary leave out.
    due = np.count_nonzero(old.counts / old.total * sample > odds + 2 * new.error)
    return {
        "distance": distance,
        "distance_chance": noise + math.sqrt(odds / (2 * sample)),  # McDiarmid's inequality
        "unfamiliar": unfamiliar,
        "unfamiliar_chance": expected + float(_share_chance(expected, sample, odds)),
        "lost_values": old.counts[:due][new.counts_of(old.values[:due]) == 0].sum() / old.total,
        "lost_values_chance": 0.0,
        "surge": gain,
        "surge_chance": float(_share_chance(had, sample, odds)) + old.error / old.total,
        "varied": 1 - new.counts[:1].sum() / new.total,
    }


def category_distance(new: CommonValues, old: CommonValues) -> tuple[float, float, float]:
    """The total variation distance, how much more it may be, and about what sampling adds to it.

    It is the share that the earlier values have lost. Those too rare to expect among the new rows
    count as one, and those seen only a few times as none, so that ids do not seem to drift. It is
    at least what the commonest new value has gained, which shows a placeholder among ids.
    """
    known = np.count_nonzero(old.counts >= _FEWEST_SEEN)
    apart = np.count_nonzero(old.counts[:known] / old.total * new.total >= 1)
    cells = np.minimum(np.arange(known), apart)
    before = np.bincount(cells, old.counts[:known]) / old.total
    now, sizes = (
        np.bincount(cells, new.counts_of(old.values[:known])) / new.total,
        np.bincount(cells),
    )
    least = np.maximum(before - now - sizes * (new.error / new.total), 0).sum()
    most = min(np.maximum(before + sizes * (old.error / old.total) - now, 0).sum(), 1)
    had = old.counts_of(new.values[:1]) + old.error
    gains = new.counts[:1] / new.total - had / old.total
    least = gains[new.counts[:1] >= _FEWEST_SEEN].max(initial=least)
    noise = np.sqrt(before * (1 - before) / _sample(new.total, old.total)).sum() / 2
    return float(least), float(max(most - least, 0)), float(noise)


def is_comparable(old: CommonValues) -> bool:
    """False for ids and free text, where under a tenth of the rows have a value to compare."""
    return bool(10 * old.counts[old.counts >= _FEWEST_SEEN].sum() >= old.total)


def _sample(new: Floats | float, earlier: Floats | float) -> Floats:
    """The size of one sample that is as uncertain as the difference of two."""
    return np.asarray(1 / (1 / new + 1 / np.asarray(earlier)))


def _share_chance(share: Floats | float, sample: Floats, odds: float) -> Floats:
    """How far a sample's share may lie from the true `share`, by Bernstein's inequality."""
    return np.asarray(np.sqrt(2 * share * (1 - share) * odds / sample) + 2 * odds / (3 * sample))
