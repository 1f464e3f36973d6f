"""An estimator that takes and returns arrays.

`SKCompat` keeps no state of its own. Each method hands its data on to the wrapped Estimator as `x=`
and `y=`.
"""

from __future__ import annotations

from collections.abc import Iterable

from inputfns.errors import ArgumentTypeError
from inputfns.estimator.contrib.arrays import Data
from inputfns.estimator.contrib.model_fn_ops import MetricSpecs
from inputfns.estimator.estimator import ModelFnEstimator
from inputfns.estimator.loops.modes import EvalResult
from inputfns.estimator.spec import Hooks
from inputfns.support.nests import Nest


class SKCompat:
    """Wraps an `Estimator` in the manner of scikit-learn, as `tf.contrib.learn.SKCompat` did.

    Args:
        estimator: The `inputfns.Estimator` to wrap.
    """

    def __init__(self, estimator: ModelFnEstimator) -> None:
        if not isinstance(estimator, ModelFnEstimator):
            raise ArgumentTypeError(
                f"SKCompat wraps an inputfns.Estimator, not {type(estimator).__name__}."
            )
        self.estimator = estimator

    def fit(
        self,
        x: Data,
        y: Data | None,
        batch_size: int | None = 128,
        steps: int | None = None,
        max_steps: int | None = None,
        monitors: Hooks = None,
    ) -> SKCompat:
        """Train on shuffled rows: up to a limit on steps, or else for one epoch.

        Args:
            x: An array, a dict of arrays or pandas data.
            y: The labels of `x`.
            batch_size: The rows in one batch.
            steps: How many batches.
            max_steps: The global step at which to stop.
            monitors: `SessionRunHook`s to run during training.

        Returns:
            This object.

        Raises:
            DivergenceError: If the loss or a weight stops being finite.
        """
        self.estimator.fit(
            x=x, y=y, batch_size=batch_size, steps=steps, max_steps=max_steps, monitors=monitors
        )
        return self

    def score(
        self,
        x: Data,
        y: Data | None,
        batch_size: int | None = 128,
        steps: int | None = None,
        metrics: MetricSpecs | None = None,
        name: str | None = None,
    ) -> EvalResult:
        """Return the results of `Estimator.evaluate`.

        Args:
            x: An array, a dict of arrays or pandas data.
            y: The labels of `x`.
            batch_size: The rows in one batch.
            steps: How many batches.
            metrics: More metrics by name: `MetricSpec`s, or functions of predictions and labels.
            name: Tells this evaluation's folder from others.

        Raises:
            InputError: If `x` has no rows.
        """
        return self.estimator.evaluate(
            x=x, y=y, batch_size=batch_size, steps=steps, metrics=metrics, name=name
        )

    def predict(
        self,
        x: Data,
        batch_size: int | None = 128,
        outputs: Iterable[str] | None = None,
        *,
        y: Data | None = None,
    ) -> Nest:
        """Return the predictions for all rows, as an array or a dict of arrays.

        `y` is for a model_fn that needs labels to be built, before any `fit` or `score`.

        Args:
            x: An array, a dict of arrays or pandas data.
            batch_size: The rows in one batch.
            outputs: Which of a dict of predictions to give. By default, all.
            y: The labels of `x`.

        Raises:
            InputError: If `x` has no rows, or `outputs` names no prediction.
        """
        return self.estimator.predict(
            x=x, y=y, batch_size=batch_size, outputs=outputs, as_iterable=False
        )
