"""Settings of the host that decide how fast a network runs on it, held only while one does."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dask_strata.device import SETTING
from dask_strata.errors import DeviceError


def check_usable(device: str) -> None:
    """CuPy may see a GPU that PyTorch cannot use, as when its build is for the CPU only."""
    if device == "cuda" and not torch.cuda.is_available():
        raise DeviceError(
            f"PyTorch {torch.__version__} cannot use the GPU here. Install a build of it for this "
            f"machine's CUDA, or set {SETTING} to 'cpu'."
        )


@contextmanager
def without_denormals() -> Iterator[None]:
    """Flush denormals in this thread: tiny probabilities slow some CPUs a hundredfold."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
