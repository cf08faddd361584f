"""Our uses of what Dask's schedulers do not promise to keep. A test names each one that breaks."""

import sys
import threading
from collections.abc import Iterable
from concurrent.futures import CancelledError
from functools import partial
from traceback import walk_stack
from types import FrameType
from typing import Any

import dask.base
import dask.threaded
from dask.callbacks import Callback
from dask.local import execute_task, get_async


def forget_thread_pools() -> None:
    dask.threaded.default_pool = None
    dask.threaded.pools.clear()
    dask.threaded.pools_lock = threading.Lock()


def chosen_scheduler() -> tuple[Any, Any]:
    """The function by which Dask would compute a graph, and its client. Either may be None."""
    get = dask.base.get_scheduler()
    return get, getattr(get, "__self__", None)


def keys_to_run(state: dict[str, Any]) -> list[Any]:
    """The tasks of the state with which a `Callback` starts."""
    return [*state["ready"], *state["waiting"]]


def scheduler_in_task() -> Any:
    """For a graph that a task computes, if a scheduler of this process runs that task. Or None.

    It has as many threads of its own, and stops when that scheduler has, as after Ctrl-C. Dask
    tells a running task nothing, so the scheduler's call is looked for in the threads' stacks.
    """
    keys = [own.f_locals["key"] for own in _calls(execute_task, [sys._getframe()])][:1]
    calls = _calls(get_async, sys._current_frames().values()) if keys else []
    outer = [own for own in calls if keys[0] in own.f_locals.get("state", {}).get("running", ())]
    if not outer:
        return None

    def check(*_: Any) -> None:
        if set(outer).isdisjoint(_calls(get_async, sys._current_frames().values())):
            raise CancelledError

    callbacks = [(None, None, check, None, None), *Callback.active]
    if (threads := outer[0].f_locals["num_workers"]) == 1:
        return partial(dask.get, callbacks=callbacks)
    pool = dask.threaded.ContextAwareThreadPoolExecutor(threads)
    return partial(dask.threaded.get, pool=pool, callbacks=callbacks)


def _calls(function: Any, tops: Iterable[FrameType]) -> list[FrameType]:
    return [own for top in tops for own, _ in walk_stack(top) if own.f_code is function.__code__]
