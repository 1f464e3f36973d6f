"""The iterator that `as_numpy_iterator` returns."""

from __future__ import annotations

import types
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from inputfns.errors import InputError
from inputfns.support.nests import Nest
from inputfns.support.versioned_json import JsonObject


class Batches(NamedTuple):
    """One pass, and its positions."""

    items: Generator[Nest, None, None]
    state_after: Callable[[int], JsonObject]
    """Gives the state after so many of the items."""
    restored: Callable[[JsonObject], Batches]
    """Gives the pass from a state on."""


class BatchIterator(Generator[Nest, None, None]):
    """A generator of batches that knows its position.

    It keeps on raising once it has failed. A plain generator would seem to be done.
    """

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Keras takes only what passes for a plain generator."""
        return types.GeneratorType

    def __init__(self, batches: Batches) -> None:
        self._batches, self._count, self._failure = batches, 0, ""

    def state_dict(self) -> JsonObject:
        """Return the position after the batches that have been delivered, as a dict for JSON."""
        return self._batches.state_after(self._count)

    def load_state_dict(self, state: JsonObject) -> None:
        """Go on from a position, after the checks of `InputFn.restore`."""
        batches = self._batches.restored(state)
        self._batches.items.close()
        self._batches, self._count, self._failure = batches, 0, ""

    def send(self, value: None) -> Nest:
        if self._failure:
            raise InputError(
                f"this iterator cannot go on: {self._failure} ended it after {self._count:,} "
                "batches, and the data has more.",
                "Call as_numpy_iterator() again. With the option start_step, or after "
                "load_state_dict(old.state_dict()), it leaves out the batches that you have had.",
            )
        try:
            batch = next(self._batches.items)
            self._count += 1
            return batch
        except StopIteration:
            raise
        except BaseException as error:
            self._failure = type(error).__name__
            self._batches.items.close()
            raise

    def throw(self, *error: Any) -> Nest:
        return self._batches.items.throw(*error)
