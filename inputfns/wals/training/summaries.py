"""What WALS writes for TensorBoard. TensorFlow is loaded only if there is something to write."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping

from inputfns.estimator.run_config import RunConfig

Write = Callable[[Mapping[str, float], int], None]


@contextlib.contextmanager
def summary_writer(config: RunConfig, folder: str = "") -> Iterator[Write]:
    """Yield a function that writes numbers at a global step to a folder of model_dir."""
    if config.model_dir is None or not config.save_summary_steps:
        yield lambda values, step: None
        return

    import tensorflow as tf

    from inputfns.estimator.event_files import event_writer, write_values

    def attempt(work: Callable[[], object]) -> None:
        """A full disk only ends the summaries, so that no sweep is lost."""
        try:
            work()
        except tf.errors.OpError as error:
            message = f"cannot write summaries in {config.model_dir}: {error.message}"
            warnings.warn(message, stacklevel=1)
            writers.clear()

    def start() -> None:
        with tf.Graph().as_default():
            path = tf.io.gfile.join(config.model_dir, folder)
            writers.append(stack.enter_context(event_writer(path)))

    def write(values: Mapping[str, float], step: int) -> None:
        for writer in writers:
            write_values(writer, values, step)
            attempt(writer.flush)

    stack = contextlib.ExitStack()
    writers: list[tf.compat.v1.summary.FileWriter] = []
    attempt(start)
    try:
        yield write
    finally:
        attempt(stack.close)
