"""How the CPU kernels are compiled."""

from collections.abc import Callable
from typing import Any

import numba

from dask_strata.sketches.cpu.cache import KernelCache


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first use, unless the disk cache has the result."""
    compiled: Any = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
    compiled._cache = KernelCache(function)
    return compiled  # type: ignore[no-any-return]


def frozen(array: Any) -> Any:
    """A read-only view. Arrow's arrays are read-only, and Numba would compile for each kind."""
    view = array.view()
    view.flags.writeable = False
    return view
