"""The iterator that `as_numpy_iterator` returns."""

from __future__ import annotations

import types
from collections.abc import Generator
from typing import Any

from inputfns.errors import InputError
from inputfns.support.nests import Nest


class BatchIterator(Generator[Nest, None, None]):
    """A generator that keeps on raising once it has failed. A plain one would seem to be done."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Keras takes only what passes for a plain generator."""
        return types.GeneratorType

    def __init__(self, batches: Generator[Nest, None, None]) -> None:
        self._batches, self._count, self._failure = batches, 0, ""

    def send(self, value: None) -> Nest:
        if self._failure:
            raise InputError(
                f"this iterator cannot go on: {self._failure} ended it after {self._count:,} "
                "batches, and the data has more.",
                "Call as_numpy_iterator() again. With the option start_step, it leaves out the "
                "batches that you have had.",
            )
        try:
            batch = next(self._batches)
            self._count += 1
            return batch
        except StopIteration:
            raise
        except BaseException as error:
            self._failure = type(error).__name__
            self._batches.close()
            raise

    def throw(self, *error: Any) -> Nest:
        return self._batches.throw(*error)
