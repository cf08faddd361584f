"""Matplotlib figures of a sketch and of a model's history."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from dask_strata import checks
from dask_strata.errors import InvalidValueError
from dask_strata.extras import require
from dask_strata.pipelines.roles import as_names
from dask_strata.pipelines.sketching import Sketch, summary_of
from dask_strata.pipelines.views import panels as draw
from dask_strata.pipelines.views.groups import group_titles, largest_groups
from dask_strata.pipelines.views.text import percent, shortened
from dask_strata.pipelines.views.training import curves, figures_of
from dask_strata.sketches.groups.summary import GroupSummary

DEFAULT_PANELS = 12
MOST_PANELS = 100
MOST_CURVES = 8
_KINDS = {
    "cdf": (draw.cdf, "share at or below"),
    "histogram": (draw.histogram, "share of the weight"),
    "tail": (draw.tail, "share at or below"),
}


def plot_sketch(
    sketch: Sketch, columns: Hashable | Iterable[Hashable] | None, kind: str | None
) -> Any:
    kinds = ["groups", *_KINDS] if summary_of(sketch).by else list(_KINDS)
    kind = kinds[0] if kind is None else checks.choice("kind", kind, kinds)
    names = sketch.columns[:DEFAULT_PANELS] if columns is None else as_names(columns)
    if not 1 <= len(names) <= MOST_PANELS:
        raise InvalidValueError(f"A plot takes 1 to {MOST_PANELS} columns, not {len(names):,}.")
    summary, notes, legend = summary_of(sketch, names), [], []
    if not summary.n_groups:
        raise InvalidValueError("The sketch has no rows, and so no groups to plot.")
    if columns is None and len(sketch.columns) > len(names):
        notes.append(f"The first {len(names)} of {len(sketch.columns):,} columns")
    if isinstance(summary, GroupSummary) and kind != "groups":
        if summary.n_groups > MOST_CURVES:
            notes.append(f"The {MOST_CURVES} largest of {summary.n_groups:,} groups")
        summary = largest_groups(summary, MOST_CURVES)
        legend = group_titles(summary)
    size = (4.8, 3.8) if summary.by else (3.6, 2.7)
    figure, panels = _panels(len(names), *size)
    for position, (panel, name) in enumerate(zip(panels, names, strict=True)):
        one = summary.take(np.array([position]))
        if isinstance(one, GroupSummary) and kind == "groups":
            draw.groups(panel, one)
        else:
            _KINDS[kind][0](panel, Sketch._of(one))
        # Two dollar signs in a name would otherwise start a formula.
        title = f"{shortened(name, 28)}  (±{percent(one.rank_error.max())})"
        panel.set_title(title, parse_math=False)
    if legend:
        lines = [
            require("matplotlib.lines").Line2D([], [], color=f"C{i}") for i in range(len(legend))
        ]
        for text in panels[0].legend(lines, legend, fontsize="x-small").get_texts():
            text.set_parse_math(False)
    if kind in _KINDS:
        figure.supylabel(_KINDS[kind][1], fontsize="medium")
    if notes:
        figure.suptitle(". ".join(notes), fontsize="medium")
    return figure


def plot_history(model: Any) -> Any:
    """Loss and accuracy or RMSE over the epochs, on training and on validation rows."""
    history = model.history_["curve"]
    figure, panels = _panels(len(figures_of(history)))
    for panel, title in zip(panels, figures_of(history), strict=True):
        for curve in curves(history, title):
            panel.plot(curve.x, curve.y, marker=".", label=curve.label)
        panel.set(title=title, xlabel="epoch")
        panel.legend()
    return figure


def _panels(count: int, width: float = 3.6, height: float = 2.7) -> tuple[Any, list[Any]]:
    pyplot = require("matplotlib.pyplot")
    across = min(count, 3)
    down = -(-count // across)
    figure = pyplot.figure(figsize=(width * across, height * down), layout="constrained")
    if "inline" in pyplot.get_backend():
        # A notebook shows the returned figure, and would show an open one a second time.
        pyplot.close(figure)
    return figure, [figure.add_subplot(down, across, n + 1) for n in range(count)]
