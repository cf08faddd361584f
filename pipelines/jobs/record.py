"""The record of a run: one JSON object, with the same keys whatever the run came to.

`record.json` is also what `--json` prints. What a run did not reach is `null`.

- `format_version`: 3, which adds keys and the status `quarantined` to 2, as 2 added keys to 1.
- `job`, `run`, `started`: The job file (null for a mapping), the run's name, and its start in UTC.
- `dry_run`: Whether nothing was written, whatever the status says.
- `status`, `error`: `published`, `unchanged`, `quarantined`, `drifted` or `failed`, and why it
  failed. Of a message that may quote rows, only its files and columns are recorded.
- `held`: What is held back, by this run or an earlier one. Each file or partition has its `name`,
  its unpublished `files`, `since` when it is held, and its first `breaches`.
- `accepted`: The files and partitions whose breaches this run was told to accept.
- `last_data`: When data last came, which `max_age` counts from.
- `settings`: The job file with its defaults, less `storage_options` and the credentials in URLs.
- `inputs`: The number of `files` and `bytes`, and the lists `new`, `changed`, `deleted`,
  `read_again` and `left`, which has those that left the window.
- `rows`, `new_rows`, `feature_sets`: Counts over all the files.
- `drift.breaches`: Each with its `file` (or partition, or null for several together), `column`,
  `check`, `value` and `limit`, which is `learnt` unless the job file gives it. For `max_age` those
  are hours, and for `future` days. `n_breaches` counts them, since only 1,000 findings are listed.
  `exceeded` has their columns.
- `drift.notices`: Likewise, with `n_notices`: checks that failed and are not enforced.
- `drift.columns`, `drift.categories`: For all the new files together, each column's `distance`, and
  the `error` that the summaries leave in it.
- `drift.missing`: The `earlier` and the `new` share, for columns that miss any value.
- `drift`: Also `max_distance`, `new_columns`, `vanished_columns`, and the `unchecked` columns with
  their reasons.
- `learning`: The measured `files` that limits are learnt from, and how many are `needed`.
- `bins`: `n_bins`, whether they were `fitted` in this run, and the `unbinned` columns.
- `training`: `classes`, `features`, `rows`, `epochs`, `stop_reason`, `seconds`, `warnings`, the
  best `validation_accuracy`, the `curve`, and whether it was a `warm_start`. Regression has the
  best `validation_rmse`, and no classes or accuracy.
- `seconds`: By stage, and in `total`.
- `workers`, `versions`: The number of workers, and the versions of Python and the main packages.
"""

import platform
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib import metadata
from typing import Any

from dask_strata import urls
from dask_strata.pipelines.jobs.output import Output
from dask_strata.pipelines.jobs.request import Request
from dask_strata.pipelines.jobs.state import Plan
from dask_strata.sources.files import File

Record = dict[str, Any]
VERSION = 3
PACKAGES = ("dask-strata", "dask", "distributed", "numpy", "pandas", "pyarrow", "torch")


def new_record(request: Request, output: Output, files: Sequence[File], plan: Plan) -> Record:
    """What is known before any file is read. The stages fill in the rest."""
    changed = set(plan.changed)
    return {
        "format_version": VERSION,
        "job": request.path,
        "dry_run": request.dry_run,
        "run": output.run,
        "started": output.started.isoformat(timespec="seconds"),
        "status": None,
        "error": None,
        "settings": request.job.public(),
        "inputs": {
            "files": len(files),
            "bytes": sum(file.size for file in files),
            "new": [f.name for f in (*plan.compacted, *plan.fresh) if f.name not in changed],
            "changed": plan.changed,
            "deleted": plan.deleted,
            "left": plan.left,
            "read_again": [file.name for file in plan.again],
        },
        "versions": dict(_versions()),
        "seconds": {},
        "held": [],
        "accepted": [],
        **dict.fromkeys(["workers", "rows", "new_rows", "feature_sets", "last_data"]),
        **dict.fromkeys(["drift", "learning", "bins", "training"]),
    }


def failure(error: Exception, names: Sequence[str]) -> str:
    """What to record of an error. Of a message that may quote rows, only the `names` in it."""
    kind, message = type(error).__name__, str(error)
    if isinstance(error, OSError | MemoryError | ImportError):
        return urls.redacted(message) or kind
    named = ", ".join(name for name in dict.fromkeys(names) if name in message)
    about = f" about {named}" if named else ""
    return f"{kind}{about}. Its message may quote rows, so it is only on the run's standard error."


@cache
def _versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found
