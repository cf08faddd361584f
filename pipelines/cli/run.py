"""`dask-strata run`."""

import warnings
from collections.abc import Iterator
from pathlib import Path

from dask_strata.errors import listing
from dask_strata.pipelines.cli.common import Result, table_lines
from dask_strata.pipelines.cli.exits import DRIFTED
from dask_strata.pipelines.clusters.session import Session
from dask_strata.pipelines.jobs.record import Record
from dask_strata.pipelines.jobs.run import run_job
from dask_strata.pipelines.summaries import model_lines
from dask_strata.pipelines.views.findings import breaches, learning, verdict
from dask_strata.pipelines.views.text import counted

MOST_ROWS = 10


def run(session: Session, job: str, refit: bool, accept_drift: bool) -> Result:
    record = run_job(Path(job), session, refit=refit, accept_drift=accept_drift)
    if record["status"] == "drifted":
        advice = "To publish all the same, run once with --accept-drift."
        return Result(record, _details(record), (DRIFTED, f"{verdict(record)} {advice}"))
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
    if record["status"] != "unchanged":
        yield f"Report: {Path(record['settings']['output'], 'runs', record['run'], 'report.html')}"
