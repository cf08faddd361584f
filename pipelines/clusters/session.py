"""Where a command or a job works: in this process, unless a flag or ./cluster.yaml names a cluster.

Work checks what it can before it asks for workers, so that a mistake costs no wait. What only a
cluster needs is imported late, since `distributed` and pydantic are slow to load.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from dask_strata.extras import require
from dask_strata.pipelines.clusters import DEFAULT_FILE

if TYPE_CHECKING:
    from distributed import Client

    from dask_strata.pipelines.clusters.watchdog import Watchdog


class Session(ExitStack):
    """One that is `on_current_client` starts no cluster, whatever ./cluster.yaml says."""

    def __init__(
        self, file: str | None = None, profile: str | None = None, on_current_client: bool = False
    ) -> None:
        super().__init__()
        self.asked = file is not None or profile is not None
        self.profile = None
        self._current = None
        self._remote = False
        self._connection: tuple[Client, Watchdog] | None = None
        if on_current_client:
            from dask_strata.graphs.run import current_client

            self._current = current_client()
            self._remote = self._current is not None
        elif self.asked or Path(DEFAULT_FILE).exists():
            from dask_strata.pipelines.clusters import connecting, profiles

            self.profile = connecting.find_profile(file or DEFAULT_FILE, profile)
            self._remote = isinstance(self.profile[0], profiles.Scheduler)

    def needs(self, module: str) -> None:
        """Refuse now if tasks are to run on this machine, and it lacks an optional module."""
        if not self._remote and not find_spec(module):
            require(module)

    def join(self) -> None:
        """Connect now if the cluster is already running, so that it reads the footers too."""
        if self._remote and self.profile:
            self._connection = self.enter_context(self._connected())

    @contextmanager
    def working(self) -> Iterator["Client | None"]:
        if self.profile is None:
            yield self._current
            return
        connection = nullcontext(self._connection) if self._connection else self._connected()
        with connection as (client, watchdog), watchdog.explaining():
            yield client

    @contextmanager
    def _connected(self) -> Iterator[tuple["Client", "Watchdog"]]:
        from dask_strata.pipelines.clusters import connecting
        from dask_strata.pipelines.clusters.watchdog import Watchdog, worker_timeout

        assert self.profile
        timeout = worker_timeout(self.profile[0])
        with connecting.open_profile(*self.profile) as client:
            client.watched = True
            watchdog = Watchdog(client, timeout)
            client_log = logging.getLogger("distributed.client")
            client_log.addFilter(watchdog)
            self.callback(client_log.removeFilter, watchdog)
            with watchdog.watching():
                yield client, watchdog
