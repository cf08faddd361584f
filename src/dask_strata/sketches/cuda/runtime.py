"""All that the CUDA back end asks of CuPy besides arrays: compiling and launching."""

from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any

from dask_strata.device import on_gpu
from dask_strata.errors import DeviceError
from dask_strata.extras import require

_THREADS = 1024


def source() -> str:
    return files("dask_strata.sketches.cuda").joinpath("kernels.cu").read_text()


def options(key_bytes: int, weighted: bool) -> tuple[str, ...]:
    return "-std=c++17", f"-DKEY={'int' if key_bytes == 4 else 'i64'}", f"-DWEIGHTED={weighted:d}"


class Runtime:
    def __init__(self) -> None:
        self.xp = require("cupy")
        self._device = self.xp.cuda.Device()
        self.shared_bytes = self._device.attributes["MaxSharedMemoryPerBlockOptin"]
        self._kernels: dict[tuple[str, tuple[str, ...]], Any] = {}

    def launch(
        self, name: str, options: tuple[str, ...], grid: tuple[int, int], shared: int,
        args: Sequence[Any],
    ) -> None:  # fmt: skip
        # Nothing else checks a raw kernel's pointers, and a bad one ends all use of the GPU.
        if others := {arg.device.id for arg in args if on_gpu(arg)} - {self._device.id}:
            raise DeviceError(
                f"The data is on GPU {min(others)}, but this process computes on GPU "
                f"{self._device.id}. Choose its GPU with CUDA_VISIBLE_DEVICES."
            )
        if (name, options) not in self._kernels:
            kernel = self.xp.RawKernel(source(), name, options)
            kernel.max_dynamic_shared_size_bytes = self.shared_bytes
            self._kernels[name, options] = kernel
        self._kernels[name, options](grid, (_THREADS,), tuple(args), shared_mem=shared)


@cache
def current() -> Runtime:
    """A worker has one GPU, so a process has one runtime."""
    return Runtime()
