"""Moves weights between memory and ordinary checkpoints, on the driver."""

from __future__ import annotations

import os

import numpy as np
import tensorflow as tf

from inputfns.estimator.loops.session import without_saver_notices
from inputfns.estimator.run_config import RunConfig
from inputfns.from_graph.blueprint import Loader, SerializedGraph, Weights, weights_in


def read_weights(checkpoint: str) -> Weights:
    reader = tf.train.load_checkpoint(checkpoint)
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def initial_weights(blueprint: SerializedGraph, given: Weights) -> Weights:
    """Return the given weights, and what the initializers make of the others."""
    with tf.Graph().as_default():
        blueprint.build()
        loader = Loader(given)
        with tf.compat.v1.Session() as session:
            loader.load(session)
            return weights_in(session)


def save_weights(weights: Weights, step: int, config: RunConfig) -> None:
    """Add a checkpoint to `model_dir`, as training in this process would."""
    with tf.Graph().as_default(), without_saver_notices():
        variables = {}
        for name, value in weights.items():
            dtype = tf.string if isinstance(value, bytes) else tf.as_dtype(value.dtype)
            variables[name] = tf.Variable(tf.compat.v1.placeholder(dtype, np.shape(value)))
        loader = Loader({each.op.name: weights[name] for name, each in variables.items()})
        saver = tf.compat.v1.train.Saver(
            variables,
            sharded=True,
            max_to_keep=config.keep_checkpoint_max,
            save_relative_paths=True,
        )
        if state := tf.train.get_checkpoint_state(config.model_dir):
            saver.recover_last_checkpoints(state.all_model_checkpoint_paths)
        tf.io.gfile.makedirs(config.model_dir)
        with tf.compat.v1.Session() as session:
            loader.load(session)
            prefix = os.path.join(config.model_dir, "model.ckpt")
            saver.save(session, prefix, global_step=step, write_meta_graph=False)
