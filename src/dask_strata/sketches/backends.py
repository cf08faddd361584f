"""Which kernels serve a device. Each back end is imported on its first use."""

from dask_strata.columns.ragged import Ragged
from dask_strata.device import Device, on_gpu
from dask_strata.sketches.kernels import Kernels


def kernels_for(device: Device) -> Kernels:
    if device == "cuda":
        from dask_strata.sketches.cuda.backend import CudaKernels

        return CudaKernels()
    from dask_strata.sketches.cpu.backend import CpuKernels

    return CpuKernels()


def kernels_holding(items: Ragged) -> Kernels:
    """The kernels of the device on which `items` lie."""
    return kernels_for("cuda" if on_gpu(items.arrays[0]) else "cpu")
