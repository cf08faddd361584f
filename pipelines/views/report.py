"""A run's report: one HTML file that needs no other, and stays small for any number of columns."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from markupsafe import Markup

from dask_strata.pipelines.sketching import Sketch
from dask_strata.pipelines.views.distributions import distribution_charts, sketch_table
from dask_strata.pipelines.views.markup import facts, page, table, tag
from dask_strata.pipelines.views.text import counted, shortened
from dask_strata.pipelines.views.training import history_charts, model_facts, model_warnings

MOST_CHARTS = 24
MOST_ROWS = 50
Record = Mapping[str, Any]


def report_page(record: Record, sketches: Mapping[str, Sketch]) -> str:
    """`sketches` are drawn together, by their labels. The table is of the last of them."""
    inputs = record["inputs"]
    sizes = {
        "started": record["started"],
        "files": inputs["files"],
        "rows": record["rows"],
        "new rows": record["new_rows"],
        "feature sets": record["feature_sets"],
        "workers": record["workers"] or "none",
        "seconds": round(record["seconds"]["total"], 1),
    }
    alarm = "" if record["status"] == "published" else " alarm"
    return page(
        Path(record["job"]).name,
        tag("p", verdict(record), class_=f"banner{alarm}", id="status"),
        facts(sizes),
        _section("Drift", *_drift(record["drift"])),
        _section("Distributions", *_distributions(record["drift"], sketches)),
        _section("Bins", *_bins(record["bins"])),
        _section("Training", *_training(record["training"])),
        _section("Files", *_files(inputs)),
        _section("Seconds", facts({k: round(v, 2) for k, v in record["seconds"].items()})),
        _section("Versions", facts(record["versions"])),
    )


def verdict(record: Record) -> str:
    """What the run came to, in a sentence or two."""
    status, drift = record["status"], record["drift"]
    if status == "unchanged":
        return f"Nothing is new among the {counted(record['inputs']['files'], 'file')}."
    if status == "failed":
        return f"The run failed, and published nothing. {record['error']}"
    over = ""
    if drift and drift["exceeded"]:
        over = f" Drift is over the limit of {drift['max_distance']} in {_some(drift['exceeded'])}."
    if status == "drifted":
        return f"Nothing was published.{over}"
    return f"Published {counted(record['rows'], 'row')}, {record['new_rows']:,} of them new.{over}"


def _section(title: str, *parts: Markup) -> Markup:
    return tag("section", tag("h2", title), *parts, id=title.lower()) if parts else Markup()


def _drift(drift: Record | None) -> Iterator[Markup]:
    if drift is None:
        yield tag("p", "Not measured: it takes both earlier files and new ones.")
        return
    yield tag(
        "p",
        "The Kolmogorov-Smirnov distance between the new files and the earlier ones: 0 for equal "
        "distributions, 1 for ones that do not overlap. The true distance is within the error.",
    )
    over = set(drift["exceeded"])
    rows = (
        (
            str(name),
            f"{found['distance']:.4f}",
            f"±{found['error']:.4f}",
            tag("strong", "over the limit", class_="alarm") if name in over else "",
        )
        for name, found in islice(drift["columns"].items(), MOST_ROWS)
    )
    yield table(["column", "distance", "error", ""], rows, len(drift["columns"]) - MOST_ROWS)
    for title, key in (("New columns", "new_columns"), ("Vanished columns", "vanished_columns")):
        if drift[key]:
            yield tag("p", tag("strong", f"{title}: "), _some(drift[key], MOST_ROWS))


def _distributions(drift: Record | None, sketches: Mapping[str, Sketch]) -> Iterator[Markup]:
    if not sketches:
        return
    label, last = list(sketches.items())[-1]
    names = list(dict.fromkeys([*(drift["columns"] if drift else ()), *last.columns]))
    which = f" These are the first {MOST_CHARTS} of {len(names):,} columns, by drift."
    yield tag(
        "p",
        "The share of each column at or below a value, from 0.5% to 99.5%. The true curve lies in "
        "the shaded band." + which * (len(names) > MOST_CHARTS),
    )
    yield distribution_charts(sketches, names[:MOST_CHARTS])
    yield tag("h4", f"Columns of {'the ' * (len(sketches) > 1)}{label}")
    yield sketch_table(last, MOST_ROWS)


def _bins(bins: Record | None) -> Iterator[Markup]:
    if bins:
        age = "fitted in this run" if bins["fitted"] else "frozen from an earlier run"
        yield tag("p", f"At most {bins['n_bins']:,} bins a column, {age}.")
        if bins["unbinned"]:
            yield tag("p", f"Without bins until a refit: {_some(bins['unbinned'], MOST_ROWS)}")


def _training(training: Record | None) -> Iterator[Markup]:
    if training:
        yield facts(model_facts(training))
        yield from model_warnings(training)
        yield history_charts(training["curve"])


def _files(inputs: Record) -> Iterator[Markup]:
    for kind in ("new", "changed", "deleted", "read_again"):
        if names := inputs[kind]:
            rows = ([tag("span", name)] for name in names[:10])
            yield table([f"{kind.replace('_', ' ')}: {len(names):,}"], rows, len(names) - 10)


def _some(names: Sequence[object], most: int = 5) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(f"'{shortened(name)}'" for name in names[:most]) + more
