"""Calls that programs written for `tf.estimator` make."""

import json
import logging
import os

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import inputfns as ifn
from tests.estimator.models import line_data, line_model, weight_after

v1 = tf.compat.v1
RECEIVER = ifn.export.build_raw_serving_input_receiver_fn({"x": tf.TensorSpec([None])})


def test_a_model_may_have_its_own_summary_named_loss(tmp_path):
    def model_fn(features, labels, mode):
        v1.summary.scalar("loss", 1.0)
        return line_model()(features, labels, mode)

    estimator = ifn.Estimator(model_fn, tmp_path).train(line_data(2))
    assert estimator.get_variable_value("w") == pytest.approx(weight_after(2))


def test_each_call_gets_its_own_params(tmp_path):
    def model_fn(features, labels, mode, params):
        return line_model(params["rates"].pop())(features, labels, mode)

    estimator = ifn.Estimator(model_fn, tmp_path, params={"rates": [0.05]}).train(line_data(1))
    estimator.evaluate(line_data(1))
    assert estimator.train(line_data(1)).get_variable_value("w") == pytest.approx(weight_after(2))


@pytest.mark.parametrize("kind", [tf.errors.UnavailableError, tf.errors.AbortedError])
@pytest.mark.parametrize("call", ["train", "predict"])
def test_a_lost_session_repeats_no_row(tmp_path, call, kind):
    class FailOnce(v1.train.SessionRunHook):
        runs = 0

        def before_run(self, run_context):
            self.runs += 1
            if self.runs == 3:
                raise kind(None, None, "lost")

    estimator = ifn.Estimator(line_model(), tmp_path).train(line_data(1))
    with pytest.raises(kind, match="lost"):
        result = getattr(estimator, call)(line_data(5), hooks=[FailOnce()])
        if call == "predict":
            list(result)


def test_evaluations_are_logged(tmp_path, caplog):
    specs = ifn.TrainSpec(line_data(2)), ifn.EvalSpec(line_data(1))
    tf.get_logger().addHandler(caplog.handler)
    try:
        with caplog.at_level(logging.INFO, "tensorflow"):
            ifn.train_and_evaluate(ifn.Estimator(line_model(), tmp_path), *specs)
    finally:
        tf.get_logger().removeHandler(caplog.handler)
    assert "mae = 1.6875" in caplog.text


@pytest.mark.filterwarnings("ignore:.*has no checkpoint")
def test_only_a_use_of_the_labels_is_blamed_on_them(tmp_path):
    def own_mistake(features, labels, mode, params):
        truth = labels
        return features["x"] * params.get("scale").real, truth

    def uses_labels(features, labels, mode):
        return tf.subtract(
            features["x"],
            labels,
        )

    with pytest.raises(AttributeError, match=r"^'NoneType' object has no attribute 'real'"):
        list(ifn.Estimator(own_mistake, tmp_path).predict(line_data(1)))
    with pytest.raises(ifn.InputError, match="got labels=None"):
        list(ifn.Estimator(uses_labels, tmp_path).predict(line_data(1)))


ADDRESSES = [f"127.0.0.1:{port}" for port in range(1, 5)]


@pytest.mark.parametrize(
    ("cluster", "job", "expected"),
    [
        ({"chief": {"0": ADDRESSES[0]}, "ps": {"0": ADDRESSES[1]}}, "ps", (1, 1, 1)),
        ({"chief": ["a:1"], "worker": ["b:1"], "board": ["c:1"]}, "worker", (2, 2, 0)),
        ({"chief": ADDRESSES[:1], "board": ADDRESSES[1:2]}, "board", (1, 1, 0)),
        ({"chief": ["127.0.0.1:0"], "ps": ["127.0.0.1:0"]}, "chief", (0, 1, 1)),
    ],
)
def test_tf_config_in_its_other_forms(cluster, job, expected, monkeypatch):
    task = {"type": job, "index": 0}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": task}))
    config = ifn.RunConfig()
    assert (
        config.global_id_in_cluster,
        config.num_worker_replicas,
        config.num_ps_replicas,
    ) == expected


def test_wals_fits_under_a_lone_chief(monkeypatch):
    task = {"cluster": {"chief": ADDRESSES[:1]}, "task": {"type": "chief", "index": 0}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(task))
    data = ifn.wals_input_fn(pd.DataFrame({"r": [0, 1], "c": [1, 0]}), row="r", col="c")
    assert len(ifn.WALSMatrixFactorization(2, 2, 1, max_sweeps=2).fit(data).history) == 2


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return ifn.Estimator(line_model(), tmp_path_factory.mktemp("trained")).train(line_data(1))


