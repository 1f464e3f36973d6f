"""Which input of a mix each of a lane's rows comes from. Integers only, once it is set up.

The inputs' shares are laid end to end over a step's rows, and the borders are rounded after a shift
of less than one row. So each input gets its share to within a row. The shift runs evenly through
all its values, so the shares come out right over time. All lanes follow the same pattern.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from inputfns.errors import InputError

_PERIOD_BITS = 12
_PERIOD = 1 << _PERIOD_BITS


class MixPattern:
    def __init__(self, shares: Sequence[float], step_rows: int) -> None:
        self._step_rows = step_rows
        steps = np.arange(_PERIOD)
        # With their bits reversed, any few consecutive numbers are spread over the whole range.
        shifts = sum((steps >> bit & 1) << (_PERIOD_BITS - 1 - bit) for bit in range(_PERIOD_BITS))
        borders = np.rint(np.cumsum([0, *shares]) * step_rows * _PERIOD).astype(np.int64)
        self._counts = np.diff((borders + np.reshape(shifts, (-1, 1))) >> _PERIOD_BITS)
        """[step, input]"""
        self._before = np.cumsum([np.zeros(len(shares), np.int64), *self._counts], axis=0)
        self._orders: dict[bytes, np.ndarray] = {}
        if not self._before[-1].all():
            raise InputError(
                f"a share of {min(shares):.2g} gives less than one row in {_PERIOD:,} steps.",
                "Raise that weight, or batch_size.",
            )

    def _inputs_in(self, step: int) -> np.ndarray:
        """Return each row's input. They are evenly interleaved, so a part of a step is fair too."""
        counts = self._counts[step % _PERIOD]
        if (order := self._orders.get(counts.tobytes())) is None:
            positions = np.concatenate([(np.arange(count) + 0.5) / count for count in counts])
            order = np.repeat(np.arange(len(counts)), counts)[np.argsort(positions, kind="stable")]
            self._orders[counts.tobytes()] = order
        return order

    def inputs_between(self, start: int, stop: int) -> np.ndarray:
        """Return the input of each of these rows of a lane."""
        first, skip = divmod(start, self._step_rows)
        steps = range(first, stop // self._step_rows + 1)
        return np.concatenate([self._inputs_in(step) for step in steps])[skip : skip + stop - start]

    def counts_before(self, row: int) -> np.ndarray:
        """Return how many of a lane's rows before this one come from each input."""
        step, rest = divmod(row, self._step_rows)
        periods, step = divmod(step, _PERIOD)
        in_step = np.bincount(self._inputs_in(step)[:rest], minlength=self._counts.shape[1])
        return periods * self._before[-1] + self._before[step] + in_step

    def _row_of(self, number: int) -> int:
        """Return which of a lane's rows is the first input's row of this number."""
        periods, number = divmod(number, int(self._before[-1, 0]))
        step = int(np.searchsorted(self._before[:, 0], number, side="right")) - 1
        within = np.flatnonzero(self._inputs_in(step) == 0)[number - self._before[step, 0]]
        return (periods * _PERIOD + step) * self._step_rows + int(within)

    def rows_for(self, first_rows: int, lanes: int) -> int:
        """Return how many rows of the mix, over all lanes, hold so many of the first input.

        The lanes that have one more row of the first input end with it, and the others just before.
        """
        each, extra = divmod(first_rows, lanes)
        end = self._row_of(each)
        if not extra:
            end = min(end, (self._row_of(each - 1) // self._step_rows + 1) * self._step_rows)
        return end * lanes + extra
