"""What the tests of the fused softmax do inside the interpreter's process."""

from unittest import mock

from learning.ranks import CPU, build, stripes

from dask_strata.learning.data.batches import as_batch
from dask_strata.learning.nn import fused_softmax
from dask_strata.learning.nn.fused_softmax import FusedSoftmax
from dask_strata.learning.nn.softmax import ShardedSoftmax
from dask_strata.learning.runtime import self_check
from dask_strata.learning.train.step import Step


def as_on_a_gpu(step, softmax=FusedSoftmax):
    step.fixed_shape, step.half, step.softmax = True, True, softmax
    return step


def choose_with_a_fault_in(kernel):
    launch = fused_softmax.launch

    def faulty(name, *arguments, **options):
        launch(name, *arguments, **options)
        if name == kernel:
            arguments[-3][..., -1] = 0

    with mock.patch.object(fused_softmax, "launch", faulty):
        fused_softmax.choose_softmax(CPU, 128, 10**6)


def self_check_fused():
    """Return the kernels that ran."""
    with (
        mock.patch.object(self_check, "Step", lambda *parts: as_on_a_gpu(Step(*parts))),
        mock.patch.object(self_check, "LEAST_CLASSES", 300),
        mock.patch.object(fused_softmax, "launch", wraps=fused_softmax.launch) as launch,
    ):
        self_check.check_training(CPU)
    return {call.args[0] for call in launch.call_args_list}


def losses_of_sampled_steps():
    shape, rows = stripes(128, 40)
    losses = [], []
    for softmax, own in zip([ShardedSoftmax, FusedSoftmax], losses, strict=True):
        step = as_on_a_gpu(build(shape, rate=0.3)[2], softmax)
        step.pace.fill_(0.3)
        for _ in range(12):
            step(as_batch(rows, CPU))
            own.append(step.read_metrics()[0])
    return losses
