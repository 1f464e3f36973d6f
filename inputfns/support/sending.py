"""Pickles a user's object for worker processes, with care for two things that a copy would spoil.

A memory map would arrive as a copy of its whole file, so it is opened again by its path. A random
generator would give every worker the same draws, so with several workers, drawing from one is an
error.
"""

from __future__ import annotations

import io
import mmap
import os
import pickle
import random
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from inputfns.errors import InputError

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def pickled_for_workers(function: Callable[[Any], object], workers: int) -> bytes:
    """Return a pickle of the function, which the workers load and call.

    With more than one worker, each random generator that the pickler meets is noted, and the loaded
    function raises if a call draws from one. `SystemRandom` has no state to copy, and is exempt.
    """
    buffer, generators = io.BytesIO(), list[object]()

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            is_generator = isinstance(value, _GENERATORS) and type(value) is not random.SystemRandom
            if is_generator and workers > 1:
                generators.append(value)
            return _as_opened_again(value) or super().reducer_override(value)

    # The list is pickled after the function, and so is full by then.
    Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(_WithoutDraws(function, generators))
    return buffer.getvalue()


class _WithoutDraws:
    """Calls a function, and raises if that has moved one of the generators that came with it."""

    def __init__(self, function: Callable[[Any], object], generators: list[object]) -> None:
        self._function, self._generators = function, generators
        self._states: bytes | None = None  # A pickle of the generators before the first call.

    def __call__(self, item: object) -> object:
        if not self._generators:
            return self._function(item)
        self._states = self._states or pickle.dumps(self._generators)
        result = self._function(item)
        if pickle.dumps(self._generators) != self._states:
            raise InputError(
                "your code draws from a random generator that it holds. Each worker has a copy of "
                "that, so they would all make the same draws.",
                "Draw in a map with the argument rng, as in fn.map(lambda columns, rng: ...), or "
                "make the generator where it is used.",
            )
        return result


def _as_opened_again(value: object) -> tuple[Callable[..., np.ndarray], tuple] | None:
    """Return how to pickle an array that lies in a map of a file, or None for any other.

    The array may be a view, such as `mapped[100:200]`, so its bases are followed down to the map,
    and its offset in the file is worked out from the addresses.
    """
    if type(value) not in (np.ndarray, np.memmap):
        return None
    array = whole = np.asanyarray(value)
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not (isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap)):
        return None
    # A copy-on-write map may hold changes that the file lacks.
    if whole.mode == "c" or not array.size or not os.path.exists(whole.filename or ""):
        return None
    offset = whole.offset + array.ctypes.data - whole.ctypes.data
    return _mapped, (whole.filename, offset, array.shape, array.dtype, array.strides)


def _mapped(
    path: str, offset: int, shape: tuple[int, ...], dtype: np.dtype, strides: tuple[int, ...]
) -> np.ndarray:
    """Return an array over a file, mapped copy-on-write.

    A worker may write to it, as it could to a copy, and the file stays as it is.
    """
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, "c"), offset, strides)
