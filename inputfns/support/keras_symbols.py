"""Lets a function of tensors be called on the symbolic tensors of a functional Keras model.

A `Lambda` layer would not do: Keras 3 infers its result from float32 inputs, whatever they are.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from inputfns.errors import InputError
from inputfns.support.nests import map_with_paths


def is_symbolic(value: object) -> bool:
    """Return whether the value is a `KerasTensor`. It goes by the name, to suit any Keras."""
    return any(kind.__name__ == "KerasTensor" for kind in type(value).__mro__)


def apply_as_layer(function: Callable[[Any], Any], tensor: Any, dtype: str) -> Any:
    """Return the symbolic result of a function that keeps the shape, and gives this dtype."""
    keras: Any = sys.modules[type(tensor).__module__.partition(".")[0]]  # keras or tf_keras

    class Prepare(keras.layers.Layer):
        def call(self, inputs: object) -> object:
            return function(inputs)

        def compute_output_spec(self, inputs: Any) -> object:
            forms = {name: True for name in ("sparse", "ragged") if getattr(inputs, name, False)}
            return keras.KerasTensor(inputs.shape, dtype, **forms)

    return Prepare(autocast=False)(tensor)


def apply_to_nest(function: Callable[[Any], Any], tensors: dict[str, Any], specs: Any) -> Any:
    """Return the symbolic results of a function of a dict of tensors.

    `specs` is a nest of TensorFlow specs, one for each result. At least one tensor must be
    symbolic. A model that holds this layer refuses to be saved as a Keras file.
    """
    symbolic = next(filter(is_symbolic, tensors.values()))
    keras: Any = sys.modules[type(symbolic).__module__.partition(".")[0]]

    def symbol(_: object, spec: Any) -> object:
        kind = type(spec).__name__
        forms = {name: True for name in ("sparse", "ragged") if kind.lower().startswith(name)}
        return keras.KerasTensor(tuple(spec.shape), spec.dtype.name, **forms)

    class PrepareAll(keras.layers.Layer):
        def call(self, inputs: object) -> object:
            return function(inputs)

        def compute_output_spec(self, inputs: Any) -> object:
            return map_with_paths(symbol, specs)

        def get_config(self) -> dict[str, object]:
            raise InputError(
                "a model that holds a preprocessing could not be loaded from a Keras file.",
                "Save the model that takes the features, and call export on this one.",
            )

    return PrepareAll(autocast=False)(tensors)
