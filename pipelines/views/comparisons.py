"""Charts of new rows beside earlier ones: their values, what they miss, and the files before."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from unicodedata import east_asian_width

import numpy as np
import pandas as pd
import pyarrow as pa
from markupsafe import Markup

from dask_strata.columns.ragged import Floats
from dask_strata.drift.common import CommonValues, texts
from dask_strata.drift.gate import Gate
from dask_strata.drift.hiding import hidden, is_hash
from dask_strata.drift.measures import Measures
from dask_strata.drift.profile import DataProfile
from dask_strata.pipelines.sketching import Sketch
from dask_strata.pipelines.views.charts import Axis, Chart, Curve
from dask_strata.pipelines.views.distributions import FAR, FIGURES, distribution_charts, figure_rows
from dask_strata.pipelines.views.markup import table, tag
from dask_strata.pipelines.views.svg import figure, gallery, svg
from dask_strata.pipelines.views.text import percent, shortened

MOST_BARS = 8
_LEFT, _WIDEST, _TOP, _BAR = 112, 184, 18, 8


def bars(
    title: str, names: Sequence[str], series: Mapping[str, Sequence[float]], full: float = 1.0
) -> Markup:
    """A row for each of `names`, with its share in each labelled series. Past `full`, no bars."""
    step = _BAR * len(series) + 6
    parts = [
        tag("text", _fitted(name), x=_LEFT - 4, y=_TOP + step * (row + 0.5), text_anchor="end")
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
    return figure(title, parts, _TOP + step * len(names))


def _fitted(name: str) -> str:
    is_wide = any(east_asian_width(char) in "WF" for char in name[:16])
    return shortened(name, 10 if is_wide else 16)


def common_chart(name: Hashable, series: Mapping[str, CommonValues], salt: str) -> Markup:
    """The values whose shares differ most, the most common, and all others as one."""
    series = dict(zip(series, hidden(list(series.values()), salt), strict=True))
    values = pa.concat_arrays([own.values for own in series.values()]).unique()
    values = values.filter(~is_hash(values))
    shares = np.array([own.counts_of(values) / (own.total or 1) for own in series.values()])
    common = np.argsort(-shares.max(axis=0), kind="stable")
    changed = common[np.argsort(-np.ptp(shares, axis=0)[common], kind="stable")]
    chosen = pd.unique(np.r_[changed[: MOST_BARS // 2], common])[:MOST_BARS]
    chosen = common[np.isin(common, chosen)]
    names = [t if t and t == t.strip() else f"'{t}'" for t in texts(values.take(chosen))]
    shares = shares[:, chosen]
    rest = np.array([own.total > 0 for own in series.values()]) - shares.sum(axis=1)
    # The others may dwarf each single value, and then both get only their figure.
    full = shares.max(initial=0) or 1.0
    if rest.max() > 1e-9 or not names:
        names.append("(all others)" if names else "(all values)")
        shares = np.c_[shares, rest.round(9).clip(0)]
    return bars(shortened(name), names, dict(zip(series, shares.tolist(), strict=True)), full)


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
        [salt] = {own.inventory.salt for own in profiles.values()}
        by_name = {n: {label: own.get(n, nothing) for label, own in common.items()} for n in text}
        yield gallery(common_chart(name, series, salt) for name, series in by_name.items())


def value_table(profiles: Mapping[str, DataProfile], name: Hashable) -> Markup:
    """The extremes and the median of an ordered column, which a chart may leave off its scale."""
    wanted = ["min", "50%", "max"]
    rows = (
        [label, *(figures[FIGURES.index(title)] for title in wanted)]
        for label, own in profiles.items()
        for figures in figure_rows(own.only(pd.Index([name])).summary)
    )
    return table(["", *wanted], rows)


def rows_chart(gate: Gate, history: Measures) -> Markup:
    """The rows of the last files, each with today's limits for its day of the week."""
    rows, limits = history.rows, np.array([gate.rows.at(time) for time in history.times], float)
    # One backfill would flatten all the other files.
    top = FAR * max(np.median(rows), limits.max(), 1)
    notes = [f"off the scale: up to {rows.max():,}"] if rows.max() > top else []
    title = f"Rows in a {'partition' if any(history.partitions) else 'file'}"
    return _over_files(title, np.minimum(rows, top), [*limits.T], "rows", *notes)


def recent_charts(gate: Gate, history: Measures, names: Sequence[Hashable]) -> Iterator[Markup]:
    """Each column's distance in the last files, with today's limits."""
    columns = pd.Index(names, dtype=object)
    places = gate.names.get_indexer(columns)
    limits = gate.distance_limits[places]
    limits[gate.rules.ignored[places] | (limits >= 1)] = np.nan
    for name, y, limit in zip(names, history.of("distance", columns).T, limits, strict=True):
        yield _over_files(shortened(name), y, [np.full(len(y), limit)], "distance")


def _over_files(title: str, y: Floats, limits: Sequence[Floats], label: str, *notes: str) -> Markup:
    ago, known = np.arange(1.0 - len(y), 1), ~np.isnan(y)
    curves = [Curve(label, ago[known], y[known].astype(float))]
    for number, limit in enumerate(own for own in limits if not np.isnan(own).any()):
        shown = [0, -1] if not np.ptp(limit) else slice(None)
        curves.append(Curve("limit" * (not number), ago[shown], limit[shown], series=1))
    top = 1.05 * max(curve.y.max(initial=0) for curve in curves) or 1
    return svg(Chart(title, Axis("file"), Axis("amount", (0, top), notes), curves))
