"""An experiment of each kind of estimator, under learn_runner."""

import os

import numpy as np
import tensorflow as tf
from tensorflow.contrib.factorization import WALSMatrixFactorization as WALS
from tensorflow.contrib.learn.python.learn import learn_runner
from tensorflow.contrib.learn.python.learn.utils import saved_model_export_utils

learn = tf.contrib.learn
columns = [tf.contrib.layers.real_valued_column("x")]
strategy = saved_model_export_utils.make_parsing_export_strategy(columns)


def line():
    return {"x": tf.constant([0.0, 1.0])}, tf.constant([1.0, 3.0])


def of_contrib(folder):
    metric = learn.MetricSpec(tf.contrib.metrics.streaming_mean_absolute_error, "scores")
    model = learn.LinearRegressor(columns, folder)
    return learn.Experiment(
        model, line, line, {"error": metric}, 300, 1, export_strategies=strategy
    )


def of_core(config, hparams):
    model = tf.estimator.LinearRegressor(columns, config=config)
    model = tf.contrib.estimator.forward_features(model, "x")
    return learn.Experiment(model, line, line, None, hparams.steps, 1, export_strategies=[strategy])


def entries():
    matrix = np.outer([1, 2, 3], [1, 2]).astype("f")
    rows, cols = (tf.sparse.from_dense(each) for each in (matrix, matrix.T))
    return {WALS.INPUT_ROWS: rows, WALS.INPUT_COLS: cols, WALS.PROJECT_ROW: tf.constant(True)}, None


def of_wals(folder):
    model = WALS(3, 2, 1, model_dir=folder)
    return learn.Experiment(
        model, entries, entries, train_steps=4, eval_steps=1, min_eval_frequency=1
    )


metrics, [export] = learn_runner.run(of_contrib, "contrib")
assert metrics["error"] < 0.1 and os.fsdecode(export).startswith("contrib/export/Servo/")
assert learn_runner.run(of_contrib, "contrib", "evaluate")["error"] == metrics["error"]
hparams = tf.contrib.training.HParams(steps=1).parse("steps=7")
metrics, [export] = learn_runner.run(
    of_core, run_config=learn.RunConfig(model_dir="core"), hparams=hparams
)
assert metrics["global_step"] == 7
assert "x" in tf.contrib.predictor.from_saved_model(export, "predict").fetch_tensors
metrics, _ = learn_runner.run(of_wals, "wals")
assert metrics["global_step"] == 4 and metrics["rmse"] < 1e-3
print("experiments")
