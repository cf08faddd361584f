"""Our uses of what `distributed` does not promise to keep. A test names each one that breaks."""

import asyncio
from collections.abc import Callable
from typing import Any, Literal

import dask


def running_key() -> Any:
    """The key of the task that this thread is running, or None."""
    from distributed.worker import thread_state

    return getattr(thread_state, "key", None)


def is_cancelled(worker: Any, key: Any) -> bool:
    """Whether nobody wants a running task any more. Dask lets such a task run on."""
    task = worker.state.tasks.get(key)
    closing = worker.status.name in ("closing", "closed", "failed")
    return closing or task is None or task.state not in ("executing", "long-running")


def plugins_of(worker: Any) -> list[Any]:
    return list(worker.plugins.values())


def barriers_of(tasks: dict[Any, Any]) -> list[Any]:
    """The keys of those tasks of a rechunking that end when a shuffle has sent all its pieces."""
    from distributed.shuffle._core import P2PBarrierTask

    return [key for key, task in tasks.items() if isinstance(task, P2PBarrierTask)]


def event_loop(worker_or_client: Any) -> asyncio.AbstractEventLoop:
    loop: asyncio.AbstractEventLoop = worker_or_client.loop.asyncio_loop
    return loop


def client_status(client: Any) -> Literal["running", "connecting", "closing", "closed"]:
    return client.status  # type: ignore[no-any-return]


def make_default(client: Any) -> None:
    """Do for a connected client what `set_as_default` does before that. Closing undoes it."""
    from distributed.client import _set_global_client

    client._set_config = dask.config.set(scheduler="dask.distributed")
    _set_global_client(client)


def scheduler_address(client: Any) -> str:
    """The address that the client dialled, which it knows without asking."""
    return str(client.scheduler.address)


def own_topic(client: Any) -> str:
    """The topic of events that the scheduler keeps for a client, and empties once that has gone."""
    return str(client.id)


def run_within(client: Any, seconds: float, function: Callable[[], Any]) -> None:
    """`client.run`, which has no timeout of its own."""
    client.sync(client.run, function, callback_timeout=seconds)


def add_handler(worker: Any, operation: str, handler: Callable[..., Any]) -> None:
    """Have `handler(comm, ...)` take the messages with this "op" that come to the worker's port."""
    worker.handlers[operation] = handler


async def dial(worker: Any, address: str) -> Any:
    """A new connection to another worker, with this one's certificate."""
    from distributed.comm import connect

    return await connect(address, **worker.connection_args)


def add_dashboard_page(scheduler: Any, name: str, draw: Callable[[], str]) -> None:
    """Serve `draw()` as a page that renews itself, with a tab. Call it on the scheduler."""
    dashboards = [app for app in scheduler.http_application.applications if hasattr(app, "prefix")]
    if not dashboards:
        return
    from distributed.dashboard.scheduler import template_variables
    from tornado.web import RequestHandler

    class Page(RequestHandler):
        def get(self) -> None:
            self.set_header("Refresh", "2")
            self.write(draw())

    if name not in (tabs := template_variables(scheduler)["pages"]):
        scheduler.http_application.add_handlers(".*", [(f"{dashboards[0].prefix}/{name}", Page)])
        tabs.insert(1, name)


# A nested function travels by value, so the process that runs it need not have this release.


def gpu_names_query() -> Callable[[], list[str]]:
    def gpu_names() -> list[str]:
        from distributed.diagnostics import nvml

        return [nvml.one_time()["name"]] * int(nvml.device_get_count())

    return gpu_names


def idle_workers_query() -> Callable[[Any], list[str] | None]:
    def idle_workers(dask_scheduler: Any) -> list[str] | None:
        """The workers' statuses, if tasks are waiting and no worker can get on with them."""
        workers = list(dask_scheduler.workers.values())
        waiting = bool(dask_scheduler.unrunnable or dask_scheduler.queued)
        for worker in workers:
            # A paused worker finishes the task in hand, which may well free its memory.
            in_hand = worker.executing.keys() - worker.long_running
            if worker.status.name == "running" or in_hand:
                return None
            waiting |= len(worker.processing) > len(worker.long_running)
        return [worker.status.name for worker in workers] if waiting else None

    return idle_workers
