"""Small line charts as inline SVG, which needs no plotting library and no script."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from markupsafe import Markup
from numpy.typing import NDArray

from dask_strata.pipelines.views.markup import tag
from dask_strata.pipelines.views.ticks import round_ticks

Floats = NDArray[np.float64]
LEFT, RIGHT, TOP, BOTTOM = 42, 334, 18, 138


@dataclass(frozen=True, eq=False)
class Curve:
    """Finite points in the order of x, and perhaps a band: its x, lower y and upper y."""

    label: str
    x: Floats
    y: Floats
    band: tuple[Floats, Floats, Floats] | None = None
    #: Which colour, and which place in the legend.
    series: int = 0

    def clipped(self, low: float, high: float) -> Self:
        band = self.band and (self.band[0].clip(low, high), *self.band[1:])
        return replace(self, x=self.x.clip(low, high), band=band)


def chart(
    title: str,
    curves: Sequence[Curve],
    x_label: Callable[[float], str],
    y_label: Callable[[float], str],
    y_range: tuple[float, float] | None = None,
    x_ticks: Callable[[float, float], Floats] = round_ticks,
    note: str = "",
) -> Markup:
    drawn = [curve for curve in curves if len(curve.x)]
    if not drawn:
        return tag("figure", tag("figcaption", title), tag("p", "No finite values."))
    x_range = _range([curve.x for curve in drawn])
    y_range = y_range or _range([curve.y for curve in drawn])

    def points(x: Floats, y: Floats) -> str:
        across, up = _placed(x, x_range, LEFT, RIGHT), _placed(y, y_range, BOTTOM, TOP)
        return " ".join(f"{a:.1f},{b:.1f}" for a, b in zip(across, up, strict=True))

    parts = _axes(x_range, y_range, x_ticks(*x_range), x_label, y_label)
    for curve in drawn:
        marks = [tag("polyline", points=points(curve.x, curve.y))]
        if len(curve.x) == 1:
            across, up = points(curve.x, curve.y).split(",")
            marks.append(tag("circle", cx=across, cy=up, r=2.5))
        if curve.band:
            x, low, high = curve.band
            marks.append(tag("polygon", points=points(np.r_[x, x[::-1]], np.r_[low, high[::-1]])))
        if curve.label:
            marks.append(tag("text", f"━ {curve.label}", x=LEFT + 110 * curve.series, y=10))
        parts.append(tag("g", *marks, class_=f"series{curve.series}"))
    picture = tag("svg", *parts, viewBox="0 0 340 156", role="img", aria_label=title)
    return tag("figure", tag("figcaption", title), picture, tag("small", note) if note else "")


def gallery(charts: Iterable[Markup]) -> Markup:
    return tag("div", *charts, class_="charts")


def _axes(
    x_range: tuple[float, float],
    y_range: tuple[float, float],
    x_ticks: Floats,
    x_label: Callable[[float], str],
    y_label: Callable[[float], str],
) -> list[Markup]:
    parts, y_ticks = [], round_ticks(*y_range)
    for y, up in zip(y_ticks, _placed(y_ticks, y_range, BOTTOM, TOP).round(1), strict=True):
        parts += [
            tag("line", x1=LEFT, x2=RIGHT, y1=up, y2=up),
            tag("text", y_label(y), x=LEFT - 4, y=f"{up + 3:.1f}", text_anchor="end"),
        ]
    for x, across in zip(x_ticks, _placed(x_ticks, x_range, LEFT, RIGHT).round(1), strict=True):
        label = x_label(x)
        # A character is about 6 wide, and the last label must not be cut off.
        middle = min(across, RIGHT + 6 - 3 * len(label))
        parts += [
            tag("line", x1=across, x2=across, y1=TOP, y2=BOTTOM + 3),
            tag("text", label, x=middle, y=BOTTOM + 14, text_anchor="middle"),
        ]
    return parts


def _range(arrays: Sequence[Floats]) -> tuple[float, float]:
    return min(float(a.min()) for a in arrays), max(float(a.max()) for a in arrays)


def _placed(values: Floats, extent: tuple[float, float], start: int, stop: int) -> Floats:
    low, high = extent
    shares = (values - low) / (high - low) if high > low else np.full(len(values), 0.5)
    return start + shares * (stop - start)
