"""Walks nests: dicts, tuples and lists inside one another, with anything else as a leaf.

It needs no TensorFlow and, unlike `tf.nest`, keeps a dict's own order. All the functions visit the
leaves in the same order, so `pack_like` undoes `flatten`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

Nest: TypeAlias = Any
"""Its form is the user's, so no type checker can follow it."""

KeyPath: TypeAlias = tuple[Hashable, ...]
"""The keys and positions that lead to a leaf."""


def flatten_with_paths(nest: Nest, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Nest]]:
    """Yield each leaf with its path, in the nest's own order. `tf.nest` would sort keys.

    `{"b": (7, 8)}` gives `(("b", 0), 7)` and `(("b", 1), 8)`.
    """
    if isinstance(nest, (Mapping, tuple, list)):
        for key, each in nest.items() if isinstance(nest, Mapping) else enumerate(nest):
            yield from flatten_with_paths(each, (*path, key))
    else:
        yield path, nest


def flatten(nest: Nest) -> list[Nest]:
    return [leaf for _, leaf in flatten_with_paths(nest)]


def map_with_paths(
    function: Callable[[KeyPath, Nest], object],
    nest: Nest,
    path: KeyPath = (),
    sequences: tuple[type[tuple | list], ...] = (tuple, list),
) -> Nest:
    """Return a nest of the same form with `function(path, leaf)` for each leaf.

    A list becomes a tuple, as in `tf.data`. With `sequences=(tuple,)` it is a leaf.
    """
    if isinstance(nest, Mapping):
        return {k: map_with_paths(function, v, (*path, k), sequences) for k, v in nest.items()}
    if isinstance(nest, sequences):
        parts = [map_with_paths(function, v, (*path, at), sequences) for at, v in enumerate(nest)]
        # A named tuple keeps its type.
        return getattr(nest, "_make", tuple)(parts)
    return function(path, nest)


def pack_like(nest: Nest, leaves: Iterable[object]) -> Nest:
    """Undo `flatten`: return a nest of the same form around these leaves."""
    rest = iter(leaves)
    return map_with_paths(lambda *_: next(rest), nest)


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def features_and_labels(element: Nest) -> tuple[Nest, Nest]:
    """Return the two parts of a batch. The labels are None unless it is a plain pair."""
    return element if type(element) is tuple and len(element) == 2 else (element, None)
