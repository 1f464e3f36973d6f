"""Turns text or integers into ids. `Vocabulary` adds what users call."""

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
        """The values that have ids of their own, and after the null's id, each of theirs.

        Reserved text in a vocabulary of integers only holds its place, and the other way round.
        """
        is_text, first = pa.types.is_large_binary(self._keys.type), len(self._reserved) + 1
        own = [at for at, each in enumerate(self._reserved) if isinstance(each, int) != is_text]
        reserved = pa.array([self._reserved[at] for at in own], self._keys.type)
        value_ids = np.arange(len(self._keys)) + first + self._hash_buckets
        ids = np.concatenate([np.array([len(self._reserved), *own]), value_ids])
        return pa.concat_arrays([reserved, self._keys]) if own else self._keys, ids

    def __getstate__(self) -> dict[str, object]:
        cached = vars(Encoder) | vars(type(self))
        return {name: value for name, value in vars(self).items() if name not in cached}

    @functools.cached_property
    def _index(self) -> tuple[int, pd.Index]:
        """A seed under which no two keys have the same hash, and those hashes."""
        indexes = (
            (seed, pd.Index(hash_values(self._known[0], seed))) for seed in itertools.count()
        )
        return next((seed, index) for seed, index in indexes if index.is_unique)

    @functools.cached_property
    def _digest(self) -> str:
        hashes = hash_values(self._keys).astype("<u8", copy=False)
        return hashlib.sha256(hashes.tobytes()).hexdigest()[:16]


def holds_text(table: Encoder) -> bool | None:
    """Return None for an empty table, which fits any column."""
    return pa.types.is_large_binary(table._keys.type) if len(table._keys) else None


def summary_of(table: Encoder, first: int | None = None) -> str:
    """Return words that tell any two tables apart, or two tables' `first` values."""
    if first is not None:
        table = Encoder(table._keys[:first], table._reserved, table._hash_buckets)
    summary = f"{len(table._keys):,} values (digest {table._digest})"
    if table._reserved or table._hash_buckets:
        summary += f", {table._hash_buckets:,} hash buckets and the reserved {table._reserved}"
    return summary


def known_of(table: Encoder) -> tuple[pa.Array, np.ndarray, int]:
    """Return the values with ids of their own, the null's id and theirs, and the hash buckets."""
    return *table._known, table._hash_buckets


def null_id_of(table: Encoder) -> int:
    return len(table._reserved)


def places_of(table: Encoder, values: pa.Array) -> np.ndarray:
    """Return where each value stands among those with ids of their own, from 1, or else 0."""
    keys, _ = table._known
    if not len(keys) or not len(values) or keys.type != values.type:
        return np.zeros(len(values), np.int64)
    seed, index = table._index
    places = index.get_indexer(hash_values(values, seed)).astype(np.int64, copy=False) + 1
    if pa.types.is_large_binary(keys.type):  # The hash of an integer is one-to-one.
        places *= ops.numbers_of(pc.equal(keys.take(np.maximum(places - 1, 0)), values))
    return places


def ids_of(table: Encoder, values: pa.Array) -> np.ndarray:
    """Return the int64 ids of values that have the keys' type, and no nulls."""
    places = places_of(table, values)
    if not (table._reserved or table._hash_buckets):
        return places
    ids = table._known[1][places]
    if table._hash_buckets and len(unknown := np.flatnonzero(places == 0)):
        hashes = (hash_values(values.take(unknown)) >> np.uint64(1)).view(np.int64)
        ids[unknown] += 1 + hashes % table._hash_buckets
    return ids
