"""Runs a `model_fn` as `tf.estimator` did, on any input_fn.

Each call that trains, evaluates, predicts or exports builds a new graph, and runs it in a session
on the caller's thread. Start reading at `estimator.py`.

- `estimator.py` has the methods that users call.
- `model.py` builds the graph of one mode. `calling.py` calls the user's functions for it, and
  `keras_support.py` makes Keras 3 layers work in it.
- `spec.py` is what a model_fn returns, and `run_config.py` holds the settings.
- `checkpoints.py` and `event_files.py` deal with the files in `model_dir`.
- `run_stats.py` measures a training run.
- `loops/` runs a graph, and `hooks/` is what happens around each step.
- `divergence/` stops and explains a run that turns non-finite.
- `distributed/` trains on a TF_CONFIG cluster.
- `export/` writes SavedModels.
- `contrib/` accepts the forms of `tf.contrib.learn`.

Throughout this package a "step" is a training or evaluation step on one batch, and never a step of
an input's chain. A variable named `step` holds either the number of such a step or the ops that it
runs. A "builder" is a `ModelBuilder`, and a "model" is the `ModelGraph` that it has built.
"""
