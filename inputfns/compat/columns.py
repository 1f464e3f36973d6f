"""contrib's feature columns, made from those of `tf.feature_column`.

Most functions only rename and reorder arguments. Three differences are made up for here: contrib
let a column have the empty name, gave each sparse column a combiner of its own, and put columns
side by side in another order. docs/migration.md lists the differences that remain.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from inputfns.errors import InputError, listed

__all__ = [
    "SPARSE_FEATURE_CROSS_DEFAULT_HASH_KEY",
    "bucketized_column",
    "create_feature_spec_for_parsing",
    "crossed_column",
    "embedding_column",
    "input_from_feature_columns",
    "one_hot_column",
    "real_valued_column",
    "shared_embedding_columns",
    "sparse_column_with_hash_bucket",
    "sparse_column_with_integerized_feature",
    "sparse_column_with_keys",
    "sparse_column_with_vocabulary_file",
    "weighted_sparse_column",
]

core = tf.compat.v1.feature_column
Column = Any

_UNNAMED = "unnamed_features"  # contrib called a bare matrix "", which cannot name a variable.
_combiners: dict[Column, str] = {}  # TensorFlow's columns have no field for a combiner.
# Words from the columns' class names, in contrib's order of sorting. The last matches any class.
_KINDS = (
    *("Bucketized", "Crossed", "Embedding", "Indicator", "Numeric"),
    *("Hashed", "Identity", "VocabularyList", "VocabularyFile", "Weighted", ""),
)

SPARSE_FEATURE_CROSS_DEFAULT_HASH_KEY = 0xDECAFCAFFE
bucketized_column = core.bucketized_column


def named_features(features: Any) -> dict[str, Any]:
    """Return features as a dict, with a bare matrix under the key that its column looks for."""
    given = features if isinstance(features, Mapping) else {"": features}
    return {key or _UNNAMED: each for key, each in given.items()}


def linear_combiner(columns: Iterable[Column]) -> str:
    """Return how a linear model combines a row's several values, such as "sum" or "mean".

    contrib had a combiner for each column, and TensorFlow has one for the model. So all must agree.
    """
    found = {_combiners[each] for each in columns if each in _combiners}
    if len(found) > 1:
        raise InputError(
            f"the linear columns have the combiners {listed(sorted(found))}.",
            "Give all the same one. It matters only where a row has several values.",
        )
    return found.pop() if found else "sum"


def _combined(column: Column, combiner: str | None) -> Column:
    """Note a column's combiner for `linear_combiner`, and return the column."""
    _combiners[column] = combiner or "sum"
    return column


def real_valued_column(
    column_name: str,
    dimension: int = 1,
    default_value: Any = None,
    dtype: tf.DType = tf.float32,
    normalizer: Callable[[tf.Tensor], tf.Tensor] | None = None,
) -> Column:
    if default_value is not None and np.ndim(default_value) == 0:
        default_value = [default_value] * dimension
    return core.numeric_column(column_name or _UNNAMED, dimension, default_value, dtype, normalizer)


def sparse_column_with_hash_bucket(
    column_name: str, hash_bucket_size: int, combiner: str = "sum", dtype: tf.DType = tf.string
) -> Column:
    column = core.categorical_column_with_hash_bucket(column_name, int(hash_bucket_size), dtype)
    return _combined(column, combiner)


def sparse_column_with_integerized_feature(
    column_name: str, bucket_size: int, combiner: str = "sum", dtype: tf.DType = tf.int64
) -> Column:
    """Return a column of ids, which must be below `bucket_size`. contrib took the remainder."""
    return _combined(core.categorical_column_with_identity(column_name, int(bucket_size)), combiner)


def sparse_column_with_keys(
    column_name: str,
    keys: Iterable[object],
    default_value: int = -1,
    combiner: str = "sum",
    dtype: tf.DType = tf.string,
) -> Column:
    make = core.categorical_column_with_vocabulary_list
    return _combined(make(column_name, list(keys), dtype, default_value), combiner)


def sparse_column_with_vocabulary_file(
    column_name: str,
    vocabulary_file: str,
    num_oov_buckets: int = 0,
    vocab_size: int | None = None,
    default_value: int = -1,
    combiner: str = "sum",
    dtype: tf.DType = tf.string,
) -> Column:
    # TensorFlow takes either buckets or a default value for unknown words, and not both.
    unknown = num_oov_buckets, None if num_oov_buckets else default_value
    make = core.categorical_column_with_vocabulary_file
    return _combined(make(column_name, vocabulary_file, vocab_size, *unknown, dtype), combiner)


def weighted_sparse_column(
    sparse_id_column: Column, weight_column_name: str, dtype: tf.DType = tf.float32
) -> Column:
    column = core.weighted_categorical_column(sparse_id_column, weight_column_name, dtype)
    return _combined(column, _combiners.get(sparse_id_column))


def crossed_column(
    columns: Iterable[Column],
    hash_bucket_size: int,
    combiner: str = "sum",
    ckpt_to_load_from: None = None,
    tensor_name_in_ckpt: None = None,
    hash_key: int | None = None,
) -> Column:
    if ckpt_to_load_from is not None:
        raise InputError("a crossed column cannot load its weights.", "Use warm_start_from.")
    # A hashed column is crossed by its raw values, as it was in contrib.
    keys = [
        each.key if "HashedCategorical" in type(each).__name__ else each
        for each in sorted(columns, key=lambda each: each.name)
    ]
    return _combined(core.crossed_column(keys, int(hash_bucket_size), hash_key), combiner)


def embedding_column(sparse_id_column: Column, *arguments: Any, **options: Any) -> Column:
    return core.embedding_column(sparse_id_column, *arguments, **options)


def shared_embedding_columns(
    sparse_id_columns: Sequence[Column],
    dimension: int,
    combiner: str = "mean",
    shared_embedding_name: str | None = None,
    initializer: object = None,
    **options: Any,
) -> tuple[Column, ...]:
    settings = dimension, combiner, initializer, shared_embedding_name
    return tuple(core.shared_embedding_columns(list(sparse_id_columns), *settings, **options))


def one_hot_column(sparse_id_column: Column) -> Column:
    return core.indicator_column(sparse_id_column)


def input_from_feature_columns(
    columns_to_tensors: Mapping[str, Any],
    feature_columns: Iterable[Column],
    weight_collections: Sequence[str] | None = None,
    trainable: bool = True,
    scope: object = None,
) -> tf.Tensor:
    """Return the columns side by side, in contrib's order, on which its checkpoints rely."""
    features, columns = named_features(columns_to_tensors), list(feature_columns)
    outputs: dict[Column, tf.Tensor] = {}
    with tf.compat.v1.variable_scope(scope, "input_from_feature_columns"):
        core.input_layer(features, columns, weight_collections, trainable, None, outputs)
        return tf.concat([outputs[each] for each in sorted(outputs, key=_place)], axis=1)


def _place(column: Column) -> tuple[object, ...]:
    """Return the key by which contrib sorted a column: its kind, and then what it is made of.

    A numeric column "age" has the key `(4, "age")`, and its bucketized form `(0, 4, "age")`.
    """
    kind = next(rank for rank, word in enumerate(_KINDS) if word in type(column).__name__)
    source = getattr(column, "source_column", getattr(column, "categorical_column", None))
    return (kind, column.name) if source is None else (kind, *_place(source))


def create_feature_spec_for_parsing(feature_columns: Iterable[Column]) -> dict[str, object]:
    given = feature_columns.values() if isinstance(feature_columns, Mapping) else feature_columns
    return dict(core.make_parse_example_spec(list(given)))
