"""Each case makes a mistake, finds the remedy in the error, and then follows it."""

import select
import socket
import threading
import types

import numpy as np
import pandas as pd
import pytest
import tensorflow.compat.v1 as tf

import inputfns as ifn
from inputfns.from_graph.dask_worker import TrainerProcess
from inputfns.shards import Shards
from tests.estimator.models import line_data, line_model, weight_after
from tests.helpers import refused

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*has no checkpoint")]

FRAME = pd.DataFrame({"x": [1.0, 2.0], "y": [2.0, 4.0]})
COLUMNS = {"feature_cols": ["x"], "label_cols": ["y"]}
NESTED = FRAME.assign(x=[{"value": 1.0}, {"value": 2.0}])
ONE_STEP = pytest.approx(weight_after(1))


def build(change=lambda graph: {}, shape=(None,), name="w", start=0.0, feature=lambda x: x):
    """Return an estimator that fits y = w * x. `change(graph)` replaces some of its arguments."""
    with tf.Graph().as_default():
        x, y = tf.placeholder(tf.float32, shape, "x"), tf.placeholder(tf.float32, [None], "y")
        w = tf.get_variable(name, initializer=start)
        out = w * tf.reshape(feature(x), [-1])
        errors = (out - y) ** 2
        arguments = {"inputs": x, "labels": y, "outputs": out, "loss": tf.reduce_mean(errors)}
        arguments["optimizer"] = tf.train.GradientDescentOptimizer(0.05)
        arguments |= change(types.SimpleNamespace(w=w, errors=errors, **arguments))
    return ifn.Estimator.from_graph(**arguments)


def fit(data=FRAME, estimator=None, **arguments):
    """Train for one step, and return the weight."""
    return (estimator or build()).fit(data, **COLUMNS | arguments).get_variable_value("w")


def elsewhere():
    with tf.Graph().as_default():
        return tf.constant(0.0)


def scaled(shape):
    return build(feature=lambda x: x * tf.placeholder(tf.float32, shape, "scale"))


# A part of the remedy, and the wrong and the right change to the arguments of from_graph.
GRAPHS = {
    "the placeholders that the features go to": (
        lambda g: {"inputs": []},
        lambda g: {"inputs": [g.inputs]},
    ),
    "Give each once": (lambda g: {"inputs": [g.inputs] * 2}, lambda g: {"inputs": [g.inputs]}),
    "on tf.compat.v1.placeholder": (lambda g: {"inputs": np.ones(2)}, lambda g: {}),
    "all in one graph": (
        lambda g: {"metrics": {"zero": elsewhere()}},
        lambda g: {"metrics": {"zero": tf.constant(0.0)}},
    ),
    "a session on the graph of inputs": (
        lambda g: {"sess": tf.Session(graph=tf.Graph())},
        lambda g: {"sess": tf.Session(graph=g.inputs.graph)},
    ),
    "another name": (
        lambda g: {"metrics": {"loss": g.loss / 2}},
        lambda g: {"metrics": {"half": g.loss / 2}},
    ),
    "Take tf.reduce_mean": (
        lambda g: {"loss": g.errors},
        lambda g: {"loss": tf.reduce_mean(g.errors)},
    ),
    "Pass loss as well": (lambda g: {"loss": None}, lambda g: {"loss": g.loss}),
    "Pass them to from_graph": (
        lambda g: {"optimizer": None},
        lambda g: {"optimizer": g.optimizer},
    ),
    "Check the graph": (lambda g: {"loss": tf.stop_gradient(g.loss)}, lambda g: {"loss": g.loss}),
    "None for no clipping": (lambda g: {"clip_norm": 0}, lambda g: {"clip_norm": None}),
}


@pytest.mark.parametrize("remedy", GRAPHS)
def test_the_mended_graph_trains(remedy):
    wrong, right = GRAPHS[remedy]
    with refused(remedy):
        fit(estimator=build(wrong))
    assert fit(estimator=build(right)) == ONE_STEP


