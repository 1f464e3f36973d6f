"""Runs the same fetches again and again, without looking them up each time.

`Session.run` flattens, checks and names its fetches on every call. `QuickSession` makes a
`RepeatedStep` to do that once. Its values have the same structure as those of `Session.run`, and
its errors name their op in the same way.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Sequence

import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions

from inputfns.support.nests import Nest, flatten

# How TensorFlow's error messages name the op that failed.
_NODE = re.compile(r"\[\[\{\{node ([^}]+)\}\}")


class RepeatedStep:
    """A prepared call of `session.run(fetches)`.

    It runs on the session's own threads, as any other step does, so its results are the same.
    """

    def __init__(self, session: tf.compat.v1.Session, fetches: Nest) -> None:
        self._graph = session.graph
        # QuickSession finds this step by the fetches' ids. Holding them keeps those from reuse.
        self._fetches = fetches
        self._run = _callable(session, fetches)

    def __call__(self) -> Nest:
        try:
            return self._run()
        except tf.errors.OpError as error:
            raise _with_op(error, self._graph) from None


def _callable(session: tf.compat.v1.Session, fetches: Nest) -> Callable[[], Nest]:
    """Return a function of no arguments that runs the fetches and returns their values.

    Where it can, it uses a private method of the session that spares TensorFlow looking up the
    fetches. That takes only dense tensors and ops, and gives a flat list of the tensors' values.
    """
    prepare, leaves = getattr(session, "_make_callable_from_options", None), flatten(fetches)
    if prepare is None or not all(map(_is_plain, leaves)):
        return session.make_callable(fetches, accept_options=True)
    tensors = list(dict.fromkeys(each.name for each in leaves if isinstance(each, tf.Tensor)))
    targets = [each.name for each in leaves if isinstance(each, tf.Operation)]
    run, pack = prepare(CallableOptions(fetch=tensors, target=targets)), _packer(fetches, tensors)
    return lambda: pack(run())


def _is_plain(fetch: object) -> bool:
    """Return whether the fetch is an op, or a tensor whose value needs no more conversion."""
    is_tensor = isinstance(fetch, tf.Tensor) and not fetch.op.type.startswith("GetSessionHandle")
    return is_tensor or isinstance(fetch, tf.Operation)


def _packer(fetches: Nest, names: Sequence[str]) -> Callable[[Sequence[object]], Nest]:
    """Return a function from the values of the named tensors to what `Session.run` gives.

    For the fetches `[train_op, {"loss": loss}]` and the names `["loss:0"]`, that function turns
    `[0.5]` into `[None, {"loss": 0.5}]`.
    """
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
    """Return the error with its op attached, as `Session.run` does, to show where that was made."""
    names = _NODE.findall(error.message)
    for op in graph.get_operations() if names else ():
        if op.name in names:
            return type(error)(op.node_def, op, error.message)
    return error
