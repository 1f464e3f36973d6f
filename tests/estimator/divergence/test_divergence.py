"""A run that turns non-finite says why, and `diagnose` finds the op and the stable rate."""

import linecache
import re

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import inputfns as ifn
from tests.estimator.models import line_data, saved_steps

v1 = tf.compat.v1


def squared(error):
    return tf.reduce_sum(tf.square(error))


def line(folder, rate=0.01, loss_of=squared, **config):
    def model_fn(features, labels, mode):
        w = v1.get_variable("W", initializer=0.3)
        b = v1.get_variable("b", initializer=-0.3)
        loss = loss_of(w * features["x"] + b - labels)
        with tf.control_dependencies([loss]):
            optimizer = v1.train.GradientDescentOptimizer(rate)
            train_op = optimizer.minimize(loss, v1.train.get_global_step())
        return ifn.EstimatorSpec(mode, loss=loss, train_op=train_op)

    return ifn.Estimator(model_fn, str(folder), ifn.RunConfig(**config))


def points(count):
    x = np.arange(1, count + 1, dtype=np.float32)
    return ifn.numpy_input_fn({"x": x}, 1 - x, count, num_epochs=None, shuffle=False)


def spoiled(column, value):
    """Five batches of the four points, with one bad value in the third."""
    x = np.tile(np.float32([1, 2, 3, 4]), 5)
    frame = pd.DataFrame({"x": x, "price": 1 - x, "unused": np.float32("inf")})
    frame.loc[9, column] = np.float32(value)
    arrays = {name: each.to_numpy() for name, each in frame.items()}
    labels = arrays.pop("price")
    return ifn.numpy_input_fn(arrays, labels, 4, shuffle=False)


def hessian(count):
    design = np.stack([np.arange(1, count + 1), np.ones(count)], axis=1)
    return 2 * design.T @ design


def weights(estimator):
    return [estimator.get_variable_value(name) for name in ("W", "b")]


def failure(estimator, data):
    with pytest.raises(ifn.DivergenceError) as caught:
        estimator.fit(input_fn=data, steps=1000)
    return caught.value


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


@pytest.mark.slow
def test_four_points_converge(tmp_path):
    estimator = line(tmp_path).fit(input_fn=points(4), steps=1000)
    assert weights(estimator) == pytest.approx([-1, 1], abs=1e-4)


def test_seven_points_say_when_how_and_why(tmp_path):
    error = failure(line(tmp_path), points(7))
    assert (error.step, error.cause) == (66, "step")
    assert "diverged at step 66" in str(error)
    assert "153.8 at step 1," in str(error)
    assert "too large a step for inputs of this scale (feature 'x' reaches 7" in str(error)
    growth = (0.01 * np.linalg.eigvalsh(hessian(7))[-1] - 1) ** 2
    assert f"grew about {growth:.3g} times a step" in str(error)


@pytest.mark.parametrize("rate", [100.0, 1e12])
def test_small_inputs_are_not_blamed_for_a_huge_rate(tmp_path, rate):
    error = failure(line(tmp_path, rate), points(4))
    assert "too large a step. Lower the learning rate." in str(error)
    assert "in size" not in str(error)


def test_the_last_finite_checkpoint_is_kept(tmp_path):
    estimator = line(tmp_path, save_checkpoints_steps=20)
    error = failure(estimator, points(7))
    assert saved_steps(tmp_path) == [0, 20, 40, 60]
    assert error.checkpoint == estimator.latest_checkpoint() == str(tmp_path / "model.ckpt-60")
    assert error.checkpoint in str(error)
    assert np.isfinite(weights(estimator)).all()


def test_a_saver_that_only_a_hook_has_saves_no_spoiled_weights(tmp_path):
    def model_fn(features, labels, mode):
        w, step = v1.get_variable("W", initializer=1.0), v1.train.get_global_step()
        train_op = tf.group(w.assign(np.nan), step.assign_add(1))
        hook = v1.train.CheckpointSaverHook(str(tmp_path), save_steps=1, saver=v1.train.Saver())
        loss = tf.reduce_sum(features["x"])
        return ifn.EstimatorSpec(mode, loss=loss, train_op=train_op, training_hooks=[hook])

    error = failure(ifn.Estimator(model_fn, str(tmp_path)), points(4))
    assert (error.step, saved_steps(tmp_path)) == (1, [0])


