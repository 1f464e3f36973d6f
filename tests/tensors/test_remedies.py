"""Each case resumes in a way that is refused or warned of, and then follows the remedy."""

import re
import types
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import inputfns as ifn
from tests.helpers import ids

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::UserWarning:inputfns")]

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
    with pytest.raises(UserWarning, match=remedy):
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


def test_without_the_record_a_changed_input_resumes_regardless(halfway):
    changed = ROWS.replace(filters=[("id", ">", 0)])
    with pytest.raises(ifn.InputError) as caught:
        halfway.train(changed)
    Path(re.search(r"To resume regardless, delete (.*)\.$", caught.value.remedy)[1]).unlink()
    with pytest.warns(UserWarning, match="has no record"):
        assert seen(halfway, changed) == 12_4


def test_a_damaged_record_is_deleted(halfway, tmp_path):
    [record] = tmp_path.glob("*.json")
    record.write_text("{")
    with pytest.raises(ifn.InputError, match="Delete it to resume without its checks"):
        halfway.train(ROWS)
    record.unlink()
    with pytest.warns(UserWarning, match="has no record"):
        assert seen(halfway, ROWS) == 1234


def test_start_step_stands_in_for_a_missing_global_step(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        session.run(v1.get_variable("w", initializer=0.0).initializer)
        v1.train.Saver().save(session, str(tmp_path / "model.ckpt"))
    given = {"mode": "train", "config": types.SimpleNamespace(model_dir=tmp_path)}
    with pytest.raises(ifn.InputError, match="start_step"):
        ROWS(**given)
    assert ids(ROWS.replace(resume=False, start_step=2)(**given)) == [[2], [3]]


def test_keras_takes_whole_epochs_from_an_endless_input():
    data = np.zeros((4, 1), np.float32)
    fn = ifn.numpy_input_fn(data, data, batch_size=1, shuffle=False, start_step=3)
    with pytest.warns(UserWarning, match=r"num_epochs=None and fit\(steps_per_epoch="):
        fn.for_keras()
    model = tf.keras.Sequential([tf.keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    endless = fn.replace(num_epochs=None).for_keras()
    model.fit(endless, epochs=2, steps_per_epoch=4, shuffle=False, verbose=0)
    assert model.optimizer.iterations.numpy() == 8
