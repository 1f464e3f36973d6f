"""The iterator that `as_numpy_iterator` returns.

It wraps the generator of one pass and counts the batches that it has handed out. That count is its
whole position, so batches that were only read ahead never enter a state. It runs on the user's
thread.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from inputfns.errors import InputError
from inputfns.support.nests import Nest
from inputfns.support.versioned_json import JsonObject


class Batches(NamedTuple):
    """The batches of one pass, with the functions that save and restore a position in it."""

    items: Generator[Nest, None, None]
    state_after: Callable[[int], JsonObject]
    """Returns the state after this many of the items have been delivered."""
    restored: Callable[[JsonObject], Batches]
    """Returns a new pass that begins at a state."""


class BatchIterator(Generator[Nest, None, None]):
    """A generator of batches that knows its position.

    It keeps on raising once it has failed. A plain generator would seem to be done.
    """

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Make `isinstance` see a plain generator, since Keras accepts no other iterator."""
        return types.GeneratorType

    def __init__(self, batches: Batches) -> None:
        self._batches, self._count, self._failure = batches, 0, ""

    def state_dict(self) -> JsonObject:
        """Return the position after the batches that have been delivered, as a dict for JSON."""
        return self._batches.state_after(self._count)

    def load_state_dict(self, state: JsonObject) -> None:
        """Go on from a position, after the checks of `InputFn.restore`.

        Args:
            state: What `state_dict` or `InputFn.state` returned.

        Raises:
            InputError: If the state is damaged, or no longer fits the data and the options. The
                iterator then stays where it was.
        """
        batches = self._batches.restored(state)
        self._batches.items.close()
        self._batches, self._count, self._failure = batches, 0, ""

    def send(self, value: None) -> Nest:
        """Return the next batch. The base class's `__next__` calls this."""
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
