"""The one way in which ids of any type are numbered.

Each id is a *key* in a hash table: text as its bytes, and anything else as the bytes or the int64
that store it. The table numbers ids as they come, and they are sorted once at the end:

    ids       c  a  c  b        distinct  c  a  b
    codes     0  1  0  2        ranks     2  0  1     so the positions are ranks[codes]

A *code* is an id's number in the order of coming, and a *rank* its number in the sorted order.
"""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from inputfns.errors import InputError
from inputfns.sources.schemas import takeable
from inputfns.wals.kernels.lookup import NumberIndex
from inputfns.wals.kernels.texts import TextIndex, is_text, sort_order

FEW_IDS = 1 << 14  # Up to this many texts, Arrow sorts them sooner than our kernel.


def decoded(array: pa.Array) -> pa.Array:
    """Return the same values without a dictionary or views."""
    if pa.types.is_dictionary(array.type):
        return decoded(array.dictionary).take(array.indices)
    return takeable(array)


class Numbering:
    """Numbers the ids of one column, which comes in parts of one type and has no nulls.

    `name` is what errors call the column. The first `add` sets `kind`, the type of the ids.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._index: NumberIndex | TextIndex | None = None

    def add(self, part: pa.Array) -> np.ndarray:
        """Return the int32 code of each id. A new id gets the next."""
        keys = self._keys(part := decoded(part))
        if self._index is None:
            self.kind = part.type
            self._index = NumberIndex() if isinstance(keys, np.ndarray) else TextIndex(keys[:0])
        return self._index.add(keys)

    def codes(self, part: pa.Array) -> np.ndarray:
        """Return the code of each id, or -1 if it has not been added."""
        assert self._index is not None
        return self._index.positions(self._keys(decoded(part)))

    def ids(self) -> pa.Array:
        """Return the distinct ids, in the order of their codes.

        Integers become int64 if they all fit, and floats become float64.
        """
        assert self._index is not None, "nothing was added"
        return _ids_of(self._index.array(), self.kind)

    def sorted_ids(self) -> tuple[pa.Array, np.ndarray]:
        """Return the ids in ascending order, and the position there of each code.

        This frees the hash table, so the numbering cannot be used afterwards.
        """
        ids, self._index = self.ids(), None
        plain = ids.storage if isinstance(ids, pa.ExtensionArray) else ids
        is_long_text = is_text(plain.type) and len(plain) > FEW_IDS
        order = sort_order(plain) if is_long_text else pc.sort_indices(plain).to_numpy()
        ranks = np.empty(len(order), np.int32)
        ranks[order] = np.arange(len(order), dtype=np.int32)
        return ids.take(order), ranks

    def _keys(self, ids: pa.Array) -> np.ndarray | pa.Array:
        """Return the ids as keys of a hash table: an int64 array, or an Arrow array of strings."""
        ids, types = ids.storage if isinstance(ids, pa.ExtensionArray) else ids, pa.types
        if is_text(kind := ids.type):
            return ids
        if types.is_fixed_size_binary(kind) or types.is_decimal(kind):
            return ids.view(pa.binary(kind.byte_width)).cast(pa.large_binary())
        if types.is_floating(kind):  # Adding zero makes -0.0 and 0.0 one id.
            return (ids.to_numpy().astype(np.float64) + 0.0).view(np.int64)
        if types.is_temporal(kind) and not types.is_interval(kind):
            ids = ids.view(pa.int32() if kind.bit_width == 32 else pa.int64())
        elif not (types.is_integer(kind) or types.is_boolean(kind)):
            raise InputError(
                f"{self._name} holds {kind}, which cannot be sorted as ids.",
                "Convert it to text or numbers.",
            )
        return ids.to_numpy(zero_copy_only=False).astype(np.int64, copy=False)


def _ids_of(keys: np.ndarray | pa.Array, kind: pa.DataType) -> pa.Array:
    """Return the ids, of the type `kind`, that `Numbering._keys` turned into these keys."""
    types = pa.types
    if isinstance(kind, pa.BaseExtensionType):
        stored = _ids_of(keys, kind.storage_type).cast(kind.storage_type)
        return pa.ExtensionArray.from_storage(kind, stored)
    if not isinstance(keys, np.ndarray):
        return keys if is_text(kind) else keys.cast(pa.binary(kind.byte_width)).view(kind)
    if types.is_floating(kind):
        return pa.array(keys.view(np.float64))
    if types.is_temporal(kind):
        return pa.array(keys.astype(np.int32) if kind.bit_width == 32 else keys).view(kind)
    if types.is_boolean(kind):
        return pa.array(keys.astype(bool))
    return pa.array(keys.view(np.uint64) if kind == pa.uint64() and (keys < 0).any() else keys)
