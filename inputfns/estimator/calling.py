"""Calls a user's function with only the arguments that it names.

A model_fn or an input_fn may declare any subset of the arguments on offer, in any order.
`named_arguments` matches its signature against the offer, and `call` passes what was matched. The
matching calls nothing, so constructors also use it to refuse a wrong function early.

This module also adds a remedy to the errors that common mistakes cause inside a model_fn.
"""

from __future__ import annotations

import dis
import functools
import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeAlias, TypeVar

import tensorflow as tf

from inputfns.errors import ArgumentTypeError, InputError, listed
from inputfns.estimator.keras_support import legacy_layers_explained
from inputfns.estimator.run_config import RunConfig
from inputfns.estimator.spec import ModeKeys
from inputfns.support import nests
from inputfns.support.nests import Nest

T = TypeVar("T")
Parameters: TypeAlias = dict[str, inspect.Parameter]

MODEL_FN_ARGUMENTS = ("features", "labels", "mode", "params", "config", "model_dir")
INPUT_FN_ARGUMENTS = ("mode", "params", "config")


def named_arguments(
    function: object, role: str, offered: Collection[str], leading: Sequence[str] = ()
) -> Parameters:
    """Return the function's parameters, by the name of the offered argument that each takes.

    Parameters are matched by name. A `leading` argument that no parameter names goes to the
    parameter in its position instead. It does not if that parameter names another offered argument,
    is keyword-only, or has a default other than None. With the leading arguments "features" and
    "labels", `def f(x, y, mode, rate=0.1)` gives `{"features": x, "labels": y, "mode": mode}`, and
    `rate` keeps its default. A parameter that `functools.partial` has bound by name is left out.

    It raises if the function requires an argument that is not on offer. `role` is what the error
    calls the function.
    """
    if not callable(function):
        raise ArgumentTypeError(
            f"{role} must be a function, not {type(function).__name__}.",
            "Pass the function itself, and build its tensors or Dataset inside it.",
        )
    bound = function.keywords if isinstance(function, functools.partial) else {}
    parameters = inspect.signature(function).parameters
    unnamed = {position: name for position, name in enumerate(leading) if name not in parameters}
    named = {}
    for position, (name, parameter) in enumerate(parameters.items()):
        if name in bound or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        needed = parameter.default is parameter.empty
        positional = parameter.kind != parameter.KEYWORD_ONLY
        if name in offered:
            named[name] = parameter
        elif position in unnamed and positional and (needed or parameter.default is None):
            named[unnamed[position]] = parameter
        elif needed:
            raise InputError(
                f"{role} needs an argument {name!r}, but can be given only {listed(offered)}.",
                "Rename it, or bind it with functools.partial.",
            )
    return named


def call(function: Callable[..., T], named: Parameters, offered: Mapping[str, object]) -> T:
    """Call the function with the arguments that `named_arguments` found.

    `named` is that function's result, and `offered` has the value of each argument on offer.
    """
    by_position = [name for name, each in named.items() if each.kind == each.POSITIONAL_ONLY]
    by_name = {each.name: offered[name] for name, each in named.items() if name not in by_position}
    return function(*(offered[name] for name in by_position), **by_name)


def check_model_fn(model_fn: Callable[..., object], params: object) -> None:
    """Raise unless the function can take features, and the params if there are any."""
    named = _model_fn_arguments(model_fn)
    if "features" not in named:
        raise InputError("model_fn must take the features, first or under the name 'features'.")
    if params and "params" not in named:
        raise InputError(
            "params were given, but model_fn has no argument named 'params'.", "Add it."
        )


def call_input_fn(
    input_fn: Callable[..., T], mode: str, params: object, config: RunConfig | None
) -> T:
    """Return what the input_fn returns, given those of the three arguments that it names."""
    named = named_arguments(input_fn, "input_fn", INPUT_FN_ARGUMENTS)
    return call(input_fn, named, {"mode": mode, "params": params, "config": config})


def call_model_fn(
    model_fn: Callable[..., T],
    features: Nest,
    labels: Nest,
    mode: str,
    params: object,
    config: RunConfig | None,
) -> T:
    """Return what the model_fn returns. Errors from common mistakes get a remedy."""
    named = _model_fn_arguments(model_fn)
    if labels is not None and "labels" not in named:
        raise InputError(
            "input_fn returns labels, but model_fn has no argument named 'labels'.", "Add it."
        )
    values = features, labels, mode, params, config, getattr(config, "model_dir", None)
    with legacy_layers_explained():
        try:
            return call(model_fn, named, dict(zip(MODEL_FN_ARGUMENTS, values, strict=True)))
        except (TypeError, ValueError, AttributeError) as error:
            is_none = "labels" in named and labels is None and "None" in str(error)
            if is_none and _fails_on(error, named["labels"].name):
                raise _missing_labels_error(mode, error) from error
            if remedy := _remedy_for_types(features, labels, str(error)):
                raise ArgumentTypeError(f"model_fn failed: {error}", remedy) from error
            raise


def _fails_on(error: Exception, name: str) -> bool:
    """Return whether the error arose in an expression that reads the variable `name` as None.

    This tells a model_fn that used `labels=None` from one that failed on some other None. It looks
    at each frame of the traceback in which `name` is None. There it searches the bytecode for a
    load of `name` between the start of the failing line and the failing instruction.
    """
    trace = error.__traceback__
    while trace is not None:
        frame, line = trace.tb_frame, 0
        if name in frame.f_locals and frame.f_locals[name] is None:
            for code in dis.get_instructions(frame.f_code):
                # Python 3.13 has `line_number`. Before, `starts_line` was a number or None.
                line = getattr(code, "line_number", code.starts_line) or line
                is_read = code.opname.startswith("LOAD_") and name in nests.flatten(code.argval)
                if is_read and code.offset <= trace.tb_lasti and line >= trace.tb_lineno:
                    return True
        trace = trace.tb_next
    return False


def _model_fn_arguments(model_fn: Callable[..., object]) -> Parameters:
    return named_arguments(model_fn, "model_fn", MODEL_FN_ARGUMENTS, ("features", "labels"))


def _remedy_for_types(features: Nest, labels: Nest, message: str) -> str | None:
    """Return a remedy if the error message points to a mistake in the data's types, or None.

    It knows two mistakes: looking up a column by name in features that are one tensor, and giving
    float64 data to a float32 model.
    """
    if isinstance(features, tf.Tensor) and re.search("valid indices, got ['\"]", message):
        return (
            "The features are one tensor, not a dict. A DataFrame of numbers as x= becomes a "
            "matrix; to have its columns by name, pass x=dict(frame)."
        )
    roles = [
        role
        for role, nest in (("features", features), ("labels", labels))
        if any(getattr(each, "dtype", None) == "float64" for each in nests.flatten(nest))
    ]
    if roles and re.search("float64|double", message):
        return (
            f"The {' and the '.join(roles)} hold float64, the default in NumPy and Python. "
            "Cast the data with np.float32(data) or astype('float32'), or in model_fn with "
            "tf.cast(tensor, tf.float32)."
        )
    return None


def _missing_labels_error(mode: str, error: Exception) -> InputError:
    """Return the error for a model_fn that raised `error` because its labels were None."""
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