def test_weights_spoiled_under_a_finite_loss_are_not_saved(tmp_path):
    def kinked(error):
        return tf.reduce_sum(tf.sqrt(error - error))

    estimator = line(tmp_path, loss_of=kinked, save_checkpoints_steps=1)
    error = failure(estimator, points(4))
    assert (error.step, error.cause, saved_steps(tmp_path)) == (1, "unknown", [0])
    found = ifn.diagnose(estimator, points(4))
    assert "in the gradient of 'Sqrt'" in str(found)
    assert "tf.sqrt(error - error)" in linecache.getline(found.file, found.line)
    assert found.max_learning_rate is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("column", "value", "name"), [("x", np.nan, "feature 'x'"), ("price", np.inf, "label")]
)
def test_a_non_finite_input_is_named(tmp_path, column, value, name):
    estimator, data = line(tmp_path), spoiled(column, value)
    error = failure(estimator, data)
    assert (error.step, error.cause) == (3, "input")
    assert re.search(f"cause is a non-finite input: {value} in .*{name}.* at step 3", str(error))
    assert "unused" not in str(error)
    found = ifn.diagnose(estimator, data)
    assert re.match(f"At step 3, the input itself is non-finite: .*{name}", str(found))


def test_a_lone_label_is_named_by_its_column(tmp_path):
    frame = pd.DataFrame({"x": [1, 2], "price": [0, np.inf]}, dtype=np.float32)
    data = ifn.pandas_input_fn(frame, label="price", shuffle=False)
    assert "inf in label 'price'" in str(failure(line(tmp_path), data))


def test_an_outlier_is_told_from_a_large_step(tmp_path):
    error = failure(line(tmp_path), spoiled("x", 1e30))
    assert error.cause == "input"
    assert "outlier: feature 'x' reaches 1e+30" in str(error)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "rate", "step"), [(7, "0.00687", 66), (4, "0.0299", None)])
def test_diagnose_finds_the_largest_stable_rate(tmp_path, count, rate, step):
    found = ifn.diagnose(line(tmp_path), points(count), steps=100)
    assert found.top_eigenvalue == pytest.approx(np.linalg.eigvalsh(hessian(count))[-1], rel=1e-5)
    assert f"{found.max_learning_rate:.3g}" == rate
    assert f"about {rate}" in str(found)
    assert found.step == step


def squared_by(derivative):
    @tf.custom_gradient
    def square(error):
        return error * error, lambda upstream: upstream * derivative(2 * error)

    return lambda error: tf.reduce_sum(square(error))


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss_of",
    [
        squared_by(lambda slope: tf.raw_ops.PreventGradient(input=slope)),
        squared_by(tf.stop_gradient),
        lambda error: tf.reduce_sum(tf.py_function(tf.square, [error], tf.float32)),
    ],
    ids=["refused", "stopped", "python"],
)
def test_differences_stand_in_for_a_second_derivative_and_move_no_weight(tmp_path, loss_of):
    found = ifn.diagnose(line(tmp_path, loss_of=loss_of), points(7), steps=1)
    assert found.top_eigenvalue == pytest.approx(np.linalg.eigvalsh(hessian(7))[-1], rel=1e-3)
    assert "by differences" in str(found)
    assert "The loss went from 153.8 " in str(found)


@pytest.mark.slow
def test_the_rate_is_the_edge_of_stability(tmp_path):
    edge = ifn.diagnose(line(tmp_path), points(7), steps=1).max_learning_rate
    below = line(tmp_path / "below", 0.95 * edge).fit(input_fn=points(7), steps=1000)
    assert weights(below) == pytest.approx([-1, 1], abs=1e-3)
    assert failure(line(tmp_path / "above", 1.05 * edge), points(7)).cause == "step"


@pytest.mark.slow
def test_diagnose_names_the_op_and_line_and_leaves_model_dir_alone(tmp_path):
    estimator = line(tmp_path, save_checkpoints_steps=20)
    failure(estimator, points(7))
    before = contents(tmp_path)
    found = ifn.diagnose(estimator, points(7))
    assert (found.step, found.op, found.file) == (66, "Sum", __file__)
    assert found.line == squared.__code__.co_firstlineno + 1
    assert "return tf.reduce_sum(tf.square(error))" in str(found)
    assert before and contents(tmp_path) == before


def test_diagnose_names_the_first_op_not_the_last(tmp_path):
    def of_logs(error):
        logs = tf.math.log(-1 - tf.abs(error))
        return squared(logs)

    found = ifn.diagnose(line(tmp_path / "new", loss_of=of_logs), points(4))
    assert (found.step, found.op, found.line) == (1, "Log", of_logs.__code__.co_firstlineno + 1)
    assert not (tmp_path / "new").exists()


def test_standardized_points_converge_at_the_same_rate(tmp_path):
    data = points(7)
    scaled = data.map(ifn.standardize(ifn.column_stats(data)))
    estimator = line(tmp_path).fit(input_fn=scaled, steps=200)
    assert weights(estimator) == pytest.approx([-2, -3], abs=1e-4)  # x = 4 + 2z


def test_diagnose_refuses_what_it_cannot_examine(tmp_path):
    with pytest.raises(TypeError, match="needs an inputfns"):
        ifn.diagnose(squared, points(4))
    with pytest.raises(ValueError, match="no batch"):
        ifn.diagnose(line(tmp_path), line_data(batches=0))
