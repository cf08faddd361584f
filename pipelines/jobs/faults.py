"""After a failed attempt: which new files cannot be read, or do not fit the others' types.

Each new file is read alone, so a night on which nothing fails pays nothing for this.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from dask_strata.drift.gate import Finding
from dask_strata.errors import (
    MACHINE_ERRNOS,
    FileAccessError,
    InvalidTypeError,
    InvalidValueError,
    MissingFileError,
    UnknownColumnError,
)
from dask_strata.graphs.drift import profile_of
from dask_strata.pipelines.dataset import feed_for
from dask_strata.pipelines.jobs import reading
from dask_strata.pipelines.jobs.counts import Counts
from dask_strata.pipelines.jobs.spec import JobSpec
from dask_strata.sources.files import File

_OF_INPUT = (
    InvalidValueError, InvalidTypeError, UnknownColumnError, FileAccessError, MissingFileError
)  # fmt: skip


class Fault(NamedTuple):
    finding: Finding
    #: It may quote rows.
    message: str
    #: Whether it may pass while the file stays as it is, as a lack of permission does.
    may_pass: bool


def is_of_input(error: Exception) -> bool:
    return isinstance(error, _OF_INPUT) and getattr(error, "errno", None) not in MACHINE_ERRNOS


def find(
    job: JobSpec,
    cause: Exception,
    others: Sequence[File],
    earlier: Counts | None,
    salt: str,
    new: Sequence[File],
) -> dict[str, Fault]:
    """By the file's name. `earlier` counts the `others`. Where types clash, most files win."""
    found, alike = {}, dict[Hashable, tuple[Counts, list[File]]]()

    def blame(files: Sequence[File], check: str, error: Exception, columns: Sequence[str]) -> None:
        if not is_of_input(error):
            raise error
        column = next((name for name in columns if repr(name) in str(error)), None)
        for file in files:
            finding = Finding(file.name, column, check, 0, 0, False, True)
            may_pass = isinstance(error, OSError) or error in (cause, file.problem)
            found[file.name] = Fault(finding, str(error), may_pass)

    for file in new:
        try:
            if str(cause) == str(file.changed()):
                raise cause  # Its new content may well read.
            data = reading.open_files(job, [file], whole=False)
            profile = profile_of(feed_for(data), reading.watched_in(job, data, salt))
            counts = reading.counts_of(job, data, profile)
        except Exception as error:
            blame(
                [file], "types" if isinstance(file.problem, TypeError) else "unreadable", error, []
            )
            continue
        types = frozenset(data.dtypes.astype(str).items()), frozenset(profile.inventory.with_values)
        alike.setdefault(types, (counts, []))[1].append(file)
    if others and not alike:
        # A mistake in the job file would spoil the published files too, and this raises it.
        reading.open_files(job, others[-1:], whole=False)
    if found:
        return found
    fitting = list(others)
    if fitting:
        reading.open_files(job, fitting, whole=False)
    for counts, files in sorted(alike.values(), key=lambda own: -len(own[1])):
        try:
            reading.open_files(job, [*fitting, files[0]], whole=False)
            if earlier:
                reading.check_types(job, [*fitting, files[0]], earlier, counts)
            earlier = earlier.merge(counts) if earlier else counts
            fitting.append(files[0])
        except Exception as error:
            blame(files, "types", error, list(counts.index.features))
    return found
