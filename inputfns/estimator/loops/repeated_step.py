"""Runs the same fetches again and again, on whichever threads prove faster."""

from __future__ import annotations

import functools
import re
import statistics
import time
from collections.abc import Callable

import tensorflow as tf

from inputfns.support.nests import Nest
from inputfns.tensors.interrupts import has_other_handlers

_TRIAL_STEPS = 24
_SHORT_SECONDS = 0.002
# On the main thread, a user's Python would meet signal handlers. The others could wait for ever.
_NEEDS_THREADS = re.compile("PyFunc|Unstage|Peek|Collective")
_NODE = re.compile(r"\[\[\{\{node ([^}]+)\}\}")


class RepeatedStep:
    """A short step spends much of its time waking threads, so it is also tried without them."""

    def __init__(self, session: tf.compat.v1.Session, fetches: Nest, may_move: bool) -> None:
        self._graph = session.graph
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
                options = tf.compat.v1.RunOptions(inter_op_thread_pool=-1)
                self._tried = functools.partial(self._in_pool, options=options)
            else:
                self._run = self._in_pool
        return results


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
