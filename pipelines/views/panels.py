"""The chart of one column of a sketch, in each kind of plot."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd

from dask_strata.columns import types
from dask_strata.columns.ragged import Floats
from dask_strata.pipelines.histograms import weights_up_to
from dask_strata.pipelines.sketching import AnySummary
from dask_strata.pipelines.views.charts import Axis, Band, Chart, Curve, Steps
from dask_strata.pipelines.views.distributions import (
    cdf_chart,
    distributions,
    is_near,
    on_axis,
    unit_of,
    value_axis,
)
from dask_strata.pipelines.views.groups import group_titles
from dask_strata.pipelines.views.text import key_text, percent, shortened
from dask_strata.pipelines.views.ticks import round_step
from dask_strata.sketches.groups.summary import GroupSummary

MOST_BOXES = 24
MOST_CURVES = 8
MOST_POINTS = 400
BARS = 60
_SPREAD = np.array([0.05, 0.25, 0.5, 0.75, 0.95])


def cdf(summary: AnySummary) -> Chart:
    return _through(summary, np.linspace(0, 1, 1001))


def tail(summary: AnySummary) -> Chart:
    """Out to the last row, on a scale where 99%, 99.9% and 99.99% are equally far apart."""
    digits = math.log10(2 * max(summary.count.max(), 10))
    shares = 1 / (1 + 10 ** np.linspace(digits, -digits, 601))
    powers = np.arange(int(digits), 0, -math.ceil(digits / 4))
    places = np.r_[10.0**-powers, 0.5, 1 - 10.0 ** -powers[::-1]]
    ticks = {y: np.format_float_positional(100 * y, 10, trim="-") + "%" for y in places}
    y = Axis("share", (shares[0], shares[-1]), ticks=ticks, logit=True)
    return replace(_through(summary, shares), y=y)


def _through(summary: AnySummary, shares: Floats) -> Chart:
    found = zip(_labels(summary), distributions(summary, shares), strict=True)
    curves = [curve._replace(label=label, series=n) for n, (label, curve) in enumerate(found)]
    return cdf_chart(_title(summary), curves, unit_of(summary.types[0]))


def _title(summary: AnySummary) -> str:
    return f"{shortened(summary.names[0], 28)}  (±{percent(summary.rank_error.max())})"


def _labels(summary: AnySummary) -> list[str]:
    return group_titles(summary) if isinstance(summary, GroupSummary) else [""]


def histogram(summary: AnySummary) -> Chart:
    """Of the middle 99% of each group, in bars of a round width."""
    [type_], known = summary.types, summary.has_values
    keys = summary.quantiles(np.linspace(0.005, 0.995, 199))[0][known].ravel()
    keys = keys[is_near(on_axis(keys, type_))]
    if not len(keys):
        return Chart(_title(summary), Axis(), Axis("share"))
    edges = _bar_edges(keys, type_)
    shares = np.diff(weights_up_to(summary, [key - 1 for key in edges]), axis=1)
    shares /= np.where(known, summary.total, 1)[:, None]
    places = on_axis(np.array([min(key, types.HIGHEST) for key in edges]), type_)
    steps = [Steps(label, places, own) for label, own in zip(_labels(summary), shares, strict=True)]
    beyond = 1 - np.average(shares.sum(axis=1), weights=summary.total)
    x = Axis(unit_of(type_), notes=[f"{percent(beyond)} lies beyond"] * bool(beyond > 1e-9))
    return Chart(_title(summary), x, Axis("share"), steps=steps)


def _bar_edges(keys: types.Keys, type_: str) -> list[int]:
    """The keys of edges from the lowest of `keys` to past the highest."""
    low, high = int(keys.min()), int(keys.max())
    if types.family(type_) != "float":
        width = max(1, (high - low) // BARS + 1)
        return list(range(low, high + width + 1, width))
    x = types.raw_of(keys, type_)
    least = max((x.max() - x.min()) / BARS or 1, np.abs(x).max() * 1e-12)
    # Bars narrower than the step of whole numbers would be empty by turns.
    step = round_step(max(least, 1) if (x % 1 == 0).all() else least)
    counts = np.arange(math.floor(x.min() / step), math.floor(x.max() / step) + 2)
    return list(types.keys_of(counts * step).tolist())


def groups(summary: GroupSummary) -> Chart:
    """A box for each of a few groups, bands through many, or by time a line for each other key."""
    time = time_level(summary)
    if time is not None and len(summary.by) > 1:
        return over_time(summary, time)
    spread, unit = _spread(summary), unit_of(summary.types[0])
    by = shortened(", ".join(str(key.name) for key in summary.by), 40)
    if summary.n_groups <= MOST_BOXES:
        rows = Axis(
            limits=(len(spread) - 0.5, -0.5), notes=[by], ticks=dict(enumerate(_labels(summary)))
        )
        values = value_axis(spread, unit, "5%, 25%, median, 75% and 95%")
        return Chart(_title(summary), values, rows, boxes=spread)
    if time is not None:
        return over_time(summary, time)
    spread = spread[summary.has_values]
    spread = spread[np.argsort(spread[:, 2], kind="stable")]
    size = max(1, math.ceil(len(spread) / MOST_POINTS))
    curve = _banded(np.arange(1, len(spread) + 1, dtype=np.float64), spread, size)
    note = f"{len(spread):,} groups by {by}, in the order of their medians"
    return _chart(summary, [curve], "number", [note], size)


def time_level(summary: GroupSummary) -> int | None:
    """The position of the key that has the most different times or dates, if it has several."""
    levels = [level.dropna() for level in summary.index.levels]
    is_time = [level.inferred_type in ("datetime64", "date") for level in levels]
    sizes = [len(level) * own for level, own in zip(levels, is_time, strict=True)]
    return int(np.argmax(sizes)) if max(sizes) > 1 else None


def over_time(summary: GroupSummary, time: int) -> Chart:
    """The median in its bands, or the medians of the other keys that have the most rows."""
    index, spread = summary.index, _spread(summary)
    times = pd.DatetimeIndex(index.get_level_values(time))
    x = times.tz_localize(None).as_unit("s").asi8.astype(float)
    shown = np.flatnonzero(summary.has_values & times.notna())
    shown, notes = shown[times[shown].argsort()], [shortened(summary.by[time].name, 40)]
    if len(summary.by) == 1:
        size = max(1, math.ceil(len(shown) / MOST_POINTS))
        return _chart(summary, [_banded(x[shown], spread[shown], size)], "time", notes, size)
    others = [at for at in range(index.nlevels) if at != time]
    codes = pd.DataFrame({at: index.codes[at][shown] for at in others})
    lines = codes.groupby(others).ngroup().to_numpy()
    rows = np.bincount(lines, summary.row_counts.rows[shown])
    drawn = [shown[lines == n] for n in np.sort(np.argsort(-rows, kind="stable")[:MOST_CURVES])]
    size = max(1, math.ceil(max(map(len, drawn), default=0) / MOST_POINTS))
    curves = []
    for series, own in enumerate(drawn):
        label = shortened(", ".join(key_text(index[own[0]][at]) for at in others), 36)
        curve = _banded(x[own], spread[own], size)
        curves.append(curve._replace(label=label, bands=(), series=series))
    by = shortened(", ".join(str(summary.by[at].name) for at in others), 40)
    notes = [f"medians by {notes[0]} and {by}"]
    notes += [f"the {len(drawn)} largest of {len(rows):,}"] * (len(rows) > len(drawn))
    return _chart(summary, curves, "time", [": ".join(notes)], size)


def _spread(summary: GroupSummary) -> Floats:
    found = on_axis(summary.quantiles(_SPREAD)[0], summary.types[0])
    return np.where(summary.has_values[:, None], found, np.nan)


def _banded(x: Floats, spread: Floats, size: int) -> Curve:
    """Each point is the median of `size` neighbours."""
    points = pd.DataFrame(np.c_[x, spread]).groupby(np.arange(len(x)) // size).median().to_numpy()
    x, p5, p25, p50, p75, p95 = points[~np.isnan(points[:, 3])].T
    sides = (p5, p95, "5% to 95%"), (p25, p75, "25% to 75%")
    bands = []
    for low, high, label in sides:
        finite = ~np.isnan(low + high)
        bands.append(Band(x[finite], low[finite], high[finite], label))
    return Curve("median", x, p50, bands)


def _chart(
    summary: GroupSummary, curves: list[Curve], x_unit: str, notes: list[str], size: int
) -> Chart:
    heights = [curve.y for curve in curves]
    heights += [side for curve in curves for band in curve.bands for side in (band.low, band.high)]
    notes = [*notes, *[f"each point is the median of {size:,} groups"] * (size > 1)]
    up = value_axis(np.concatenate([[], *heights]), unit_of(summary.types[0]))
    return Chart(_title(summary), Axis(x_unit, notes=notes), up, curves)
