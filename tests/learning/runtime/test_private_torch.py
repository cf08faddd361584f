"""Each test is named after the private interface of PyTorch that it needs."""

from datetime import timedelta

import pytest
import torch
from torch.optim.adamw import adamw

from dask_strata.learning.runtime import private_torch

SECONDS = timedelta(seconds=30)


def drawn(*size):
    return torch.randn(size, generator=torch.Generator().manual_seed(sum(size)))


def test_fused_adamw_():
    ours, gradient = drawn(3, 4), drawn(4, 3).T
    theirs = ours.clone().requires_grad_()
    theirs.grad = gradient.contiguous()
    adamw(
        [theirs.detach()], [theirs.grad], [torch.zeros(3, 4)], [torch.zeros(3, 4)], [],
        [torch.zeros(())], amsgrad=False, maximize=False, foreach=False,
        **(settings := {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.5, "eps": 1e-9}),
    )  # fmt: skip
    moments = torch.zeros(3, 4), torch.zeros(3, 4)
    private_torch.fused_adamw(ours, gradient, *moments, torch.ones(()), **settings)
    torch.testing.assert_close(ours, theirs.detach())


def test_foreach_lerp_and_foreach_copy_():
    arrays = [torch.zeros(2)]
    private_torch.lerp_each(arrays, [torch.ones(2)], 0.25)
    assert arrays[0].tolist() == [0.25, 0.25]
    private_torch.copy_each(arrays, [torch.ones(2)])
    assert arrays[0].tolist() == [1, 1]


def test_process_group_gloo_options_and_set_default_timeout():
    store, summed = torch.distributed.HashStore(), torch.ones(2)
    group = private_torch.gloo_group(store, 0, 1, "127.0.0.1", SECONDS, 2 * SECONDS)
    group.allreduce([summed]).wait()
    assert (summed.tolist(), group.options._timeout) == ([1, 1], 2 * SECONDS)


@pytest.mark.gpu
def test_process_group_nccl_options_timeout():
    group = private_torch.nccl_group(torch.distributed.HashStore(), 0, 1, SECONDS)
    assert group.options._timeout == SECONDS
