"""`dask-strata run`."""

import warnings
from collections.abc import Iterator

from dask_strata.errors import InvalidValueError, listing
from dask_strata.pipelines.cli.common import Result, table_lines
from dask_strata.pipelines.cli.exits import DRIFTED, QUARANTINED
from dask_strata.pipelines.clusters.session import Session
from dask_strata.pipelines.jobs.errors import DriftError
from dask_strata.pipelines.jobs.record import Record
from dask_strata.pipelines.jobs.request import Request
from dask_strata.pipelines.jobs.running import outcome
from dask_strata.pipelines.summaries import model_lines
from dask_strata.pipelines.views.findings import breaches, held, learning, summary, verdict
from dask_strata.pipelines.views.text import counted

MOST_ROWS = 10


def run(
    session: Session, job: str, refit: bool, accept: list[str], accept_drift: bool, dry_run: bool
) -> Result:
    if accept and accept_drift:
        raise InvalidValueError("--accept-drift accepts every file, so leave out --accept.")
    request = Request.of(job, refit, accept_drift or accept, dry_run, tell=warnings.warn)
    try:
        record = outcome(request, session)
    except DriftError as error:
        advice = "To publish all the same, run once with --accept FILE or --accept-drift."
        advice *= any(own["check"] != "max_age" for own in error.record["drift"]["breaches"])
        return Result(error.record, _details(error.record), (DRIFTED, f"{error} {advice}".strip()))
    if record["status"] == "quarantined":
        advice = "Mend or delete what is held, or run once with --accept FILE."
        lines = [summary(record), *_details(record)]
        return Result(record, lines, (QUARANTINED, f"{held(record)} {advice}"))
    if record["settings"]["stages"]["drift"]["action"] == "warn" and _is_breached(record):
        warnings.warn(breaches(record), stacklevel=1)
    return Result(record, [verdict(record), *_details(record)])


def _is_breached(record: Record) -> bool:
    return bool(record["drift"] and record["drift"]["breaches"])


def _details(record: Record) -> Iterator[str]:
    if drift := record["drift"]:
        both = (drift["columns"] | drift["categories"]).items()
        largest = sorted(both, key=lambda item: -item[1]["distance"])[:MOST_ROWS]
        if rows := [[name, f"{c['distance']:.4f}", f"{c['error']:.4f}"] for name, c in largest]:
            yield from table_lines(["column", "drift", "error"], rows)
        for kind in ("new", "vanished"):
            if names := drift[f"{kind}_columns"]:
                yield f"{kind.capitalize()} columns: {listing(names)}"
        if drift["notices"]:
            yield f"Unusual, but stopping no run: {counted(drift['n_notices'], 'finding')}."
    yield from filter(None, [learning(record)])
    if record["bins"] and record["bins"]["unbinned"]:
        yield f"Without bins until --refit: {listing(record['bins']['unbinned'])}"
    if record["training"]:
        yield from model_lines(record["training"])
    if not record["dry_run"] and (record["status"] != "unchanged" or drift):
        yield f"Report: {record['settings']['output']}/runs/{record['run']}/report.html"
