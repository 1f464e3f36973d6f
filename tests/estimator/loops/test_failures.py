"""A failed fit leaves the last checkpoint whole and finite, and the input closed."""

import signal

import numpy as np
import pytest
import tensorflow as tf

import inputfns as ifn
from inputfns import DivergenceError
from tests.estimator.models import line_data, line_model, saved_steps, v1, weight_after


def five_good_batches_then(x):
    def input_fn():
        last = tf.data.Dataset.from_tensors(({"x": x}, [2.0, 4.0]))
        good = line_data(5)()
        return good.concatenate(last).concatenate(good)

    return input_fn


class InterruptAfterFive(v1.train.SessionRunHook):
    runs = 0

    def after_run(self, run_context, run_values):
        self.runs += 1
        if self.runs == 5:
            signal.raise_signal(signal.SIGINT)


def checked_input():
    data = five_good_batches_then([np.nan, 1.0])()
    return data.map(lambda f, y: ({"x": tf.debugging.check_numerics(f["x"], "bad")}, y))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("input_fn", "hooks", "error"),
    [
        (five_good_batches_then([np.nan, 1.0]), [], DivergenceError),
        (five_good_batches_then([1e30, 1.0]), [], DivergenceError),
        (checked_input, [], tf.errors.InvalidArgumentError),
        (line_data(), [InterruptAfterFive()], KeyboardInterrupt),
    ],
    ids=["nan", "infinity", "input", "interrupt"],
)
def test_training_goes_on_from_the_last_good_checkpoint(tmp_path, input_fn, hooks, error):
    estimator = ifn.Estimator(line_model(), tmp_path, ifn.RunConfig(save_checkpoints_steps=2))
    with pytest.raises(error):
        estimator.train(input_fn, hooks)
    assert tf.executing_eagerly()
    assert saved_steps(tmp_path) == [0, 2, 4]
    assert estimator.train(line_data(1)).get_variable_value("w") == pytest.approx(weight_after(5))


@pytest.mark.parametrize("own_hook", [False, True])
def test_weights_that_overflow_under_a_finite_loss_are_not_saved(tmp_path, own_hook):
    hooks = [v1.train.CheckpointSaverHook(str(tmp_path), save_steps=1)] if own_hook else []
    estimator = ifn.Estimator(line_model(rate=3e38), tmp_path)
    with pytest.raises(DivergenceError, match=r"step 1: .* in 'w'"):
        estimator.train(line_data(), hooks, steps=1)
    assert estimator.get_variable_value("w") == 0


def test_state_may_start_at_infinity(tmp_path):
    def extras():
        v1.get_variable("best", initializer=np.inf, trainable=False)
        return {}

    estimator = ifn.Estimator(line_model(extras=extras), tmp_path).train(line_data(1))
    assert estimator.get_variable_value("best") == np.inf


def test_a_lost_checkpoint_is_not_taken_for_a_new_model(tmp_path):
    estimator = ifn.Estimator(line_model(), tmp_path).train(line_data(1))
    (tmp_path / "model.ckpt-1.index").unlink()
    with pytest.raises(FileNotFoundError, match=r"model\.ckpt-1"):
        estimator.train(line_data(1))


def test_a_checkpoint_that_was_just_replaced_is_not_taken_for_lost(tmp_path, monkeypatch):
    estimator = ifn.Estimator(line_model(), tmp_path, ifn.RunConfig(keep_checkpoint_max=1))
    read = tf.train.get_checkpoint_state
    stale = [read(estimator.train(line_data(1)).model_dir)]
    estimator.train(line_data(1))
    monkeypatch.setattr(
        tf.train, "get_checkpoint_state", lambda folder: stale.pop() if stale else read(folder)
    )
    assert estimator.latest_checkpoint() == str(tmp_path / "model.ckpt-2")


@pytest.mark.parametrize("ending", ["steps", "error", "abandoned"])
def test_the_input_is_closed_when_a_call_ends(tmp_path, ending):
    closed = []

    def rows():
        try:
            while True:
                yield {"x": [np.nan if ending == "error" else 1.0]}, [2.0]
        finally:
            closed.append(True)

    def input_fn():
        column = tf.TensorSpec([1])
        return tf.data.Dataset.from_generator(rows, output_signature=({"x": column}, column))

    estimator = ifn.Estimator(line_model(), tmp_path).train(line_data(1))
    if ending == "steps":
        estimator.train(input_fn, steps=2)
    elif ending == "abandoned":
        next(estimator.predict(input_fn))
    else:
        with pytest.raises(DivergenceError) as kept_traceback:
            estimator.train(input_fn)
        assert "step 2: the loss is nan" in str(kept_traceback.value)
    assert closed == [True]
