"""How kernels are compiled.

Numba renews a cached kernel only when the kernel's own file changes. After editing a file that
kernels import, delete the `__pycache__` folder beside them.
"""

from __future__ import annotations

from collections.abc import Callable

import numba
from numba.core.dispatcher import Dispatcher

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Callable[..., object]) -> Dispatcher:
    """Compile a function for Python to call: without the GIL, and cached on disk."""
    try:
        return numba.njit(function, nogil=True, cache=True, **_OPTIONS)
    except RuntimeError:  # No folder can be written, so every process compiles for itself.
        return numba.njit(function, nogil=True, **_OPTIONS)


def inlined(function: Callable[..., object]) -> Dispatcher:
    """Compile a function that only kernels call."""
    return numba.njit(function, no_cpython_wrapper=True, forceinline=True, **_OPTIONS)
