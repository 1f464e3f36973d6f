"""Opens and closes the session that runs a model."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from inputfns.estimator.keras_support import old_layer_names_explained
from inputfns.estimator.model import ModelGraph, ModelInput
from inputfns.tensors.failures import original_errors


@contextlib.contextmanager
def open_session(model: ModelGraph, hooks: Sequence[Any], creator: Any = None) -> Iterator[Any]:
    """Yield a `MonitoredSession` with the variables restored. Enter and leave in `model.scope()`.

    The end of the data leaves the block quietly. Any other exception skips the hooks' `end`, so
    that nothing is saved after a failure. Only training on a cluster needs a `creator`.
    """
    hooks = [model.input, *hooks, _CloseFeed(model.input)]
    with (
        without_saver_notices(),
        contextlib.closing(model.input),
        original_errors(),  # Out here, or a source's own OutOfRangeError would end the data.
        _monitored(model, hooks, creator) as session,
    ):
        try:
            yield session
        except tf.errors.OutOfRangeError:
            pass
        except BaseException:
            model.input.close()  # While the session is still open.
            raise


def _monitored(model: ModelGraph, hooks: Sequence[Any], creator: Any) -> Any:
    """A lone process does not recover from a lost session, which would start its input again."""
    if creator is not None:
        return tf.compat.v1.train.MonitoredSession(creator, hooks)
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
    """TensorFlow's Saver reports its own use of deprecated functions, which no user can mend."""

    def is_useful(record: logging.LogRecord) -> bool:
        return "(from tensorflow.python.checkpoint." not in record.getMessage()

    tf.get_logger().addFilter(is_useful)
    try:
        yield
    finally:
        tf.get_logger().removeFilter(is_useful)


class _CloseFeed(tf.compat.v1.train.SessionRunHook):
    """Goes last, since other hooks may read the input as they end."""

    def __init__(self, feed: ModelInput) -> None:
        self._feed = feed

    def end(self, session: Any) -> None:
        self._feed.close()
