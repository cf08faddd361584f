"""A run's report: one HTML file that needs no other, and stays small for any number of columns.

It answers what broke, where, and against what, in that order.
"""

from collections.abc import Hashable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import pandas as pd
from markupsafe import Markup

from dask_strata.pipelines.jobs.counts import Counts
from dask_strata.pipelines.jobs.drift import Comparison
from dask_strata.pipelines.views import findings
from dask_strata.pipelines.views.comparisons import (
    bars,
    recent_charts,
    rows_chart,
    value_charts,
    value_table,
)
from dask_strata.pipelines.views.distributions import sketch_table
from dask_strata.pipelines.views.findings import Record, some
from dask_strata.pipelines.views.markup import facts, page, table, tag
from dask_strata.pipelines.views.svg import gallery
from dask_strata.pipelines.views.text import counted, percent, shortened
from dask_strata.pipelines.views.training import history_charts, model_facts, model_warnings

MOST_CHARTS = 24
MOST_ROWS = 50
_UNCHECKED = {
    "keep": "Listed under keep, so only missing values are checked",
    "partition key": "Names the partition",
    "weights": "The weights",
    "ignored": "Set to ignore",
    "no earlier values": "No earlier values to compare with",
    "no common values": "Hardly a value repeats, so one can only be missing or become common",
    "no limit yet": "In too few files to learn a limit",
    "any distance": "No distance can pass the limit",
}


def report_page(record: Record, shown: Comparison | Counts | None) -> str:
    """`shown` is all the files if none was compared, and None if the run failed before that."""
    inputs, drift = record["inputs"], record["drift"]
    sizes = {
        "started": record["started"].replace("T", " ").replace("+00:00", " UTC"),
        "files": inputs["files"],
        "new or changed files": len(inputs["new"]) + len(inputs["changed"]),
        "rows": record["rows"],
        "new rows": record["new_rows"],
        "took": f"{record['seconds']['total']:.1f} s",
    }
    is_good = record["status"] == "published" and not (drift and drift["breaches"])
    comparison = shown if isinstance(shown, Comparison) else None
    compared = list(_unusual(record, comparison)) if drift else []
    if comparison and drift:
        compared += _compared(record, comparison)
    else:
        why = tag("p", "Not measured: it takes both earlier files and new ones.")
        compared.append(_section("Drift", why))
        if isinstance(shown, Counts):
            compared.append(_section("Distributions", *_distributions({"all files": shown}, [])))
    where = f"on {counted(record['workers'], 'worker')}" if record["workers"] else "in one process"
    return page(
        Path(record["job"] or record["settings"]["output"]).name,
        tag("p", findings.verdict(record), class_="banner" + " alarm" * (not is_good), id="status"),
        *(tag("p", note, id="learning") for note in filter(None, [findings.learning(record)])),
        facts(sizes),
        _section("Held back", *_held(record)),
        *compared,
        _section("Bins", *_bins(record["bins"])),
        _section("Training", *_training(record["training"])),
        _section("Files", *_files(inputs)),
        _section(
            "This run",
            tag("p", f"It ran {where}. The seconds of each step, and the versions:"),
            facts({k: round(v, 2) for k, v in record["seconds"].items()}),
            facts(record["versions"]),
        ),
    )


def _section(title: str, *parts: Markup) -> Markup:
    name = title.lower().replace(" ", "-")
    return tag("section", tag("h2", title), *parts, id=name) if parts else Markup()


def _held(record: Record) -> Iterator[Markup]:
    if entries := record["held"]:
        yield tag("p", "These stay unpublished until they are mended, deleted or accepted.")
        rows = (
            (
                tag("span", findings.file_name(record, {"file": own["name"]})),
                f"{len(own['files']):,}",
                own["since"].replace("T", " ").replace("+00:00", " UTC"),
            )
            for own in entries[:MOST_ROWS]
        )
        yield table(["file or partition", "files", "since"], rows, len(entries) - MOST_ROWS)
        reasons = [found for own in entries for found in own["breaches"]]
        yield _findings(record, reasons, len(reasons))


def _unusual(record: Record, found: Comparison | None) -> Iterator[Markup]:
    drift = record["drift"]
    why = tag("p", "These stop no run, since the job file does not ask for their checks.")
    for key, title, notes in (("breaches", "Breaches", []), ("notices", "Also unusual", [why])):
        if drift[key]:
            listed = _findings(record, drift[key], drift[f"n_{key}"])
            examples = _examples(record, found, enforced=key == "breaches") if found else ()
            yield _section(title, *notes, listed, *examples)


def _compared(record: Record, found: Comparison) -> Iterator[Markup]:
    drift = record["drift"]
    distances = drift["columns"] | drift["categories"]
    by_drift = sorted(distances, key=lambda name: -distances[name]["distance"])
    names = list(dict.fromkeys([*(n for n in drift["exceeded"] if n in distances), *by_drift]))
    yield _section("Drift", *_drift(drift, names))
    yield _section("Missing values", *_missing(drift["missing"]))
    both = {"earlier files": found.earlier, "new files": found.new}
    yield _section("Distributions", *_distributions(both, names))
    if len((history := found.history).rows) > 1:
        kind = "partitions" if any(history.partitions) else "files"
        what = (
            f"The last {len(history.rows)} {kind}, each against those before it, and today's "
            "limits. A small one is allowed a larger distance."
        )
        by_column = recent_charts(found.gate, history, names[:MOST_CHARTS])
        charts = gallery([rows_chart(found.gate, history), *by_column])
        yield _section("Recent files", tag("p", what), charts)
    yield _section("Not checked", *_unchecked(record))


