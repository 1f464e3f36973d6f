"""`for_keras(resume_from=model)`: each iterator begins at the optimizer's step."""

import signal
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import inputfns as ifn
from tests.helpers import batches, run_python

PROGRAM = Path(__file__).parent / "programs" / "keras_resume.py"
keras_3 = pytest.mark.skipif(not hasattr(tf.keras, "ops"), reason="It needs Keras 3.")


@pytest.fixture
def model():
    model = tf.keras.Sequential([tf.keras.Input((1,)), tf.keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


@pytest.fixture
def fn():
    x = np.arange(10, dtype=np.float32)[:, None] / 10
    return ifn.numpy_input_fn(x, x, batch_size=3, shuffle=True, remainder="keep")


def test_an_iterator_gives_the_rest_of_the_epoch_that_the_step_lies_in(fn, model):
    expected, dataset = batches(fn.replace(num_epochs=3)()), fn.for_keras(resume_from=model)
    assert dataset.cardinality() == 4
    for step in 0, 0, 3, 4, 9:
        model.optimizer.iterations.assign(step)
        assert batches(dataset) == expected[step : step // 4 * 4 + 4]
    endless = fn.replace(num_epochs=None).for_keras(resume_from=model)
    assert endless.cardinality() == tf.data.INFINITE_CARDINALITY
    assert batches(endless.take(3)) == expected[9:]


@keras_3
def test_a_loaded_model_goes_on_as_one_that_was_left_alone(fn, model, tmp_path):
    model.fit(fn.for_keras(resume_from=model).take(3), verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = tf.keras.models.load_model(tmp_path / "model.keras")
    loaded.fit(fn.for_keras(resume_from=loaded), epochs=2, verbose=0)
    model.fit(fn.replace(num_epochs=2, start_step=3)(), verbose=0)
    assert loaded.optimizer.iterations.numpy() == 8
    assert list(map(np.ndarray.tolist, loaded.get_weights())) == [
        w.tolist() for w in model.get_weights()
    ]


def test_a_generator_resumes_only_without_an_end(model):
    def examples():
        yield from ({"x": number} for number in range(5))

    fn = ifn.generator_input_fn(examples, batch_size=2, shuffle=False)
    with pytest.raises(ifn.InputError, match="num_epochs=None"):
        fn.for_keras(resume_from=model)
    model.optimizer.iterations.assign(2)
    dataset = fn.replace(num_epochs=None).for_keras(resume_from=model)
    assert batches(dataset.take(1)) == [{"x": [4, 0]}]


def test_what_cannot_tell_a_step_is_refused(fn, model):
    with pytest.raises(ifn.InputError, match="must be a Keras model"):
        fn.for_keras(resume_from="model.keras")
    with pytest.raises(ifn.InputError, match="both say where to begin"):
        fn.replace(start_step=1).for_keras(resume_from=model)
    dataset = fn.for_keras(resume_from=(bare := tf.keras.Sequential()))
    with pytest.raises(ifn.InputError, match="Compile it first"):
        batches(dataset)
    bare.compile("sgd", "mse")
    assert len(batches(dataset)) == 4


@keras_3
@pytest.mark.slow
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_killed_fit_ends_with_the_weights_of_one_left_alone(tmp_path, replicas):
    """An epoch has 10 steps. Backups are made within one, after its last batch, or at its end."""
    expected = run_python(PROGRAM, tmp_path / "alone", replicas, 0, 0)
    assert expected.stdout.startswith("30 "), expected.stderr
    cases = [(4, [13, 18]), (5, [22]), (0, [14])]
    for save_freq, kills in cases if replicas == 1 else cases[1:2]:
        arguments = tmp_path / str(save_freq), replicas, save_freq
        for step in kills:
            assert run_python(PROGRAM, *arguments, step).returncode == -signal.SIGKILL
        assert run_python(PROGRAM, *arguments, 0).stdout == expected.stdout


class Counting(tf.keras.callbacks.Callback):
    """Counts each epoch's steps, and raises KeyboardInterrupt at one if asked."""

    def __init__(self, stop_at=None):
        super().__init__()
        self.epochs, self.stop_at = [], stop_at

    def on_epoch_begin(self, epoch, logs=None):
        self.epochs.append(0)

    def on_train_batch_end(self, batch, logs=None):
        self.epochs[-1] += 1
        if sum(self.epochs) == self.stop_at:
            raise KeyboardInterrupt


def rows_of(count, scale=1.0):
    x = scale * np.arange(count, dtype=np.float32)[:, None] / count
    return ifn.numpy_input_fn(x, x, batch_size=1, shuffle=True)


@keras_3
def test_loss_scaling_shortens_no_epoch_and_a_loaded_model_is_refused(tmp_path):
    layer = tf.keras.layers.Dense(1, dtype="mixed_float16")
    model = tf.keras.Sequential([tf.keras.Input((1,)), layer])
    model.compile(tf.keras.optimizers.LossScaleOptimizer(tf.keras.optimizers.SGD(1e-4)), "mse")
    fn, counting = rows_of(20, scale=30), Counting()
    for _ in range(2):
        model.fit(fn.for_keras(resume_from=model), epochs=2, callbacks=[counting], verbose=0)
    assert model.optimizer.inner_optimizer.iterations.numpy() < 80
    assert counting.epochs == [20] * 4
    model.save(tmp_path / "model.keras")
    loaded = tf.keras.models.load_model(tmp_path / "model.keras")
    with pytest.raises(ifn.InputError, match=r"ifn\.fit"):
        batches(fn.for_keras(resume_from=loaded))


@keras_3
def test_a_model_with_optimizers_of_its_own_gets_a_new_order_each_epoch():
    class Own(tf.keras.Model):
        def train_step(self, data):
            seen.append(float(data[0][0, 0]))
            self.own.iterations.assign_add(1)
            return {}

        def call(self, x):
            return x

    seen, model, fn = [], Own(), rows_of(10)
    model.own = tf.keras.optimizers.SGD()
    model.compile(run_eagerly=True)
    model.fit(fn.for_keras(resume_from=model), epochs=3, verbose=0)
    assert seen == [x[0][0] for x, _ in batches(fn.replace(num_epochs=3)())]


@keras_3
def test_backup_and_restore_on_the_same_object_after_ctrl_c(model, tmp_path):
    def fit(stop_at):
        callbacks = [tf.keras.callbacks.BackupAndRestore(tmp_path / "b", 5), Counting(stop_at)]
        model.fit(
            rows_of(10).for_keras(resume_from=model), epochs=3, callbacks=callbacks, verbose=0
        )

    with pytest.raises(KeyboardInterrupt):
        fit(22)
    with pytest.warns(ifn.InputWarning, match=r"ifn\.fit"):
        fit(None)
    assert model.optimizer.iterations.numpy() == 30


@keras_3
def test_start_step_shortens_only_the_first_epoch(model):
    counting = Counting()
    model.fit(rows_of(10).replace(start_step=7)(), epochs=4, callbacks=[counting], verbose=0)
    assert counting.epochs == [3, 10, 10, 10]


def test_filler_does_not_lower_the_loss(model):
    x = np.random.default_rng(0).random((130, 1), np.float32)
    fn = ifn.numpy_input_fn(x, 5 * x, batch_size=128, shuffle=False, remainder="pad")
    true_loss = np.mean((model.predict(x, verbose=0) - 5 * x) ** 2)
    assert model.evaluate(fn.for_keras(), verbose=0) == pytest.approx(true_loss, rel=1e-5)
