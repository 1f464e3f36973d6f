"""Which input of a mix each of a lane's rows comes from. Integers only, once it is set up.

The inputs' shares are laid end to end over a step's rows, and the borders are rounded after a shift
of less than one row. So each input gets its share to within a row. The shift runs evenly through
all its values, so the shares come out right over time. All lanes follow the same pattern.

A short epoch sees only a few of the shifts, and the same ones each time, so it may never come to a
small share. Each epoch then gets the *variant* of the pattern, with other shifts, that best makes
up for the rounding so far. Variants leave the first input's rows where they are, since those set
the length of an epoch.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from inputfns.errors import InputError

_PERIOD_BITS = 12
_PERIOD = 1 << _PERIOD_BITS
# With their bits reversed, any few consecutive numbers are spread over the whole range.
_SHIFTS = np.array([int(f"{step:0{_PERIOD_BITS}b}"[::-1], 2) for step in range(_PERIOD)])
_VARIANTS = 1024
_MOST_ERROR = 0.05  # of an input's share in an epoch, up to which every epoch is the same


class MixPattern:
    def __init__(self, shares: Sequence[float], step_rows: int, variant: int = 0) -> None:
        self._step_rows = step_rows
        borders = np.rint(np.cumsum([0, *shares]) * step_rows * _PERIOD).astype(np.int64)
        self._plain_counts = np.diff((borders + _SHIFTS[:, None]) >> _PERIOD_BITS)
        # Shifts from `turn` on give the first input a row more. Each is rotated on its own side.
        turn = _PERIOD - borders[1] % _PERIOD
        low, size = np.where(turn > _SHIFTS, [[0], [turn]], [[turn], [_PERIOD - turn]])
        shifts = low + (_SHIFTS - low + (_SHIFTS[variant] * size >> _PERIOD_BITS)) % size
        self._counts = np.diff((borders + shifts[:, None]) >> _PERIOD_BITS)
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
        plain, counts = self._plain_counts[step % _PERIOD], self._counts[step % _PERIOD]
        if (order := self._orders.get(plain.tobytes() + counts.tobytes())) is None:
            order, own = _interleaved(plain), _interleaved(counts)
            order[order > 0] = own[own > 0]
            self._orders[plain.tobytes() + counts.tobytes()] = order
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


def _interleaved(counts: np.ndarray) -> np.ndarray:
    positions = np.concatenate([(np.arange(count) + 0.5) / count for count in counts])
    return np.repeat(np.arange(len(counts)), counts)[np.argsort(positions, kind="stable")]


class EpochPatterns:
    """The pattern of each epoch, in which a lane has so many rows."""

    def __init__(self, shares: Sequence[float], step_rows: int, rows: int, may_vary: bool) -> None:
        self._variant = functools.lru_cache(4)(functools.partial(MixPattern, shares, step_rows))
        first = self._variant(0).counts_before(rows)
        fair = first[1:].sum() * np.divide(shares[1:], sum(shares[1:]))
        self._chosen, self._sums = [0], [0 * first, first]
        if may_vary and (np.abs(first[1:] - fair) > _MOST_ERROR * fair).any():
            counts = np.array([self._variant(at).counts_before(rows) for at in range(_VARIANTS)])
            for epochs in range(2, _VARIANTS + 1):
                errors = (self._sums[-1] + counts)[:, 1:] - np.rint(epochs * fair).astype(np.int64)
                self._chosen.append(int(np.argmin((errors**2).sum(axis=1))))
                self._sums.append(self._sums[-1] + counts[self._chosen[-1]])

    def of(self, epoch: int) -> MixPattern:
        return self._variant(self._chosen[epoch % len(self._chosen)])

    def counts_before(self, epoch: int) -> np.ndarray:
        """Return how many rows a lane takes from each input in the epochs before this one."""
        periods, rest = divmod(epoch, len(self._chosen))
        return self._sums[rest] + periods * self._sums[-1]
