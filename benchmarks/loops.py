"""Reads a Dataset in a graph, as an Estimator or Keras does: no tensor comes back to Python."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

import tensorflow as tf

WARM_UP = 50


def in_graph(build: Callable[[], tf.data.Dataset]) -> Callable[[], Iterator[None]]:
    """Return a function that builds the Dataset in a new graph, and yields after each step."""

    def steps() -> Iterator[None]:
        with tf.Graph().as_default() as graph:
            batch = tf.compat.v1.data.make_one_shot_iterator(build()).get_next()
            step = tf.group(tf.nest.flatten(batch, expand_composites=True))
        with tf.compat.v1.Session(graph=graph) as session:
            try:
                while True:
                    yield session.run(step)
            except tf.errors.OutOfRangeError:
                return

    return steps


class Stopwatch(tf.compat.v1.train.SessionRunHook):
    """Times an Estimator's steps. It leaves out building the graph and saving it."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def after_run(self, run_context, run_values) -> None:
        self.times.append(time.perf_counter())

    def steps_a_second(self) -> float:
        return (len(self.times) - 1 - WARM_UP) / (self.times[-1] - self.times[WARM_UP])
