"""A column's distribution as a curve, inside a band that is proven to hold the true one."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from markupsafe import Markup

from dask_strata.pipelines.sketching import Sketch, narrowed
from dask_strata.pipelines.views.charts import Curve, Floats, chart, gallery
from dask_strata.pipelines.views.markup import table
from dask_strata.pipelines.views.text import percent, shortened, shown


@dataclass(frozen=True, eq=False)
class Distribution:
    """A curve of the share at or below x. For times and durations, x counts seconds."""

    curve: Curve
    unit: str

    def label(self, x: float) -> str:
        if self.unit == "time":
            return str(np.datetime64(round(x), "s")).replace("T", " ")[:-3]
        return shown(float(f"{x:.5g}")) + (" s" if self.unit == "duration" else "")


def distributions(sketch: Sketch, names: Sequence[Hashable], shares: Floats) -> list[Distribution]:
    """One for each of `names`, through the quantiles at the rising `shares`."""
    chosen = narrowed(sketch, names)
    quantiles = chosen.quantile(shares)
    found = []
    for position, error in enumerate(chosen.rank_error):
        values, unit = _as_numbers(quantiles.iloc[:, position])
        finite = np.abs(values) < 1e300  # No axis can span the largest floats.
        x, q = values[finite], shares[finite]
        # Between two quantiles, the true share lies between theirs, give or take the error.
        low, high = (np.repeat(side, 2).clip(0, 1) for side in (q[:-1] - error, q[1:] + error))
        found.append(Distribution(Curve("", x, q, (np.repeat(x, 2)[1:-1], low, high)), unit))
    return found


def _as_numbers(column: pd.Series) -> tuple[Floats, str]:
    known = column.dropna()
    sample: Any = known.iloc[0] if len(known) else 0
    if hasattr(sample, "year"):
        seconds = [_seconds(value) for value in known]
        return pd.Series(seconds, known.index).reindex(column.index).to_numpy(), "time"
    convert: Callable[[Any], float] = float
    unit = "number"
    if hasattr(sample, "total_seconds"):
        convert, unit = type(sample).total_seconds, "duration"
    elif hasattr(sample, "hour"):
        convert, unit = _seconds_of_day, "duration"
    return np.array([np.nan if pd.isna(v) else convert(v) for v in column], float), unit


def _seconds_of_day(time: Any) -> float:
    return float(3600 * time.hour + 60 * time.minute + time.second + time.microsecond / 1e6)


def _seconds(moment: Any) -> float:
    """Seconds from 1970 to what the moment's own clock shows."""
    return float(pd.Timestamp(moment).tz_localize(None).timestamp())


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
    return gallery(
        chart(shortened(name), [d.curve for d in found], found[0].label, percent, (0, 1))
        for name, found in by_name.items()
    )


def sketch_table(sketch: Sketch, most: int) -> Markup:
    """The first columns' counts, quartiles and error."""
    part = narrowed(sketch, sketch.columns[:most])
    quartiles = part.quantile([0, 0.25, 0.5, 0.75, 1])
    facts = zip(part.columns, part.dtypes, part.count, part.missing, part.rank_error, strict=True)
    rows = (
        (str(name), str(dtype), count, missing, *quartiles.iloc[:, i], percent(error))
        for i, (name, dtype, count, missing, error) in enumerate(facts)
    )
    header = ["column", "type", "count", "missing", "min", "25%", "50%", "75%", "max", "rank error"]
    return table(header, rows, len(sketch.columns) - most)
