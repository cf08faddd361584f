"""A stand-in for CuPy, so that the GPU's branches run without a GPU.

Its arrays are a type of their own, which refuses host operands and implicit copies as CuPy's does.
It has only the part of CuPy that we use, and counts what would cost time on a device. It shows
nothing of a GPU's speed, its streams, or CuPy's own faults.
"""

import sys
import time
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial, wraps
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import numpy as np
import scipy.special

from dask_strata import device
from dask_strata.sketches.cuda import runtime

#: That of an H100.
SHARED_BYTES = 227 * 1024
_MAY_BE_VIEWS = "view", "reshape", "ravel", "transpose", "astype", "ascontiguousarray"


@dataclass
class Usage:
    #: How often the host needed a result of the device.
    waits: int = 0
    #: Our own kernels, and CuPy's operations that compute.
    launches: int = 0
    uploads: int = 0
    to_device: int = 0
    to_host: int = 0
    #: The calling threads' CPU time in here, which stands for the device's work and CuPy's.
    seconds: float = 0.0


_usage, _emulator = Usage(), None


@contextmanager
def counting():
    global _usage
    _usage = Usage()
    try:
        yield _usage
    finally:
        _usage = Usage()


def _timed(function):
    @wraps(function)
    def timed(*args, **options):
        started, before = time.thread_time(), _usage.seconds
        try:
            return function(*args, **options)
        finally:
            _usage.seconds = before + time.thread_time() - started

    return timed


def _inner(operand):
    if isinstance(operand, ndarray):
        return operand._array
    if isinstance(operand, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return type(operand)(map(_inner, operand)) if isinstance(operand, list | tuple) else operand


def _outer(result):
    return tuple(map(_outer, result)) if isinstance(result, tuple) else ndarray(np.asarray(result))


def _operation(function):
    @_timed
    def operation(*args, **options):
        if lacking := options.keys() - {"axis", "dtype", "out", "order", "copy", "side"}:
            raise TypeError(f"CuPy takes no {lacking}")
        args, options = _inner(args), {name: _inner(own) for name, own in options.items()}
        with np.errstate(all="ignore"):
            result = function(*args, **options)
        if function.__name__ in _MAY_BE_VIEWS:
            _usage.launches += bool(args[0].size) and not np.may_share_memory(result, args[0])
        else:
            _usage.launches += function is not _rubbish
        return _outer(result)

    return operation


def _method(name):
    return _operation(getattr(np.ndarray, name))


def _waiting(convert):
    return lambda self: convert(self.get())


def _index(key):
    """CuPy copies an index from the host itself. It waits to learn how many items a mask has."""
    if isinstance(key, tuple):
        return tuple(map(_index, key))
    if isinstance(key, slice):
        return key
    if isinstance(key, np.ndarray | list):
        key = asarray(key)
    if isinstance(key, ndarray):
        _usage.launches += 1
        _usage.waits += key.dtype == bool
    return _inner(key)


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    __module__ = "cupy"
    __array_priority__ = 100
    device = SimpleNamespace(id=0)

    def __init__(self, array):
        if array.dtype.kind not in "biuf":
            raise ValueError(f"Unsupported dtype {array.dtype}")
        self._array = array

    @_timed
    def __del__(self):
        """Freeing unmaps the host's pages here. On a device it only returns a block to the pool."""
        vars(self).clear()

    dtype, shape, ndim, size, nbytes, itemsize, strides = (
        property(lambda self, name=name: getattr(self._array, name))
        for name in ("dtype", "shape", "ndim", "size", "nbytes", "itemsize", "strides")
    )
    T = property(lambda self: ndarray(self._array.T))
    view, reshape, ravel, transpose = map(_method, ("view", "reshape", "ravel", "transpose"))
    astype, copy, clip = map(_method, ("astype", "copy", "clip"))
    sum, min, max, any, all = map(_method, ("sum", "min", "max", "any", "all"))
    __bool__, __int__, __float__ = map(_waiting, (bool, int, float))
    tolist = _waiting(np.ndarray.tolist)

    @_timed
    def get(self):
        _usage.waits += 1
        _usage.to_host += self.nbytes
        return self._array.copy()

    def fill(self, value):
        self[...] = value

    def __len__(self):
        return len(self._array)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    @_timed
    def __getitem__(self, key):
        return _outer(self._array[_index(key)])

    @_timed
    def __setitem__(self, key, value):
        _usage.launches += 1
        self._array[_index(key)] = _inner(value)

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *args, **options):
        return _operation(ufunc)(*args, **options) if method == "__call__" else NotImplemented

    def __array_function__(self, function, types, args, options):
        own = getattr(cupy, function.__name__, None)
        return own(*args, **options) if own and set(types) == {ndarray} else NotImplemented

    def __reduce__(self):
        return asarray, (self.get(),)


