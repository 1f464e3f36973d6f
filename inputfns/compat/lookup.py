"""The functions of `tf.contrib.lookup` that TensorFlow lacks, or has in another form.

contrib called a vocabulary `mapping`, where TensorFlow's `lookup_ops` says `vocabulary_list`, so
these wrappers take the old keyword. `string_to_index` and `index_to_string` make a table and look a
tensor up in it. As with any table in a graph, the program must first run `tf.tables_initializer()`.
`contrib_names.py` takes the package's other names from `lookup_ops`.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from tensorflow.python.ops import lookup_ops

__all__ = [
    "index_table_from_tensor",
    "index_to_string",
    "index_to_string_table_from_tensor",
    "string_to_index",
    "string_to_index_table_from_file",
    "string_to_index_table_from_tensor",
]


def index_table_from_tensor(mapping: Any, *arguments: Any, **options: Any) -> Any:
    return lookup_ops.index_table_from_tensor(mapping, *arguments, **options)


def index_to_string_table_from_tensor(mapping: Any, *arguments: Any, **options: Any) -> Any:
    return lookup_ops.index_to_string_table_from_tensor(mapping, *arguments, **options)


def string_to_index(
    tensor: tf.Tensor, mapping: Any, default_value: int = -1, name: str | None = None
) -> tf.Tensor:
    return index_table_from_tensor(mapping, default_value=default_value, name=name).lookup(tensor)


def index_to_string(
    tensor: tf.Tensor, mapping: Any, default_value: str = "UNK", name: str | None = None
) -> tf.Tensor:
    return index_to_string_table_from_tensor(mapping, default_value, name).lookup(tensor)


string_to_index_table_from_file = lookup_ops.index_table_from_file
string_to_index_table_from_tensor = index_table_from_tensor
