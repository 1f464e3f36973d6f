"""One dictionary for each coded column, so that codes from different pieces can be mixed."""

from __future__ import annotations

import threading
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.fields import FieldSpec
from inputfns.pipeline.shuffle.sizing import Allowance

_MOST_VALUES_A_ROW = 4  # beyond this, looking up a piece's values costs more than codes save


class SharedDictionary:
    """The distinct texts of a column so far. It only grows, so a code never changes its meaning."""

    def __init__(self, allowance: Allowance) -> None:
        self.values = pa.array([], pa.large_binary())
        self.largest_row = 0
        self._allowance = allowance
        self._lock = threading.Lock()

    def codes_for(self, texts: pa.Array, rows: int) -> np.ndarray | None:
        """Return the code of each text in the dictionary of so many rows, or None if it is full."""
        with self._lock:
            known = len(self.values)
            if known > _MOST_VALUES_A_ROW * max(rows, 1024):
                return None
            found = pc.index_in(texts, value_set=self.values)
            codes = found.fill_null(-1).to_numpy(zero_copy_only=False, writable=True)
            if found.null_count:
                new = texts.filter(found.is_null())
                if not self._allowance.spend(new.nbytes):
                    return None
                codes[codes < 0] = np.arange(known, known + len(new))
                self.largest_row = max(self.largest_row, int(ops.row_sizes(new).max()))
                self.values = pa.concat_arrays([self.values, new])
            return codes


def dictionaries_for(fields: Sequence[FieldSpec], most_bytes: int) -> dict[int, SharedDictionary]:
    """Return an empty dictionary for each coded field, by its index. They share `most_bytes`."""
    allowance = Allowance(most_bytes)
    return {at: SharedDictionary(allowance) for at, field in enumerate(fields) if field.is_coded}
