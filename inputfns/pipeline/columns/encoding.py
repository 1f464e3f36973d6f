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
    """Distinct values, as int64 or large binary. The n-th has the id n + 1, and any other 0.

    Arrow would build a hash table anew for each call, and pandas keeps one only for numbers or
    Python objects. So text is looked up by its hash, and then compared.
    """

    def __init__(self, keys: pa.Array) -> None:
        self._keys = keys

    def __getstate__(self) -> dict[str, object]:
        cached = vars(Encoder) | vars(type(self))
        return {name: value for name, value in vars(self).items() if name not in cached}

    @functools.cached_property
    def _index(self) -> tuple[int, pd.Index]:
        """A seed under which no two keys have the same hash, and those hashes."""
        indexes = ((seed, pd.Index(hash_values(self._keys, seed))) for seed in itertools.count())
        return next((seed, index) for seed, index in indexes if index.is_unique)

    @functools.cached_property
    def _digest(self) -> str:
        hashes = hash_values(self._keys).astype("<u8", copy=False)
        return hashlib.sha256(hashes.tobytes()).hexdigest()[:16]


def holds_text(table: Encoder) -> bool | None:
    """Return None for an empty table, which fits any column."""
    return pa.types.is_large_binary(table._keys.type) if len(table._keys) else None


def summary_of(table: Encoder) -> str:
    """Return words that differ for any two tables that give other ids."""
    return f"{len(table._keys):,} values (digest {table._digest})"


def ids_of(table: Encoder, values: pa.Array) -> np.ndarray:
    """Return the int64 ids of values that have the keys' type, and no nulls."""
    if not len(table._keys) or not len(values):
        return np.zeros(len(values), np.int64)
    seed, index = table._index
    ids = index.get_indexer(hash_values(values, seed)).astype(np.int64, copy=False) + 1
    if holds_text(table):  # The hash of an integer is one-to-one.
        ids *= ops.numbers_of(pc.equal(table._keys.take(np.maximum(ids - 1, 0)), values))
    return ids
