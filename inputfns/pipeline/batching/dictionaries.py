"""One dictionary for each coded column of a pass, so that codes from different pieces can be mixed.

Each piece comes with dictionaries of its own, and the store keeps it so. Its codes are translated
as they enter a window. If the pass has seen `["a", "b"]` and a piece brings `["c", "a"]`, the
shared dictionary becomes `["a", "b", "c"]`, and the piece's translation is `[2, 0]`.

Any thread of the pass may ask for a translation. It may be refused, for lack of memory or because
it would not pay. The window then holds those rows as plain text, so the values are the same.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.fields import FieldSpec

_MOST_VALUES_A_ROW = 4  # Beyond this, translating a piece's values costs more than codes save.


class PieceDictionary(NamedTuple):
    """What the codes of some rows mean."""

    texts: Callable[[], pa.Array]
    translation: np.ndarray | None
    """The shared code for each of the texts. Without it, the rows must be spelled out."""


class SharedDictionary:
    """The distinct texts of a column so far. It only grows, so a code never changes its meaning."""

    def __init__(self) -> None:
        self.values = pa.array([], pa.large_binary())
        self.largest_row = 0
        self.lock = threading.Lock()


class SharedDictionaries:
    """The shared dictionaries of a pass, by field, and the translations of stored pieces into them.

    The dictionaries together take at most `most_bytes`, and the held translations as much again.
    """

    def __init__(self, fields: Sequence[FieldSpec], most_bytes: int) -> None:
        self.by_field = {
            index: SharedDictionary() for index, field in enumerate(fields) if field.is_coded
        }
        self._text_bytes_left = self._translation_bytes_left = most_bytes
        self._translations: dict[tuple[int, Hashable], np.ndarray | None] = {}
        self._lock = threading.Lock()

    def translation(self, index: int, texts: pa.Array, rows: int) -> np.ndarray | None:
        """Return each text's shared code, after adding new texts to the field's dictionary.

        It returns None if the field is not coded, if the new texts do not fit, or if the shared
        dictionary is so large that a search of it would not pay for a piece of only `rows` rows.
        """
        shared = self.by_field.get(index)
        if shared is None or len(shared.values) > _MOST_VALUES_A_ROW * max(rows, 1024):
            return None
        with shared.lock:
            if texts.equals(shared.values):  # as for a category, whose pieces all have the same
                return np.arange(len(texts), dtype=ops.CODE)
            known, found = len(shared.values), pc.index_in(texts, value_set=shared.values)
            codes = found.fill_null(-1).to_numpy(zero_copy_only=False, writable=True)
            if found.null_count:
                new = texts.filter(found.is_null())
                with self._lock:
                    if new.nbytes > self._text_bytes_left:
                        return None
                    self._text_bytes_left -= new.nbytes
                codes[codes < 0] = np.arange(known, known + len(new))
                shared.largest_row = max(shared.largest_row, int(ops.row_sizes(new).max()))
                shared.values = pa.concat_arrays([shared.values, new])
            return codes

    def held_translation(
        self,
        place: tuple[int, Hashable],
        size: int,
        translate: Callable[[], np.ndarray | None],
        pieces_in_use: Callable[[], Collection[int]],
    ) -> np.ndarray | None:
        """Return the translation of a stored dictionary of `size` texts, which is made only once.

        `place` is its piece, and whatever tells it from that piece's other dictionaries.

        If there is no room to hold it, the translations of pieces that are not in use are dropped.
        If there is still none, the result is None.
        """
        with self._lock:
            if place in self._translations:
                return self._translations[place]
            if size * ops.CODE.itemsize > self._translation_bytes_left:
                self._forget_all_but(pieces_in_use())
            if size * ops.CODE.itemsize > self._translation_bytes_left:
                return None
        translation = translate()
        with self._lock:
            if place not in self._translations:
                self._translations[place] = translation
                self._translation_bytes_left -= 0 if translation is None else translation.nbytes
        return translation

    def _forget_all_but(self, pieces: Collection[int]) -> None:
        for key in [key for key in self._translations if key[0] not in pieces]:
            translation = self._translations.pop(key)
            self._translation_bytes_left += 0 if translation is None else translation.nbytes
