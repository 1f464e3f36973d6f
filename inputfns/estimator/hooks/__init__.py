"""Session hooks: what runs around each step.

- `standard.py` names TensorFlow's own hook classes.
- `steps.py` counts the training steps, and reports them in a progress bar, summaries and the log.
- `checkpoints.py` saves checkpoints, and cleans up after a save that was killed.
- `evaluation.py` has the public hooks that stop training early or evaluate during it.

`train` in `loops/modes.py` puts the hooks in order. All run on the thread that called it.
"""
