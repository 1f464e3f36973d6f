"""Keeps the losses and the last two batches of a run, and tells from them why it diverged.

`DivergenceHook` does the keeping at every step, so it must be cheap: the batches stay inside the
session, and are fetched only after a failure. The verdict comes from rules of thumb, whose
thresholds are the constants below.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Collection

import numpy as np
import tensorflow as tf

from inputfns.estimator.model import ModelGraph
from inputfns.input_fn import built_in, pipeline_of, reader_of
from inputfns.support.nests import dotted, flatten_with_paths
from inputfns.tensors.graph_utils import values_of

Batch = dict[str, np.ndarray]

_RECENT = 6  # How many of the latest losses are kept.
# How far a loss must grow to have blown up: in any manner, or by rising at every recent step.
_BLOW_UP_FACTOR, _STEADY_GROWTH_FACTOR = 1e3, 10.0
_HUGE = 1e6  # The size of a huge loss, and the factor by which an outlier exceeds the batch before.
_WELL_SCALED = 5.0  # Standardized inputs seldom go beyond this.

_SMALLER_STEP = (
    "Lower the learning rate, or scale the inputs with "
    "input_fn.map(inputfns.standardize(inputfns.column_stats(input_fn)))."
)
_FIX_DATA = "Fill or drop such rows; inputfns.column_stats(input_fn) shows each column's extremes."


def numeric_inputs(model: ModelGraph, step: Collection[tf.Operation]) -> dict[str, tf.Tensor]:
    """Return the features and labels that the ops of `step` compute with, by a name for messages.

    A name is like "feature 'age'" or "the labels". An integer input counts only if the step casts
    it to a float. Otherwise it is taken for an id, whose size means nothing.
    """
    found = {}
    for role, nest in (("feature", model.input.features), ("label", model.input.labels)):
        for path, part in flatten_with_paths(nest):
            tensor = values_of(part)
            if not tf.is_symbolic_tensor(tensor):
                continue
            users = [op for op in tensor.consumers() if op in step]
            cast = any(op.type == "Cast" and op.outputs[0].dtype.is_floating for op in users)
            if users and (tensor.dtype.is_floating or (tensor.dtype.is_integer and cast)):
                name = dotted(path) or (_label_name(model) if role == "label" else "")
                found[f"{role} {name!r}" if name else f"the {role}s"] = tensor
    return found


def _label_name(model: ModelGraph) -> str:
    """Return the column that a lone label came from, or "" if the input cannot tell."""
    pipelines = [pipeline_of(fn) or reader_of(fn) for fn, _ in built_in(model.graph)]
    return pipelines[0].lone_label if len(pipelines) == 1 and pipelines[0] else ""


class RecentBatches:
    """Holds on to the last two batches inside the session, since an input cannot always be reread.

    Two are needed because a bad input may make the weights non-finite while its own step's loss is
    still finite. Each batch is packed into one Optional value and stored in a variable. That holds
    it by reference, and takes the same few ops for any number of columns.

    Attributes:
        clear: The ops that empty both slots. They must run before the first step.
        keep: The op that moves the latest batch to the other slot, and stores this step's.
    """

    def __init__(self, columns: dict[str, tf.Tensor]) -> None:
        """Build the ops that hold `columns`, the input's tensors as `numeric_inputs` names them."""
        ops, self._names = tf.raw_ops, list(columns)
        dtypes = [tensor.dtype for tensor in columns.values()]
        worker = tf.no_op().device  # A device setter would send the slots to a parameter server.
        with (
            tf.name_scope("recent_batches"),
            tf.device(None),
            tf.device(worker),
            tf.device("/cpu:0"),
        ):
            latest, previous = slots = [
                ops.VarHandleOp(dtype=tf.variant, shape=[], shared_name=f"inputfns/{name}_batch")
                for name in ("latest", "previous")
            ]
            blank = ops.OptionalFromValue(components=[tf.zeros([0], dtype) for dtype in dtypes])
            self.clear = [ops.AssignVariableOp(resource=slot, value=blank) for slot in slots]
            # The tensors that read the columns back, in a list for each slot.
            self._held = [
                ops.OptionalGetValue(
                    optional=ops.ReadVariableOp(resource=slot, dtype=tf.variant),
                    output_types=dtypes,
                    output_shapes=[tf.TensorShape(None)] * len(dtypes),
                )
                for slot in slots
            ]
            batch = ops.OptionalFromValue(components=list(columns.values()))
            # Wait for the new batch, so that a step that finds no data leaves both slots alone.
            with tf.control_dependencies([batch]):
                old = ops.ReadVariableOp(resource=latest, dtype=tf.variant)
            with tf.control_dependencies([ops.AssignVariableOp(resource=previous, value=old)]):
                self.keep = ops.AssignVariableOp(resource=latest, value=batch)

    def read(self, session: tf.compat.v1.Session) -> list[Batch]:
        """Return the latest batch and the one before. Columns are empty before there is one."""
        return [
            {name: np.asarray(each, float) for name, each in zip(self._names, held, strict=True)}
            for held in session.run(self._held)
        ]