def first_of_two(x):
    return x[:, 0]


ARRAYS = {"x": FRAME["x"].to_numpy(), "y": FRAME["y"].to_numpy()}
PAIRS = FRAME.assign(x=[[1.0, 0.0], [2.0, 0.0]])

# A part of the remedy, and the wrong and the right way to train for one step.
FITS = {
    "one column for each": (lambda: fit(feature_cols=["x", "y"]), lambda: fit(feature_cols=["x"])),
    "Leave out feature_cols": (
        lambda: fit(ARRAYS, label_cols=None),
        lambda: fit(ARRAYS, label_cols=None, feature_cols=None),
    ),
    "a value per row": (
        lambda: fit({**ARRAYS, "y": np.ones(3)}, label_cols=None, feature_cols=None),
        lambda: fit(ARRAYS, label_cols=None, feature_cols=None),
    ),
    "Pad the lists": (
        lambda: fit(
            FRAME.assign(x=[[1.0], [2.0, 0.0]]), build(shape=(None, 2), feature=first_of_two)
        ),
        lambda: fit(PAIRS, build(shape=(None, 2), feature=first_of_two)),
    ),
    "give each key of the dicts its own column": (
        lambda: fit(NESTED),
        lambda: fit(NESTED.assign(x=NESTED["x"].str["value"])),
    ),
    "Change one of them": (
        lambda: fit(PAIRS, build(shape=(None, 3), feature=first_of_two)),
        lambda: fit(PAIRS, build(shape=(None, 2), feature=first_of_two)),
    ),
    "Check its files and filters": (lambda: fit(FRAME[FRAME.x > 2]), fit),
    "first dimension None": (lambda: build(shape=(2,)), lambda: fit(estimator=build(shape=[None]))),
    "Drop it": (lambda: fit(feed_dict={"x:0": ([1, 2], [1, 2])}), lambda: fit(feed_dict={})),
    "its value in feed_dict": (
        lambda: fit(estimator=scaled([])),
        lambda: fit(estimator=scaled([]), feed_dict={"scale:0": (1, 1)}),
    ),
}


@pytest.mark.parametrize("remedy", FITS)
def test_the_mended_fit_trains(remedy):
    mistaken, mended = FITS[remedy]
    with refused(remedy):
        mistaken()
    assert mended() == ONE_STEP


def test_a_forgotten_placeholder_is_added_to_inputs():
    def both(graph):
        return {"inputs": [graph.inputs, graph.inputs.graph.get_tensor_by_name("scale:0")]}

    with refused("Add it to inputs"):
        fit(estimator=scaled([None]))
    estimator = build(both, feature=lambda x: x * tf.placeholder(tf.float32, [None], "scale"))
    assert fit(FRAME.assign(one=1.0), estimator, feature_cols=["x", "one"]) == ONE_STEP


def test_training_starts_from_finite_weights():
    with pytest.raises(ifn.DivergenceError, match="Start from finite weights"):
        fit(estimator=build(start=np.nan))
    assert fit(estimator=build(start=0.0)) == ONE_STEP


def test_each_way_past_a_checkpoint_of_another_graph(tmp_path):
    def stored_in(folder, name):
        estimator = build(lambda graph: {"model_dir": tmp_path / folder}, name=name)
        return estimator.fit(FRAME, **COLUMNS).get_variable_value(name)

    stored_in("old", "w")
    with refused("with the same names, or use another model_dir"):
        stored_in("old", "slope")
    assert stored_in("old", "w") == pytest.approx(weight_after(2))
    assert stored_in("new", "slope") == ONE_STEP


def test_the_remedies_of_evaluate():
    with refused("Pass them to from_graph"):
        build(lambda graph: {"loss": None, "optimizer": None}).evaluate(FRAME, **COLUMNS)
    with refused("Check the files and filters"):
        build().evaluate(FRAME[:0], **COLUMNS)
    assert build().evaluate(FRAME, **COLUMNS) == {"loss": 10}


