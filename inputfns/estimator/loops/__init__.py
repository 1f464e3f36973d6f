"""The training, evaluation and prediction loops.

- `modes.py` has the loop of each mode, and opens its session.
- `end_of_data.py` keeps the step that finds no batch from changing any variable.
- `quick_session.py` is the session for all but training on a cluster. It takes steps cheaply.
  `repeated_step.py` is the prepared call that it uses for that.
- `train_and_evaluate.py` evaluates and exports the checkpoints of a training run.
"""
