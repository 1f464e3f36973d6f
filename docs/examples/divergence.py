"""Why does a line fit four points, and go to NaN on seven?"""

import numpy as np
import pandas as pd
import tensorflow as tf

import inputfns as ifn

v1 = tf.compat.v1


def model_fn(features, labels, mode):
    w = v1.get_variable("W", initializer=0.3)
    b = v1.get_variable("b", initializer=-0.3)
    loss = tf.reduce_sum(tf.square(w * features["x"] + b - labels))
    train_op = v1.train.GradientDescentOptimizer(0.01).minimize(loss, v1.train.get_global_step())
    return ifn.EstimatorSpec(mode, loss=loss, train_op=train_op)


def points(count):
    x = np.arange(1, count + 1, dtype=np.float32)
    frame = pd.DataFrame({"x": x, "y": 1 - x})
    return ifn.pandas_input_fn(frame, label="y", batch_size=count, num_epochs=None, shuffle=False)


def final_loss(data):
    estimator = ifn.Estimator(model_fn).fit(input_fn=data, steps=1000)
    return estimator.evaluate(data, steps=1)["loss"]


def main():
    print(f"Loss on four points: {final_loss(points(4)):.6f}\n")

    seven = points(7)
    estimator = ifn.Estimator(model_fn)
    try:
        estimator.fit(input_fn=seven, steps=1000)
    except ifn.DivergenceError as error:
        print(error, end="\n\n")
    print(ifn.diagnose(estimator, seven), end="\n\n")  # 0.01 is above the stable 0.00687

    stats = ifn.column_stats(seven)
    print(stats, end="\n\n")
    scaled = seven.map(ifn.standardize(stats))
    print(f"Loss on seven standardized points: {final_loss(scaled):.6f}")


if __name__ == "__main__":
    main()
