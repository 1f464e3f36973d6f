import importlib.util
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import inputfns as ifn
from tests.helpers import quiet_env, refused, run_python, write

keras = tf.keras
PROGRAM = Path(__file__).parent / "programs" / "fitted.py"
keras_3 = pytest.mark.skipif(not hasattr(keras, "ops"), reason="It needs Keras 3.")
X = np.arange(40, dtype=np.float32)[:, None] / 40


def new_model(units=1):
    layer = keras.layers.Dense(units, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1,)), layer])
    model.compile(keras.optimizers.Adam(0.1), "mse")
    return model


def line(**options):
    return ifn.numpy_input_fn(X, 3 * X, batch_size=4, shuffle=True, **options)


def weights_of(model):
    return [each.tolist() for each in model.get_weights()]


class Stop(keras.callbacks.Callback):
    """Counts the steps, and raises after so many."""

    def __init__(self, at=None, error=KeyboardInterrupt):
        super().__init__()
        self.steps, self.at, self.error = 0, at, error

    def on_train_batch_end(self, batch, logs=None):
        self.steps += 1
        if self.steps == self.at:
            raise self.error


def test_it_is_kerass_fit_on_the_epochs_of_the_input(capsys):
    ours, plain = new_model(), new_model()
    history = ifn.fit(
        ours, line(), epochs=3, validation_data=line(remainder="pad", num_epochs=None)
    )
    plain.fit(line(num_epochs=3)(), shuffle=False, verbose=0)
    assert weights_of(ours) == weights_of(plain)
    assert history.epoch == [0, 1, 2]
    assert history.history["val_loss"][-1] == pytest.approx(ours.evaluate(X, 3 * X), rel=1e-4)
    assert "Trained 30 steps" in capsys.readouterr().out


def test_it_tells_the_wait_for_input():
    def slow(columns, rng):
        time.sleep(0.15)
        return columns

    model = new_model()
    ifn.fit(model, line(), verbose=0)
    assert ifn.fit(model, line().map(slow), verbose=0).input_wait > 0.5


@pytest.mark.parametrize("has_folder", [False, True])
def test_after_ctrl_c_the_same_call_goes_on(tmp_path, has_folder):
    alone, model, stop = new_model(), new_model(), Stop(22)
    expected = ifn.fit(alone, line(), epochs=3, verbose=0).history
    options = {"backup_dir": tmp_path, "save_freq": 5} if has_folder else {}
    with pytest.raises(KeyboardInterrupt):
        ifn.fit(model, line(), epochs=3, callbacks=[stop], verbose=0, **options)
    history = ifn.fit(model, line(), epochs=3, callbacks=[stop], verbose=0, **options).history
    assert (stop.steps, history, weights_of(model)) == (30, expected, weights_of(alone))


def examples():
    yield from ({"x": x, "y": 3 * x} for x in X)


@pytest.mark.filterwarnings("ignore:Your input ran out of data")
@pytest.mark.parametrize("stop_at", [14, 21])
def test_a_generator_goes_on_in_a_new_model(tmp_path, stop_at):
    def fit(folder, *callbacks):
        x = keras.Input((1,), name="x")
        model = keras.Model({"x": x}, keras.layers.Dense(1, kernel_initializer="zeros")(x))
        model.compile("adam", "mse")
        fn = ifn.generator_input_fn(examples, "y", batch_size=4)
        ifn.fit(model, fn, epochs=3, backup_dir=folder, save_freq=4, callbacks=callbacks, verbose=0)
        return int(model.optimizer.iterations.numpy()), weights_of(model)

    with pytest.raises(RuntimeError):
        fit(tmp_path / "stopped", Stop(stop_at, RuntimeError))
    assert fit(tmp_path / "stopped") == fit(tmp_path / "alone")


def test_steps_per_epoch_cuts_one_endless_run():
    ours, plain = new_model(), new_model()
    ifn.fit(ours, line(), epochs=3, steps_per_epoch=7, verbose=0)
    plain.fit(line(num_epochs=None)().take(21), shuffle=False, verbose=0)
    assert weights_of(ours) == weights_of(plain)


def test_a_finished_backup_gives_its_weights_and_goes_on_with_more_epochs(tmp_path):
    first, again, longer, alone = (new_model() for _ in range(4))
    ifn.fit(first, line(), backup_dir=tmp_path, verbose=0)
    with pytest.warns(ifn.InputWarning, match="nothing left to train"):
        ifn.fit(again, line(), backup_dir=tmp_path, verbose=0)
    ifn.fit(longer, line(), epochs=2, backup_dir=tmp_path, verbose=0)
    ifn.fit(alone, line(), epochs=2, verbose=0)
    assert (weights_of(again), weights_of(longer)) == (weights_of(first), weights_of(alone))


