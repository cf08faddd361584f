"""Drawing one column of a sketch on matplotlib axes, in each kind of plot."""

import math
from typing import Any

import numpy as np
import pandas as pd

from dask_strata.columns import types
from dask_strata.extras import require
from dask_strata.pipelines.histograms import weights_up_to
from dask_strata.pipelines.sketching import Sketch, summary_of
from dask_strata.pipelines.views.charts import Floats
from dask_strata.pipelines.views.distributions import (
    Distribution,
    cut_scale,
    distributions,
    is_near,
    on_axis,
    unit_of,
)
from dask_strata.pipelines.views.groups import group_titles
from dask_strata.pipelines.views.text import percent, shortened
from dask_strata.pipelines.views.ticks import round_step
from dask_strata.sketches.groups.summary import GroupSummary

MOST_BOXES = 24
MOST_POINTS = 400
BARS = 60
_SPREAD = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
#: The years 1 to 9999, less a margin, which is all that matplotlib has.
_SECONDS = -50e9, 240e9


def cdf(panel: Any, sketch: Sketch) -> None:
    _curves(panel, distributions(sketch, sketch.columns, np.linspace(0, 1, 1001)))
    panel.set_ylim(-0.02, 1.02)


def tail(panel: Any, sketch: Sketch) -> None:
    """Out to the last row, on a scale where 99%, 99.9% and 99.99% are equally far apart."""
    digits = math.log10(2 * max(summary_of(sketch).count.max(), 10))
    shares = 1 / (1 + 10 ** np.linspace(digits, -digits, 601))
    _curves(panel, distributions(sketch, sketch.columns, shares))
    panel.set_yscale("logit", nonpositive="clip")
    powers = np.arange(int(digits), 0, -math.ceil(digits / 4))
    ticks = np.r_[10.0**-powers, 0.5, 1 - 10.0 ** -powers[::-1]]
    titles = [np.format_float_positional(100 * tick, 10, trim="-") + "%" for tick in ticks]
    panel.set_yticks(ticks, titles, fontsize="small")
    panel.yaxis.set_minor_locator(require("matplotlib.ticker").NullLocator())
    panel.set_ylim(shares[0], shares[-1])
    panel.grid(alpha=0.3)


def _curves(panel: Any, found: list[Distribution]) -> None:
    unit = found[0].unit
    for number, one in enumerate(found):
        x, low, high = one.curve.band or ((), (), ())
        panel.fill_between(_placed(x, unit), low, high, alpha=0.35, linewidth=0, color=f"C{number}")
        panel.plot(_placed(one.curve.x, unit), one.curve.y, linewidth=1, color=f"C{number}")
    x = np.concatenate([one.curve.x for one in found])
    _finish(panel.xaxis, unit, *_scale(panel.set_xlim, x, unit))


def _scale(set_limits: Any, x: Floats, unit: str) -> list[str]:
    """Keep far ends of `x` off an axis, and give a note of them."""
    if not (cut := cut_scale(x, unit)):
        return []
    set_limits(_placed(cut.limits, unit))
    return [cut.note]


def histogram(panel: Any, sketch: Sketch) -> None:
    """Of the middle 99% of each group, in bars of a round width."""
    summary = summary_of(sketch)
    [type_], known = summary.types, summary.has_values
    keys = summary.quantiles(np.linspace(0.005, 0.995, 199))[0][known].ravel()
    x, unit = on_axis(keys, type_), unit_of(type_)
    keys = keys[is_near(x)]
    if not len(keys):
        return
    edges = _bar_edges(keys, type_)
    shares = np.diff(weights_up_to(summary, [key - 1 for key in edges]), axis=1)
    shares /= np.where(known, summary.total, 1)[:, None]
    places = on_axis(np.array([min(key, types.HIGHEST) for key in edges]), type_)
    for number, own in enumerate(shares):
        panel.stairs(own, _placed(places, unit), fill=len(shares) == 1, color=f"C{number}")
    panel.yaxis.set_major_formatter(lambda share, _: percent(share))
    beyond = 1 - np.average(shares.sum(axis=1), weights=summary.total)
    _finish(panel.xaxis, unit, *[f"{percent(beyond)} lies beyond"] * bool(beyond > 1e-9))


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


def groups(panel: Any, summary: GroupSummary) -> None:
    """A box for each of a few groups, or bands through many."""
    [type_], known = summary.types, summary.has_values
    unit, by = unit_of(type_), shortened(", ".join(str(key.name) for key in summary.by), 40)
    spread = np.where(known[:, None], on_axis(summary.quantiles(_SPREAD)[0], type_), np.nan)
    if summary.n_groups <= MOST_BOXES:
        rows, (p5, p25, p50, p75, p95) = np.arange(len(spread)), _placed(spread, unit).T
        panel.hlines(rows, p5, p95, linewidth=1)
        panel.hlines(rows, p25, p75, linewidth=6, alpha=0.5)
        panel.plot(p50, rows, "|", color="C1", markersize=9, markeredgewidth=2)
        panel.set_yticks(rows, group_titles(summary), fontsize="small", parse_math=False)
        panel.set_ylim(len(rows) - 0.5, -0.5)
        panel.set_ylabel(by, parse_math=False)
        notes = _scale(panel.set_xlim, spread, unit)
        _finish(panel.xaxis, unit, "5%, 25%, median, 75% and 95%", *notes)
        return
    key = summary.index.get_level_values(0)
    if len(summary.by) == 1 and isinstance(key, pd.DatetimeIndex):
        known = known & key.notna()
        x, x_unit, title = key.tz_localize(None).as_unit("s").asi8[known], "time", by
        spread = spread[known]
    else:
        spread = spread[known][np.argsort(spread[known, 2], kind="stable")]
        x, x_unit = np.arange(len(spread)) + 1, "number"
        title = f"{len(spread):,} groups by {by}, in the order of their medians"
    size = max(1, math.ceil(len(x) / MOST_POINTS))
    points = pd.DataFrame(np.c_[x, spread]).groupby(np.arange(len(x)) // size).median().to_numpy()
    x, (p5, p25, p50, p75, p95) = _placed(points[:, 0], x_unit), _placed(points[:, 1:], unit).T
    panel.fill_between(x, p5, p95, alpha=0.2, linewidth=0, color="C0", label="5% to 95%")
    panel.fill_between(x, p25, p75, alpha=0.5, linewidth=0, color="C0", label="25% to 75%")
    panel.plot(x, p50, linewidth=1, color="C1", label="median")
    panel.legend(fontsize="x-small", loc="upper left")
    _finish(
        panel.xaxis, x_unit, title, *[f"each point is the median of {size:,} groups"] * (size > 1)
    )
    _finish(panel.yaxis, unit, *_scale(panel.set_ylim, points[:, 1:], unit))


def _placed(x: Any, unit: str) -> Any:
    x = np.asarray(x, float)
    return (x.clip(*_SECONDS) * 1000).astype("datetime64[ms]") if unit == "time" else x


def _finish(axis: Any, unit: str, *notes: str) -> None:
    if unit == "time":
        dates = require("matplotlib.dates")
        axis.set_major_locator(dates.AutoDateLocator(minticks=3, maxticks=7))
        axis.set_major_formatter(dates.ConciseDateFormatter(axis.get_major_locator()))
    else:
        axis.get_major_formatter().set_useOffset(False)
    axis.set_tick_params(labelsize="small")
    lines = [*["seconds"] * (unit == "duration"), *notes]
    axis.set_label_text("\n".join(lines), fontsize="small", parse_math=False)
