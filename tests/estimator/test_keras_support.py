import random

import keras
import numpy as np
import pytest
import tensorflow as tf

import inputfns as ifn
from tests.estimator.models import v1

keras_3 = pytest.mark.skipif(keras.__version__ < "3", reason="needs Keras 3")
X = np.linspace(4, 6, 16, dtype=np.float32)[:, None]


def data(batches):
    return lambda: tf.data.Dataset.from_tensors((X, X - 5)).repeat(batches)


def network(features, labels, mode):
    training = mode == ifn.ModeKeys.TRAIN
    hidden = keras.layers.BatchNormalization(momentum=0.5)(features, training=training)
    hidden = keras.layers.Dropout(0.05)(keras.layers.Dense(8)(hidden), training=training)
    y = keras.layers.Dense(1)(hidden)
    if mode == ifn.ModeKeys.PREDICT:
        return ifn.EstimatorSpec(mode, y)
    loss = tf.reduce_mean((y - labels) ** 2)
    mae = keras.metrics.MeanAbsoluteError()
    mae.update_state(labels, y)
    train_op = v1.train.AdamOptimizer(0.02).minimize(loss, v1.train.get_global_step())
    return ifn.EstimatorSpec(mode, loss=loss, train_op=train_op, eval_metric_ops={"mae": mae})


def test_layers_and_metrics_save_and_restore(tmp_path):
    estimator = ifn.Estimator(network, tmp_path, ifn.RunConfig(tf_random_seed=0))
    names = estimator.train(data(1)).get_variable_names()
    keras.layers.Dense(1)
    assert estimator.train(data(1)).get_variable_names() == names
    assert not any("total" in name for name in names)
    predictions = np.array(list(estimator.predict(data(1))))
    expected = np.abs(predictions - (X - 5)).mean()
    assert estimator.evaluate(data(2))["mae"] == pytest.approx(expected, rel=1e-4)


@keras_3
def test_moving_averages_are_updated_and_a_seed_repeats_the_run(tmp_path):
    state, losses = random.getstate(), []
    for name in "ab":
        estimator = ifn.Estimator(network, tmp_path / name, ifn.RunConfig(tf_random_seed=0))
        losses.append(estimator.train(data(80)).evaluate(data(1))["loss"])
    assert estimator.get_variable_value("batch_normalization/moving_mean") == pytest.approx([5])
    assert losses[0] == losses[1] < 0.02
    assert random.getstate() == state


@keras_3
def test_dropout_draws_a_new_mask_for_each_batch(tmp_path):
    def model_fn(features, mode):
        return ifn.EstimatorSpec(mode, keras.layers.Dropout(0.5)(features, training=True))

    estimator = ifn.Estimator(model_fn, tmp_path, ifn.RunConfig(tf_random_seed=0))
    with pytest.warns(UserWarning, match="untrained"):
        batches = estimator.predict(data(3), yield_single_examples=False)
    assert len({batch.tobytes() for batch in batches}) == 3


@keras_3
def test_a_write_that_would_never_run_is_refused(tmp_path):
    def model_fn(features, labels, mode):
        layer = keras.layers.Dense(1, use_bias=False)
        loss = tf.reduce_mean(layer(features))
        layer.set_weights([np.ones((1, 1))])
        train_op = v1.train.GradientDescentOptimizer(0.1).minimize(loss)
        return ifn.EstimatorSpec(mode, loss=loss, train_op=train_op)

    with pytest.raises(ifn.InputError, match="dense/kernel"):
        ifn.Estimator(model_fn, tmp_path).train(data(1))


@keras_3
def test_a_keras_optimizer_is_refused(tmp_path):
    def model_fn(features, labels, mode):
        layer = keras.layers.Dense(1)
        loss = tf.reduce_mean(layer(features))
        gradients = tf.gradients(loss, v1.trainable_variables())
        keras.optimizers.SGD().apply(gradients, layer.trainable_variables)
        return ifn.EstimatorSpec(mode, loss=loss, train_op=v1.train.get_global_step().assign_add(1))

    with pytest.raises(ifn.InputError, match=r"optimizer from tf\.compat\.v1\.train"):
        ifn.Estimator(model_fn, tmp_path).train(data(1))


def trained_kernel(folder, var_list=lambda model: None, **settings):
    def model_fn(features, labels, mode):
        first = keras.layers.Dense(1, kernel_initializer="ones", name="first", **settings)
        model = keras.Sequential([first, keras.layers.Dense(1, kernel_initializer="ones")])
        loss = tf.reduce_mean(model(features))
        optimizer = v1.train.GradientDescentOptimizer(1.0)
        train_op = optimizer.minimize(loss, v1.train.get_global_step(), var_list(model))
        return ifn.EstimatorSpec(mode, loss=loss, train_op=train_op)

    estimator = ifn.Estimator(model_fn, folder).train(data(1))
    (name,) = [name for name in estimator.get_variable_names() if "first/kernel" in name]
    return estimator.get_variable_value(name).item()


def test_a_constraint_is_applied(tmp_path):
    assert trained_kernel(tmp_path / "free") == pytest.approx(-4)
    assert trained_kernel(tmp_path / "held", kernel_constraint=keras.constraints.NonNeg()) == 0


@keras_3
def test_a_frozen_layer_is_not_trained(tmp_path):
    (layer := keras.layers.Dense(1, trainable=False)).build([None, 1])
    if layer.trainable_weights or layer.kernel.trainable:
        pytest.skip("this Keras does not freeze a layer that is made with trainable=False")

    def unfrozen(model):
        return [weight.value for weight in model.trainable_weights]

    assert trained_kernel(tmp_path / "kept", unfrozen, trainable=False) == 1
    assert trained_kernel(tmp_path / "by default", trainable=False) == 1
