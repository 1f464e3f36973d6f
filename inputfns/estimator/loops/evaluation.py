"""The evaluation loop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from inputfns.errors import InputError
from inputfns.estimator.event_files import event_writer, write_values
from inputfns.estimator.hooks.standard import SessionRunHook
from inputfns.estimator.keras_support import with_layer_updates
from inputfns.estimator.loops.session import open_session
from inputfns.estimator.model import ModelGraph

EvalResult: TypeAlias = dict[str, Any]
"""Each metric's value as NumPy data, by its name."""


def evaluate(
    model: ModelGraph, hooks: Sequence[SessionRunHook], steps: int | None, folder: str
) -> EvalResult:
    """Return the metrics over `steps` batches or all the data, and write them to `folder`."""
    metrics = dict(model.spec.eval_metric_ops)
    for name in ("loss", "global_step"):
        if name in metrics:
            raise InputError(f"evaluate reports {name!r} itself.", "Give that metric another name.")
    with model.scope():
        metrics["loss"] = tf.compat.v1.metrics.mean(model.spec.loss)
        updates = tf.group([update for _, update in metrics.values()])
        update = with_layer_updates(updates, training=False)
        values = {name: value for name, (value, _) in sorted(metrics.items())}
        final = tf.compat.v1.train.FinalOpsHook(values | {"global_step": model.global_step})
        batches = 0
        with open_session(model, [*hooks, *model.spec.evaluation_hooks, final]) as session:
            while batches != steps and not session.should_stop():
                session.run(update)
                batches += 1
        if not batches:
            raise InputError("input_fn gave no batch to evaluate.", "Check its data and filters.")
        results: EvalResult = final.final_ops_values
        shown = ", ".join(
            f"{k} = {v}" for k, v in sorted(results.items()) if not isinstance(v, bytes)
        )
        tf.get_logger().info("Evaluated global step %d: %s", results["global_step"], shown)
        reported = {name: results[name] for name in values}
        if model.checkpoint is not None:
            reported["checkpoint_path"] = model.checkpoint
        with event_writer(folder) as writer:
            write_values(writer, reported, int(results["global_step"]))
    return results
