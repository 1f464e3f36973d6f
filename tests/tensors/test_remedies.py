"""Each case resumes in a way that is refused or warned of, and then follows the remedy."""

import itertools
import re
import types

import numpy as np
import pytest
import tensorflow as tf

import inputfns as ifn
from tests.helpers import batches, ids

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::inputfns.InputWarning")]

v1 = tf.compat.v1
ROWS = ifn.numpy_input_fn({"id": np.arange(4)}, batch_size=1, shuffle=False, resume=True)


def model_fn(features, mode):
    """Its variable `seen` has a digit for each row trained on: its id plus one."""
    seen = v1.get_variable("seen", initializer=np.int64(0))
    note = seen.assign(10 * seen + features["id"][0] + 1)
    with tf.control_dependencies([note]):
        train_op = v1.train.get_global_step().assign_add(1)
    return ifn.EstimatorSpec(mode, None, tf.constant(0.0), train_op)


@pytest.fixture
def halfway(tmp_path):
    return ifn.Estimator(model_fn, tmp_path).train(ROWS, steps=2)


def seen(estimator, input_fn):
    return estimator.train(input_fn).get_variable_value("seen")


@pytest.mark.parametrize(
    "input_fn", [ROWS, lambda mode, config: ROWS(mode=mode, config=config)], ids=["itself", "both"]
)
def test_mode_and_config_reach_the_input(halfway, input_fn):
    remedy = re.escape("input_fn itself to the Estimator, or hand both on: lambda mode, config:")
    with pytest.raises(ifn.InputError, match=remedy):
        halfway.train(lambda: ROWS())
    with pytest.raises(ifn.InputError, match=remedy):
        halfway.train(lambda config: ROWS(config=config))
    assert seen(halfway, input_fn) == 1234


def test_resume_false_trains_from_the_start_of_changed_data(halfway):
    changed = ROWS.replace(filters=[("id", ">", 0)])
    with pytest.raises(ifn.InputError, match="pass resume=False"):
        halfway.train(changed)
    assert seen(halfway, changed.replace(resume=False)) == 12_234


def test_resume_false_trains_again_on_data_that_has_ended(halfway):
    halfway.train(ROWS)
    with pytest.warns(UserWarning, match="or pass resume=False"):
        halfway.train(ROWS)
    assert seen(halfway, ROWS.replace(resume=False)) == 1234_1234


def test_a_changed_input_resumes_again_after_training_without_resume(halfway):
    changed = ROWS.replace(filters=[("id", ">", 1)])
    with pytest.raises(ifn.InputError, match="pass resume=False"):
        halfway.train(changed)
    halfway.train(changed.replace(resume=False), steps=1)
    halfway.train(changed, steps=1)
    assert seen(halfway, changed) == 12_3_34


@pytest.mark.parametrize("has_a_copy", [True, False])
def test_a_damaged_record_is_put_back_or_left_aside(halfway, tmp_path, has_a_copy):
    [record] = tmp_path.glob("*.json")
    copy = record.read_text()
    record.write_text("{")
    with pytest.raises(ifn.InputError, match="Put a copy of it back, or pass resume=False"):
        halfway.train(ROWS)
    if has_a_copy:
        record.write_text(copy)
        assert seen(halfway, ROWS) == 1234
    else:
        assert seen(halfway, ROWS.replace(resume=False)) == 12_1234


def test_start_step_stands_in_for_a_missing_global_step(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        session.run(v1.get_variable("w", initializer=0.0).initializer)
        v1.train.Saver().save(session, str(tmp_path / "model.ckpt"))
    given = {"mode": "train", "config": types.SimpleNamespace(model_dir=tmp_path)}
    with pytest.raises(ifn.InputError, match="start_step"):
        ROWS(**given)
    assert ids(ROWS.replace(resume=False, start_step=2)(**given)) == [[2], [3]]


def test_keras_takes_whole_epochs_after_start_step():
    data = np.zeros((4, 1), np.float32)
    fn = ifn.numpy_input_fn(data, data, batch_size=1, shuffle=False, start_step=3)
    model = tf.keras.Sequential([tf.keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(fn.for_keras(), epochs=2, shuffle=False, verbose=0)
    assert model.optimizer.iterations.numpy() == 1 + 4


def test_start_step_stands_in_for_resume_without_an_estimator():
    with pytest.raises(ifn.InputError, match="Without an Estimator, use start_step in its place"):
        ROWS()
    assert ids(ROWS.replace(resume=False, start_step=2)()) == [[2], [3]]


LABELS = np.float32([[1], [2], [3], [4]])
LABELLED = ifn.numpy_input_fn(0 * LABELS, LABELS, batch_size=1, shuffle=False)


@pytest.fixture
def model():
    """A Keras model that has taken three steps. Its loss is the label."""
    model = tf.keras.Sequential([tf.keras.Input((1,)), tf.keras.layers.Dense(1, use_bias=False)])
    model.compile("sgd", "mae")
    model.optimizer.iterations.assign(3)
    return model


def losses(model, dataset, **arguments):
    """Return the mean label of each of two epochs."""
    return model.fit(dataset, epochs=2, shuffle=False, verbose=0, **arguments).history["loss"]


@pytest.mark.filterwarnings("ignore:Your input ran out of data")
def test_keras_takes_whole_epochs_after_the_first_with_resume_from(model):
    with pytest.raises(ifn.InputError, match="Pass only one"):
        LABELLED.replace(start_step=3).for_keras(resume_from=model)
    with pytest.raises(ifn.InputError, match=r"the model that will be fitted\. .* use start_step"):
        LABELLED.for_keras(resume_from=3)
    assert losses(model, LABELLED.for_keras(resume_from=model)) == [4, 2.5]
    assert [labels for _, labels in batches(LABELLED.replace(start_step=3)())] == [[[4]]]


def test_keras_resumes_an_endless_generator(model):
    examples = [{"x": 0 * label, "y": label} for label in LABELS]
    fn = ifn.generator_input_fn(lambda: examples, label="y", batch_size=1, shuffle=False)
    with pytest.raises(ifn.InputError, match=r"num_epochs=None, and fit\(steps_per_epoch="):
        fn.for_keras(resume_from=model)
    endless = fn.replace(num_epochs=None).for_keras(resume_from=model)
    assert losses(model, endless.map(lambda x, y: (x["x"], y)), steps_per_epoch=2) == [2.5, 2.5]


def test_a_reader_goes_on_from_the_optimizer_s_step(model):
    def reader(first_step):
        steps = itertools.count(first_step)
        return ifn.reader_input_fn(lambda: (0 * LABELS[:1], np.float32([[next(steps)]])))

    with pytest.raises(ifn.InputError, match=r"itself go on from model\.optimizer\.iterations"):
        reader(0).for_keras(resume_from=model)
    dataset = reader(int(model.optimizer.iterations.numpy())).for_keras()
    assert losses(model, dataset, steps_per_epoch=2) == [3.5, 5.5]
