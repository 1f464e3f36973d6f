"""Steps a second on a small model at batch 128, beside tf.estimator under `inputfns.compat`."""

from __future__ import annotations

import collections
import functools
import tempfile

import harness
import numpy as np

import inputfns as ifn

ifn.compat.install()

import loops  # noqa: E402
import tensorflow as tf  # noqa: E402

v1 = tf.compat.v1


def small_model(features, labels, mode, api):
    hidden = tf.nn.relu(features["x"] @ v1.get_variable("hidden", [10, 32]))
    output = hidden @ v1.get_variable("out", [32, 1])
    if mode == api.ModeKeys.PREDICT:
        return api.EstimatorSpec(mode, {"output": output})
    loss = tf.reduce_mean((output - labels) ** 2)
    step = v1.train.GradientDescentOptimizer(0.01).minimize(loss, v1.train.get_global_step())
    metrics = {"error": v1.metrics.mean_absolute_error(labels, output)}
    return api.EstimatorSpec(mode, loss=loss, train_op=step, eval_metric_ops=metrics)


def steps_a_second(api, method: str, steps: int) -> float:
    steps = 2 * loops.WARM_UP if harness.weighing.is_set() else steps
    x = np.random.default_rng(0).standard_normal((128 * steps, 10), np.float32)
    input_fn = ifn.numpy_input_fn({"x": x}, x[:, :1], 128, shuffle=method == "train")
    watch = loops.Stopwatch()
    with tempfile.TemporaryDirectory() as folder:
        model = api.Estimator(functools.partial(small_model, api=api), folder)
        model.train(input_fn, steps=1)
        if method == "predict":
            batches = model.predict(input_fn, hooks=[watch], yield_single_examples=False)
            collections.deque(batches, maxlen=0)
        else:
            getattr(model, method)(input_fn, hooks=[watch], steps=steps)
    return watch.steps_a_second()


def main() -> None:
    args = harness.parser(__doc__).parse_args()
    report = harness.Report(args)
    for method in ("train", "evaluate", "predict"):
        contenders = {
            name: functools.partial(steps_a_second, api, method, 100 if args.quick else 5000)
            for name, api in {"inputfns": ifn, "tf.estimator": tf.estimator}.items()
        }
        report.compare(f"Estimator, a small model: {method}", contenders, "steps/s")


if __name__ == "__main__":
    main()
