"""What a caller asks of one run."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from dask_strata.errors import InvalidTypeError, InvalidValueError
from dask_strata.pipelines.jobs.spec import JobSpec, read_job

logger = logging.getLogger(__name__)

Name = str | os.PathLike[str]


@dataclass(frozen=True)
class Request:
    job: JobSpec
    #: Of the job file, if there is one.
    path: str | None
    refit: bool
    #: The files whose breaches are let through, or True for all.
    accept: tuple[str, ...] | bool
    dry_run: bool
    #: Takes the messages that may quote rows, and so stay out of the record.
    tell: Callable[[str], Any]

    @classmethod
    def of(
        cls,
        job: Name | Mapping[str, Any],
        refit: bool,
        accept: Name | Iterable[Name] | bool | None,
        dry_run: bool,
        tell: Callable[[str], Any] = logger.info,
    ) -> Self:
        spec = read_job(job)
        for name, flag in (("refit", refit), ("dry_run", dry_run)):
            # A scheduler's templates give text, and "False" is true.
            if flag not in (True, False):
                raise InvalidTypeError(f"{name} must be True or False, not {flag!r:.80}.")
        if refit and not (spec.stages.bin or (spec.stages.train and spec.stages.train.warm_start)):
            raise InvalidValueError(
                "--refit starts the bins or a warm model afresh, but the job has no bin stage, and "
                "no warm_start."
            )
        path = None if isinstance(job, Mapping) else os.path.abspath(job)
        return cls(spec, path, bool(refit), accept is True or _names(accept), bool(dry_run), tell)


def _names(given: Any) -> tuple[str, ...]:
    if given is None or given is False:
        return ()
    try:
        return tuple(map(os.fsdecode, [given] if isinstance(given, str | os.PathLike) else given))
    except TypeError:
        raise InvalidTypeError(
            f"accept must be the names of files, or True, not {given!r:.80}."
        ) from None
