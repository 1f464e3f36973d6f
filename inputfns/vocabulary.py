"""`Vocabulary` and `vocabularies`: ids for text and integers, the same in training and serving.

`Encoder`, in `pipeline/columns/encoding.py`, looks ids up for the pipeline, and `TensorLookup` does
the same with TensorFlow's ops. This module adds what users call: checking, counting, saving and
loading. A vocabulary never changes. The values have the last ids, so extending one makes a new
vocabulary in which every earlier id keeps its meaning.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from inputfns.errors import ArgumentTypeError, InputError, StorageError, listed
from inputfns.input_fn import InputFn, rows_pipeline
from inputfns.pipeline.columns import casts
from inputfns.pipeline.columns.encoding import Encoder, known_of, places_of
from inputfns.pipeline.columns.fields import FieldSpec, encoded
from inputfns.pipeline.options import column_names
from inputfns.pipeline.report.value_counts import Limits, count_values
from inputfns.sources.arrays import BYTES, TEXT, to_arrow
from inputfns.storage.file_systems import reason_of, redacted, resolve
from inputfns.storage.listing import find_files
from inputfns.support.arguments import whole_number
from inputfns.support.casts import BadValue
from inputfns.support.keras_symbols import apply_as_layer, is_symbolic
from inputfns.support.versioned_json import damaged, parse_record

if TYPE_CHECKING:
    import tensorflow as tf

    from inputfns.tensors.lookup import TensorLookup

_METADATA_KEY, _VERSION = b"inputfns.vocabulary", 2
_INT64 = np.dtype(np.int64)


class _Extras(NamedTuple):
    """The settings for the ids that come before the values' ids, apart from the null's."""

    hash_buckets: int
    reserved: tuple[str | int, ...]

    @classmethod
    def of(cls, hash_buckets: object, reserved: Any) -> _Extras:
        """Check a user's two arguments, and turn NumPy's scalars into Python's."""
        is_list = isinstance(reserved, Iterable) and not isinstance(reserved, (str, bytes, set))
        values = [v.item() if isinstance(v, np.generic) else v for v in reserved] if is_list else []
        if (
            not is_list
            or any(type(each) not in (str, int) for each in values)
            or len(set(values)) < len(values)
        ):
            raise ArgumentTypeError(
                f"reserved must be a list of distinct texts or integers, not {reserved!r}.",
                "Pass for example reserved=['<pad>'].",
            )
        return cls(whole_number("hash_buckets", hash_buckets, 0), tuple(values))


