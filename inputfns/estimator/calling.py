"""Calls a user's function with only the arguments that it names."""

from __future__ import annotations

import dis
import functools
import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import tensorflow as tf

from inputfns.errors import ArgumentTypeError, InputError, listed
from inputfns.estimator.keras_support import legacy_layers_explained
from inputfns.estimator.spec import ModeKeys

MODEL_FN_ARGUMENTS = ("features", "labels", "mode", "params", "config", "model_dir")
INPUT_FN_ARGUMENTS = ("mode", "params", "config")


def named_arguments(
    function: Callable[..., Any], role: str, offered: Collection[str], leading: Sequence[str] = ()
) -> dict[str, inspect.Parameter]:
    """Return the parameter that takes each `offered` argument. The function may need no other.

    A `leading` argument that is not named goes to the parameter in its position.
    """
    if not callable(function):
        raise ArgumentTypeError(
            f"{role} must be a function, not {type(function).__name__}.",
            "Pass the function itself, and build its tensors or Dataset inside it.",
        )
    bound = function.keywords if isinstance(function, functools.partial) else {}
    parameters = inspect.signature(function).parameters
    unnamed = {at: name for at, name in enumerate(leading) if name not in parameters}
    named = {}
    for at, (name, parameter) in enumerate(parameters.items()):
        if name in bound or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        needed = parameter.default is parameter.empty
        positional = parameter.kind != parameter.KEYWORD_ONLY
        if name in offered:
            named[name] = parameter
        elif at in unnamed and positional and (needed or parameter.default is None):
            named[unnamed[at]] = parameter
        elif needed:
            raise InputError(
                f"{role} needs an argument {name!r}, but can be given only {listed(offered)}.",
                "Rename it, or bind it with functools.partial.",
            )
    return named


def call(
    function: Callable[..., Any], named: Mapping[str, inspect.Parameter], offered: Mapping[str, Any]
) -> Any:
    """Call the function with the arguments that `named_arguments` found."""
    by_position = [name for name, each in named.items() if each.kind == each.POSITIONAL_ONLY]
    by_name = {each.name: offered[name] for name, each in named.items() if name not in by_position}
    return function(*(offered[name] for name in by_position), **by_name)


def check_model_fn(model_fn: Callable[..., Any], params: Any) -> None:
    """Raise unless the function can take features, and the params if there are any."""
    named = _model_fn_arguments(model_fn)
    if "features" not in named:
        raise InputError("model_fn must take the features, first or under the name 'features'.")
    if params and "params" not in named:
        raise InputError(
            "params were given, but model_fn has no argument named 'params'.", "Add it."
        )


def call_input_fn(input_fn: Callable[..., Any], **offered: Any) -> Any:
    """Return what the input_fn returns."""
    return call(input_fn, named_arguments(input_fn, "input_fn", INPUT_FN_ARGUMENTS), offered)


def call_model_fn(model_fn: Callable[..., Any], **offered: Any) -> Any:
    """Return what the model_fn returns."""
    named = _model_fn_arguments(model_fn)
    if offered["labels"] is not None and "labels" not in named:
        raise InputError(
            "input_fn returns labels, but model_fn has no argument named 'labels'.", "Add it."
        )
    offered["model_dir"] = getattr(offered["config"], "model_dir", None)
    with legacy_layers_explained():
        try:
            return call(model_fn, named, offered)
        except (TypeError, ValueError, AttributeError) as error:
            is_none = "labels" in named and offered["labels"] is None and "None" in str(error)
            if is_none and _fails_on(error, named["labels"].name):
                raise _without_labels(offered["mode"], error) from error
            if advice := _advice_on_types(offered["features"], offered["labels"], str(error)):
                raise ArgumentTypeError(f"model_fn failed: {error}", advice) from error
            raise


def _fails_on(error: Exception, name: str) -> bool:
    """Tell whether the error arose in an expression that reads this argument, while it is None."""
    trace = error.__traceback__
    while trace is not None:
        frame, line = trace.tb_frame, 0
        if name in frame.f_locals and frame.f_locals[name] is None:
            for step in dis.get_instructions(frame.f_code):
                line = getattr(step, "line_number", step.starts_line) or line
                is_read = step.opname.startswith("LOAD_") and name in tf.nest.flatten(step.argval)
                if is_read and step.offset <= trace.tb_lasti and line >= trace.tb_lineno:
                    return True
        trace = trace.tb_next
    return False


def _model_fn_arguments(model_fn: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    return named_arguments(model_fn, "model_fn", MODEL_FN_ARGUMENTS, ("features", "labels"))


def _advice_on_types(features: Any, labels: Any, message: str) -> str | None:
    if isinstance(features, tf.Tensor) and re.search("valid indices, got ['\"]", message):
        return (
            "The features are one tensor, not a dict. A DataFrame of numbers as x= becomes a "
            "matrix; to have its columns by name, pass x=dict(frame)."
        )
    wide = [
        role
        for role, nest in (("features", features), ("labels", labels))
        if any(getattr(each, "dtype", None) == "float64" for each in tf.nest.flatten(nest))
    ]
    if wide and re.search("float64|double", message):
        return (
            f"The {' and the '.join(wide)} hold float64, the default in NumPy and Python. "
            "Cast the data with np.float32(data) or astype('float32'), or in model_fn with "
            "tf.cast(tensor, tf.float32)."
        )
    return None


def _without_labels(mode: str, error: Exception) -> InputError:
    if mode == ModeKeys.PREDICT:
        return InputError(
            f"model_fn got labels=None, as it is to predict, and failed: {error}",
            "If it used the labels, build the loss only when mode is not ModeKeys.PREDICT. A "
            "model_fn that returns a tuple or ModelFnOps can instead be shown labels once: call "
            "predict(x=, y=) on this Estimator or its SKCompat. It then predicts and exports "
            "without them.",
        )
    return InputError(
        f"model_fn got labels=None, as input_fn gives features alone, and failed: {error}",
        "Return (features, labels), or pass label= to the input_fn's factory.",
    )
