"""CuPy's `RawKernel` without a GPU: the real kernels, compiled for the CPU by g++."""

import ctypes
import hashlib
import os
import re
import subprocess
import threading
import uuid
from pathlib import Path

import numpy as np

_FAULTS = ["", "wrong arguments", "shared memory overrun", "only some threads reach a barrier"]


class Launch(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_long) for name in ("blocks", "threads", "shared_bytes", "n_args")),
        *((name, ctypes.c_void_p) for name in ("args", "kinds")),
    ]


class Emulator:
    """Keeps what it builds in `folder`. No block gets more than `most_threads`."""

    def __init__(self, folder, most_threads=5):
        self.folder, self.most_threads = Path(folder), most_threads
        self._libraries, self._lock = {}, threading.Lock()

    def launch(self, source, options, name, blocks, threads, shared, args):
        """`args` are NumPy's arrays and scalars."""
        assert 0 < blocks < 2**31
        assert 0 < threads <= 1024
        assert all(arg.flags.c_contiguous for arg in args)
        cells = np.zeros(len(args), np.uint64)
        for i, arg in enumerate(args):
            if arg.ndim:
                cells[i] = arg.ctypes.data if arg.size else 0
            else:
                cells[i : i + 1].view(arg.dtype)[0] = arg
        pointers = cells.ctypes.data + 8 * np.arange(len(args))
        kinds = np.array([_kind(arg) for arg in args], np.int32)
        sizes = blocks, min(threads, self.most_threads), shared, len(args)
        launch = Launch(*sizes, pointers.ctypes.data, kinds.ctypes.data)
        with self._lock:
            if (source, options) not in self._libraries:
                self._libraries[source, options] = ctypes.CDLL(self.built(source, options))
            function = getattr(self._libraries[source, options], f"launch_{name}")
            status = function(ctypes.byref(launch))
        assert status == 0, f"{name}: {_FAULTS[status]}"

    def built(self, source, options):
        extra = os.environ.get("CXXFLAGS", "")
        flags = [*options, "-O1", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden"]
        flags += ["-U_FORTIFY_SOURCE", *extra.split(), *["-DREAL_THREADS"] * ("sanitize" in extra)]
        exports = [f"EXPORT({name})\n" for name in re.findall(r"^KERNEL (\w+)", source, re.M)]
        text = "".join([Path(__file__).with_suffix(".cpp").read_text(), source, *exports])
        target = self.folder / f"{hashlib.sha256(repr((text, flags)).encode()).hexdigest()}.so"
        if not target.exists():
            draft = self.folder / uuid.uuid4().hex
            # A sanitizer that this process has preloaded is not meant for the compiler.
            plain = {**os.environ, "LD_PRELOAD": ""}
            command = ["g++", *flags, "-x", "c++", "-", "-o", draft]
            subprocess.run(command, input=text, text=True, check=True, env=plain)
            draft.replace(target)
        return target


def _kind(arg):
    if arg.ndim == 0 and arg.dtype == np.uint64:
        return 0
    return arg.dtype.itemsize + 16 * (arg.dtype.kind == "f") + 32 * (arg.ndim > 0)