class LossHistory:
    """The first finite loss of a run and its latest six, each as `(global step, loss)`."""

    def __init__(self) -> None:
        self.first: tuple[int, float] | None = None
        self.recent: collections.deque[tuple[int, float]] = collections.deque(maxlen=_RECENT)

    def add(self, step: int, loss: float) -> None:
        self.recent.append((step, loss))
        self.first = self.first or (step, loss)

    def blew_up(self) -> bool:
        """Return whether the size of the loss has grown by more than noise would explain.

        That is so if the latest is over 1,000 times the first loss. It is also so if the last six
        rose one after another, to over 10 times both the first of them and the run's first. A first
        loss of 0 counts as 1. After a first loss of 1, the losses 1, 2, 4, 8, 16, 32 have blown up,
        and 1, 2, 4, 3, 16, 32 have not.
        """
        if self.first is None:
            return False
        sizes = [abs(loss) for _, loss in self.recent]
        steady = len(sizes) == _RECENT and all(a < b for a, b in itertools.pairwise(sizes))
        start = abs(self.first[1]) or 1.0
        if steady and sizes[-1] > _STEADY_GROWTH_FACTOR * max(sizes[0], start):
            return True
        return sizes[-1] > _BLOW_UP_FACTOR * start

    def __str__(self) -> str:
        """Return a sentence with the first loss and the last three, and the rate of a blow-up."""
        if self.first is None:
            return "No step of this run had a finite loss."
        shown = dict.fromkeys([self.first, *list(self.recent)[-3:]])
        path = ", ".join(f"{loss:.4g} at step {step:,}" for step, loss in shown)
        (start, low), (end, high) = self.recent[0], self.recent[-1]
        if self.blew_up() and 0 < low < high and start < end:
            factor = (high / low) ** (1 / (end - start))
            return f"The loss grew about {factor:.3g} times a step: {path}."
        return f"The loss was {path}."


def find_cause(
    losses: LossHistory, loss: float, step: int, batches: list[Batch]
) -> tuple[str, str]:
    """Return the cause, which is "step", "input" or "unknown", and an explanation for the user.

    The cause "step" means that the optimizer changes the weights by too much at a time. `loss` is
    that of the global step `step`, and `batches` are those of that step and the one before.
    `losses` holds only the finite losses. The first of these findings decides:

    1. The loss blew up, so the optimizer's step is too large.
    2. One of the two batches holds a NaN or an infinity.
    3. A column is over a million in size, and over a million times its size in the batch before.
    4. The loss went from over a million to infinity, so again the step is too large.
    """
    non_finite = _non_finite(batches, step)
    sizes, previous_sizes = (_magnitudes(batch) for batch in batches)
    largest = max(sizes, key=sizes.__getitem__, default=None)
    size = 0.0 if largest is None else sizes[largest]
    scale = "" if largest is None else f" ({largest} reaches {size:.3g} in size)"
    too_large = "too large a step. Lower the learning rate."
    if size > _WELL_SCALED:
        too_large = f"too large a step for inputs of this scale{scale}. {_SMALLER_STEP}"
    # A model may mask NaN on purpose, so a loss that blew up takes precedence.
    if losses.blew_up():
        also = f" There is also a non-finite input: {non_finite}." if non_finite else ""
        return "step", f"The cause is {too_large}{also}"
    if non_finite:
        return "input", f"The cause is a non-finite input: {non_finite}. {_FIX_DATA}"
    for name in previous_sizes.keys() & sizes.keys():
        if sizes[name] > _HUGE * max(previous_sizes[name], 1.0):
            return "input", (
                f"The likely cause is an outlier: {name} reaches {sizes[name]:.3g} in size, after "
                f"{previous_sizes[name]:.3g} in the batch before. {_FIX_DATA}"
            )
    if math.isinf(loss) and losses.recent and abs(losses.recent[-1][1]) > _HUGE:
        return "step", f"The likely cause is {too_large}"
    if losses.first is None:
        return (
            "unknown",
            f"The cause is neither a non-finite input{scale} nor the learning rate, as no step "
            "came before. Look for an op such as log(0) or 0/0, or one that overflows.",
        )
    return (
        "unknown",
        f"The cause is not clear: the latest inputs are finite{scale}, and the loss did not blow "
        "up. It may be an op such as log(0) or sqrt(0), one very large step, or an earlier batch.",
    )


def _non_finite(batches: list[Batch], step: int) -> str:
    """Return text such as "nan in feature 'x' at step 7" for each bad column, or "" if none is.

    The latest batch comes first in `batches`. A column that is bad in both is reported at the
    earlier step.
    """
    found: dict[str, str] = {}
    for age, batch in enumerate(batches):
        for name, values in batch.items():
            if (bad := values[~np.isfinite(values)]).size:
                found[name] = f"{bad[0]} in {name} at step {step - age:,}"
    return ", ".join(found.values())


def _magnitudes(batch: Batch) -> dict[str, float]:
    """Return the largest absolute finite value of each column that has one."""
    finite = {name: values[np.isfinite(values)] for name, values in batch.items()}
    return {name: float(np.abs(values).max()) for name, values in finite.items() if values.size}
