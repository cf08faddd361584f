"""Matplotlib figures of a sketch and of a model's history."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from dask_strata.errors import InvalidValueError
from dask_strata.extras import require
from dask_strata.pipelines.roles import as_names
from dask_strata.pipelines.sketching import Sketch, narrowed
from dask_strata.pipelines.views.distributions import distributions
from dask_strata.pipelines.views.text import percent, shortened
from dask_strata.pipelines.views.training import curves, figures_of

DEFAULT_PANELS = 12
MOST_PANELS = 100


def plot_sketch(sketch: Sketch, columns: Hashable | Iterable[Hashable] | None = None) -> Any:
    """Each column's cumulative distribution, in a band that holds the true one."""
    names = sketch.columns[:DEFAULT_PANELS] if columns is None else as_names(columns)
    if not 1 <= len(names) <= MOST_PANELS:
        raise InvalidValueError(f"A plot takes 1 to {MOST_PANELS} columns, not {len(names):,}.")
    found = distributions(sketch, names, np.linspace(0, 1, 1001))
    errors = narrowed(sketch, names).rank_error
    figure, panels = _panels(len(names))
    for panel, name, one, error in zip(panels, names, found, errors, strict=True):
        x, low, high = one.curve.band or ((), (), ())
        scale = _as_moments if one.unit == "time" else np.asarray
        panel.fill_between(scale(x), low, high, alpha=0.35, linewidth=0)
        panel.plot(scale(one.curve.x), one.curve.y, linewidth=1)
        # Two dollar signs in a name would otherwise start a formula.
        panel.set_title(f"{shortened(name, 28)}  (±{percent(error)})", parse_math=False)
        panel.set(ylim=(-0.02, 1.02), xlabel="seconds" if one.unit == "duration" else "")
        if one.unit == "time":
            brief = require("matplotlib.dates").ConciseDateFormatter
            panel.xaxis.set_major_formatter(brief(panel.xaxis.get_major_locator()))
            panel.tick_params("x", labelsize="small")
    figure.supylabel("share at or below", fontsize="medium")
    if columns is None and len(sketch.columns) > len(names):
        figure.suptitle(f"The first {len(names)} of {len(sketch.columns):,} columns")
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


def _as_moments(seconds: Any) -> Any:
    return (np.asarray(seconds) * 1000).astype("datetime64[ms]")


def _panels(count: int) -> tuple[Any, list[Any]]:
    pyplot = require("matplotlib.pyplot")
    across = min(count, 3)
    down = -(-count // across)
    figure = pyplot.figure(figsize=(3.6 * across, 2.7 * down), layout="constrained")
    if "inline" in pyplot.get_backend():
        # A notebook shows the returned figure, and would show an open one a second time.
        pyplot.close(figure)
    return figure, [figure.add_subplot(down, across, n + 1) for n in range(count)]
