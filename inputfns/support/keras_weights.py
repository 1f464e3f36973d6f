"""Notes, in each graph, which Keras 3 weight every variable belongs to.

A weight knows whether it is frozen, and its constraint. Its variable does not, and has no link to
it. A graph for `from_graph` is built before any call of ours, and its layers may be gone by then.
So importing this package arranges for the note to be made. Eager code is not affected.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import wrapt

_WEIGHTS = ("inputfns", "Keras 3 weights")  # A collection is not saved unless its key is text.


def note_weights_from_now_on() -> None:
    """Have every Keras 3 weight that is made in a graph noted in a collection of that graph.

    This imports nothing. Keras is changed once someone else has imported it.
    """
    wrapt.register_post_import_hook(_wrap_constructor, "keras")


def weights_of(graph: Any) -> list[tuple[Any, Any]]:
    """Return each Keras 3 weight of a graph with its variable. One without any is left out."""
    weights = (weight for weight in graph.get_collection(_WEIGHTS) if weight._value is not None)
    return [(weight, weight._value) for weight in weights]


def _wrap_constructor(keras: Any) -> None:
    """Have `keras.Variable` note each weight made in a graph. Only Keras 3 on TensorFlow does."""
    if not hasattr(keras, "Variable") or keras.backend.backend() != "tensorflow":
        return
    # In early versions, layers make their weights with a base class of `keras.Variable`.
    owner = next(each for each in keras.Variable.__mro__ if "__init__" in vars(each))
    construct: Callable[..., None] = owner.__init__

    @functools.wraps(construct)
    def construct_and_note(weight: Any, *args: object, **kwargs: object) -> None:
        construct(weight, *args, **kwargs)
        tf = sys.modules["tensorflow"]
        if not tf.compat.v1.executing_eagerly_outside_functions():
            with tf.init_scope():
                tf.compat.v1.add_to_collection(_WEIGHTS, weight)

    owner.__init__ = construct_and_note