def test_steps_may_be_a_fraction(tmp_path):
    estimator = ifn.Estimator(line_model(), tmp_path).train(line_data(), steps=4.5)
    assert estimator.get_variable_value("global_step") == 5


def test_an_empty_model_dir_means_a_temporary_one():
    assert os.path.isdir(ifn.Estimator(line_model(), "").model_dir)


def test_a_run_config_keeps_an_attribute_of_the_users(tmp_path):
    config = ifn.RunConfig()
    config.own_setting = 7
    assert ifn.Estimator(line_model(), tmp_path, config).config.own_setting == 7


def test_a_checkpoint_path_may_be_bytes(trained):
    path = os.fsencode(trained.latest_checkpoint())
    assert trained.evaluate(line_data(1), checkpoint_path=path)["global_step"] == 1


def test_a_metrics_value_may_be_nested(trained):
    def model_fn(features, labels, mode):
        value, update = v1.metrics.mean(2.0)
        uneven = [value, tf.stack([value, value])]
        metrics = {"list": (uneven, update), "dict": ({"one": value}, update)}
        loss = line_model()(features, labels, mode).loss
        return ifn.EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics)

    results = ifn.Estimator(model_fn, trained.model_dir).evaluate(line_data(1))
    assert results["dict"] == {"one": 2}
    assert [each.tolist() for each in results["list"]] == [2, [2, 2]]


def test_a_predict_spec_has_default_export_outputs():
    with tf.Graph().as_default():
        spec = line_model()({"x": tf.ones([1])}, None, ifn.ModeKeys.PREDICT)
    assert spec.export_outputs["serving_default"].outputs.keys() == {"x", "y"}


@pytest.mark.parametrize(
    ("shape", "options"),
    [([None, 1], {"strip_default_attrs": True}), (None, {})],
    ids=["strip_default_attrs", "shapeless"],
)
def test_exports_that_tf_estimator_took(trained, tmp_path, shape, options):
    receiver = ifn.export.build_raw_serving_input_receiver_fn({"x": tf.TensorSpec(shape)})
    folder = trained.export_savedmodel(tmp_path, receiver, **options)
    served = tf.saved_model.load(folder).signatures["serving_default"](x=tf.ones([1, 1]))
    assert served["y"].numpy() == pytest.approx(weight_after(1))


@pytest.mark.skipif(tf.__version__.startswith("2.15."), reason="needs Keras 3")
def test_a_checkpoint_with_keras_2_names_says_how_to_open_it(tmp_path):
    def model(layer):
        def model_fn(features, mode):
            loss = tf.reduce_sum(layer()(features["x"][:, None]))
            return ifn.EstimatorSpec(mode, None, loss, v1.train.get_global_step().assign_add(1))

        return ifn.Estimator(model_fn, tmp_path)

    def data():
        return line_data(1)().map(lambda features, _: features)

    model(lambda: lambda x: x @ v1.get_variable("dense/kernel", [1, 1])).train(data)
    with pytest.raises(tf.errors.NotFoundError, match="TF_USE_LEGACY_KERAS=1"):
        model(lambda: tf.keras.Sequential([tf.keras.layers.Dense(1)])).train(data)


def test_the_next_run_removes_what_a_killed_save_left(tmp_path):
    left = [tmp_path / "model.ckpt-7_temp", tmp_path / "export" / f"temp-{'a' * 32}"]
    for folder in [*left, tmp_path / "my_temp", tmp_path / "export" / "temp-mine"]:
        folder.mkdir(parents=True)
        (folder / "part").touch()
    estimator = ifn.Estimator(line_model(), tmp_path).train(line_data(1))
    estimator.export_saved_model(tmp_path / "export", RECEIVER)
    assert sorted(path.parent.name for path in tmp_path.rglob("part")) == ["my_temp", "temp-mine"]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["MirroredStrategy", "OneDeviceStrategy"])
def test_keras_starts_at_start_step_though_it_peeks(strategy):
    devices = "/cpu:0" if strategy == "OneDeviceStrategy" else ["/cpu:0"]

    def seen(start_step, steps):
        """Return the sum of the rows that were seen."""
        with getattr(tf.distribute, strategy)(devices).scope():
            layer = tf.keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
            model = tf.keras.Sequential([tf.keras.Input((1,)), layer])
            model.compile(tf.keras.optimizers.SGD(2.0), lambda _, y: -y)
        x = np.arange(100, dtype=np.float32)[:, None] ** 2
        options = {"shuffle": True, "num_epochs": None, "start_step": start_step}
        fn = ifn.numpy_input_fn(x, x, 2, **options)
        model.fit(fn(), steps_per_epoch=steps, shuffle=False, verbose=0)
        return layer.get_weights()[0].item()

    assert seen(0, 20) + seen(20, 30) == sum(row**2 for row in range(100))
