"""Two replicas on one machine see each row once, also across a resume."""

import numpy as np
import tensorflow as tf

import inputfns as ifn

v1 = tf.compat.v1
[cpu] = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
seen = []


def model_fn(features, labels, mode):
    noted = tf.numpy_function(
        lambda ids: seen.extend(ids.tolist()) or 0, [features["id"]], tf.int64
    )
    with tf.control_dependencies([noted]):
        loss = tf.reduce_mean((features["x"] * v1.get_variable("slope", []) - labels) ** 2)
    step = v1.train.GradientDescentOptimizer(0.1).minimize(loss, v1.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)


x = np.random.default_rng(0).normal(size=640).astype("f")
data = ifn.numpy_input_fn({"x": x, "id": np.arange(640)}, 3 * x, 8, shuffle=True, resume=True)
for steps in (15, None):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    session = v1.ConfigProto(device_count={"CPU": 2})
    config = tf.estimator.RunConfig("run", train_distribute=strategy, session_config=session)
    model = tf.estimator.Estimator(model_fn, config=config).train(data, steps=steps)
assert sorted(seen) == list(range(640)), len(seen)
print("slope", round(float(model.get_variable_value("slope")), 2))
