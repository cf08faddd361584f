"""A stand-in for the CUDA runtime: NumPy arrays, and the real kernels compiled for the CPU.

It tests the kernels' logic and all the code around them, but neither CuPy nor a device.
"""

import ctypes
import os
import subprocess
import threading
from pathlib import Path

import numpy as np

from dask_strata.sketches.cuda import runtime


class Launch(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_long) for name in ("columns", "chunks", "shared_bytes", "n_args")),
        *((name, ctypes.c_void_p) for name in ("args", "kinds")),
    ]


class EmulatedRuntime:
    xp = np
    shared_bytes = 99 * 1024

    def __init__(self, folder):
        self.folder, self.libraries, self.lock = folder, {}, threading.Lock()
        (folder / "kernels.cu").write_text(runtime.source())

    def library(self, options):
        if options not in self.libraries:
            target = self.folder / f"{len(self.libraries)}.so"
            flags = ["-O1", "-shared", "-fPIC", "-pthread", *os.environ.get("CXXFLAGS", "").split()]
            source = Path(__file__).with_suffix(".cpp")
            subprocess.run(
                ["g++", *options, *flags, "-I", self.folder, source, "-o", target], check=True
            )
            self.libraries[options] = ctypes.CDLL(target)
        return self.libraries[options]

    def launch(self, name, options, grid, shared, args):
        assert min(grid) > 0
        assert grid[1] < 2**16
        assert shared <= self.shared_bytes
        assert all(arg.flags.c_contiguous for arg in args)
        cells = [np.array(arg.ctypes.data if arg.ndim else arg) for arg in args]
        pointers = np.array([cell.ctypes.data for cell in cells])
        kinds = np.array([_kind(arg) for arg in args], np.int32)
        launch = Launch(*grid, shared, len(args), pointers.ctypes.data, kinds.ctypes.data)
        with self.lock:
            status = getattr(self.library(options), f"launch_{name}")(ctypes.byref(launch))
        assert status == 0, f"{name}: {['', 'wrong arguments', 'shared memory overrun'][status]}"


def _kind(arg):
    if arg.ndim == 0 and arg.dtype == np.uint64:
        return 0
    return arg.dtype.itemsize + 16 * (arg.dtype.kind == "f") + 32 * (arg.ndim > 0)