class Vocabulary(Encoder):
    """A table from texts or integers to ids, for `encode`.

    By default, nulls and unknown values have the id 0, and `values[i]` has `i + 1`. In general the
    ids come in this order: the reserved values, the null, the hash buckets, and the values. `len()`
    counts them all, so it is the size of an embedding.

    Args:
        values: Distinct texts, or distinct integers.
        hash_buckets: How many ids unknown values share, by their hash. With 0, they get the null's.
        reserved: Values that get the first ids, such as `["<pad>"]`, so that the 0 with which
            lists are padded differs from the unknown.

    Raises:
        InputError: If the values have no fixed order, are not all texts or all integers, or hold a
            null, a repeat or a reserved value.
    """

    def __init__(
        self,
        values: Iterable[str | bytes | int],
        *,
        hash_buckets: int = 0,
        reserved: Iterable[str | int] = (),
    ) -> None:
        if isinstance(values, (str, bytes, set, frozenset)) or not isinstance(values, Iterable):
            raise ArgumentTypeError(
                f"values is a {type(values).__name__}, but ids need values in a fixed order.",
                "Pass a list, such as sorted(values). For a file, use Vocabulary.load(path).",
            )
        ordered = values if hasattr(values, "dtype") or hasattr(values, "type") else list(values)
        self._fill(
            _checked(to_arrow("values", ordered, True)), None, _Extras.of(hash_buckets, reserved)
        )

    def _fill(self, values: pa.Array, counts: np.ndarray | None, extras: _Extras) -> Vocabulary:
        """Set the attributes from values that are already checked, and return `self`.

        `load` and `vocabularies` call it in place of `__init__`, which takes no counts.
        `_values` holds the values as users see them, and the encoder's `_keys` holds text as bytes.
        """
        is_text = pa.types.is_large_string(values.type)
        keys = values.view(pa.large_binary()) if is_text else values
        super().__init__(keys, extras.reserved, extras.hash_buckets)
        self._values, self._counts, self._extras = values, counts, extras
        # `_known[0]` holds the reserved values and then the others, so a repeat is in both.
        if extras.reserved and len(pc.unique(self._known[0])) < len(self._known[0]):
            raise InputError(
                f"one of {listed(extras.reserved)} is both reserved and among the values.",
                "Give it in one place only.",
            )
        return self

    @property
    def reserved(self) -> tuple[str | int, ...]:
        """The values of the first ids."""
        return self._extras.reserved

    @property
    def hash_buckets(self) -> int:
        """How many ids unknown values share."""
        return self._extras.hash_buckets

    @functools.cached_property
    def values(self) -> np.ndarray:
        """The values in the order of their ids, which are the last ids. None of them is reserved.

        `vocabularies` puts the commonest first, after any that it keeps from `extend`.
        """
        return self._values.to_numpy(zero_copy_only=False)

    @property
    def counts(self) -> np.ndarray | None:
        """How often `vocabularies` met each of the values. None if they were not counted."""
        return self._counts

    def __len__(self) -> int:
        return len(self.reserved) + 1 + self.hash_buckets + len(self._values)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Vocabulary)
            and self._keys.equals(other._keys)
            and self._extras == other._extras
        )

    def __hash__(self) -> int:
        return len(self)

    def __repr__(self) -> str:
        unknown = ["null", f"{self.hash_buckets:,} buckets"] if self.hash_buckets else ["unknown"]
        first = [*map(repr, self.reserved), *unknown, *map(repr, self._values[:5].to_pylist())]
        first += ["..."] * (len(self._values) > 5)
        return f"<Vocabulary of {len(self):,} ids: {', '.join(first)}>"

    def lookup(self, tensor: tf.Tensor) -> tf.Tensor:
        """Return the int64 ids that `encode` gives, for a dense, ragged or sparse tensor.

        It is made of constants and stateless ops, so an export needs no table, asset or inputfns.
        In a functional Keras model, call it on the `Input` itself.

        Args:
            tensor: Texts or integers, whichever the vocabulary holds.

        Returns:
            The ids, in a tensor of the same kind and shape.
        """
        if is_symbolic(tensor):
            return apply_as_layer(self._tensor_lookup, tensor, "int64")
        return self._tensor_lookup(tensor)

    @functools.cached_property
    def _tensor_lookup(self) -> TensorLookup:
        from inputfns.tensors.lookup import TensorLookup

        return TensorLookup(*known_of(self))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one Parquet file, with the columns `value` and `count`. It replaces an old one.

        Args:
            path: A Parquet file to write.

        Raises:
            InputError: If the file cannot be written.
        """
        counts = pa.nulls(len(self._values)) if self._counts is None else self._counts
        # Only buckets and reserved values need version 2. Without them the file says version 1, so
        # that a release which knows only that version can read it.
        record = (
            {"version": _VERSION, **self._extras._asdict()} if any(self._extras) else {"version": 1}
        )
        metadata = {_METADATA_KEY: json.dumps(record)}
        table = pa.table({"value": self._values, "count": counts}, metadata=metadata)
        system, file, _ = resolve(os.fspath(path), None)
        folder, _, name = file.rpartition("/")
        # It is written under a hidden name and then moved, so that nobody reads half a file.
        staged = f"{folder}/.{name}.{os.urandom(8).hex()}"
        try:
            system.create_dir(folder or "/")
            pq.write_table(table, staged, filesystem=system, write_page_checksum=True)
            system.move(staged, file)
        except OSError as error:
            with contextlib.suppress(OSError):
                system.delete_file(staged)
            raise StorageError(
                f"cannot write {redacted(os.fspath(path))}: {reason_of(error)}.",
                "Give the path of a file, in a place that can be written and has space.",
                path=redacted(os.fspath(path)),
            ) from error

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Vocabulary:
        """Read a file that `save` wrote.

        Args:
            path: A file that `save` wrote.

        Returns:
            The vocabulary, with its counts if it had any.

        Raises:
            InputError: If it is no vocabulary, or is of a later version.
        """
        file, *others = find_files(path)
        remedy = "Give the file that Vocabulary.save wrote, or make one with Vocabulary(values)."
        try:
            with file.open() as handle:
                table = pq.ParquetFile(handle, page_checksum_verification=True).read()
        except (pa.ArrowException, OSError) as error:
            raise damaged(file.name, remedy) from error
        if others or _METADATA_KEY not in (table.schema.metadata or {}):
            raise InputError(
                f"{redacted(os.fspath(path))} is not a saved Vocabulary.",
                remedy,
                path=redacted(os.fspath(path)),
            )
        record = parse_record(
            table.schema.metadata[_METADATA_KEY], file.name, newest=_VERSION, remedy=remedy
        )
        extras = _Extras.of(record.get("hash_buckets", 0), record.get("reserved", ()))
        is_counted = table.schema.field("count").type != pa.null()
        counts = table["count"].to_numpy() if is_counted else None
        return cls.__new__(cls)._fill(_checked(table["value"].combine_chunks()), counts, extras)


def vocabularies(
    fn: InputFn,
    columns: Iterable[Hashable],
    *,
    min_count: int = 1,
    max_size: int | None = None,
    extend: Mapping[Any, Vocabulary] | None = None,
    hash_buckets: int = 0,
    reserved: Iterable[str | int] = (),
) -> dict[str, Vocabulary]:
    """Return a `Vocabulary` for each column, for `encode`.

    A column is counted after the input's last step or, if it is encoded, just before the encoding.
    Equally common values go in ascending order.

    Args:
        fn: An input, usually the training part. Its epochs, shuffle and shard play no part.
        columns: Columns of text or integers, or of lists of them.
        min_count: Rarer values are left out, and so are unknown.
        max_size: The most values to keep for a column. `len()` also counts the other ids.
        extend: Earlier vocabularies, by column. Each keeps all its ids, its reserved values and its
            hash buckets. New values are appended, up to `max_size` in all.
        hash_buckets: How many ids unknown values share. With 0, they get the id of the null.
        reserved: Values that get the first ids, such as `["<pad>"]`.

    Returns:
        A dict from each column's name to its `Vocabulary`.

    Raises:
        InputError: If a column does not exist or holds neither text nor integers, or if
            `hash_buckets` or `reserved` would move the ids of an extended vocabulary.
    """
    pipeline = rows_pipeline(
        fn, "vocabularies", "Count its values yourself, for Vocabulary(values)."
    )
    names = [str(name) for name in column_names("columns", columns)]
    least = whole_number("min_count", min_count)
    most = None if max_size is None else whole_number("max_size", max_size)
    extras, earlier = _Extras.of(hash_buckets, reserved), _earlier(extend)
    for name in earlier.keys() & set(names):
        if any(new and new != old for new, old in zip(extras, earlier[name]._extras, strict=True)):
            raise InputError(
                f"other hash_buckets or reserved values would move the ids of {name!r}.",
                "Leave both out: an extended vocabulary keeps its own.",
            )
    limits = {}
    for name in names:
        known = earlier.get(name)
        # `room` is how many new values the column may gain, or None for any number.
        room = most if most is None or known is None else max(most - len(known._values), 0)
        # Reserved values may be among the commonest, but do not count towards `max_size`. So a new
        # vocabulary asks for that many more.
        limits[name] = Limits(
            least, room if known or room is None else room + len(extras.reserved), known
        )
    return {
        name: _vocabulary(field, table, earlier.get(name), extras, most)
        for name, (field, table) in (count_values(pipeline, limits) if names else {}).items()
    }


def _earlier(extend: object) -> dict[str, Vocabulary]:
    """Check the argument `extend`, and return its vocabularies by column name."""
    named = {} if extend is None else extend
    if not isinstance(named, Mapping) or not all(isinstance(v, Vocabulary) for v in named.values()):
        raise ArgumentTypeError(
            f"extend must be a dict of Vocabulary objects by column, not {extend!r:.80}.",
            "Pass what vocabularies returned, or {column: Vocabulary.load(path)}.",
        )
    return {str(name): each for name, each in named.items()}


def _vocabulary(
    field: FieldSpec,
    counted: pa.Table,
    earlier: Vocabulary | None,
    extras: _Extras,
    most: int | None,
) -> Vocabulary:
    """Return the earlier vocabulary, or an empty one, with the counted values that it lacks.

    Say the earlier one holds "b", and `counted` has "b" once, "a" 5 times and "c" twice. With
    `most=2`, the values are "b" and "a", and their counts 1 and 5. So "b" keeps its id although "a"
    is commoner, and there is no room for "c". All counts are those of the new data.

    `counted` has the columns `value` and `count`, for the column that `field` describes. `most` is
    `max_size`. `extras` applies only if there is no earlier vocabulary.
    """
    keys, counts = counted["value"].combine_chunks(), counted["count"].to_numpy()
    old_keys = keys[:0]
    if earlier is not None:
        encoded(field, earlier)  # It raises if the column is of another kind now.
        old_keys, extras = earlier._keys if len(earlier._keys) else old_keys, earlier._extras
    start = Encoder(old_keys, extras.reserved)
    positions = places_of(start, keys)
    # New values all land on entry 0, which is not used. The reserved and the old values follow.
    known_counts = np.zeros(len(start._known[0]) + 1, np.int64)
    known_counts[positions] = counts
    added = np.flatnonzero(positions == 0)[: None if most is None else max(most - len(old_keys), 0)]
    values = pa.concat_arrays([old_keys, keys.take(added)])
    counts = np.concatenate([known_counts[len(known_counts) - len(old_keys) :], counts[added]])
    values = values.view(pa.large_utf8()) if field.dtype == TEXT else values
    return Vocabulary.__new__(Vocabulary)._fill(values, counts, extras)


def _checked(values: pa.Array) -> pa.Array:
    """Return the values as int64, large text or large binary.

    It raises if they hold a null or a repeat, or are neither texts nor integers that fit int64.
    """
    values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
    dtype = casts.natural_dtype(values.type) if len(values) else TEXT
    if values.null_count or dtype is None or dtype.kind not in "iuSU":
        what = "a null, which has an id of its own" if values.null_count else values.type
        raise InputError(f"values holds {what}.", "Give only texts, or only integers.")
    try:
        if dtype.kind in "iu":
            values = pa.array(casts.convert(values, _INT64, "us"))
        else:
            values = values.cast(pa.large_binary() if dtype == BYTES else pa.large_utf8())
    except BadValue as bad:
        raise InputError(f"{bad.value} does not fit int64.", "Give the values as text.") from None
    distinct, counts = pc.value_counts(values).flatten()
    if len(distinct) < len(values):
        repeated = distinct.filter(pc.greater(counts, 1))[:5].to_pylist()
        raise InputError(f"values repeats {listed(repeated)}.", "Give each value once.")
    return values
