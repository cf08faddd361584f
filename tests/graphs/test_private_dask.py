"""Each test fails if an upgrade of Dask has changed the private interface that it names."""

import dask.threaded
from dask.callbacks import Callback

from dask_strata.graphs.private_dask import chosen_scheduler, keys_to_run, scheduler_in_task


def test_threaded_default_pool_pools_and_pools_lock():
    assert dask.threaded.get({"x": (abs, -1)}, "x") == 1
    assert dask.threaded.default_pool is not None or dask.threaded.pools
    assert not dask.threaded.pools_lock.locked()


def test_get_scheduler_gives_a_method_of_the_client(client):
    assert chosen_scheduler() == (client.get, client)


def test_ready_and_waiting_in_a_callbacks_state():
    keys = []
    with Callback(start_state=lambda _, state: keys.extend(keys_to_run(state))):
        dask.threaded.get({"x": (abs, -1), "y": (abs, "x")}, "y")
    assert keys == ["x", "y"]


def test_the_locals_of_get_async_and_execute_task():
    assert scheduler_in_task() is None
    get = dask.threaded.get({"x": (scheduler_in_task,)}, "x", num_workers=3)
    assert get.keywords["pool"]._max_workers == 3
