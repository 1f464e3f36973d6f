"""`embed_sequence`, a layer of `tf.contrib.layers` that is not taken from `tf_slim`.

Most of that package's layers live on in `tf_slim`, and its feature columns are in `columns.py`.
`contrib_names.py` joins them and this module into one `tf.contrib.layers`. The embeddings are a
model variable of `tf_slim`, in a variable scope, so that `reuse` shares them.
"""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf
import tf_slim

from inputfns.errors import InputError

__all__ = ["embed_sequence"]


def embed_sequence(
    ids: tf.Tensor,
    vocab_size: int | None = None,
    embed_dim: int | None = None,
    unique: bool = False,
    initializer: Callable[..., tf.Tensor] | None = None,
    regularizer: Callable[[tf.Tensor], tf.Tensor] | None = None,
    trainable: bool = True,
    scope: str | tf.compat.v1.VariableScope | None = None,
    reuse: bool | None = None,
) -> tf.Tensor:
    """Return the row of each id in the variable "embeddings" of the scope, or of "EmbedSequence".

    `unique` has no effect: it only chose how the rows were fetched.
    """
    shape = [vocab_size, embed_dim] if vocab_size and embed_dim else None
    if shape is None and not reuse:
        raise InputError("embed_sequence needs vocab_size and embed_dim, unless reuse is set.")
    with tf.compat.v1.variable_scope(scope, "EmbedSequence", [ids], reuse=reuse):
        table = tf_slim.model_variable(
            "embeddings", shape, tf.float32, initializer, regularizer, trainable
        )
        return tf.nn.embedding_lookup(table, ids)
