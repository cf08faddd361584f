"""Draws the charts of a sketch or of a model's history as a matplotlib figure."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from dask_strata import checks
from dask_strata.errors import InvalidValueError
from dask_strata.extras import require
from dask_strata.pipelines.roles import as_names
from dask_strata.pipelines.sketching import Sketch, summary_of
from dask_strata.pipelines.views import panels
from dask_strata.pipelines.views.charts import Axis, Chart
from dask_strata.pipelines.views.groups import largest_groups
from dask_strata.pipelines.views.panels import MOST_CURVES
from dask_strata.pipelines.views.ticks import axis_label
from dask_strata.pipelines.views.training import learning_curves
from dask_strata.sketches.groups.summary import GroupSummary

DEFAULT_PANELS = 12
MOST_PANELS = 100
_KINDS: dict[str, tuple[Callable[[Any], Chart], str]] = {
    "cdf": (panels.cdf, "share at or below"),
    "histogram": (panels.histogram, "share of the weight"),
    "tail": (panels.tail, "share at or below"),
    "groups": (panels.groups, ""),
}
_MOST_DOTS = 60
_AXIS_TITLES = {"duration": ["seconds"], "epoch": ["epoch"]}
#: The years 1 to 9999, less a margin, which is all that matplotlib has.
_SECONDS = -50e9, 240e9


def plot_sketch(
    sketch: Sketch, columns: Hashable | Iterable[Hashable] | None, kind: str | None
) -> Any:
    kinds = ["groups"] * bool(summary_of(sketch).by) + ["cdf", "histogram", "tail"]
    kind = kinds[0] if kind is None else checks.choice("kind", kind, kinds)
    names = sketch.columns[:DEFAULT_PANELS] if columns is None else as_names(columns)
    if not 1 <= len(names) <= MOST_PANELS:
        raise InvalidValueError(f"A plot takes 1 to {MOST_PANELS} columns, not {len(names):,}.")
    summary, notes = summary_of(sketch, names), []
    if not summary.n_groups:
        raise InvalidValueError("The sketch has no rows, and so no groups to plot.")
    if columns is None and len(sketch.columns) > len(names):
        notes.append(f"The first {len(names)} of {len(sketch.columns):,} columns")
    if isinstance(summary, GroupSummary) and kind != "groups":
        if summary.n_groups > MOST_CURVES:
            notes.append(f"The {MOST_CURVES} largest of {summary.n_groups:,} groups")
        summary = largest_groups(summary, MOST_CURVES)
    chart_of, measure = _KINDS[kind]
    charts = [chart_of(summary.take(np.array([position]))) for position in range(len(names))]
    is_timed = kind == "groups" and charts[0].x.unit == "time"
    figure = _figure(charts, *((6.4 if is_timed else 4.8, 3.8) if summary.by else ()))
    if measure:
        figure.supylabel(measure, fontsize="medium")
    if notes:
        figure.suptitle(". ".join(notes), fontsize="medium")
    return figure


def plot_history(model: Any) -> Any:
    return _figure(learning_curves(model.history_["curve"]))


def _figure(charts: Sequence[Chart], width: float = 3.6, height: float = 2.7) -> Any:
    pyplot = require("matplotlib.pyplot")
    across = min(len(charts), 3)
    down = -(-len(charts) // across)
    figure = pyplot.figure(figsize=(width * across, height * down), layout="constrained")
    if "inline" in pyplot.get_backend():
        # A notebook shows the returned figure, and would show an open one a second time.
        pyplot.close(figure)
    explained: list[str] = []
    for number, chart in enumerate(charts, 1):
        panel = figure.add_subplot(down, across, number)
        marks = [mark for mark in _draw(panel, chart) if mark[1]]
        if (labels := [label for _, label in marks]) and labels != explained:
            # Lines over time fill a panel, and leave no corner free.
            is_full = chart.x.unit == "time" and chart.y.unit != "share"
            place = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if is_full else {}
            legend = panel.legend([mark for mark, _ in marks], labels, fontsize="x-small", **place)
            pyplot.setp(legend.get_texts(), parse_math=False)
            explained = labels
    return figure


def _draw(panel: Any, chart: Chart) -> list[tuple[Any, str]]:
    """The marks that were drawn, with their labels."""
    x, y, marks = chart.x, chart.y, []
    for curve in chart.curves:
        colour = f"C{curve.series}"
        for depth, band in enumerate(curve.bands, 1):
            sides = _placed(band.x, x), _placed(band.low, y), _placed(band.high, y)
            shade = panel.fill_between(*sides, alpha=0.25 * depth, linewidth=0, color=colour)
            marks.append((shade, band.label))
        points = _placed(curve.x, x), _placed(curve.y, y)
        marker = "" if curve.bands or len(curve.x) > _MOST_DOTS else "."
        [line] = panel.plot(*points, linewidth=1, color=colour, marker=marker)
        marks.append((line, curve.label))
    for label, edges, heights in chart.steps:
        marks.append((panel.stairs(heights, _placed(edges, x), fill=len(chart.steps) == 1), label))
    if chart.boxes is not None:
        rows, (p5, p25, p50, p75, p95) = np.arange(len(chart.boxes)), _placed(chart.boxes, x).T
        panel.hlines(rows, p5, p95, linewidth=1)
        panel.hlines(rows, p25, p75, linewidth=6, alpha=0.5)
        panel.plot(p50, rows, "|", color="C1", markersize=9, markeredgewidth=2)
    if y.logit:
        panel.set_yscale("logit", nonpositive="clip")
        panel.minorticks_off()
        panel.grid(alpha=0.3)
    _draw_axis(panel.xaxis, panel.set_xlim, x)
    _draw_axis(panel.yaxis, panel.set_ylim, y)
    # Two dollar signs in a name would otherwise start a formula.
    panel.set_title(chart.title, parse_math=False)
    return marks


def _draw_axis(drawn: Any, set_limits: Any, axis: Axis) -> None:
    """Round ticks are matplotlib's own, which follow a zoom."""
    if axis.ticks:
        drawn.set_ticks(list(axis.ticks), list(axis.ticks.values()), parse_math=False)
    elif axis.unit == "time":
        dates = require("matplotlib.dates")
        drawn.set_major_locator(dates.AutoDateLocator(minticks=3, maxticks=7))
        drawn.set_major_formatter(dates.ConciseDateFormatter(drawn.get_major_locator()))
    elif axis.unit == "share":
        drawn.set_major_formatter(lambda share, _: axis_label(share, "share"))
    else:
        drawn.get_major_formatter().set_useOffset(False)
    if axis.limits:
        low, high = axis.limits
        margin = 0 if axis.ticks else 0.02 * (high - low)
        set_limits(_placed([low - margin, high + margin], axis))
    drawn.set_tick_params(labelsize="small")
    lines = [*_AXIS_TITLES.get(axis.unit, ()), *axis.notes]
    drawn.set_label_text("\n".join(lines), fontsize="small", parse_math=False)


def _placed(values: Any, axis: Axis) -> Any:
    x = np.asarray(values, float)
    return (x.clip(*_SECONDS) * 1000).astype("datetime64[ms]") if axis.unit == "time" else x
