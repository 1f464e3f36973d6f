"""`diagnose`: trains a copy of a model while it checks every tensor, and saves nothing.

It builds the training graph with a scratch folder as its model_dir, restores the latest checkpoint,
and measures the Hessian on the first batch. Then it trains under a `Tracer` until something turns
non-finite. The real model_dir is only read.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
from collections.abc import Callable, Collection, Iterator

import tensorflow as tf

from inputfns.errors import InputError
from inputfns.estimator.divergence.causes import numeric_inputs
from inputfns.estimator.divergence.hessian import Hessian
from inputfns.estimator.divergence.tracing import Culprit, Tracer, forward_op, user_line, written
from inputfns.estimator.estimator import ModelFnEstimator, model_builder_of
from inputfns.estimator.keras_support import with_layer_updates
from inputfns.estimator.loops.modes import open_session
from inputfns.estimator.model import ModelGraph
from inputfns.estimator.spec import ModeKeys
from inputfns.support.arguments import whole_number
from inputfns.support.spill import scratch_folder
from inputfns.tensors.graph_utils import ancestors, dense_parts

# The names of the files that training writes start like this. They are not copied.
_OUTPUTS = ("checkpoint", "model.ckpt", "events.out.", "graph.pbtxt")


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """What `diagnose` found. It prints as a report; what was not found is None.

    Attributes:
        max_learning_rate: 2 / `top_eigenvalue`: above it, plain gradient descent is unstable.
        top_eigenvalue: Of the loss's Hessian, at the starting weights and on the first batch.
        step: The global step at which the loss or a weight turned non-finite.
        op: The name of the first op to turn non-finite.
        file: The user's file that made that op.
        line: The number of that line.
    """

    report: str
    max_learning_rate: float | None = None
    top_eigenvalue: float | None = None
    step: int | None = None
    op: str | None = None
    file: str | None = None
    line: int | None = None

    def __repr__(self) -> str:
        return self.report


def diagnose(
    estimator: ModelFnEstimator, input_fn: Callable[..., object], steps: int = 1000
) -> Diagnosis:
    """Find the first op to turn non-finite, and the largest stable rate for gradient descent.

    This trains on from the latest checkpoint in memory, without hooks, and writes nothing to
    `model_dir`. It ends at the first non-finite step, after `steps`, or with the data.

    Args:
        estimator: An `Estimator` with a `model_fn`.
        input_fn: The training input, as for `train`.
        steps: The most steps to take.

    Returns:
        A result that prints as a report. Its `step` and `op` say what turned non-finite first, and
            its `file` and `line` where that op was made. `top_eigenvalue` is that of the loss's
            Hessian, at the starting weights on the first batch, and `max_learning_rate` is 2 /
            `top_eigenvalue`. What was not found is None.

    Raises:
        InputError: If the input gives no batch.
    """
    builder = model_builder_of(estimator, "diagnose")
    steps = whole_number("steps", steps)
    checkpoint = estimator.latest_checkpoint()
    with _scratch_model_dir(estimator.model_dir, checkpoint) as folder:
        builder = dataclasses.replace(builder, config=estimator.config.replace(model_dir=folder))
        model = builder.build(input_fn, ModeKeys.TRAIN, checkpoint)
        with model.scope():
            return _trace_training(model, steps)


@contextlib.contextmanager
def _scratch_model_dir(model_dir: str, checkpoint: str | None) -> Iterator[str]:
    """Yield a folder in which an input_fn finds what it would in `model_dir`, and may write.

    It has copies of the files that are not training's own output, such as an input's resume record.
    Subfolders are left out. Its file "checkpoint" names the real checkpoint, which is not copied.
    """
    with scratch_folder() as folder:
        for name in tf.io.gfile.listdir(model_dir) if tf.io.gfile.isdir(model_dir) else []:
            path = os.path.join(model_dir, name)
            if not name.startswith(_OUTPUTS) and not tf.io.gfile.isdir(path):
                tf.io.gfile.copy(path, os.path.join(folder, name))
        if checkpoint is not None:
            state = tf.compat.v1.train.generate_checkpoint_state_proto(
                folder, checkpoint if "://" in checkpoint else os.path.abspath(checkpoint)
            )
            with open(os.path.join(folder, "checkpoint"), "w", encoding="utf-8") as file:
                file.write(str(state))
        yield folder


def _trace_training(model: ModelGraph, steps: int) -> Diagnosis:
    """Measure the Hessian, train for at most `steps` steps, and return what was found.

    The first batch is fetched once. It is fed to every product with the Hessian and then to the
    first training step, so that training does not skip it.
    """
    loss = model.spec.loss
    train_op = with_layer_updates(tf.group(model.spec.train_op), training=True)
    ops = ancestors([train_op, loss.op])
    # A description of each numeric input, such as "feature 'age'", by the name of its tensor.
    columns = {tensor.name: name for name, tensor in numeric_inputs(model, ops).items()}
    trained = written(tf.compat.v1.trainable_variables(), ops)
    varying = _varying_tensors(model, ops)
    tracer = Tracer(loss, train_op, ops, trained)
    hessian = Hessian(loss, trained)
    losses: list[float] = []
    # The end of the data leaves the block below at once, so these need values beforehand.
    start, top_eigenvalue, culprit = 0, math.nan, None
    with open_session(model, []) as session:
        start, values = session.run([model.global_step, varying])
        batch = dict(zip(varying, values, strict=True))
        if hessian.variables:
            top_eigenvalue = hessian.top_eigenvalue(session, batch)
        while culprit is None and len(losses) < steps:
            _, value, finite = session.run(
                [train_op, loss, tracer.finite], None if losses else batch
            )
            losses.append(value.item())
            culprit = tracer.culprit(finite, columns)
    if not losses:
        raise InputError(
            "input_fn gave no batch, so there is nothing to diagnose.", "Check its data."
        )
    if culprit is None:
        found = Diagnosis(
            f"Nothing turned non-finite in steps {start + 1:,} to {start + len(losses):,}. "
            f"The loss went from {losses[0]:.4g} to {losses[-1]:.4g}."
        )
    else:
        found = _describe(culprit, int(start) + len(losses), columns)
    return dataclasses.replace(
        found,
        report=f"{found.report}\n{_learning_rate_advice(hessian, top_eigenvalue)}",
        top_eigenvalue=top_eigenvalue if math.isfinite(top_eigenvalue) else None,
        max_learning_rate=2 / top_eigenvalue if top_eigenvalue > 0 else None,
    )


def _varying_tensors(model: ModelGraph, ops: Collection[tf.Operation]) -> list[tf.Tensor]:
    """Return a step's batch and random numbers, which must be fixed to probe the Hessian."""
    tensors = dense_parts(model.input.tensors)
    tensors += [op.outputs[0] for op in ops if op.type.startswith(("Random", "TruncatedNormal"))]
    graph = model.graph
    return [
        each
        for each in tensors
        if each.op in ops and graph.is_feedable(each) and graph.is_fetchable(each.op)
        if each.dtype not in (tf.variant, tf.resource)
    ]