def test_the_remedies_of_predict():
    def predict(outputs, data=FRAME):
        estimator = build(lambda graph: {"outputs": outputs(graph)}, start=2.0)
        return pd.concat(estimator.predict(data, feature_cols=["x"]).collect())

    with refused("Pass them to from_graph"):
        predict(lambda graph: None)
    with refused("one value for each row"):
        predict(lambda graph: tf.reduce_sum(graph.outputs))
    once = predict(lambda graph: graph.outputs)
    with refused("Rename or drop it"):
        predict(lambda graph: graph.outputs, once)
    twice = predict(lambda graph: graph.outputs, once.rename(columns={"prediction": "first"}))
    assert twice["first"].tolist() == twice["prediction"].tolist() == [2, 4]


def test_a_model_fn_has_streaming_metrics(tmp_path):
    with refused("For streaming metrics, use Estimator with a model_fn"):
        build(lambda g: {"metrics": {"mae": tf.metrics.mean_absolute_error(g.labels, g.outputs)}})
    assert ifn.Estimator(line_model(), tmp_path).evaluate(line_data(2))["mae"] == 3


def test_a_model_fn_saves_a_mutable_table(tmp_path):
    def table():
        return tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, -1.0, name="table")

    def model_fn(features, mode):
        keys, stored = tf.constant([7], tf.int64), table()
        train_op = tf.group(stored.insert(keys, [0.5]), tf.train.get_global_step().assign_add(1))
        return ifn.EstimatorSpec(mode, stored.lookup(keys), tf.constant(0.0), train_op)

    with refused("Use Estimator with a model_fn"):
        build(lambda graph: {"outputs": table().lookup(tf.cast(graph.inputs, tf.int64))})
    estimator = ifn.Estimator(model_fn, tmp_path).train(lambda: tf.ones(1), steps=1)
    assert next(estimator.predict(lambda: tf.ones(1))) == 0.5


def test_each_way_to_do_without_python_ops_on_a_cluster(client):
    def loss(data, feature):
        return build(start=2.0, feature=feature).evaluate(data, **COLUMNS)["loss"]

    negative = Shards.from_pandas(FRAME.assign(x=-FRAME["x"]), 1)
    with refused("Use TensorFlow ops, or do that work in transform_shard"):
        loss(negative, lambda x: tf.numpy_function(np.abs, [x], tf.float32))
    assert loss(negative, tf.abs) == 0
    assert loss(negative.transform_shard(pd.DataFrame.abs), tf.identity) == 0


@pytest.mark.filterwarnings("ignore:The Dask workers listen on loopback")
def test_a_stalled_fit_trains_once_the_workers_reach_each_other(client, monkeypatch):
    """A socket that never answers stands in for a firewall between the trainers."""

    def train_behind_the_wall(process, job, addresses, rank):
        seen = [each if at == rank else blocked for at, each in enumerate(addresses)]
        TrainerProcess.train(process, job, seen, rank)

    def lose_patience_at_the_first_call():
        select.select([wall], [], [], 120)
        monkeypatch.setattr("inputfns.from_graph.dask_driver._STALL_TIMEOUT", 1)

    estimator, shards = build(), Shards.from_pandas(FRAME, 2)
    with socket.create_server(("127.0.0.1", 0)) as wall:
        blocked = f"127.0.0.1:{wall.getsockname()[1]}"
        monkeypatch.setattr(TrainerProcess, "train", train_behind_the_wall)
        (watcher := threading.Thread(target=lose_patience_at_the_first_call)).start()
        with pytest.raises(TimeoutError, match="the workers can reach each other on any port"):
            fit(shards, estimator)
        watcher.join()
    monkeypatch.undo()
    assert fit(shards, estimator) == ONE_STEP
