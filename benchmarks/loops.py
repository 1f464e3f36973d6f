"""Reads a Dataset in a graph, as an Estimator or Keras does: no tensor comes back to Python."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import tensorflow as tf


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
