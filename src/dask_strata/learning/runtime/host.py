"""Whether a network can run on this host's device, and settings held only while one does."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from dask_strata.device import SETTING
from dask_strata.errors import DeviceError


def check_usable(device: str) -> None:
    """Raise `DeviceError` unless PyTorch can use the device, and gets right answers from it."""
    if device != "cuda":
        return
    # CuPy may see a GPU that PyTorch cannot use, as when its build is for the CPU only.
    if not torch.cuda.is_available():
        raise DeviceError(
            f"PyTorch {torch.__version__} cannot use the GPU here. Install a build of it for this "
            f"machine's CUDA, or set {SETTING} to 'cpu'."
        )
    # It imports the training step, which imports this module.
    from dask_strata.learning.runtime.self_check import check_once

    check_once(torch.device(device))


def require_close(what: str, found: Tensor, wanted: Tensor, *, tolerance: float) -> None:
    """Raise `DeviceError` if a device's result is further from the host's than this share of it."""
    wanted = wanted.detach()
    error = float((found.detach().cpu() - wanted).norm() / wanted.norm())
    if not error <= tolerance:
        raise DeviceError(
            f"The self-check of training failed: {what} differs from plain PyTorch's by "
            f"{error:.1%}. Try another release of PyTorch or of the GPU's driver, or set {SETTING} "
            "to 'cpu'."
        )


@contextmanager
def without_denormals() -> Iterator[None]:
    """Flush denormals in this thread: tiny probabilities slow some CPUs a hundredfold."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
