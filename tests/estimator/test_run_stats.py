import io
import logging
import re
import runpy
import sys
import time
import types

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

import inputfns as ifn
from tests.helpers import ROOT

v1 = tf.compat.v1
pytestmark = pytest.mark.filterwarnings("error::inputfns.InputWarning")
ONES = {"x": np.ones(1000, np.float32)}


def summing(features, mode):
    x = features.pop("x")
    loss = tf.reduce_sum(x.values if isinstance(x, tf.SparseTensor) else x)
    with tf.control_dependencies([loss]):
        return ifn.EstimatorSpec(mode, None, loss, v1.train.get_global_step().assign_add(1))


@pytest.fixture
def estimator(tmp_path):
    return ifn.Estimator(summing, tmp_path)


def test_the_example_logs_each_sum_and_closes_with_the_rows(capsys, caplog, monkeypatch):
    monkeypatch.setattr(tf.get_logger(), "propagate", True)
    with caplog.at_level(logging.INFO, "tensorflow"):
        runpy.run_path(str(ROOT / "docs/examples/accounting.py"), run_name="__main__")
    logged = [int(total) for total in re.findall(r"total = (\d+)", caplog.text)]
    assert logged == [*range(123, 862, 123), *range(123, 1000, 123), 1000]
    out, err = capsys.readouterr()
    assert re.findall(r"last_run.rows = (\d+)", out) == ["861", "1000"]
    assert re.search(r"^Trained 7 steps on 861 of 1,000 rows in .* s; \d+% went to wait", err, re.M)
    assert "rows/s" not in err


def lists(**options):
    return ifn.arrow_input_fn(pa.table({"x": [[1.0, 2.0], [], [3.0]]}), batch_size=2, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("input_fn", "rows", "said"),
    [
        (lists(), 3, "3 of 3 rows"),
        (lists(ragged="sparse", remainder="pad"), 3, "3 of 3 rows"),
        (lists(num_epochs=3), 9, "9 rows, 3.00 times the 3"),
        (lists(shard=(0, 2)), 2, "2 of 3 rows as one of 2 shards"),
        (lambda: tf.data.Dataset.from_tensor_slices(ONES).batch(300), 1000, "on 1,000 rows in"),
        (lambda: tf.data.Dataset.from_tensors({"x": 1.0}), None, "Trained 1 step in"),
    ],
)
def test_rows_are_counted_for_any_input(estimator, input_fn, rows, said):
    assert estimator.last_run is None
    assert estimator.train(input_fn).last_run.rows == rows
    assert said in str(estimator.last_run)
    assert estimator.train(input_fn, max_steps=1).last_run.steps == 0


def test_waiting_for_input_is_told_from_computing(tmp_path):
    def pause():
        time.sleep(0.1)
        return np.ones(1, np.float32)

    def slow_model(features, mode):
        with tf.control_dependencies([features["x"]]):
            return summing({"x": tf.numpy_function(pause, [], tf.float32, stateful=True)}, mode)

    computing, waiting = (
        ifn.Estimator(model_fn, tmp_path / model_fn.__name__)
        .train(ifn.reader_input_fn(reader), steps=5)
        .last_run
        for model_fn, reader in [(slow_model, lambda: ONES), (summing, lambda: {"x": pause()})]
    )
    # Each pauses for 0.5 s in all. Only lower bounds hold on a busy machine.
    assert computing.seconds * (1 - computing.input_wait) > 0.2
    assert waiting.seconds * waiting.input_wait > 0.1


def test_counting_does_not_consume_an_input_that_the_model_ignores(tmp_path):
    estimator = ifn.Estimator(lambda features, mode: summing({"x": tf.ones(1)}, mode), tmp_path)
    assert estimator.train(lists(), steps=5).last_run.steps == 5


@pytest.mark.parametrize("constant", [lambda: tf.constant([1.0]) * 2, lambda: np.ones(3)])
def test_constants_get_a_warning_for_many_steps_only(estimator, constant):
    estimator.train(lambda: {"x": constant()}, steps=2)
    estimator.train(lambda: {"x": tf.random.normal([3])}, steps=50)
    with pytest.warns(UserWarning, match="every step sees the same data.*reader_input_fn"):
        estimator.train(lambda: {"x": constant()}, steps=50)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["terminal", "notebook"])
def test_the_progress_bar_shows_loss_and_speed(estimator, monkeypatch, place):
    screen = io.StringIO()
    screen.isatty = lambda: place == "terminal"
    monkeypatch.setattr(sys, "stderr", screen)
    if place == "notebook":
        shell = types.SimpleNamespace(kernel=object(), config={"IPKernelApp": {}})
        monkeypatch.setitem(
            sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell)
        )
    estimator.train(lists())
    assert re.search(r"2/2 .*loss=3, [\d,]+ rows/s", screen.getvalue())
