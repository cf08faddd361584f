"""The one place that chooses between the CPU and the GPU, and moves arrays between them.

Nothing here creates a CUDA context at import, which would put every worker on GPU 0.
"""

import re
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal

import numpy as np

from dask_strata import checks
from dask_strata.errors import DeviceError, MissingExtraError, StrataError, TooLargeError
from dask_strata.extras import require

Device = Literal["cpu", "cuda"]
SETTING = "strata.device"
# The GPU's libraries share no type for this error, and a MemoryError may also be the host's.
_OUT_OF_MEMORY = re.compile("out.of.memory|bad_alloc", re.IGNORECASE)


def checked_setting(setting: object) -> str:
    return checks.choice(f"The Dask setting {SETTING}", setting, ("auto", "cpu", "cuda"))


def choose(setting: str, *, gpu_at_hand: bool) -> Device:
    """The device of a task. `gpu_at_hand` holds on a dask-cuda worker and for data on a GPU."""
    if checked_setting(setting) == "cpu" or (setting == "auto" and not gpu_at_hand):
        return "cpu"
    problem = cuda_problem()
    if problem:
        raise DeviceError(
            f"CUDA is asked for ({SETTING} is {setting!r}) but cannot be used here. {problem} "
            f"Set {SETTING} to 'cpu' to run without it."
        )
    return "cuda"


def cuda_problem() -> str | None:
    """Why this process cannot use a GPU, or None if it can."""
    try:
        found = require("cupy").cuda.runtime.getDeviceCount()
    except MissingExtraError as error:
        return f"{error}."
    except RuntimeError as error:
        return f"No GPU is visible, or NVIDIA's driver is missing or too old ({error})."
    return None if found else "No GPU is visible."


def on_gpu(data: object) -> bool:
    """Whether `data` is a CuPy or cuDF object, found without importing either."""
    return type(data).__module__.partition(".")[0] in ("cupy", "cupyx", "cudf")


def array_module(array: object) -> Any:
    """CuPy for an array on a GPU, else NumPy."""
    return require("cupy") if on_gpu(array) else np


def to_host(data: Any) -> Any:
    """The NumPy, SciPy or pandas form of an array, a sparse matrix, a frame or a series."""
    if not on_gpu(data):
        return data
    return data.to_pandas() if hasattr(data, "to_pandas") else data.get()


def joined_on_gpu(arrays: Sequence[Any]) -> Any:
    """Host or GPU arrays end to end, on the GPU.

    CuPy stages each host array in pinned memory while the one before is copied. The copies have a
    stream of their own, so they also overlap the kernels of other tasks.
    """
    cupy, copies = require("cupy"), _copy_stream()
    with copies:
        parts = [cupy.asarray(array) for array in arrays]
    current = cupy.cuda.get_current_stream()
    current.wait_event(copies.record())
    whole = cupy.concatenate(parts)
    # Later copies reuse the parts' memory.
    copies.wait_event(current.record())
    return whole


@cache
def _copy_stream() -> Any:
    return require("cupy").cuda.Stream(non_blocking=True)


def release_gpu_memory() -> None:
    """Hand CuPy's cached blocks back to the driver, so that PyTorch can have them."""
    require("cupy").get_default_memory_pool().free_all_blocks()


def is_out_of_gpu_memory(error: BaseException) -> bool:
    """Whether an error of work on a GPU says that its memory ran out, whichever library's it is."""
    ours = isinstance(error, StrataError)
    return not ours and _OUT_OF_MEMORY.search(str(error)) is not None


@contextmanager
def gpu_memory_advice(advice: str) -> Iterator[None]:
    """Turn running out of GPU memory into an error that says what to lower."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_gpu_memory(error):
            raise
        # A worker keeps a task's error, and through its frames the arrays that filled the GPU.
        traceback.clear_frames(error.__traceback__)
        release_gpu_memory()
        cause = str(error).partition(". GPU")[0].rstrip(".")
        raise TooLargeError(f"The GPU ran out of memory ({cause}). {advice}") from None
