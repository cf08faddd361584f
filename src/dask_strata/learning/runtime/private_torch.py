"""Our uses of what PyTorch does not promise to keep. A test names each one that breaks."""

from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

distributed: Any = torch.distributed
#: One launch for a list of tensors, each changed in place.
lerp_each, copy_each = torch._foreach_lerp_, torch._foreach_copy_


def fused_adamw(
    weights: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, step: Tensor, **settings: Any
) -> None:
    """The kernel behind `torch.optim.AdamW(fused=True)`.

    That class cannot update some rows only, and building one imports the compiler, which takes
    seconds.
    """
    arrays = [weights], [gradient.contiguous()], [mean], [square]
    torch._fused_adamw_(*arrays, [], [step], amsgrad=False, maximize=False, **settings)


def gloo_group(store: Any, rank: int, size: int, host: str, *timeouts: timedelta) -> Any:
    """A group on the interface `host` alone. The timeouts are to connect, and for a collective."""
    options = distributed.ProcessGroupGloo._Options()
    options._devices = [distributed.ProcessGroupGloo.create_device(hostname=host)]
    options._timeout = timeouts[0]
    group = distributed.ProcessGroupGloo(store, rank, size, options)
    group._set_default_timeout(timeouts[1])
    return group


def nccl_group(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    options = distributed.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return distributed.ProcessGroupNCCL(store, rank, size, options)
