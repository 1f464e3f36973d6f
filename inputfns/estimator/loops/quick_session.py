"""A `MonitoredSession` that takes less time over a step like an earlier one.

On a small model, working out a step's fetches and calling idle hooks takes longer than the step. So
this session calls the hooks' `before_run` itself. If they want no feeds and no options, and an
earlier step had the same fetches, a prepared `RepeatedStep` runs them. Any other step is left to
TensorFlow, which gets the hooks' requests through a `_Relay` for each. Either way, a hook sees one
`before_run` and one `after_run` for each step.
"""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from inputfns.estimator.hooks.standard import (
    SessionRunArgs,
    SessionRunContext,
    SessionRunHook,
    SessionRunValues,
)
from inputfns.estimator.loops.repeated_step import RepeatedStep
from inputfns.support.nests import Nest

_GRAPH_ELEMENTS = tf.Tensor, tf.Operation, tf.Variable, tf.SparseTensor, tf.RaggedTensor
# The most sets of fetches that get a prepared step. Further ones are left to TensorFlow.
_MOST_KINDS_OF_STEP = 64
_RunOptions, _RunMetadata = tf.compat.v1.RunOptions, tf.compat.v1.RunMetadata


class QuickSession(tf.compat.v1.train.SingularMonitoredSession):
    """A session that is not reopened if it is lost, as that would restart the input."""

    def __init__(
        self,
        hooks: Sequence[SessionRunHook],
        scaffold: tf.compat.v1.train.Scaffold,
        master: str,
        config: tf.compat.v1.ConfigProto,
        checkpoint: str | None,
    ) -> None:
        self._relays = [_Relay(hook) for hook in hooks]
        # The relays whose hooks have a `before_run`, and those whose hooks have an `after_run`.
        self._asked = [each for each in self._relays if _defines(each.hook, "before_run")]
        self._told = [each for each in self._relays if _defines(each.hook, "after_run")]
        self._steps: dict[object, RepeatedStep] = {}  # By the `_key` of their fetches.
        # A cost model comes in each step's metadata, which a prepared step does not collect.
        self._needs_metadata = bool(config.graph_options.build_cost_model)
        self._is_told_to_stop = False
        super().__init__(
            self._relays, scaffold, master, config, checkpoint_filename_with_path=checkpoint
        )

    def should_stop(self) -> bool:
        return self._is_told_to_stop or super().should_stop()

    def run(self, fetches: Nest, feed_dict: Nest = None) -> Nest:
        """Run one step with the hooks, and return the values of `fetches`.

        A step is plain if it has no feeds and no options, and needs no metadata. The first plain
        step with a given set of fetches goes through TensorFlow, and is then prepared for the next
        time. A step that is not plain always goes through TensorFlow.
        """
        context = SessionRunContext(SessionRunArgs(fetches, feed_dict), self.raw_session())
        # `all_fetches` gets the caller's fetches, and then those of each relay in `fetching`.
        all_fetches, fetching, is_plain = [fetches], [], not (feed_dict or self._needs_metadata)
        for relay in self._asked:
            relay.answer = None
            relay.request = request = relay.hook.before_run(context)
            if request is not None:
                is_plain = is_plain and not request.feed_dict and not request.options
                if request.fetches is not None:
                    all_fetches.append(request.fetches)
                    fetching.append(relay)
        key = _key(all_fetches) if is_plain else None
        if step := self._steps.get(key):
            result = self._repeat(step, context, fetching)
        else:
            # A hook may later change the list or dict that it asked for, so keep a copy.
            fetches_copy = None if key is None else _copied(all_fetches)
            for relay in self._relays:
                relay.context = context
            result = super().run(fetches, feed_dict)
            if fetches_copy and len(self._steps) < _MOST_KINDS_OF_STEP:
                self._steps[key] = RepeatedStep(context.session, fetches_copy)
        self._is_told_to_stop |= context.stop_requested
        return result

    def _repeat(
        self, step: RepeatedStep, context: SessionRunContext, fetching: Sequence[_Relay]
    ) -> Nest:
        """Run a prepared step, call the hooks' `after_run`, and return the caller's own values.

        The step gives the caller's values first, and then those of each relay in `fetching`.
        """
        try:
            result, *answers = step()
        except tf.errors.OpError:
            # If a queue runner has failed, its error is the cause of this one.
            self._relays[0].coordinator.raise_requested_exception()
            raise
        for relay, answer in zip(fetching, answers, strict=True):
            relay.answer = answer
        options, metadata = _RunOptions(), _RunMetadata()
        for relay in self._told:
            relay.hook.after_run(context, SessionRunValues(relay.answer, options, metadata))
        return result


class _Relay(SessionRunHook):
    """Stands in for a hook whose `before_run` has already been called for this step.

    When TensorFlow asks, it repeats the hook's `request`. All other calls go on to the hook. In a
    prepared step, `answer` holds the values that the hook asked for.
    """

    def __init__(self, hook: SessionRunHook) -> None:
        self.hook = hook
        self.request: SessionRunArgs | None = None
        self.answer: Nest = None
        self.context: SessionRunContext | None = None  # The one in which it was asked.

    def begin(self) -> None:
        self.hook.begin()

    def after_create_session(
        self, session: tf.compat.v1.Session, coord: tf.train.Coordinator
    ) -> None:
        self.coordinator = coord
        self.hook.after_create_session(session, coord)

    def before_run(self, run_context: SessionRunContext) -> SessionRunArgs | None:
        return self.request

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        self.hook.after_run(self.context, run_values)

    def end(self, session: tf.compat.v1.Session) -> None:
        self.hook.end(session)


def _defines(hook: SessionRunHook, method: str) -> bool:
    """Return whether the hook overrides this method, which does nothing in `SessionRunHook`."""
    return getattr(getattr(hook, method), "__func__", None) is not getattr(SessionRunHook, method)


def _key(fetches: Nest) -> object:
    """Return a hashable key that is equal for the same fetches in the same structure.

    Tensors and ops count by their identity, and names by their text. The key is None if the fetches
    hold anything else, such as a container that is not a plain list, tuple or dict.
    """
    kind = type(fetches)
    if kind is list or kind is tuple or kind is dict:
        if not fetches:
            return kind
        keys = tuple(map(_key, fetches.values() if kind is dict else fetches))
        return None if None in keys else (kind, keys, kind is dict and tuple(fetches))
    if isinstance(fetches, _GRAPH_ELEMENTS):
        return id(fetches)
    return fetches if kind is str else None


def _copied(fetches: Nest) -> Nest:
    """Return the same fetches in new lists, tuples and dicts."""
    if type(fetches) is dict:
        return {name: _copied(each) for name, each in fetches.items()}
    return type(fetches)(map(_copied, fetches)) if type(fetches) in (list, tuple) else fetches
