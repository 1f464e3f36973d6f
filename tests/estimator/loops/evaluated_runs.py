"""Short runs of `train_and_evaluate`, shared by its tests and those of the hooks."""

import pytest
import tensorflow as tf

import inputfns as ifn
from inputfns.estimator.event_files import event_files, read_history
from tests.estimator.models import line_data, line_model

needs_oracle = pytest.mark.skipif(not hasattr(tf, "estimator"), reason="needs tf.estimator")


def estimator_in(folder, api=ifn):
    config = api.RunConfig(save_checkpoints_steps=2)
    return api.Estimator(line_model(api=api), str(folder), config)


def held_out(slope):
    """Data on which the loss is least when the weight passes `slope`."""
    return lambda: tf.data.Dataset.from_tensors(({"x": [1.0]}, [slope]))


def run(estimator, max_steps, hooks=(), batches=20, slope=2.0, api=ifn, **evaluation):
    train = api.TrainSpec(line_data(batches), max_steps, hooks)
    spec = api.EvalSpec(held_out(slope), **{"throttle_secs": 0, **evaluation})
    return api.train_and_evaluate(estimator, train, spec)


def evaluated(estimator, name=None):
    return list(read_history(event_files(estimator.eval_dir(name))))
