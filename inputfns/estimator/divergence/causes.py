"""Tells from the losses and the last two batches why a run turned non-finite."""

from __future__ import annotations

import collections
import itertools
import math

import numpy as np

from inputfns.estimator.divergence.batches import Batch

_RECENT = 6
_BLOW_UP_FACTOR, _STEADY_GROWTH_FACTOR = 1e3, 10.0
_HUGE = 1e6
_WELL_SCALED = 5.0  # Standardized inputs seldom go beyond this.

_SMALLER_STEP = (
    "Lower the learning rate, or scale the inputs with "
    "transform=inputfns.standardize(inputfns.column_stats(input_fn))."
)
_FIX_DATA = "Fill or drop such rows; inputfns.column_stats(input_fn) shows each column's extremes."


class LossHistory:
    """The first and the latest finite losses of a run, as (step, loss)."""

    def __init__(self) -> None:
        self.first: tuple[int, float] | None = None
        self.recent: collections.deque[tuple[int, float]] = collections.deque(maxlen=_RECENT)

    def add(self, step: int, loss: float) -> None:
        self.recent.append((step, loss))
        self.first = self.first or (step, loss)

    def blew_up(self) -> bool:
        """Noise seldom takes a loss far above its start, or up many times in a row."""
        if self.first is None:
            return False
        sizes = [abs(loss) for _, loss in self.recent]
        steady = len(sizes) == _RECENT and all(a < b for a, b in itertools.pairwise(sizes))
        start = abs(self.first[1]) or 1.0
        if steady and sizes[-1] > _STEADY_GROWTH_FACTOR * max(sizes[0], start):
            return True
        return sizes[-1] > _BLOW_UP_FACTOR * start

    def __str__(self) -> str:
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
    """Return the cause and an explanation. `batches` are those of `step` and the step before."""
    non_finite = _non_finite(batches, step)
    sizes, earlier = (_magnitudes(batch) for batch in batches)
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
    for name in earlier.keys() & sizes.keys():
        if sizes[name] > _HUGE * max(earlier[name], 1.0):
            return "input", (
                f"The likely cause is an outlier: {name} reaches {sizes[name]:.3g} in size, after "
                f"{earlier[name]:.3g} in the batch before. {_FIX_DATA}"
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
    found: dict[str, str] = {}
    for age, batch in enumerate(batches):
        for name, values in batch.items():
            if (bad := values[~np.isfinite(values)]).size:
                found[name] = f"{bad[0]} in {name} at step {step - age:,}"
    return ", ".join(found.values())


def _magnitudes(batch: Batch) -> dict[str, float]:
    finite = {name: values[np.isfinite(values)] for name, values in batch.items()}
    return {name: float(np.abs(values).max()) for name, values in finite.items() if values.size}
