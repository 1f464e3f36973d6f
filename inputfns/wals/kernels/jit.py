"""How kernels are compiled.

Numba renews a cached kernel only when the kernel's own file changes, and kernels also inline code
from the files beside it. So each is cached under a name that has a digest of all these files.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from pathlib import Path

import numba
from numba.core.dispatcher import Dispatcher

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}
_SOURCES = hashlib.sha256(
    b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))
).hexdigest()[:12]


def kernel(function: Callable[..., object]) -> Dispatcher:
    """Compile a function for Python to call: without the GIL, and cached on disk."""
    function.__qualname__ += f"_{_SOURCES}"
    try:
        return numba.njit(function, nogil=True, cache=True, **_OPTIONS)
    except RuntimeError:  # No folder can be written, so every process compiles for itself.
        return numba.njit(function, nogil=True, **_OPTIONS)


def inlined(function: Callable[..., object]) -> Dispatcher:
    """Compile a function that only kernels call."""
    return numba.njit(function, no_cpython_wrapper=True, forceinline=True, **_OPTIONS)
