"""Matrix products, through oneDNN where they are large and the processor is AMD's.

PyTorch's own go to MKL, which there runs at under half of oneDNN's speed. On Intel's processors
MKL is the faster one.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dask_strata.learning.runtime.private_torch import onednn_linear

#: With fewer multiplications, oneDNN's set-up costs more than it saves.
_LEAST_WORK = 2**22
_CPU_INFO = Path("/proc/cpuinfo")
_ON_AMD = _CPU_INFO.exists() and "AuthenticAMD" in _CPU_INFO.read_text()


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return ``left @ right + bias``, outside autograd."""
    if not _suits(left, right.shape[1]):
        return left @ right if bias is None else torch.addmm(bias, left, right)
    # The first operand is copied unless it is contiguous, so that should be the smaller one.
    if bias is None and not left.is_contiguous() and len(left) > right.shape[1]:
        return onednn_linear(right.T, left, None).T.contiguous()
    return onednn_linear(left, right.T, bias)


def linear(inputs: Tensor, matrix: Tensor, bias: Tensor) -> Tensor:
    """The same as ``torch.nn.functional.linear``."""
    apply: Any = _Linear.apply if _suits(inputs, len(matrix)) else functional.linear
    outputs: Tensor = apply(inputs, matrix, bias)
    return outputs


def _suits(left: Tensor, n_columns: int) -> bool:
    return (
        _ON_AMD
        and left.is_cpu
        and left.dtype == torch.float32
        and left.numel() * n_columns >= _LEAST_WORK
        and torch.backends.mkldnn.is_available()
        and not torch.is_autocast_enabled("cpu")
    )


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, matrix: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, matrix)
        return product(inputs, matrix.T, bias)

    @staticmethod
    def backward(ctx: Any, pull: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        inputs, matrix = ctx.saved_tensors
        return product(pull, matrix), product(pull.T, inputs), pull.sum(0)
