"""Small line charts as inline SVG, which needs no plotting library and no script."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from markupsafe import Markup
from numpy.typing import NDArray

from dask_strata.pipelines.views.markup import tag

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


def chart(
    title: str,
    curves: Sequence[Curve],
    x_label: Callable[[float], str],
    y_label: Callable[[float], str],
    y_range: tuple[float, float] | None = None,
) -> Markup:
    drawn = [curve for curve in curves if len(curve.x)]
    if not drawn:
        return tag("figure", tag("figcaption", title), tag("p", "No finite values."))
    x_range = _range([curve.x for curve in drawn])
    y_range = y_range or _range([curve.y for curve in drawn])

    def points(x: Floats, y: Floats) -> str:
        across, up = _placed(x, x_range, LEFT, RIGHT), _placed(y, y_range, BOTTOM, TOP)
        return " ".join(f"{a:.1f},{b:.1f}" for a, b in zip(across, up, strict=True))

    parts = _axes(x_range, y_range, x_label, y_label)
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
    return tag("figure", tag("figcaption", title), picture)


def gallery(charts: Iterable[Markup]) -> Markup:
    return tag("div", *charts, class_="charts")


def _axes(
    x_range: tuple[float, float],
    y_range: tuple[float, float],
    x_label: Callable[[float], str],
    y_label: Callable[[float], str],
) -> list[Markup]:
    parts = []
    for share, anchor in ((0.0, "start"), (0.5, "middle"), (1.0, "end")):
        x, y = (low * (1 - share) + high * share for low, high in (x_range, y_range))
        across, up = LEFT + share * (RIGHT - LEFT), BOTTOM + share * (TOP - BOTTOM)
        parts += [
            tag("line", x1=LEFT, x2=RIGHT, y1=up, y2=up),
            tag("text", y_label(y), x=LEFT - 4, y=up + 3, text_anchor="end"),
            tag("text", x_label(x), x=across, y=BOTTOM + 14, text_anchor=anchor),
        ]
    return parts


def _range(arrays: Sequence[Floats]) -> tuple[float, float]:
    return min(float(a.min()) for a in arrays), max(float(a.max()) for a in arrays)


def _placed(values: Floats, extent: tuple[float, float], start: int, stop: int) -> Floats:
    low, high = extent
    shares = (values - low) / (high - low) if high > low else np.full(len(values), 0.5)
    return start + shares * (stop - start)
