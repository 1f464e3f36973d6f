"""Refuses what cannot fit in this machine's memory, before any of it is allocated."""

from __future__ import annotations

from inputfns.errors import InputError
from inputfns.support.machine import memory_bytes


def require_memory(size: int, what: str) -> None:
    """Raise if `size` bytes, which `what` would take, are more than all the memory there is."""
    memory = memory_bytes()
    if memory is not None and size > memory:
        raise InputError(
            f"{what} would take {size / 2**30:,.1f} GiB, and this machine has "
            f"{memory / 2**30:,.1f} GiB.",
            "If raw ids serve as positions, pass the table to wals_input_fn, which numbers them, "
            "and use its shape. Otherwise lower the dimension.",
        )


def require_memory_for_factors(shape: tuple[int, int], dimension: int) -> None:
    """Raise if the float32 factors of a matrix cannot fit."""
    what = f"the factors of {shape[0]:,} rows and {shape[1]:,} columns at dimension {dimension}"
    require_memory(sum(shape) * dimension * 4, what)
