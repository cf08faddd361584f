"""A job's output, and the one protocol by which a run publishes to it.

A version is built in full beside the others, and then `current` moves in one step. So whatever
stops a run, `current` is a whole version, whose state describes exactly what it holds. The version
before it stays, for readers that are under way. `disk.py` and `store.py` say how.

Batches never change, and only runs read them. A run does no work for those that stand.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from pathlib import Path

from dask_strata.errors import MissingFileError


class Output(ABC):
    """The output as one run found it, and that run's draft of the next version."""

    #: A local folder for all that the run's own process adds. New batches go in its `batches/`.
    draft: Path
    has_published: bool

    def __init__(self, location: str) -> None:
        self.started = datetime.now(UTC)
        self.run = self.started.strftime("%Y%m%dT%H%M%S.%fZ")
        #: The path or URL of this run's record and report.
        self.log = f"{location}/runs/{self.run}"

    @abstractmethod
    def published(self, name: str) -> str | None:
        """Where to load a stored thing of the published version from, if it has one."""

    def needed(self, name: str) -> str:
        """Likewise, for one that every version has."""
        if path := self.published(name):
            return path
        raise MissingFileError(f"The job's output is damaged: current/{name} is missing.")

    @abstractmethod
    def batch_names(self) -> set[str]: ...

    @abstractmethod
    def batch(self, name: str) -> Path:
        """A local folder with the counts of a published batch."""

    @abstractmethod
    def drafting(self, batches: Collection[str]) -> AbstractContextManager[None]:
        """Make the draft, and leave nothing of it unless the block publishes it.

        The `batches` are those of the published version.
        """

    @abstractmethod
    def carry(self, folder: str, wanted: Callable[[str], bool] = bool) -> None:
        """Put a folder of the published version in the draft, without copying its bytes."""

    @abstractmethod
    def results(self, folder: str) -> str:
        """Where workers write the files of a folder of the draft."""

    @abstractmethod
    def result_paths(self, folder: str) -> dict[str, str]:
        """By name, where each file of such a folder lies, whether it was written or carried."""

    @abstractmethod
    def publish(self, batches: Collection[str]) -> None:
        """Make the draft current, with these batches, old and new."""
