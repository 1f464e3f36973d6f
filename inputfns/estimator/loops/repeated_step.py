"""Runs the same fetches again and again, on whichever threads prove faster."""

from __future__ import annotations

import functools
import operator
import re
import statistics
import time
from collections.abc import Callable, Sequence

import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions

from inputfns.support.nests import Nest, flatten
from inputfns.tensors.interrupts import has_other_handlers

_TRIAL_STEPS = 24
_SHORT_SECONDS = 0.002
# On the main thread, a user's Python would meet signal handlers. The others could wait for ever.
_NEEDS_THREADS = re.compile("PyFunc|Unstage|Peek|Collective")
_NODE = re.compile(r"\[\[\{\{node ([^}]+)\}\}")


class RepeatedStep:
    """A short step spends much of its time waking threads, so it is also tried without them."""

    def __init__(self, session: tf.compat.v1.Session, fetches: Nest, may_move: bool) -> None:
        self._session, self._graph = session, session.graph
        self._fetches = fetches  # While they are kept, their ids stay theirs.
        self._in_pool = session.make_callable(fetches, accept_options=True)
        self._seconds: list[float] = []
        self._tried: Callable[[], Nest] = self._in_pool
        self._run = self._timed if may_move else self._in_pool

    def __call__(self) -> Nest:
        try:
            return self._run()
        except tf.errors.OpError as error:
            raise _with_op(error, self._graph) from None

    def _timed(self) -> Nest:
        start = time.perf_counter()
        results = self._tried()
        self._seconds.append(time.perf_counter() - start)
        if len(self._seconds) % _TRIAL_STEPS == 0:
            in_pool = statistics.median(self._seconds[:_TRIAL_STEPS])
            if on_this_thread := self._seconds[_TRIAL_STEPS:]:
                is_faster = statistics.median(on_this_thread) < in_pool
                self._run = self._tried if is_faster else self._in_pool
            elif in_pool < _SHORT_SECONDS and not _needs_threads(self._graph):
                self._tried = self._on_this_thread()
            else:
                self._run = self._in_pool
        return results

    def _on_this_thread(self) -> Callable[[], Nest]:
        """Where it can, it uses a private call that spares TensorFlow looking up the fetches."""
        options, leaves = tf.compat.v1.RunOptions(inter_op_thread_pool=-1), flatten(self._fetches)
        prepare = getattr(self._session, "_make_callable_from_options", None)
        if prepare is None or not all(map(_is_plain, leaves)):
            return functools.partial(self._in_pool, options=options)
        tensors = list(dict.fromkeys(each.name for each in leaves if isinstance(each, tf.Tensor)))
        targets = [each.name for each in leaves if isinstance(each, tf.Operation)]
        run = prepare(CallableOptions(fetch=tensors, target=targets, run_options=options))
        pack = _packer(self._fetches, tensors)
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


def _needs_threads(graph: tf.Graph) -> bool:
    """Our inputs' calls to Python cope with Ctrl-C, but with no other handler."""
    if has_other_handlers():
        return True
    whole = graph.as_graph_def()
    nodes = [*whole.node, *(node for each in whole.library.function for node in each.node_def)]
    return any(_NEEDS_THREADS.search(node.op) and node.name != "inputfns" for node in nodes)


def _with_op(error: tf.errors.OpError, graph: tf.Graph) -> tf.errors.OpError:
    """Give the error its op, and so the place where that was made, as `Session.run` does."""
    names = _NODE.findall(error.message)
    for op in graph.get_operations() if names else ():
        if op.name in names:
            return type(error)(op.node_def, op, error.message)
    return error
