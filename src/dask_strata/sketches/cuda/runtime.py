"""All that the CUDA back end asks of CuPy besides arrays: compiling, launching and uploading."""

from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np

from dask_strata.columns.ragged import Ints
from dask_strata.errors import DeviceError
from dask_strata.extras import require

#: The items of one block of threads, in a kernel that goes over items. As in entries.cu.
TILE = 1024
_NULL = np.uint64(0)
_SCALARS: dict[type, Any] = {
    int: np.int64, bool: np.int64, float: np.float64, type(None): lambda _: _NULL,
}  # fmt: skip


class Program(NamedTuple):
    """A file of kernels, and how it is compiled."""

    name: str
    options: tuple[str, ...] = ("-std=c++17",)

    @property
    def source(self) -> str:
        folder = files("dask_strata.sketches.cuda")
        return "".join(folder.joinpath(f"{name}.cu").read_text() for name in ("common", self.name))


ENTRIES = Program("entries")
#: By the bytes of a value, and whether there are weights.
VALUES = {
    (size, weighted): Program(
        "values", (*ENTRIES.options, f"-DKEY={key}", f"-DWEIGHTED={weighted}")
    )
    for size, key in ((4, "int"), (8, "i64"))
    for weighted in (0, 1)
}


def threads_for(items: int, blocks: int) -> int:
    """The threads of a block that leave each a few items."""
    return min(max(32, 1 << (items // (8 * max(blocks, 1))).bit_length()), 1024)


class Runtime:
    """Nothing here waits for the device."""

    def __init__(self) -> None:
        self.xp = require("cupy")
        self._device = self.xp.cuda.Device()
        self.shared_bytes: int = self._device.attributes["MaxSharedMemoryPerBlockOptin"]
        self._kernels: dict[tuple[Program, str], Any] = {}

    def put(self, array: Any, dtype: Any = None) -> Any:
        """A host or GPU array as a contiguous one on this GPU, or None for None."""
        if array is None:
            return None
        # Nothing else checks a raw kernel's pointers, and a bad one ends all use of the GPU.
        if isinstance(array, self.xp.ndarray) and array.device.id != self._device.id:
            raise DeviceError(
                f"The data is on GPU {array.device.id}, but this process computes on GPU "
                f"{self._device.id}. Choose its GPU with CUDA_VISIBLE_DEVICES."
            )
        # CuPy stages a host array in its pool of pinned memory, and does not wait for the copy.
        return self.xp.asarray(array, dtype, order="C")

    def put_together(self, *arrays: Ints) -> list[Any]:
        """Small host arrays, in one copy."""
        whole, parts, start = self.xp.asarray(np.concatenate(arrays)), [], 0
        for array in arrays:
            parts.append(whole[start : (start := start + len(array))])
        return parts

    def launch(
        self, program: Program, name: str, blocks: int, threads: int, shared: int,
        args: Sequence[Any],
    ) -> None:  # fmt: skip
        """Python's numbers pass as 64 bits, and None as a null pointer."""
        if not blocks:
            return
        if (kernel := self._kernels.get((program, name))) is None:
            # CuPy compiles a source once for all its kernels, and keeps the result on disk.
            kernel = self.xp.RawKernel(program.source, name, program.options)
            kernel.max_dynamic_shared_size_bytes = self.shared_bytes
            self._kernels[program, name] = kernel
        given = [_SCALARS[type(arg)](arg) if type(arg) in _SCALARS else arg for arg in args]
        kernel((blocks,), (threads,), tuple(given), shared_mem=shared)

    def over_items(self, name: str, size: int, *args: Any, shared: int = 0) -> None:
        """Run a kernel of entries.cu with one block a tile."""
        self.launch(ENTRIES, name, -(-size // TILE), 256, shared, args)


@cache
def current() -> Runtime:
    """A worker has one GPU, so a process has one runtime."""
    return Runtime()