@_timed
def asarray(given, dtype=None, order=None, *, copy=None):
    if isinstance(given, ndarray):
        placed = np.array(given._array, dtype, order=order or "K", copy=copy)
        _usage.launches += placed is not given._array
        return given if placed is given._array else ndarray(placed)
    placed = ndarray(np.array(given, dtype, order=order or "K"))
    _usage.uploads += 1
    _usage.to_device += placed.nbytes
    return placed


def _rubbish(shape, dtype=float, order="C"):
    """New memory that shows when it is read before it is written."""
    fresh = np.empty(shape, dtype, order)
    fresh.ravel("K").view(np.uint8)[: 2**20] = 1 if fresh.dtype == bool else 0x5A
    return fresh


class RawKernel:
    max_dynamic_shared_size_bytes = 48 * 1024

    def __init__(self, code, name, options):
        self._kernel = code, options, name

    @_timed
    def __call__(self, grid, block, args, *, shared_mem):
        assert shared_mem <= self.max_dynamic_shared_size_bytes <= SHARED_BYTES
        _usage.launches += 1
        _emulator.launch(*self._kernel, *grid, *block, shared_mem, _inner(args))


class Stream(nullcontext):
    """All work is done at once, so there is nothing to order."""

    def __init__(self, non_blocking=False):
        super().__init__()

    def record(self):
        return None

    def wait_event(self, event):
        return None


def _module(name, **members):
    made = ModuleType(name)
    vars(made).update(members, __spec__=ModuleSpec(name, None))
    return made


_FUNCTIONS = """
    abs ascontiguousarray ceil clip concatenate cumsum diff frexp full isinf isnan ldexp maximum
    minimum nan_to_num nansum ones rint searchsorted stack take tensordot einsum where zeros
    broadcast_to nonzero
"""
_TYPES = "float32 float64 int32 int64 uint64 nan"
_DEVICE = SimpleNamespace(id=0, attributes={"MaxSharedMemoryPerBlockOptin": SHARED_BYTES})
cupy = _module(
    "cupy",
    **{name: _operation(getattr(np, name)) for name in _FUNCTIONS.split()},
    **{name: getattr(np, name) for name in _TYPES.split()},
    ndarray=ndarray,
    asarray=asarray,
    array=partial(asarray, copy=True),
    empty=_operation(_rubbish),
    empty_like=lambda like, dtype, subok, shape: cupy.empty(shape, dtype),
    RawKernel=RawKernel,
    get_default_memory_pool=lambda: SimpleNamespace(free_all_blocks=lambda: None),
    cuda=SimpleNamespace(
        Device=lambda: _DEVICE,
        Stream=Stream,
        get_current_stream=Stream,
        runtime=SimpleNamespace(getDeviceCount=lambda: 1),
    ),
)
_SPECIAL = {name: _operation(getattr(scipy.special, name)) for name in ("ndtr", "ndtri")}
_MODULES = {"cupy": cupy, "cupyx.scipy.special": _module("cupyx.scipy.special", **_SPECIAL)}
_replaced = {}


def install(emulator):
    """Make this CuPy the process's own, with its kernels run by `emulator`."""
    global _emulator
    _emulator = emulator
    _replaced.update({name: sys.modules[name] for name in _MODULES.keys() & sys.modules.keys()})
    sys.modules.update(_MODULES)


def uninstall():
    for name in _MODULES:
        del sys.modules[name]
    sys.modules.update(_replaced)
    _replaced.clear()
    runtime.current.cache_clear()
    device._copy_stream.cache_clear()