def test_callbacks_remember_their_best_and_their_patience(tmp_path):
    def fit(folder, *others):
        stopping = keras.callbacks.EarlyStopping(
            "loss", 0, 2, mode="max", restore_best_weights=True
        )
        model, options = new_model(), {"backup_dir": folder, "callbacks": [stopping, *others]}
        return ifn.fit(model, line(), epochs=9, verbose=0, **options).epoch, weights_of(model)

    with pytest.raises(RuntimeError):
        fit(tmp_path / "stopped", Stop(25, RuntimeError))
    assert fit(tmp_path / "stopped") == (expected := fit(tmp_path / "alone"))
    assert expected[0] == [0, 1, 2]


def test_a_new_file_joins_at_the_next_epoch_and_a_finished_run_begins_anew(tmp_path):
    def add(day):
        write(tmp_path / "log" / f"{day}.parquet", {"x": X[:, 0] + day, "y": X[:, 0]})

    def fit(stop, rate=0.5):
        x = keras.Input((), name="x")
        model = keras.Model({"x": x}, keras.layers.Dense(1)(keras.layers.Reshape((1,))(x)))
        model.compile(keras.optimizers.Adam(rate), "mse")
        fn = ifn.parquet_input_fn(tmp_path / "log", label="y", batch_size=4, shuffle=True)
        ifn.fit(model, fn, epochs=3, backup_dir=tmp_path / "b", callbacks=[stop], verbose=0)
        assert model.optimizer.learning_rate.numpy() == rate
        return stop.steps, int(model.optimizer.iterations.numpy())

    add(1)
    with pytest.raises(KeyboardInterrupt):
        fit(Stop(3))
    add(2)
    assert fit(Stop()) == (7 + 20 + 20, 50)
    add(3)
    assert fit(Stop(), rate=0.25) == (90, 140)


def test_a_backup_that_does_not_fit_is_refused_and_left_alone(tmp_path):
    ifn.fit(new_model(), line(), backup_dir=tmp_path, verbose=0)
    [path] = tmp_path.iterdir()
    stored = path.read_bytes()
    for model, fn in (new_model(2), line()), (new_model(), line(seed=1)):
        with refused("another backup_dir"):
            ifn.fit(model, fn, epochs=2, backup_dir=tmp_path, verbose=0)
        assert model.optimizer.iterations.numpy() == 0
    assert path.read_bytes() == stored
    path.write_bytes(stored[:500])
    with pytest.raises(ifn.InputError, match="damaged"):
        ifn.fit(new_model(), line(), backup_dir=tmp_path)


def test_a_mistake_is_named(tmp_path):
    for arguments, remedy in [
        ({"callbacks": [keras.callbacks.BackupAndRestore(str(tmp_path))]}, "backup_dir="),
        ({"validation_split": 0.1}, "fn.split"),
    ]:
        with refused(remedy):
            ifn.fit(new_model(), line(), **arguments)
    with refused("steps_per_epoch"):
        ifn.fit(new_model(), ifn.generator_input_fn(examples, num_epochs=None))
    with refused("without calling it"):
        ifn.fit(new_model(), line()())


ON_TENSORFLOW = "mixed_float16 own_optimizers steps_per_execution initial_epoch mirrored averaged"


@keras_3
@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "variant"),
    [("tensorflow", each) for each in ON_TENSORFLOW.split()]
    + [("jax", "steps_per_execution"), ("jax", "averaged"), ("torch", "plain")],
)
def test_a_stopped_run_ends_as_one_left_alone(tmp_path, backend, variant):
    if not importlib.util.find_spec(backend):
        pytest.skip(f"needs the extra test-{backend}")
    env = {"KERAS_BACKEND": backend, "JAX_PLATFORMS": "cpu"}

    def finish(folder, *stops):
        done = run_python(PROGRAM, tmp_path / folder, variant, *stops, **env)
        assert done.returncode == 0, done.stderr
        *steps, result = done.stdout.splitlines()
        return steps, json.loads(result)

    all_steps, expected = finish("alone")
    assert finish("interrupted", 12, 20, 33) == (all_steps, expected)
    random = np.random.default_rng(len(variant))
    for step in random.integers(12, 20), random.integers(22, 31):
        command = [sys.executable, PROGRAM, tmp_path / "killed", variant]
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=quiet_env(**env)) as process:
            next(line for line in process.stdout if int(line) >= step)
            time.sleep(random.uniform(0, 0.01))
            process.kill()
        assert process.returncode == -signal.SIGKILL
    last_steps, result = finish("killed")
    assert result == expected
    assert len(last_steps) < len(all_steps)
