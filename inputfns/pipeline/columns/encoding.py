"""Turns text or integers into ids.

`Encoder` is the base class of the public `Vocabulary`, which adds the methods that users call. What
the pipeline needs is in functions here, so that it does not show among those methods. An encoder's
values never change, and its lookup tables are built on first use. The functions' argument `table`
is the encoder itself.
"""

from __future__ import annotations

import functools
import hashlib
import itertools

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.hashing import hash_values


class Encoder:
    """Distinct values, as int64 or large binary, and their ids.

    With the reserved values ["<pad>"], 2 hash buckets and the values ["a", "b"], the ids are:

        0 "<pad>"    1 the null    2 and 3 anything unknown    4 "a"    5 "b"

    Without buckets, the unknown has the id of the null.

    Arrow would build a hash table anew for each call, and pandas keeps one only for numbers or
    Python objects. So text is looked up by its hash, and then compared.
    """

    def __init__(
        self, keys: pa.Array, reserved: tuple[str | bytes | int, ...] = (), hash_buckets: int = 0
    ) -> None:
        self._keys, self._reserved, self._hash_buckets = keys, reserved, hash_buckets

    @functools.cached_property
    def _known(self) -> tuple[pa.Array, np.ndarray]:
        """The values that have ids of their own, and an array of ids.

        Those values are the reserved ones, and then `_keys`, the ordinary ones. Entry 0 of the
        array is the null's id, and entry n that of the n-th value. In the example above, the values
        are "<pad>", "a" and "b", and the array is `[1, 0, 4, 5]`.

        Reserved text in a vocabulary of integers uses up its id but matches no value. So does a
        reserved integer in a vocabulary of text.
        """
        is_text, after_null = pa.types.is_large_binary(self._keys.type), len(self._reserved) + 1
        reserved_ids = [
            at for at, each in enumerate(self._reserved) if isinstance(each, int) != is_text
        ]
        reserved = pa.array([self._reserved[at] for at in reserved_ids], self._keys.type)
        value_ids = np.arange(len(self._keys)) + after_null + self._hash_buckets
        ids = np.concatenate([np.array([len(self._reserved), *reserved_ids]), value_ids])
        return pa.concat_arrays([reserved, self._keys]) if reserved_ids else self._keys, ids

    def __getstate__(self) -> dict[str, object]:
        """Leave out the cached properties, which a copy builds again."""
        cached = vars(Encoder) | vars(type(self))
        return {name: value for name, value in vars(self).items() if name not in cached}

    @functools.cached_property
    def _index(self) -> tuple[int, pd.Index]:
        """A seed under which no two values of `_known` have the same hash, and those hashes."""
        indexes = (
            (seed, pd.Index(hash_values(self._known[0], seed))) for seed in itertools.count()
        )
        return next((seed, index) for seed, index in indexes if index.is_unique)

    @functools.cached_property
    def _digest(self) -> str:
        hashes = hash_values(self._keys).astype("<u8", copy=False)
        return hashlib.sha256(hashes.tobytes()).hexdigest()[:16]


def holds_text(table: Encoder) -> bool | None:
    """Tell whether the values are text. Returns None for an empty table, which fits any column."""
    return pa.types.is_large_binary(table._keys.type) if len(table._keys) else None


def summary_of(table: Encoder, first: int | None = None) -> str:
    """Return a short description that differs between any two tables.

    With `first`, it describes the table as if it had only its first so many values. A resume uses
    that to recognize a vocabulary that has only grown.
    """
    if first is not None:
        table = Encoder(table._keys[:first], table._reserved, table._hash_buckets)
    summary = f"{len(table._keys):,} values (digest {table._digest})"
    if table._reserved or table._hash_buckets:
        summary += f", {table._hash_buckets:,} hash buckets and the reserved {table._reserved}"
    return summary


def known_of(table: Encoder) -> tuple[pa.Array, np.ndarray, int]:
    """Return the values with ids of their own, an array of ids, and the number of hash buckets.

    The array holds the null's id, and then the id of each value.
    """
    return *table._known, table._hash_buckets


def null_id_of(table: Encoder) -> int:
    return len(table._reserved)


def places_of(table: Encoder, values: pa.Array) -> np.ndarray:
    """Return each value's position among the values with ids of their own, or 0 if it is unknown.

    Positions count from 1. In the example of `Encoder`, "b", "zebra" and "<pad>" give 3, 0 and 1.
    """
    keys, _ = table._known
    if not len(keys) or not len(values) or keys.type != values.type:
        return np.zeros(len(values), np.int64)
    seed, index = table._index
    positions = index.get_indexer(hash_values(values, seed)).astype(np.int64, copy=False) + 1
    # An unknown text may share a known one's hash. The hash of an integer is one-to-one.
    if pa.types.is_large_binary(keys.type):
        positions *= ops.numbers_of(pc.equal(keys.take(np.maximum(positions - 1, 0)), values))
    return positions


def ids_of(table: Encoder, values: pa.Array) -> np.ndarray:
    """Return the int64 ids of values that have the keys' type, and no nulls.

    An unknown value gets the id of its hash bucket or, without buckets, that of the null. Without
    reserved values and hash buckets, a value's id is its position from `places_of`.
    """
    positions = places_of(table, values)
    if not (table._reserved or table._hash_buckets):
        return positions
    ids = table._known[1][positions]
    if table._hash_buckets and len(unknown := np.flatnonzero(positions == 0)):
        hashes = (hash_values(values.take(unknown)) >> np.uint64(1)).view(np.int64)
        # These hold the null's id so far, and the buckets come right after that.
        ids[unknown] += 1 + hashes % table._hash_buckets
    return ids
