"""Our uses of what `distributed` does not promise to keep. A test names each one that breaks."""

from typing import Any

from distributed.system import MEMORY_LIMIT as MEMORY_LIMIT
from distributed.worker import thread_state


def running_key() -> Any:
    """The key of the task that this thread is running, or None."""
    return getattr(thread_state, "key", None)


def is_cancelled(worker: Any, key: Any) -> bool:
    """Whether nobody wants a running task any more. Dask lets such a task run on."""
    task = worker.state.tasks.get(key)
    closing = worker.status.name in ("closing", "closed", "failed")
    return closing or task is None or task.state not in ("executing", "long-running")
