"""One network for each way to make variables, and a model_fn around any of them."""

import numpy as np
import tensorflow as tf

import inputfns as ifn
from tests.estimator.models import v1

columns = v1.feature_column
X = np.linspace(-1, 1, 12, dtype=np.float32)[:, None]
COLORS = np.array(["red", "green", "blue"] * 4)
Y = 2 * X + np.float32([[1], [0], [-1]] * 4)


def data(epochs):
    return lambda: (
        tf.data.Dataset.from_tensor_slices(({"x": X, "color": COLORS}, Y)).repeat(epochs).batch(6)
    )


def color_column():
    return columns.categorical_column_with_vocabulary_list("color", ["red", "green", "blue"])


def variables(features, training):
    with v1.variable_scope("line"):
        return features["x"] @ v1.get_variable("w", [1, 1]) + v1.get_variable("b", [1])


def input_layer(features, training):
    color = color_column()
    wanted = [columns.embedding_column(color, 2), columns.indicator_column(color)]
    inputs = columns.input_layer(features, [*wanted, columns.numeric_column("x")])
    return inputs @ v1.get_variable("w", [6, 1])


def linear_model(features, training):
    return columns.linear_model(features, [color_column(), columns.numeric_column("x")])


def keras_layers(features, training):
    return tf.keras.layers.Dense(1)(tf.keras.layers.Dense(4, "tanh")(features["x"]))


def sequential(features, training):
    return tf.keras.Sequential([tf.keras.Input([1]), tf.keras.layers.Dense(1)])(features["x"])


def lstm(features, training):
    return tf.keras.layers.LSTM(1, unroll=True)(features["x"][:, None])


def legacy_layers(features, training):
    # The default initializer draws from Python's generator, which tf.estimator does not seed.
    seeded = v1.glorot_uniform_initializer()
    hidden = v1.layers.dense(features["x"], 4, kernel_initializer=seeded)
    hidden += 0.1 * v1.layers.batch_normalization(hidden, momentum=0.5, training=training)
    return v1.layers.dense(hidden, 1, kernel_initializer=seeded)


def mixed(features, training):
    return input_layer(features, training) + keras_layers(features, training)


def model_of(network, api=ifn):
    def model_fn(features, labels, mode):
        y = network(features, mode == api.ModeKeys.TRAIN)
        if mode == api.ModeKeys.PREDICT:
            return api.EstimatorSpec(mode, y)
        loss = v1.losses.mean_squared_error(labels, y)
        with tf.control_dependencies(v1.get_collection(v1.GraphKeys.UPDATE_OPS)):
            train_op = v1.train.AdamOptimizer(0.05).minimize(loss, v1.train.get_global_step())
        metrics = {"mae": v1.metrics.mean_absolute_error(labels, y)}
        return api.EstimatorSpec(mode, y, loss, train_op, metrics)

    return model_fn


def outcome(estimator):
    predictions = [float(row[0]) for row in estimator.predict(data(1))]
    results = {name: float(value) for name, value in estimator.evaluate(data(1)).items()}
    return results | {f"row {at}": value for at, value in enumerate(predictions)}


def check_save_and_restore(network, folder):
    """Training in two parts, by two estimators, must end where training at once does."""

    def estimator(name):
        return ifn.Estimator(model_of(network), f"{folder}/{name}", ifn.RunConfig(tf_random_seed=1))

    early = estimator("parts").train(data(1)).evaluate(data(1))
    estimator("parts").train(data(19))
    parts, whole = outcome(estimator("parts")), outcome(estimator("whole").train(data(20)))
    np.testing.assert_allclose(list(parts.values()), list(whole.values()), atol=1e-5)
    assert parts["global_step"] == 40
    # The best line through x alone has a loss of 0.63, and a lucky start is not far from it.
    assert parts["loss"] < min(0.8, early["loss"]), (early, parts)
