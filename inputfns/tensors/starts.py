"""Where each new iterator of a Dataset begins.

`blocks.batches_of` calls a `Start` from TensorFlow's threads: `open` for each new iterator, and
`on_taken` for each block that an iterator takes. Subclasses take the position from elsewhere.
"""

from __future__ import annotations

import itertools

from inputfns.pipeline.order.plan import FIRST_RANGE_STEPS


class Start:
    """Makes each new iterator the next pass, and applies `start_step` to the first.

    Keras reads a batch to learn the shapes, and then opens a new iterator. So `start_step` also
    applies to later iterators, until 8 steps' worth of batches are used up or a pass has been read
    to its end. A step is one batch for each of `replicas`.
    """

    def __init__(self, start_step: int, replicas: int) -> None:
        self._start_step, self._passes = start_step, itertools.count()
        # How many more batches may be used up while `start_step` still applies, and how many are in
        # the block that was taken last.
        self._batches_left, self._latest = FIRST_RANGE_STEPS * replicas, 0

    def open(self) -> tuple[int, int]:
        """Return the number of the pass that begins, and its first step."""
        self._latest = 0
        return next(self._passes), self._start_step if self._batches_left > 0 else 0

    def on_taken(self, batches: int | None, waited: float) -> None:
        """Note that TensorFlow has taken a block of so many batches, or with None ended the pass.

        Only the block before this one counts as used up. `waited` is the seconds that TensorFlow
        waited for this one, which only a subclass uses.
        """
        self._batches_left = 0 if batches is None else self._batches_left - self._latest
        self._latest = batches or 0
