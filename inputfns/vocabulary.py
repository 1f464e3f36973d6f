"""`Vocabulary` and `vocabularies`: ids for text and integers, the same in training and serving."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from inputfns.errors import ArgumentTypeError, InputError, StorageError, listed
from inputfns.input_fn import InputFn, rows_pipeline
from inputfns.pipeline.columns import casts
from inputfns.pipeline.columns.encoding import Encoder
from inputfns.pipeline.options import column_names
from inputfns.pipeline.report.value_counts import count_values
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

_METADATA_KEY, _VERSION = b"inputfns.vocabulary", 1
_INT64 = np.dtype(np.int64)


class Vocabulary(Encoder):
    """Ids for `encode`: 0 for the unknown and the null, and `i + 1` for `values[i]`.

    `len()` counts id 0 too, so it is the size of an embedding.

    Args:
        values: Distinct texts, or distinct integers.
    """

    def __init__(self, values: Iterable[str | bytes | int]) -> None:
        if isinstance(values, (str, bytes, set, frozenset)) or not isinstance(values, Iterable):
            raise ArgumentTypeError(
                f"values is a {type(values).__name__}, but ids need values in a fixed order.",
                "Pass a list, such as sorted(values). For a file, use Vocabulary.load(path).",
            )
        given = values if hasattr(values, "dtype") or hasattr(values, "type") else list(values)
        self._fill(_checked(to_arrow("values", given, True)), None)

    def _fill(self, values: pa.Array, counts: np.ndarray | None) -> Vocabulary:
        is_text = pa.types.is_large_string(values.type)
        super().__init__(values.view(pa.large_binary()) if is_text else values)
        self._values, self._counts = values, counts
        return self

    @functools.cached_property
    def values(self) -> np.ndarray:
        """The known values, commonest first. The first has id 1."""
        return self._values.to_numpy(zero_copy_only=False)

    @property
    def counts(self) -> np.ndarray | None:
        """How often `vocabularies` met each of the values. None if they were not counted."""
        return self._counts

    def __len__(self) -> int:
        return len(self._values) + 1

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocabulary) and self._keys.equals(other._keys)

    def __hash__(self) -> int:
        return len(self)

    def __repr__(self) -> str:
        first = ["unknown", *map(repr, self._values[:5].to_pylist()), *["..."] * (len(self) > 6)]
        return f"<Vocabulary of {len(self):,} ids: {', '.join(first)}>"

    def lookup(self, tensor: tf.Tensor) -> tf.Tensor:
        """Return the int64 ids that `encode` gives, for a dense, ragged or sparse tensor.

        It is made of constants and stateless ops, so an export needs no table, asset or inputfns.
        In a functional Keras model, call it on the `Input` itself.
        """
        if is_symbolic(tensor):
            return apply_as_layer(self._tensor_lookup, tensor, "int64")
        return self._tensor_lookup(tensor)

    @functools.cached_property
    def _tensor_lookup(self) -> TensorLookup:
        from inputfns.tensors.lookup import TensorLookup

        return TensorLookup(self._keys)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one Parquet file, with the columns `value` and `count`. It replaces an old one."""
        counts = pa.nulls(len(self._values)) if self._counts is None else self._counts
        metadata = {_METADATA_KEY: json.dumps({"version": _VERSION})}
        table = pa.table({"value": self._values, "count": counts}, metadata=metadata)
        system, file, _ = resolve(os.fspath(path), None)
        folder, _, name = file.rpartition("/")
        staged = f"{folder}/.{name}.{os.urandom(8).hex()}"
        try:
            system.create_dir(folder or "/")
            pq.write_table(table, staged, filesystem=system, write_page_checksum=True)
            system.move(staged, file)
        except OSError as error:
            raise StorageError(
                f"cannot write {redacted(os.fspath(path))}: {reason_of(error)}.",
                "Give the path of a file, in a place that can be written and has space.",
                path=redacted(os.fspath(path)),
            ) from error

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Vocabulary:
        """Read a file that `save` wrote."""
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
        parse_record(
            table.schema.metadata[_METADATA_KEY], file.name, newest=_VERSION, remedy=remedy
        )
        is_counted = table.schema.field("count").type != pa.null()
        counts = table["count"].to_numpy() if is_counted else None
        return cls.__new__(cls)._fill(_checked(table["value"].combine_chunks()), counts)


def vocabularies(
    fn: InputFn,
    columns: Iterable[Hashable],
    *,
    min_count: int = 1,
    max_size: int | None = None,
) -> dict[str, Vocabulary]:
    """Return a `Vocabulary` for each column, for `encode`. It reads the input's rows once.

    Values are counted where `encode` would map them: a stored column before any transform, and a
    new one as the transform that adds it leaves it. Equally common values go in ascending order.

    Args:
        fn: An input, usually the training part. Its epochs, shuffle and shard play no part.
        columns: Columns of text or integers, or of lists of them.
        min_count: Rarer values are left out, and so get id 0.
        max_size: The most values to keep for a column. `len()` is one more, for id 0.
    """
    pipeline = rows_pipeline(
        fn, "vocabularies", "Count its values yourself, for Vocabulary(values)."
    )
    names = [str(name) for name in column_names("columns", columns)]
    least = whole_number("min_count", min_count)
    most = None if max_size is None else whole_number("max_size", max_size)
    found = {}
    for name, (field, table) in (
        count_values(pipeline, names, least, most) if names else {}
    ).items():
        values = table["value"].combine_chunks()
        values = values.view(pa.large_utf8()) if field.dtype == TEXT else values
        found[name] = Vocabulary.__new__(Vocabulary)._fill(values, table["count"].to_numpy())
    return found


def _checked(values: pa.Array) -> pa.Array:
    """Return distinct values without nulls as int64, large text or large binary."""
    values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
    dtype = casts.natural_dtype(values.type) if len(values) else TEXT
    if values.null_count or dtype is None or dtype.kind not in "iuSU":
        what = "a null, which always has id 0" if values.null_count else values.type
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
