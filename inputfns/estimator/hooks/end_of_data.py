"""Keeps training from starting a step for which there is no batch."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator

import tensorflow as tf

from inputfns.estimator.graph_utils import ancestors, dense_parts, ops_behind
from inputfns.estimator.hooks.standard import SessionRunHook
from inputfns.estimator.model import ModelGraph
from inputfns.support import nests
from inputfns.support.nests import Nest


class EndOfDataHook(SessionRunHook):
    """Counts the batches that the session takes from a Dataset of known length.

    A run that finds no batch still runs the ops that need none, such as Adam's decay. So that run
    is cut down to the bare read, which ends the data. Hooks may take batches in runs of their own,
    so the count is kept in the session's `run` and `make_callable`.
    """

    def __init__(self, model: ModelGraph) -> None:
        self._input, self._graph = model.input, model.graph
        self._left = math.inf

    def after_create_session(self, session: tf.compat.v1.Session, coord: object) -> None:
        ops = ops_behind(self._input.tensors)
        reads = [op for op in ops if op.type == "IteratorGetNext"]
        if self._input.length is None or len(reads) != 1:
            return
        [read], run, self._left = reads, session.run, self._input.length
        restarts = {op for op in read.inputs[0].consumers() if op.type == "MakeIterator"}

        @functools.cache
        def effects(fetched: frozenset[str], fed: frozenset[str]) -> tuple[bool, bool]:
            found = map(self._graph.as_graph_element, fetched - fed)
            ops = ancestors((getattr(each, "op", each) for each in found), fed)
            return read in ops, not restarts.isdisjoint(ops)

        def count(takes_batch: bool, starts_over: bool) -> None:
            if starts_over:
                self._left = math.inf
            elif takes_batch:
                if self._left <= 0:
                    run(read)  # Raises OutOfRangeError.
                self._left -= 1

        def counted_run(
            fetches: Nest, feed_dict: Nest = None, *args: object, **kwargs: object
        ) -> Nest:
            count(*effects(frozenset(_names(fetches)), frozenset(_names(list(feed_dict or ())))))
            return run(fetches, feed_dict, *args, **kwargs)

        def counted_callable(
            fetches: Nest, feed_list: Nest = None, accept_options: bool = False
        ) -> Callable[..., Nest]:
            call = make_callable(fetches, feed_list, accept_options)
            known = effects(frozenset(_names(fetches)), frozenset())

            def counted(*args: object, **kwargs: object) -> Nest:
                count(*known)
                return call(*args, **kwargs)

            return counted if feed_list is None else call  # With feeds, it calls `run`.

        make_callable = session.make_callable
        session.run, session.make_callable = counted_run, counted_callable


def _names(fetches: Nest) -> Iterator[str]:
    """Yield the names of the tensors and ops."""
    for each in nests.flatten(fetches):
        if isinstance(each, str):
            yield each
        elif isinstance(each, tf.Tensor | tf.Operation | tf.Variable):
            yield each.name
        else:
            yield from _names([part for part in dense_parts(each) if part is not each])
