"""A column's distribution as a curve, inside a band that is proven to hold the true one."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from markupsafe import Markup

from dask_strata.columns import types, values
from dask_strata.columns.ragged import Flags
from dask_strata.pipelines.sketching import AnySummary, Sketch, summary_of
from dask_strata.pipelines.views.charts import Curve, Floats, chart, gallery
from dask_strata.pipelines.views.markup import table
from dask_strata.pipelines.views.text import percent, shortened, value_text
from dask_strata.pipelines.views.ticks import round_ticks, time_ticks

FIGURES = ["count", "missing", "min", "25%", "50%", "75%", "max", "rank error"]
#: An end value is off the scale if it lies so many times the others' range away from them.
FAR = 5
_UNITS = {"timestamp": "time", "date": "time", "duration": "duration", "time": "duration"}


@dataclass(frozen=True, eq=False)
class Distribution:
    """A curve of the share at or below x. For times and durations, x counts seconds."""

    curve: Curve
    unit: str

    def label(self, x: float) -> str:
        return axis_label(x, self.unit)

    def ticks(self, low: float, high: float) -> Floats:
        if self.unit == "time":
            return time_ticks(low, high)
        # Long labels need more room.
        return round_ticks(low, high, 5 if max(abs(low), abs(high)) < 1e6 else 3)


def distributions(sketch: Sketch, names: Sequence[Hashable], shares: Floats) -> list[Distribution]:
    """One for each of `names`, or for each of its groups, through the quantiles at `shares`."""
    summary = summary_of(sketch, names)
    keys, errors = summary.quantiles(shares)
    kinds, found = np.repeat(summary.types, summary.n_groups), []
    for own, error, type_, known in zip(keys, errors, kinds, summary.has_values, strict=True):
        numbers = on_axis(own, type_)
        finite = ~np.isnan(numbers) & known
        x, q, error = numbers[finite], shares[finite], error[finite]
        # Between two quantiles, the true share lies between theirs, give or take the error.
        low, high = (np.repeat(side, 2).clip(0, 1) for side in ((q - error)[:-1], (q + error)[1:]))
        curve = Curve("", x, q, (np.repeat(x, 2)[1:-1], low, high))
        found.append(Distribution(curve, unit_of(type_)))
    return found


def axis_label(x: float, unit: str) -> str:
    if unit == "time":
        return str(np.datetime_as_string(np.datetime64(round(x), "s"), "auto")).replace("T", " ")
    return f"{x:.12g}" + (" s" if unit == "duration" else "")


def unit_of(type_: str) -> str:
    return _UNITS.get(types.family(type_), "number")


def on_axis(keys: types.Keys, type_: str) -> Floats:
    """Numbers, or seconds on the column's own clock. NaN is what no axis can span."""
    if type_ == types.NULL:
        return np.full(keys.shape, np.nan)
    if unit_of(type_) == "number":
        numbers = types.convert(types.raw_of(keys, type_), type_, "float64")
        return np.where(np.abs(numbers) < 1e300, numbers, np.nan)
    if types.parts(type_)[2]:
        keys = values.decode(keys.ravel(), type_).tz_localize(None).asi8.reshape(keys.shape)
    return np.asarray(keys * (types.step(type_) / 1e9))


def is_near(x: Floats) -> Flags:
    """False for NaN, and for the lowest and highest values far from all others, such as -9999."""
    kept = np.unique(x[~np.isnan(x)])
    while len(kept) >= 4:
        reach = FAR * (kept[-2] - kept[1])
        near = (kept >= kept[1] - reach) & (kept <= kept[-2] + reach)
        if near.all():
            break
        kept = kept[near]
    if len(kept) == 3:
        # A flag has only one step to go by, so a value must lie further off.
        lower, upper = np.diff(kept)
        kept = kept[[lower <= FAR**2 * upper, True, upper <= FAR**2 * lower]]
    return np.isin(x, kept)


class CutScale(NamedTuple):
    limits: Floats
    note: str


def cut_scale(x: Floats, unit: str) -> CutScale | None:
    """The ends of an axis that leaves out the far values of `x`, if there are any."""
    x = x[~np.isnan(x)]
    if (near := is_near(x)).all():
        return None
    ends = np.array([x[near].min(), x[near].max()])
    far = ", ".join(axis_label(value, unit) for value in np.unique(x[~near]))
    return CutScale(ends + np.ptp(ends) * np.r_[-0.04, 0.04], f"off the scale: {far}")


def distribution_charts(sketches: Mapping[str, Sketch], names: Sequence[Hashable]) -> Markup:
    """A chart a column, with a curve for each labelled sketch that has the column."""
    # The outermost half per cent is left out, as one outlier would flatten all the rest.
    shares = np.linspace(0.005, 0.995, 100)
    by_name: dict[Hashable, list[Distribution]] = {name: [] for name in names}
    for series, (label, sketch) in enumerate(sketches.items()):
        held = [name for name in names if name in sketch.columns]
        for name, found in zip(held, distributions(sketch, held, shares), strict=True):
            curve = replace(found.curve, label=label, series=series)
            by_name[name].append(replace(found, curve=curve))
    return gallery(_chart(name, own) for name, own in by_name.items())


def _chart(name: Hashable, found: Sequence[Distribution]) -> Markup:
    first, curves = found[0], [one.curve for one in found]
    cut = cut_scale(np.concatenate([curve.x for curve in curves]), first.unit)
    if cut:
        curves = [curve.clipped(*cut.limits) for curve in curves]
    note = cut.note if cut else ""
    return chart(shortened(name), curves, first.label, percent, (0, 1), first.ticks, note)


def sketch_table(sketch: Sketch, most: int, hint: str = "") -> Markup:
    """The first columns' counts, quartiles and error."""
    part = summary_of(sketch, sketch.columns[:most])
    named = zip(part.names, part.types, figure_rows(part), strict=True)
    rows = ((str(name), type_, *figures) for name, type_, figures in named)
    return table(["column", "type", *FIGURES], rows, len(sketch.columns) - most, hint)


def figure_rows(summary: AnySummary) -> Iterator[list[object]]:
    """The cells under `FIGURES`, for each segment."""
    keys = summary.quantiles(np.linspace(0, 1, 5))[0]
    kinds = np.repeat(summary.types, summary.n_groups)
    counts = zip(summary.count, summary.missing, summary.rank_error, strict=True)
    for own, type_, known, (count, missing, error) in zip(
        keys, kinds, summary.has_values, counts, strict=True
    ):
        found = pd.Series(values.decode(own, type_)).array if known else [None] * len(own)
        yield [count, missing, *map(value_text, found), percent(error)]
