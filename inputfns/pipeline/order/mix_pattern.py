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

# A pattern repeats after `_PERIOD` steps. Borders and shifts count in units of 1 / `_PERIOD` rows.
_PERIOD_BITS = 12
_PERIOD = 1 << _PERIOD_BITS
# With their bits reversed, any few consecutive numbers are spread over the whole range.
_SHIFTS = np.array([int(f"{step:0{_PERIOD_BITS}b}"[::-1], 2) for step in range(_PERIOD)])
_VARIANTS = 1024
_MOST_ERROR = 0.05  # of an input's share in an epoch, up to which every epoch is the same


class MixPattern:
    """The input of each of a lane's rows, in steps of `step_rows` rows.

    With the shares 0.7 and 0.3 and 4 rows a step, the border lies at 2.8. The first shifts are 0,
    1/2, 1/4 and 3/4, and the sum is rounded down. So the first input gets 2, 3, 3 and 3 rows in
    those steps, and the second gets the rest. Variant 0 is this plain pattern.
    """

    def __init__(self, shares: Sequence[float], step_rows: int, variant: int = 0) -> None:
        self._step_rows = step_rows
        borders = np.rint(np.cumsum([0, *shares]) * step_rows * _PERIOD).astype(np.int64)
        self._plain_counts = np.diff((borders + _SHIFTS[:, None]) >> _PERIOD_BITS)
        # Shifts from `turn` on give the first input a row more. Each is rotated on its own side.
        turn = _PERIOD - borders[1] % _PERIOD
        low, size = np.where(turn > _SHIFTS, [[0], [turn]], [[turn], [_PERIOD - turn]])
        shifts = low + (_SHIFTS - low + (_SHIFTS[variant] * size >> _PERIOD_BITS)) % size
        # [step, input]: the rows in each step. `_before` sums them over the earlier steps.
        self._counts = np.diff((borders + shifts[:, None]) >> _PERIOD_BITS)
        self._before = np.cumsum([np.zeros(len(shares), np.int64), *self._counts], axis=0)
        self._orders: dict[bytes, np.ndarray] = {}
        if not self._before[-1].all():
            raise InputError(
                f"a share of {min(shares):.2g} gives less than one row in {_PERIOD:,} steps.",
                "Raise that weight, or batch_size.",
            )

    def _inputs_in(self, step: int) -> np.ndarray:
        """Return the input of each row of a step.

        The inputs are evenly interleaved, so that a part of a step is fair too. The first input's
        rows lie where the plain pattern has them, and the variant fills the other positions.
        """
        plain, counts = self._plain_counts[step % _PERIOD], self._counts[step % _PERIOD]
        if (order := self._orders.get(plain.tobytes() + counts.tobytes())) is None:
            order, variant_order = _interleaved(plain), _interleaved(counts)
            order[order > 0] = variant_order[variant_order > 0]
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
        """Return where the first input's row of this number lies among a lane's rows.

        In the pattern `[0, 0, 1, 0]`, the first input's row 2 is the lane's row 3.
        """
        periods, number = divmod(number, int(self._before[-1, 0]))
        step = int(np.searchsorted(self._before[:, 0], number, side="right")) - 1
        within = np.flatnonzero(self._inputs_in(step) == 0)[number - self._before[step, 0]]
        return (periods * _PERIOD + step) * self._step_rows + int(within)

    def rows_for(self, first_rows: int, lanes: int) -> int:
        """Return how many rows of the mix, over all lanes, hold `first_rows` of the first input.

        The lanes that have one more row of the first input end with it, and the others end just
        before it. Take the pattern `[0, 0, 1, 0]`, 2 lanes and 7 such rows. Lane 0 needs 5 rows to
        hold 4 of them, and lane 1 has 3 of them in 4 rows, which makes 9.
        """
        lane_rows, extra = divmod(first_rows, lanes)
        end = self._row_of(lane_rows)
        if not extra:
            # Do not go on into a step that would have no row of the first input.
            end = min(end, (self._row_of(lane_rows - 1) // self._step_rows + 1) * self._step_rows)
        return end * lanes + extra


def _interleaved(counts: np.ndarray) -> np.ndarray:
    """Return each input's number `counts[input]` times, spread evenly.

    The counts `[3, 1]` give `[0, 0, 1, 0]`.
    """
    positions = np.concatenate([(np.arange(count) + 0.5) / count for count in counts])
    return np.repeat(np.arange(len(counts)), counts)[np.argsort(positions, kind="stable")]


class EpochPatterns:
    """Chooses the variant of the pattern for each epoch, in which a lane has `rows` rows.

    If the plain pattern gives every later input its share to within 5%, all epochs use it.
    Otherwise each epoch takes the variant that brings the totals so far closest to the shares.
    Those choices repeat after 1,024 epochs.
    """

    def __init__(self, shares: Sequence[float], step_rows: int, rows: int, may_vary: bool) -> None:
        self._variant = functools.lru_cache(4)(functools.partial(MixPattern, shares, step_rows))
        first = self._variant(0).counts_before(rows)
        fair = first[1:].sum() * np.divide(shares[1:], sum(shares[1:]))
        # Each epoch's variant, and each input's rows before each epoch.
        self._chosen, self._sums = [0], [0 * first, first]
        if may_vary and (np.abs(first[1:] - fair) > _MOST_ERROR * fair).any():
            # [variant, input]: the rows in one epoch.
            counts = np.array(
                [self._variant(variant).counts_before(rows) for variant in range(_VARIANTS)]
            )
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
