"""Where a command or a job works: in this process, unless a flag or ./cluster.yaml names a cluster.

Work checks what it can before it asks for workers, so that a mistake costs no wait.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path

from distributed import Client

from dask_strata.extras import require
from dask_strata.graphs.watching import watching_graphs
from dask_strata.pipelines.clusters import connecting
from dask_strata.pipelines.clusters.profiles import Scheduler


class Session(ExitStack):
    def __init__(self, file: str | None = None, profile: str | None = None) -> None:
        super().__init__()
        self.asked = file is not None or profile is not None
        self.profile = None
        self._client: Client | None = None
        if self.asked or Path(connecting.DEFAULT_FILE).exists():
            self.profile = connecting.find_profile(file or connecting.DEFAULT_FILE, profile)

    def needs(self, module: str) -> None:
        """Refuse now if tasks are to run on this machine, and it lacks an optional module."""
        if not self._remote and not find_spec(module):
            require(module)

    @property
    def _remote(self) -> bool:
        return self.profile is not None and isinstance(self.profile[0], Scheduler)

    def join(self) -> None:
        """Connect now if the cluster is already running, so that it reads the footers too."""
        if self._remote:
            self._client = self.enter_context(self.working())

    @contextmanager
    def working(self) -> Iterator[Client | None]:
        if self._client is not None or self.profile is None:
            yield self._client
        else:
            with connecting.open_profile(*self.profile) as client, watching_graphs():
                yield client
