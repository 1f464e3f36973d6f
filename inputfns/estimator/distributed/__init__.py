"""Asynchronous training on the processes that TF_CONFIG names.

The *trainers* are the chief and the workers. Each takes steps at its own pace, on variables that
live on the *parameter servers* (the job "ps"). The chief alone initializes and saves them. An
*evaluator* takes no part in that, and only reads the shared model_dir.

- `tf_config.py` reads this process's task from TF_CONFIG.
- `roles.py` plays that task's part in one call of `train`.
- `servers.py` starts the task's TensorFlow server.
- `membership.py` tells each process what the trainers are doing, and whether they are alive.
- `orders.py` lets a worker check that it shards the same rows as the chief.
- `record.py` is the file through which the chief informs the evaluator and later runs.
- `barrier.py` is the public `Barrier`, for training loops that users write.
"""
