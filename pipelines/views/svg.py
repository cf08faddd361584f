"""Draws a chart as inline SVG, which needs no plotting library and no script."""

from collections.abc import Iterable, Sequence

import numpy as np
from markupsafe import Markup

from dask_strata.columns.ragged import Floats
from dask_strata.pipelines.views.charts import Chart, Curve
from dask_strata.pipelines.views.markup import tag
from dask_strata.pipelines.views.ticks import axis_label, axis_ticks

LEFT, RIGHT, TOP, BOTTOM = 42, 334, 18, 138
Range = tuple[float, float]


def svg(chart: Chart) -> Markup:
    drawn = [curve for curve in chart.curves if len(curve.x)]
    if not drawn:
        return tag("figure", tag("figcaption", chart.title), tag("p", "No finite values."))
    x_range = chart.x.limits or _range([curve.x for curve in drawn])
    sides = [np.r_[band.low, band.high] for curve in drawn for band in curve.bands if len(band.x)]
    y_range = chart.y.limits or _range([*(curve.y for curve in drawn), *sides])

    def points(x: Floats, y: Floats) -> str:
        across, up = _placed(x, x_range, LEFT, RIGHT), _placed(y, y_range, BOTTOM, TOP)
        return " ".join(f"{a:.1f},{b:.1f}" for a, b in zip(across, up, strict=True))

    parts, places = _axes(chart, x_range, y_range), _legend(drawn)
    for curve, (left, baseline) in zip(drawn, places, strict=True):
        marks = [tag("polyline", points=points(curve.x, curve.y))]
        if len(curve.x) == 1:
            across, up = points(curve.x, curve.y).split(",")
            marks.append(tag("circle", cx=across, cy=up, r=2.5))
        for x, low, high, _ in curve.bands:
            marks.append(tag("polygon", points=points(np.r_[x, x[::-1]], np.r_[low, high[::-1]])))
        if curve.label:
            marks.append(tag("text", f"━ {curve.label}", x=left, y=baseline))
        parts.append(tag("g", *marks, class_=f"series{curve.series}"))
    top, notes = places[0][1] - 10, [*chart.x.notes, *chart.y.notes]
    if shades := [band.label for band in drawn[0].bands if band.label]:
        notes.append(f"shaded: {' and '.join(shades)}")
    return figure(chart.title, parts, 156 - top, notes, top)


def _legend(curves: Sequence[Curve]) -> list[tuple[int, int]]:
    """Where each label starts. They stand in columns, and further rows make the picture taller."""
    width = max(97, 6 * max(len(curve.label) for curve in curves) + 24)
    across = max((RIGHT - LEFT) // width, 1)
    last = (len(curves) - 1) // across
    return [
        (LEFT + width * (n % across), 10 - 12 * (last - n // across)) for n in range(len(curves))
    ]


def figure(
    title: str, parts: Iterable[Markup], height: int, notes: Sequence[str] = (), top: int = 0
) -> Markup:
    picture = tag("svg", *parts, viewBox=f"0 {top} 340 {height}", role="img", aria_label=title)
    return tag("figure", tag("figcaption", title), picture, *(tag("small", n) for n in notes))


def gallery(charts: Iterable[Markup]) -> Markup:
    return tag("div", *charts, class_="charts")


def _axes(chart: Chart, x_range: Range, y_range: Range) -> list[Markup]:
    parts = []
    x_ticks, y_ticks = axis_ticks(*x_range, chart.x.unit), axis_ticks(*y_range, chart.y.unit)
    for y, up in zip(y_ticks, _placed(y_ticks, y_range, BOTTOM, TOP).round(1), strict=True):
        parts += [
            tag("line", x1=LEFT, x2=RIGHT, y1=up, y2=up),
            tag(
                "text",
                axis_label(y, chart.y.unit),
                x=LEFT - 4,
                y=f"{up + 3:.1f}",
                text_anchor="end",
            ),
        ]
    for x, across in zip(x_ticks, _placed(x_ticks, x_range, LEFT, RIGHT).round(1), strict=True):
        label = axis_label(x, chart.x.unit)
        # A character is about 6 wide, and the last label must not be cut off.
        middle = min(across, RIGHT + 6 - 3 * len(label))
        parts += [
            tag("line", x1=across, x2=across, y1=TOP, y2=BOTTOM + 3),
            tag("text", label, x=middle, y=BOTTOM + 14, text_anchor="middle"),
        ]
    return parts


def _range(arrays: Sequence[Floats]) -> Range:
    return min(float(a.min()) for a in arrays), max(float(a.max()) for a in arrays)


def _placed(values: Floats, extent: Range, start: int, stop: int) -> Floats:
    low, high = extent
    shares = (values - low) / (high - low) if high > low else np.full(len(values), 0.5)
    return np.asarray(start + shares.clip(0, 1) * (stop - start))
