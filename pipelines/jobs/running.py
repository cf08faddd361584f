"""Running a job from Python."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from dask_strata.pipelines.clusters.session import Session
from dask_strata.pipelines.jobs.errors import DriftError
from dask_strata.pipelines.jobs.request import Name, Request
from dask_strata.pipelines.jobs.run import perform
from dask_strata.pipelines.plain import to_json
from dask_strata.pipelines.views.findings import verdict


def run_job(
    job: Name | Mapping[str, Any],
    refit: bool = False,
    accept: Name | Iterable[Name] | bool = (),
    dry_run: bool = False,
) -> dict[str, Any]:
    """Run a job once, on the files that are new, as `dask-strata run` does.

    It works on the current Dask client, or in this process if there is none, and from any thread.
    It prints nothing and installs no signal handler.

    Parameters
    ----------
    job
        A job file, or a mapping with the same keys. A mapping's paths are relative to the working
        folder, and it may hold `Path` and `timedelta` objects.
    refit
        Fit the bins again, which changes what their codes mean, and start a warm model afresh.
    accept
        Held or new files to publish in spite of their breaches, each by its path, the end of its
        path, or its partition, such as `"day=2026-03-01"`. With `per`, a file stands for its
        partition. `True` accepts every breach.
    dry_run
        Read and judge the new files, and give the record up to there, but write nothing.

    Returns
    -------
    dict
        The run's record, as in `record.json`, of JSON's types alone. Its `status` is `published`,
        `unchanged`, or `quarantined` while `held` lists anything.

    Raises
    ------
    DriftError
        If a breach kept the run from publishing.
    StrataError
        For a mistake in the job or its files, or a name in `accept` that matches no held or new
        file. If another run holds the output, it is also a `BlockingIOError`.

    See Also
    --------
    connect : A client for the job to work on.

    Examples
    --------
    >>> import dask_strata as ds, pandas as pd
    >>> pd.DataFrame({"delay": [3, 5, 40]}).to_parquet("monday.parquet")
    >>> record = ds.run_job({"sources": "monday.parquet", "output": "published"})
    >>> record["status"], record["new_rows"]
    ('published', 3)
    """
    request = Request.of(job, refit, accept, dry_run)
    with Session(on_current_client=True) as session:
        return outcome(request, session)


def outcome(request: Request, session: Session) -> dict[str, Any]:
    if request.job.stages.train and not request.dry_run:
        session.needs("torch")
    record: dict[str, Any] = json.loads(to_json(perform(request, session)))
    if record["status"] == "drifted":
        raise DriftError(verdict(record), record)
    return record
