import time
from operator import neg

from faults import eventually

from dask_strata.graphs.layers import stack, then
from dask_strata.graphs.training.executors import ClusterExecutor


def test_cancelling_tasks_that_others_wait_for_keeps_the_client_connected(client):
    executor = ClusterExecutor(client)
    first = stack("first", "t", [(time.sleep, 0.5)])
    started = executor.start(first, then(then(first, "between", id), "last", id))
    executor.cancel([future for layer in started for future in layer])
    ((later,),) = executor.start(stack("later", "t", [(neg, 1)]))
    assert later.result() == -1
    eventually(lambda: list(client.cluster.scheduler.tasks) == [later.key])
