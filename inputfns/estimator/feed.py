"""Turns what an input_fn returned into features and labels."""

from __future__ import annotations

import contextlib
import copy
from typing import Any

import numpy as np
import tensorflow as tf

from inputfns.errors import InputError
from inputfns.pipeline.options import WEIGHT


class Feed(tf.compat.v1.train.SessionRunHook):
    """The input of one graph. As a hook, it starts and stops a Dataset's iterator."""

    def __init__(self, result: Any) -> None:
        self._session = self._stop = None
        self._iterator: Any = None
        self.length: int | None = None
        """The Dataset's batches, where it knows their number. Set as the session opens."""
        if isinstance(result, tf.data.Dataset):
            self._dataset = result
            self._iterator = tf.compat.v1.data.make_initializable_iterator(result)
            result = self._iterator.get_next()
        if result is None:
            raise InputError("input_fn returned None.", "Return a Dataset, or (features, labels).")
        if not isinstance(result, tuple | list):
            result = (result, None)
        if len(result) != 2:
            raise InputError(
                f"input_fn must give features or (features, labels), but gives {len(result)} "
                "parts.",
                "Put the other parts in a dict of features.",
            )
        self._features, self._labels = result
        values = tf.nest.flatten(result)
        self.tensors = [each for each in values if _is_symbolic(each)]
        self.arrays = [each for each in values if isinstance(each, np.ndarray) and each.ndim]
        self.weights = self.features.get(WEIGHT) if isinstance(self.features, dict) else None

    @property
    def features(self) -> Any:
        """A dict is copied each time, since a model_fn may pop from it."""
        return copy.copy(self._features) if isinstance(self._features, dict) else self._features

    @property
    def labels(self) -> Any:
        return copy.copy(self._labels) if isinstance(self._labels, dict) else self._labels

    def begin(self) -> None:
        # Starting over on no rows destroys the running iterator, with its threads and files, even
        # while a traceback or a hook keeps the session alive. These ops are made after the model,
        # or they could take the names of its variables.
        if self._iterator is not None:
            self._cardinality = self._dataset.cardinality()
            self._stop = tf.raw_ops.MakeIterator(  # make_initializer logs deprecation warnings.
                dataset=tf.data.experimental.to_variant(self._dataset.take(0)),
                iterator=self._iterator.initializer.inputs[1],
            )

    def after_create_session(self, session: Any, coord: Any) -> None:
        if self._iterator is not None:
            self._session = session
            _, length = session.run([self._iterator.initializer, self._cardinality])
            self.length = int(length) if length >= 0 else None

    def close(self) -> None:
        """Destroy the iterator, if it is running."""
        session, self._session = self._session, None
        if session is not None:
            # A session that is closed or out of reach has no iterator left to destroy.
            with contextlib.suppress(tf.errors.OpError, RuntimeError):
                session.run(self._stop)


def _is_symbolic(value: Any) -> bool:
    return isinstance(value, tf.Tensor | tf.SparseTensor | tf.RaggedTensor)
