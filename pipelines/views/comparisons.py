"""Charts of new rows beside earlier ones: their values, what they miss, and the files before."""

from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from markupsafe import Markup

from dask_strata.drift.common import CommonValues, texts
from dask_strata.drift.gate import Gate
from dask_strata.drift.measures import Measures
from dask_strata.drift.profile import DataProfile
from dask_strata.pipelines.sketching import Sketch
from dask_strata.pipelines.views.charts import Curve, Floats, chart, gallery
from dask_strata.pipelines.views.distributions import distribution_charts
from dask_strata.pipelines.views.markup import tag
from dask_strata.pipelines.views.text import percent, shortened

MOST_BARS = 8
_LEFT, _WIDEST, _TOP, _BAR = 96, 200, 18, 8


def bars(
    title: str, names: Sequence[str], series: Mapping[str, Sequence[float]], full: float = 1.0
) -> Markup:
    """A row for each of `names`, with its share in each labelled series. Past `full`, no bars."""
    step = _BAR * len(series) + 6
    parts = [
        tag(
            "text", shortened(name, 16), x=_LEFT - 4, y=_TOP + step * (row + 0.5), text_anchor="end"
        )
        for row, name in enumerate(names)
    ]
    for number, (label, shares) in enumerate(series.items()):
        marks = [tag("text", f"■ {label}", x=42 + 110 * number, y=10)]
        for row, share in enumerate(shares):
            top = _TOP + step * row + _BAR * number
            fits = all(own[row] <= full for own in series.values())
            width = round(share / full * _WIDEST, 1) * fits
            marks += [
                tag("rect", x=_LEFT, y=top, width=width, height=_BAR - 1),
                tag("text", percent(share), x=_LEFT + width + 3, y=top + _BAR - 1, class_="small"),
            ]
        parts.append(tag("g", *marks, class_=f"series{number}"))
    box = f"0 0 340 {_TOP + step * len(names)}"
    picture = tag("svg", *parts, viewBox=box, role="img", aria_label=title)
    return tag("figure", tag("figcaption", title), picture)


def common_chart(name: Hashable, series: Mapping[str, CommonValues]) -> Markup:
    """The values that are most common in any of the series, and all the others as one."""
    largest: dict[bytes, tuple[float, str, list[float]]] = {}
    for own in series.values():
        top = own.values[:MOST_BARS]
        shares = np.array([each.counts_of(top) / (each.total or 1) for each in series.values()]).T
        for value, text, row in zip(top.to_pylist(), texts(top), shares, strict=True):
            is_plain = text and text == text.strip()
            largest[value] = -row.max(), text if is_plain else f"'{text}'", row.tolist()
    _, names, rows = (
        zip(*sorted(largest.values())[:MOST_BARS], strict=True) if largest else [()] * 3
    )
    rest = np.array([own.total > 0 for own in series.values()]) - np.sum(rows, axis=0)
    # The others may dwarf each single value, and then both get only their figure.
    full = np.max(rows, initial=0) or 1.0
    if rest.max() > 1e-9 or not rows:
        names, rows = (*names, "(all others)"), (*rows, rest.round(9).clip(0).tolist())
    return bars(
        shortened(name), names, dict(zip(series, zip(*rows, strict=True), strict=True)), full
    )


def value_charts(
    profiles: Mapping[str, DataProfile], names: Sequence[Hashable]
) -> Iterator[Markup]:
    """A gallery of the ordered columns among `names`, and one of the others."""
    sketches = {label: Sketch._of(own.summary) for label, own in profiles.items()}
    text = [n for n in names if any(n in own.inventory.common for own in profiles.values())]
    if ordered := [n for n in names if n not in text]:
        yield distribution_charts(sketches, ordered)
    if text:
        common = {label: own.inventory.common for label, own in profiles.items()}
        nothing = CommonValues.unlisted(0)
        charts = (common_chart(n, {k: c.get(n, nothing) for k, c in common.items()}) for n in text)
        yield gallery(charts)


def recent_charts(gate: Gate, history: Measures, names: Sequence[Hashable]) -> Iterator[Markup]:
    """The rows of the last files, and each column's distance in them, with today's limits."""
    ago = np.arange(1.0 - len(history.rows), 1)

    def over_files(title: str, y: Floats, limits: Sequence[float], label: str) -> Markup:
        known = ~np.isnan(y)
        curves = [Curve(label, ago[known], y[known].astype(float))]
        for number, limit in enumerate(limit for limit in limits if limit == limit):
            level = np.full(2, float(limit))
            curves.append(Curve("limit" * (not number), ago[[0, -1]], level, series=1))
        top = 1.05 * max(curve.y.max(initial=0) for curve in curves) or 1
        return chart(title, curves, _files_ago, _tick, (0, top))

    yield over_files("Rows in a file", history.rows.astype(float), gate.rows or (), "rows")
    columns = pd.Index(names, dtype=object)
    places = gate.names.get_indexer(columns)
    written = gate.rules.distance[places]
    limits = np.where(np.isnan(written), gate.learnt["distance"].limit[places], written)
    limits[gate.rules.ignored[places] | (limits >= 1)] = np.nan
    for name, y, limit in zip(names, history.of("distance", columns).T, limits, strict=True):
        yield over_files(shortened(name), y, [limit], "distance")


def _files_ago(x: float) -> str:
    return "" if x % 1 else f"{-x:.0f} ago" if x else "latest"


def _tick(y: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if y >= size:
            return f"{y / size:g}{suffix}"
    return f"{y:g}"
