"""Each test is named after the private interface of `distributed` that it needs."""

import asyncio

import dask
import pytest
from distributed import Client, Event, get_worker, secede
from faults import eventually

from dask_strata.graphs.private_distributed import (
    client_status,
    event_loop,
    idle_workers_query,
    is_cancelled,
    make_default,
    own_topic,
    plugins_of,
    run_within,
    running_key,
    scheduler_address,
)


def test_worker_thread_state_key(client):
    assert running_key() is None
    assert client.submit(running_key, key="asking").result() == "asking"


def test_worker_state_tasks_and_worker_status(client):
    def wait_for_cancellation():
        worker, key = get_worker(), running_key()
        secede()
        if not is_cancelled(worker, key):
            Event("private-running").set()
            eventually(lambda: is_cancelled(worker, key))
            Event("private-cancelled").set()

    future = client.submit(wait_for_cancellation)
    assert Event("private-running").wait(60)
    future.cancel()
    assert Event("private-cancelled").wait(60)


def test_the_schedulers_event_topic_for_each_client(client):
    assert client.get_events(own_topic(client))[0][1]["action"] == "add-client"


def test_client_status_scheduler_loop_and_sync(cluster):
    with Client(cluster) as client:
        assert client_status(client) == "running"
        assert scheduler_address(client) == cluster.scheduler_address
        assert event_loop(client).is_running()

        async def slow():
            await asyncio.sleep(1)

        with pytest.raises(TimeoutError):
            run_within(client, 0.01, slow)
    assert client_status(client) == "closed"


def test_set_global_client_and_client_set_config(cluster):
    def where():
        return dask.delayed(running_key)(dask_key_name="on a worker").compute()

    client = Client(cluster, set_as_default=False)
    assert where() is None
    make_default(client)
    with client:
        assert where() == "on a worker"
    assert where() is None


def test_worker_plugins(client):
    names = client.submit(lambda: [type(each).__name__ for each in plugins_of(get_worker())])
    assert "ShuffleWorkerPlugin" in names.result()


def test_diagnostics_nvml():
    from distributed.diagnostics import nvml

    assert nvml.device_get_count() >= 0
    assert callable(nvml.one_time)


def test_scheduler_unrunnable_queued_and_worker_state(client):
    def attributes(dask_scheduler):
        worker = next(iter(dask_scheduler.workers.values()))
        sizes = dask_scheduler.unrunnable, dask_scheduler.queued, worker.processing
        return [len(each) for each in (*sizes, worker.executing.keys() - worker.long_running)]

    assert len(client.run_on_scheduler(attributes)) == 4
    assert client.run_on_scheduler(idle_workers_query()) is None
