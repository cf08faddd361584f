"""Where graphs run: on the current client's workers if there is one, else in this process."""

import os
import sys
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

import dask
import dask.threaded
from dask.system import CPU_COUNT

from dask_strata import device
from dask_strata.errors import AsynchronousClientError
from dask_strata.graphs.layers import Layer
from dask_strata.graphs.memory import MEMORY_LIMIT
from dask_strata.graphs.private_dask import chosen_scheduler, forget_thread_pools, scheduler_in_task
from dask_strata.graphs.private_distributed import plugins_of

if TYPE_CHECKING:
    from distributed import Client

#: In a forked child, the clients of its ancestors. Their connections and threads are not its own.
_inherited: list["Client"] = []


def _distributed() -> Any:
    """The package, if it is imported. Until then there is no client or worker, and it is slow."""
    return import_module("distributed") if "distributed" in sys.modules else None


def _after_fork() -> None:
    """A child has Dask's thread pools without their threads, and would wait on them for ever."""
    forget_thread_pools()
    with suppress(ValueError):
        # Importing here could wait for ever, on a lock that another thread of the parent held.
        if client := getattr(sys.modules.get("distributed"), "Client", None):
            _inherited.append(client.current())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def current_client() -> "Client | None":
    try:
        client: Client | None = package.get_client() if (package := _distributed()) else None
    except ValueError:
        return None
    return None if client in _inherited else client


def compute(layer: Layer, **options: Any) -> list[Any]:
    """The results of all the tasks of `layer`. `options` go to Dask's scheduler."""
    get = (not on_cluster() and scheduler_in_task()) or _scheduler()
    return list(get(layer.graph, layer.keys, **options))


def compute_here(layer: Layer) -> list[Any]:
    """As `compute`, for tasks that share an open file, and so must run in this process."""
    return list(scheduler_here()(layer.graph, layer.keys))


def scheduler_here() -> Any:
    return dask.get if _scheduler() is dask.get else dask.threaded.get


def on_cluster() -> bool:
    """Whether `compute` uses a client. Dask's setting `scheduler` may overrule the current one."""
    return hasattr(_scheduler(), "__self__")


def _scheduler() -> Any:
    if not (_distributed() or dask.config.get("scheduler", None) or dask.config.get("get", None)):
        return dask.threaded.get
    try:
        get, owner = chosen_scheduler()
    except RuntimeError:
        if (client := current_client()) is None or not client.asynchronous:
            raise
        raise AsynchronousClientError(
            "This call waits for its result, which an asynchronous Dask client cannot do. Use a "
            "Client without asynchronous=True, or `await client.compute(...)` on a lazy result."
        ) from None
    return dask.threaded.get if get is None or owner in _inherited else get


def local_threads() -> int:
    """The threads that run tasks when there is no client."""
    return int(dask.config.get("num_workers", None) or CPU_COUNT)


def worker_sizes() -> list[tuple[int, int]]:
    """The threads and bytes of memory of each worker, or of this process if there is no client."""
    if (client := current_client()) is None:
        return [(local_threads(), MEMORY_LIMIT)]
    workers = client.scheduler_info(n_workers=-1)["workers"].values()
    return [(worker["nthreads"], worker["memory_limit"] or MEMORY_LIMIT) for worker in workers]


def capacity() -> tuple[int, float]:
    """How many tasks can run at once, and the least memory that one of them can count on."""
    sizes = worker_sizes()
    shares = [memory / threads for threads, memory in sizes]
    return sum(threads for threads, _ in sizes), min(shares, default=0)


def device_setting() -> str:
    """The Dask setting `strata.device` of this process."""
    return device.checked_setting(dask.config.get(device.SETTING, "auto"))


def task_device(setting: str, *, data_on_gpu: bool = False) -> device.Device:
    """The device of the calling task. The client's `setting` overrides the worker's own."""
    setting = device_setting() if setting == "auto" else setting
    chosen = device.choose(setting, gpu_at_hand=data_on_gpu or _on_cuda_worker())
    if chosen == "cuda" and "dask_cuda" in sys.modules:
        from dask_strata.graphs.spilling import declare_results

        declare_results()
    return chosen


def _on_cuda_worker() -> bool:
    try:
        plugins = plugins_of(package.get_worker()) if (package := _distributed()) else ()
    except ValueError:
        return False
    # Both LocalCUDACluster and `dask cuda worker` give every worker plug-ins of that package.
    return any(type(plugin).__module__.startswith("dask_cuda.") for plugin in plugins)
