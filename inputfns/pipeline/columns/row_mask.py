"""Remembers which rows of a piece are kept, in one bit a row, so that no test is made twice.

`selection.py` makes a mask for each piece. A mask never changes afterwards.
"""

from __future__ import annotations

import hashlib

import numpy as np

from inputfns.store.pinned import Pinned
from inputfns.store.store import Store

# The kept rows are counted for each stretch of so many rows. Finding a kept row then takes only
# the bits of its stretch.
_BLOCK_ROWS = 1 << 14


class RowMask:
    """Which rows of a piece are kept. The bits lie in the store, unless it keeps all or none.

    Attributes:
        count: How many rows are kept.
        digest: Differs between any two masks.
    """

    def __init__(self, is_kept: np.ndarray, store: Store) -> None:
        self.count, self._rows = int(np.count_nonzero(is_kept)), len(is_kept)
        self.keeps_all = self.count == self._rows
        self.digest = f"{self.count} of {self._rows}"
        if self.count and not self.keeps_all:
            bits = np.packbits(is_kept)
            self.digest += hashlib.sha256(bits.data).hexdigest()[:32]
            self._bits = Pinned(store, "the rows that are kept", lambda write: write([bits.data]))
            blocks = range(0, self._rows, _BLOCK_ROWS)
            counts = [np.count_nonzero(is_kept[at : at + _BLOCK_ROWS]) for at in blocks]
            # How many rows are kept before each stretch, and at last how many in all.
            self._kept_before = np.cumsum([0, *counts])

    def kept_between(self, start: int, stop: int) -> np.ndarray:
        """Return the kept rows from `start` up to `stop`, counted from `start`.

        If the rows 1, 2 and 5 are kept, the rows from 2 up to 6 give `[0, 3]`.
        """
        if self.keeps_all or not self.count:
            return np.arange(stop - start if self.count else 0)
        stop = min(stop, self._rows)
        bits = np.empty(max(-(-stop // 8) - start // 8, 0), np.uint8)
        self._bits.read(0, start // 8, bits.data)
        return np.flatnonzero(np.unpackbits(bits).view(bool)[start % 8 :][: stop - start])

    def positions(self, rows: range | np.ndarray) -> range | np.ndarray:
        """Return where these of the kept rows, which ascend, lie among all the rows.

        If the rows 1, 2 and 5 are kept, the kept rows `[0, 2]` have the positions `[1, 5]`. `rows`
        must not be empty. `_kept_before` counts the kept rows before each stretch of `_BLOCK_ROWS`
        rows, so only the bits of the stretches from the first row's to the last row's are read.
        """
        if self.keeps_all:
            return rows
        first_stretch, last_stretch = (
            np.searchsorted(self._kept_before, [rows[0], rows[-1]], side="right") - 1
        )
        start, kept_before = int(first_stretch) * _BLOCK_ROWS, int(self._kept_before[first_stretch])
        kept = start + self.kept_between(start, (int(last_stretch) + 1) * _BLOCK_ROWS)
        if isinstance(rows, range):
            return kept[rows.start - kept_before : rows.stop - kept_before]
        return kept[rows - kept_before]
