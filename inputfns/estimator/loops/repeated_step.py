"""Runs the same fetches again and again, without looking them up each time."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Sequence

import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions

from inputfns.support.nests import Nest, flatten

_NODE = re.compile(r"\[\[\{\{node ([^}]+)\}\}")


class RepeatedStep:
    """It runs on the session's own threads, as any other step does, so its results are the same."""

    def __init__(self, session: tf.compat.v1.Session, fetches: Nest) -> None:
        self._graph = session.graph
        self._fetches = fetches  # While they are kept, their ids stay theirs.
        self._run = _callable(session, fetches)

    def __call__(self) -> Nest:
        try:
            return self._run()
        except tf.errors.OpError as error:
            raise _with_op(error, self._graph) from None


def _callable(session: tf.compat.v1.Session, fetches: Nest) -> Callable[[], Nest]:
    """Where it can, it uses a private call that spares TensorFlow looking up the fetches."""
    prepare, leaves = getattr(session, "_make_callable_from_options", None), flatten(fetches)
    if prepare is None or not all(map(_is_plain, leaves)):
        return session.make_callable(fetches, accept_options=True)
    tensors = list(dict.fromkeys(each.name for each in leaves if isinstance(each, tf.Tensor)))
    targets = [each.name for each in leaves if isinstance(each, tf.Operation)]
    run, pack = prepare(CallableOptions(fetch=tensors, target=targets)), _packer(fetches, tensors)
    return lambda: pack(run())


def _is_plain(fetch: object) -> bool:
    is_tensor = isinstance(fetch, tf.Tensor) and not fetch.op.type.startswith("GetSessionHandle")
    return is_tensor or isinstance(fetch, tf.Operation)


def _packer(fetches: Nest, names: Sequence[str]) -> Callable[[Sequence[object]], Nest]:
    """Return a function from the values of the named tensors to what `Session.run` gives."""
    if isinstance(fetches, dict):
        entries = [(key, _packer(each, names)) for key, each in fetches.items()]
        return lambda values: {key: pack(values) for key, pack in entries}
    if isinstance(fetches, list | tuple):
        kind, parts = type(fetches), [_packer(each, names) for each in fetches]
        return lambda values: kind([pack(values) for pack in parts])
    if isinstance(fetches, tf.Tensor):
        return operator.itemgetter(names.index(fetches.name))
    return lambda _: None


def _with_op(error: tf.errors.OpError, graph: tf.Graph) -> tf.errors.OpError:
    """Give the error its op, and so the place where that was made, as `Session.run` does."""
    names = _NODE.findall(error.message)
    for op in graph.get_operations() if names else ():
        if op.name in names:
            return type(error)(op.node_def, op, error.message)
    return error