def _findings(record: Record, listed: Sequence[Record], count: int) -> Markup:
    rows = (
        (
            tag("span", findings.file_name(record, found)),
            "" if found["column"] is None else str(found["column"]),
            findings.what(found),
            tag("strong", findings.value(found), class_="alarm"),
            findings.limit_and_kind(found),
        )
        for found in listed[:MOST_ROWS]
    )
    header = ["file", "column", "what", "value", "limit"]
    return tag("div", table(header, rows, count - MOST_ROWS), class_="findings")


def _examples(record: Record, found: Comparison, *, enforced: bool) -> Iterator[Markup]:
    """Each column in the one file where it is worst, which other new files would dilute."""
    earlier, charts = found.gate.earlier, []
    if any(own.check == "rows" and own.enforced == enforced for own in found.judgement.findings):
        charts.append(rows_chart(found.gate, found.history))
    for name, (finding, file) in found.judgement.examples.items():
        if finding.enforced != enforced:
            continue
        label = shortened(findings.file_name(record, finding._asdict()).rpartition("/")[2], 32)
        if finding.check in ("vanished", "missing"):
            [before] = earlier.inventory.missing_shares(pd.Index([name]))
            now = 1 - file.inventory.filled.sum() / file.summary.n_rows
            series = {"earlier files": [before], label: [now]}
            charts.append(bars(shortened(name), ["missing"], series))
        else:
            both = {"earlier files": earlier, label: file}
            figures = [value_table(both, name)] if name in file.summary.names else []
            charts.append(tag("div", *value_charts(both, [name]), *figures, class_="example"))
    if charts:
        yield gallery(charts)


def _drift(drift: Record, names: Sequence[Hashable]) -> Iterator[Markup]:
    yield tag(
        "p",
        "How far all the new files together lie from the earlier ones: 0 for equal distributions, "
        "1 for ones that do not overlap. For numbers and times it is the largest gap between the "
        "two curves below. For text and the label it is the share of rows that would have to "
        "change their value, with rare values taken as one. The error is what the summaries "
        "leave open.",
    )
    over, distances = set(drift["exceeded"]), drift["columns"] | drift["categories"]
    rows = (
        (
            str(name),
            f"{distances[name]['distance']:.4f}",
            f"±{distances[name]['error']:.4f}",
            tag("strong", "over the limit", class_="alarm") if name in over else "",
        )
        for name in names[:MOST_ROWS]
    )
    yield table(["column", "distance", "error", ""], rows, len(names) - MOST_ROWS)
    for title, key in (("New columns", "new_columns"), ("Vanished columns", "vanished_columns")):
        if drift[key]:
            yield tag("p", tag("strong", f"{title}: "), some(drift[key], MOST_ROWS))


def _missing(shares: Record) -> Iterator[Markup]:
    if not shares:
        yield tag("p", "No column misses a value, in the earlier files or the new ones.")
        return
    rows = (
        (str(name), percent(own["earlier"]), percent(own["new"]))
        for name, own in islice(shares.items(), MOST_ROWS)
    )
    yield table(["column", "earlier files", "new files"], rows, len(shares) - MOST_ROWS)


def _distributions(counts: dict[str, Counts], first: Sequence[Hashable]) -> Iterator[Markup]:
    """The labelled `counts` are drawn together. The table is of the last of them."""
    label, last = list(counts.items())[-1]
    names = list(dict.fromkeys([*first, *last.sketch.columns, *last.inventory.common]))
    which = f" These are the first {MOST_CHARTS} of {len(names):,} columns."
    which *= len(names) > MOST_CHARTS
    yield tag(
        "p",
        "Curves give the share of a column at or below a value, from 0.5% to 99.5%, and the true "
        "curve lies in the shaded band. Bars give the shares of the most common and the most "
        f"changed values.{which}",
    )
    yield from value_charts({k: own.profile for k, own in counts.items()}, names[:MOST_CHARTS])
    if len(last.sketch.columns):
        yield tag("h4", f"Columns of {'the ' * (len(counts) > 1)}{label}")
        yield sketch_table(last.sketch, MOST_ROWS)


def _unchecked(record: Record) -> Iterator[Markup]:
    for reason, words in _UNCHECKED.items():
        if names := [name for name, own in record["drift"]["unchecked"].items() if own == reason]:
            yield tag("p", tag("strong", f"{words}: "), some(names, MOST_ROWS))
    if record["settings"]["columns"]:
        yield tag("p", "Any column that the job file does not name.")


def _bins(bins: Record | None) -> Iterator[Markup]:
    if bins:
        age = "fitted in this run" if bins["fitted"] else "frozen from an earlier run"
        yield tag("p", f"At most {bins['n_bins']:,} bins a column, {age}.")
        if bins["unbinned"]:
            yield tag("p", f"Without bins until a refit: {some(bins['unbinned'], MOST_ROWS)}")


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
