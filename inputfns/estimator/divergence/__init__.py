"""Stops a run that turns non-finite, and finds out why it did.

Every training run has the cheap part:

- `hook.py` checks the loss and the variables, and raises `DivergenceError`.
- `causes.py` keeps recent losses and batches, and judges from them what went wrong.

The user calls the costly part afterwards:

- `diagnosis.py` is `diagnose`, which trains again while it checks every tensor.
- `tracing.py` finds the first op to turn non-finite.
- `hessian.py` finds the curvature that limits the learning rate.
"""
