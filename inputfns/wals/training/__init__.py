"""The loop of sweeps, the model's state, and its checkpoint and summaries.

- `loop.py`: sweeps, when to stop, and TensorBoard's summaries.
- `starts.py`: the state that a fit starts from.
- `state.py`: what a model has learnt, and the counters of its training.
- `factors.py`: factors that are read only when they are needed.
- `store.py`: keeps the state in step with `model_dir`.
- `updates.py`: rows from `update_rows` and `update_cols` that wait to be merged.
- `checkpoint.py`, `archive.py`: the file `wals.npz`, and its factors read in parts.
- `contrib_checkpoint.py`: reads a checkpoint of `tf.contrib`.
"""
