"""A fit's progress as a bar on the dashboard's status page, which can show only counts of tasks.

Each percent still to come is a task that waits for a worker rank, and so takes no thread. When it
is reached, a task that ends at once takes its place.
"""

import uuid
from typing import Any

from distributed import Client, Future, span

_PREFIX = "train_percent"
#: A shorter fit is over before anyone has looked.
_LEAST_SECONDS = 2.0


class StatusBar:
    """The bar of one gang, whose first rank is `rank`. Its tasks go when it is dropped."""

    def __init__(self, client: Client, rank: Future, worker: str) -> None:
        self._client, self._rank, self._worker = client, rank, worker
        self._waiting: list[Future] = []
        self._done: list[Future] = []

    def show(self, seconds: float, seconds_left: float) -> None:
        if not self._waiting:
            if seconds_left < _LEAST_SECONDS:
                return
            # Pinned, so that the rank's model is sent to no other worker.
            self._waiting = self._submit([self._rank] * 100, workers=[self._worker])
        reached = min(int(100 * seconds / (seconds + seconds_left or 1)), 99)
        if (n_new := reached - len(self._done)) > 0:
            del self._waiting[:n_new]
            self._done += self._submit([None] * n_new)

    def _submit(self, inputs: list[Any], **options: Any) -> list[Future]:
        keys = [f"{_PREFIX}-{uuid.uuid4().hex}" for _ in inputs]
        with span("strata", "train"):
            return list(self._client.map(bool, inputs, key=keys, **options))
