"""Finds a Keras model's optimizers, also those that its own `train_step` steps, as a GAN's does.

Keras keeps no list of those, so the model's public attributes and layers are searched. Models and
optimizers are told by their methods, so that no Keras needs to be imported.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any


def optimizers_of(model: Any) -> list[Any]:
    """Return each optimizer once, in an order that is the same for two models built alike."""
    found: dict[int, Any] = {}
    for optimizer in _held_by(model, set()):
        found.setdefault(id(optimizer), optimizer)
    return list(found.values())


def _held_by(value: Any, seen: set[int]) -> Iterator[Any]:
    """Yield the optimizers in a value, searching through models, dicts, lists and tuples.

    `seen` has the ids of the values already visited, since they may refer to one another.
    """
    if id(value) in seen:
        return
    seen.add(id(value))
    if hasattr(type(value), "apply_gradients"):
        yield value
        return
    parts: list[Any] = []
    if hasattr(type(value), "compile") and hasattr(type(value), "layers"):
        parts = [each for name, each in vars(value).items() if not name.startswith("_")]
        parts += value.layers
    elif isinstance(value, (Mapping, list, tuple)):
        parts = list(value.values() if isinstance(value, Mapping) else value)
    for part in parts:
        yield from _held_by(part, seen)
