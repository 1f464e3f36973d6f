"""The one table that divides `memory_budget`.

Nothing here decides the order of rows, so any of these shares may be tuned. The shares are limits
that are never all reached at once, and a pass as a whole stays under twice the budget.
"""

from __future__ import annotations

from typing import NamedTuple

LEAST_BYTES = 1 << 20
"""No share is lower than this, however small the budget."""


class MemoryShares(NamedTuple):
    """How many bytes each part of a pass may hold."""

    whole: int
    """All the data, under a full permutation, which is planned for at most one budget."""
    window: int
    """One shuffle window. It is planned at 0.35 budgets at most, and two are held at a time."""
    section: int
    """One part of a shuffle window whose rows turned out larger than planned."""
    held_pieces: int
    """Decoded pieces that the store keeps in memory, where that spares it the disk altogether."""
    dictionaries: int
    """The distinct texts of the coded columns. The translations into them may take as much."""
    decoders: int
    """The pages and chunks of the pieces that are being decoded."""
    column_group: int
    """The pages of the columns that are decoded together."""
    chunk: int
    """The rows that a decoder makes at a time, if they are as large as expected."""
    largest_chunk: int
    """The most that a decoder makes at a time, if the rows are larger than expected."""
    blocks_ahead: int
    """The blocks that threads are gathering."""
    examples_ahead: int
    """The indexed examples that are read ahead."""
    map_calls: int
    """The calls of a `map` that are with its worker processes."""
    generator_pool: int
    """The text and lists that a generator's shuffle holds back in memory."""
    value_counts: int
    """The counts of vocabularies. Merging them takes several times as much."""
    sorted_run: int
    """The rows that `windows` sorts at a time. That takes twice as much."""


def divide(budget: int) -> MemoryShares:
    """Return each part's limit. They overlap, so they add up to more than the budget."""

    def share(fraction: float, most: float = float("inf")) -> int:
        return max(int(min(fraction * budget, most)), LEAST_BYTES)

    return MemoryShares(
        whole=share(1.25),
        window=share(1 / 2),
        section=share(1 / 4),
        held_pieces=share(1 / 4),
        dictionaries=share(1 / 6),
        decoders=share(1 / 2),
        column_group=max(share(1 / 5, most=52 << 20), 4 * LEAST_BYTES),
        chunk=share(1 / 32, most=4 << 20),
        largest_chunk=share(1 / 16),
        blocks_ahead=share(1 / 4),
        examples_ahead=share(1 / 2),
        map_calls=share(1 / 4),
        generator_pool=share(1 / 4),
        value_counts=share(1 / 8),
        sorted_run=share(1 / 4),
    )


def block_bytes(budget: int, has_text: bool) -> int:
    """Return the size of a block: the batches that go to TensorFlow in one call.

    A block costs TensorFlow 1 to 2 ms whatever its size, so larger ones are faster. But TensorFlow
    holds text in several times the memory that we do, so a block that `has_text` is smaller.
    """
    return min(budget // 32, 8 << 20) if has_text else min(budget // 16, 16 << 20)
