"""`tf.contrib.predictor`: a signature of a SavedModel as a function of arrays.

Each predictor loads the SavedModel into a session of its own. An estimator is first exported to a
temporary folder, so its predictor keeps the weights of that moment.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from inputfns.compat.exports import as_receiver_fn
from inputfns.errors import InputError, listed, suggest

__all__ = ["from_contrib_estimator", "from_estimator", "from_saved_model"]

v1 = tf.compat.v1


class SessionPredictor:
    """Call it with a dict of arrays, for a dict of results.

    `inputs` and `outputs` map the keys of those dicts to the names of tensors in the session's
    graph.
    """

    def __init__(self, session: Any, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> None:
        self.session, self.graph = session, session.graph
        self.feed_tensors, self.fetch_tensors = (
            {key: self.graph.get_tensor_by_name(name) for key, name in names.items()}
            for names in (inputs, outputs)
        )

    def __call__(self, input_dict: Mapping[str, object]) -> dict[str, Any]:
        if unknown := sorted(set(input_dict) - set(self.feed_tensors)):
            raise InputError(
                f"the signature has no input {listed(unknown)}.",
                f"It takes {listed(self.feed_tensors)}.",
            )
        feeds = {self.feed_tensors[key]: each for key, each in input_dict.items()}
        return dict(self.session.run(self.fetch_tensors, feeds))


def from_saved_model(
    export_dir: str | bytes,
    signature_def_key: str | None = None,
    signature_def: Any = None,
    input_names: Mapping[str, str] | None = None,
    output_names: Mapping[str, str] | None = None,
    tags: str | None = None,
    graph: tf.Graph | None = None,
    config: Any = None,
) -> SessionPredictor:
    """Load a SavedModel into a new session, and return a predictor.

    Its tensors are those of `input_names` and `output_names` if both are given. Otherwise they are
    those of `signature_def`, or else of the signature `signature_def_key`, which is by default
    "serving_default". `tags` is one text, with commas between the tags.
    """
    with (graph or tf.Graph()).as_default():
        session, tag_set = v1.Session(config=config), (tags or "serve").split(",")
        signatures = v1.saved_model.loader.load(
            session, tag_set, os.fsdecode(export_dir)
        ).signature_def
    if input_names is not None and output_names is not None:
        return SessionPredictor(session, input_names, output_names)
    key = signature_def_key or "serving_default"
    if signature_def is None and key not in signatures:
        raise InputError(f"the export has no signature {key!r}.", suggest(key, list(signatures)))
    signature = signature_def or signatures[key]
    inputs, outputs = (
        {key: each.name for key, each in tensors.items()}
        for tensors in (signature.inputs, signature.outputs)
    )
    return SessionPredictor(session, inputs, outputs)


def from_estimator(
    estimator: Any,
    serving_input_receiver_fn: Callable[[], Any],
    output_key: str | None = None,
    graph: tf.Graph | None = None,
    config: Any = None,
) -> SessionPredictor:
    with tempfile.TemporaryDirectory() as folder:
        export = estimator.export_saved_model(folder, as_receiver_fn(serving_input_receiver_fn))
        return from_saved_model(export, output_key, graph=graph, config=config)


def from_contrib_estimator(
    estimator: Any,
    prediction_input_fn: Callable[[], Any],
    input_alternative_key: None = None,
    output_alternative_key: str | None = None,
    graph: tf.Graph | None = None,
    config: Any = None,
) -> SessionPredictor:
    return from_estimator(estimator, prediction_input_fn, output_alternative_key, graph, config)
