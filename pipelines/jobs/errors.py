"""The refusals of a run. The command line needs them before it has imported anything heavy."""

from typing import Any

from dask_strata.errors import StrataError


class JobRunningError(StrataError, BlockingIOError):
    """Another run holds the job's output folder."""


class DriftError(StrataError, ValueError):
    """A breach kept a job from publishing. The message names the file, the column and the check.

    Attributes
    ----------
    record
        The run's record, whose `status` is `drifted`.

    See Also
    --------
    run_job : Raises it.

    Examples
    --------
    >>> import dask_strata as ds, pandas as pd
    >>> job = {"sources": "x.csv", "output": "out", "stages": {"drift": {"max_distance": 0.2}}}
    >>> pd.DataFrame({"km": range(100)}).to_csv("x.csv", index=False)
    >>> _ = ds.run_job(job)
    >>> pd.DataFrame({"km": range(0, 10_000, 100)}).to_csv("x.csv", index=False)
    >>> try:
    ...     ds.run_job(job)
    ... except ds.DriftError as error:
    ...     print(error.record["drift"]["exceeded"])
    ['km']
    """

    def __init__(self, message: str, record: dict[str, Any] | None = None) -> None:
        # Pickle calls this with the message alone, and then sets the attributes.
        super().__init__(message)
        self.record = record or {}
