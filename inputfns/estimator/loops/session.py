"""Opens and closes the session that runs a model."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import tensorflow as tf

from inputfns.estimator.hooks.standard import SessionRunHook
from inputfns.estimator.keras_support import old_layer_names_explained
from inputfns.estimator.model import ModelGraph, ModelInput
from inputfns.tensors.failures import original_errors

MonitoredSession: TypeAlias = tf.compat.v1.train.MonitoredSession


@contextlib.contextmanager
def open_session(
    model: ModelGraph,
    hooks: Sequence[SessionRunHook],
    creator: tf.compat.v1.train.SessionCreator | None = None,
) -> Iterator[MonitoredSession]:
    """Yield a `MonitoredSession` with the variables restored. Enter and leave in `model.scope()`.

    The end of the data leaves the block quietly. Any other exception skips the hooks' `end`, so
    that nothing is saved after a failure. Only training on a cluster needs a `creator`.
    """
    hooks = [model.input, *hooks, _CloseInputHook(model.input)]
    with (
        without_saver_notices(),
        contextlib.closing(model.input),
        original_errors(),  # Not inside, or a source's own OutOfRangeError would end the data.
        MonitoredSession(creator, hooks) if creator else _local_session(model, hooks) as session,
    ):
        try:
            yield session
        except tf.errors.OutOfRangeError:
            pass
        except BaseException:
            model.input.close()  # While the session is still open.
            raise


def _local_session(model: ModelGraph, hooks: Sequence[SessionRunHook]) -> MonitoredSession:
    """Return a session that is not made again if it is lost, as that would restart the input."""
    with old_layer_names_explained():
        return tf.compat.v1.train.SingularMonitoredSession(
            hooks,
            model.spec.scaffold,
            model.config.evaluation_master,
            model.config.session_config,
            checkpoint_filename_with_path=model.checkpoint,
        )


@contextlib.contextmanager
def without_saver_notices() -> Iterator[None]:
    """Hide the Saver's notices of its own deprecated calls, which no user can act on."""

    def is_useful(record: logging.LogRecord) -> bool:
        return "(from tensorflow.python.checkpoint." not in record.getMessage()

    tf.get_logger().addFilter(is_useful)
    try:
        yield
    finally:
        tf.get_logger().removeFilter(is_useful)


class _CloseInputHook(SessionRunHook):
    """Closes the input. It goes last, since other hooks may read the input as they end."""

    def __init__(self, model_input: ModelInput) -> None:
        self._input = model_input

    def end(self, session: tf.compat.v1.Session) -> None:
        self._input.close()
