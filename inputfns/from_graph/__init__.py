"""`Estimator.from_graph`: trains a graph on placeholders, in-process or on a Dask cluster.

The user's graph is serialized, so that any process can load a copy and put its own input in place
of the placeholders. A *trainer* is a process that trains such a copy. The *driver* is the process
that called `fit`. Without Dask it is also the only trainer.

- `estimator.py` has `fit`, `evaluate` and `predict`.
- `user_graph.py` checks the user's tensors, and `columns.py` turns shards into their values.
- `serialization.py` turns a graph and its weights into plain data, and back.
- `train_op.py` adds the optimizer, and the averaging over trainers.
- `training.py` is one trainer's part in a fit. `inference.py` evaluates or predicts one shard.
- On a cluster, `dask_driver.py` directs the fit, `dask_worker.py` runs in each Dask worker, and
  `trainer_main.py` is the program of that worker's child process, the trainer.
"""