def _describe(culprit: Culprit, step: int, columns: dict[str, str]) -> Diagnosis:
    """Return a diagnosis that names the culprit: an input column, or an op and the user's line.

    `columns` has the description of each input, by the name of its tensor.
    """
    op = culprit if isinstance(culprit, tf.Operation) else culprit.op
    if culprit.name in columns:
        text = f"At step {step:,}, the input itself is non-finite: {columns[culprit.name]}."
        return Diagnosis(text, step=step, op=op.name)
    text = f"At step {step:,}, the first op to turn non-finite is {op.name!r} ({op.type})"
    if (forward := forward_op(op)) is not None:
        text += f", in the gradient of {forward.name!r}"
    if (source_line := user_line(forward or op)) is None:
        return Diagnosis(f"{text}.", step=step, op=op.name)
    file, line, code = source_line
    text += f':\n  File "{file}", line {line}\n    {code}'
    return Diagnosis(text, step=step, op=op.name, file=file, line=line)


def _learning_rate_advice(hessian: Hessian, top: float) -> str:
    """Return the report's sentences on the learning rate, given the top eigenvalue `top`."""
    none = "There is no estimate of the largest stable learning rate"
    if not hessian.variables:
        return f"{none}: the loss has no gradient in any variable that train_op changes."
    if math.isnan(top):
        return f"{none}: the loss's derivatives are not finite on the first batch."
    if not top:
        return f"{none}: the loss does not curve upwards at the starting weights."
    how = "" if hessian.is_exact else " (by differences: an op has no second derivative)"
    return (
        f"Plain gradient descent is stable below a learning rate of about {2 / top:.3g}.\n"
        f"That is 2 / {top:.4g}, the Hessian's top eigenvalue on the first batch{how}."
    )
