"""Each case makes training fail, and then does what the error's remedy says."""

import numpy as np
import pytest
import tensorflow as tf

import inputfns as ifn
from tests.estimator.models import line_data, line_model, v1, weight_after

pytestmark = pytest.mark.slow


def test_the_kept_checkpoint_trains_on_and_diagnose_gives_a_rate_that_converges(tmp_path):
    estimator = ifn.Estimator(line_model(rate=1.0), tmp_path / "run")
    with pytest.raises(ifn.DivergenceError) as caught:
        estimator.train(line_data(1000))
    assert f"checkpoint is kept: {estimator.latest_checkpoint()}" in caught.value.remedy
    assert "diagnose(" in caught.value.remedy
    rate = 1 / ifn.diagnose(estimator, line_data(), steps=1).top_eigenvalue
    mended = ifn.Estimator(line_model(rate), estimator.model_dir).train(line_data(5))
    assert mended.get_variable_value("w") == pytest.approx(2)


def test_a_lower_rate_or_scaled_inputs_converge(tmp_path):
    def trained(folder, rate, input_fn):
        estimator = ifn.Estimator(line_model(rate), tmp_path / folder)
        return estimator.train(input_fn, steps=100).get_variable_value("w")

    x = np.float32([-10, 10])
    fn = ifn.numpy_input_fn({"x": x}, 2 * x, num_epochs=None, shuffle=False)
    with pytest.raises(ifn.DivergenceError) as caught:
        trained("wrong", 0.1, fn)
    assert (
        "Lower the learning rate, or scale the inputs with "
        "input_fn.map(inputfns.standardize(inputfns.column_stats(input_fn)))"
    ) in str(caught.value)
    assert trained("lower", 0.001, fn) == pytest.approx(2)
    assert trained("scaled", 0.1, fn.map(ifn.standardize(ifn.column_stats(fn)))) == pytest.approx(
        20
    )


def test_a_warm_start_gives_finite_weights_to_start_from(tmp_path):
    def model_fn(features, labels, mode):
        with v1.variable_scope("", custom_getter=start_at_nan):
            return line_model()(features, labels, mode)

    def start_at_nan(getter, name, **arguments):
        return getter(name, **arguments | {"initializer": tf.constant(np.nan)})

    with pytest.raises(ifn.DivergenceError, match="Start from finite weights"):
        ifn.Estimator(model_fn, tmp_path / "wrong").train(line_data(1))
    finite = ifn.Estimator(line_model(), tmp_path / "finite").train(line_data(1))
    estimator = ifn.Estimator(model_fn, tmp_path / "right", warm_start_from=finite.model_dir)
    assert estimator.train(line_data(1)).get_variable_value("w") == weight_after(2)


def test_diagnose_works_once_there_is_a_batch(tmp_path):
    estimator = ifn.Estimator(line_model(), tmp_path)
    with pytest.raises(ifn.InputError, match="Check its data"):
        ifn.diagnose(estimator, line_data(0))
    assert ifn.diagnose(estimator, line_data(1), steps=1).top_eigenvalue == pytest.approx(5)
