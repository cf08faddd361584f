"""Training as HTML: its curves, and the live view of a running fit."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from markupsafe import Markup

from dask_strata.pipelines.views.charts import Curve, chart, gallery
from dask_strata.pipelines.views.markup import card, facts, table, tag
from dask_strata.pipelines.views.text import duration, percent

Record = Mapping[str, Any]
#: Each chart's title, and the names of its training and validation figures in a history.
FIGURES = {"Loss": ("loss", "validation_log_loss"), "Accuracy": ("accuracy", "validation_accuracy")}
MOST_POINTS = 300
MOST_SHARDS = 16


def curves(history: Sequence[Record], title: str) -> list[Curve]:
    """The training curve and, if rows were held out, the validation curve, over the epochs."""
    found = []
    for series, label in enumerate(("training", "validation")):
        name = FIGURES[title][series]
        points = np.array([(r["epoch"], r.get(name)) for r in history], float).reshape(-1, 2)
        points = points[np.isfinite(points[:, 1])]
        # Thinned from the end, so that the last point stays.
        x, y = points[:: -(len(points) // MOST_POINTS + 1)][::-1].T
        if len(x):
            found.append(Curve(label, x, y, series=series))
    return found


def history_charts(history: Sequence[Record]) -> Markup:
    epoch = "epoch {:.3g}".format
    labels: dict[str, Callable[[float], str]] = {"Loss": "{:.3g}".format, "Accuracy": percent}
    return gallery(chart(title, curves(history, title), epoch, labels[title]) for title in FIGURES)


def model_facts(summary: Record) -> dict[str, object]:
    accuracy = summary["validation_accuracy"]
    return {
        "classes": summary["classes"],
        "features": summary["features"],
        "training rows": summary["rows"]["training"],
        "epochs": round(summary["epochs"], 2),
        "seconds": round(summary["seconds"]["total"], 1),
        "stop reason": summary["stop_reason"],
        "best validation accuracy": None if accuracy is None else percent(accuracy),
    }


def shard_table(shards: Sequence[Record]) -> Markup:
    rows = []
    for shard in shards[:MOST_SHARDS]:
        start, stop = shard["classes"]
        classes = f"{start:,} to {stop - 1:,}" if stop > start else "none"
        rows.append((shard["rank"], shard["worker"], classes, shard["rows"]))
    return table(["shard", "worker", "classes", "rows"], rows, len(shards) - MOST_SHARDS)


def live_view(reports: Sequence[Record], notes: Sequence[str], status: str) -> Markup:
    """A fit as its reports so far tell it."""
    parts = [tag("p", note) for note in notes]
    if reports:
        parts = [*_standing(reports), *parts]
    return card(status, *parts)


def _standing(reports: Sequence[Record]) -> list[Markup]:
    last = reports[-1]
    speed, left = last["rows_per_second"], last["seconds_left"]
    figures = {
        "epoch": f"{last['epoch']:.2f}",
        "loss": f"{last['loss']:.4g}",
        "accuracy": percent(last["accuracy"]),
        "validation accuracy": percent(last["validation"]["accuracy"])
        if last["validation"]
        else None,
        "rows a second": speed and round(speed),
        "time left": None if left is None else duration(left),
    }
    bar = {} if left is None else {"value": last["elapsed"], "max": last["elapsed"] + left}
    history = [
        {**report, **{f"validation_{k}": v for k, v in (report["validation"] or {}).items()}}
        for report in reports
    ]
    return [
        tag("progress", **bar),
        facts(figures),
        history_charts(history),
        shard_table(last["shards"]),
    ]
