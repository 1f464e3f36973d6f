"""Decides which rows come when, and for which worker. It handles integers only, and reads no data.

- `plan.py` deals the positions of an epoch to training steps, lanes and workers.
- `shuffle_choice.py` chooses between a full permutation and windows, and sizes the windows.
- `windows.py` says which slices of which pieces make each window.
- `permutations.py` has the random orders, of the pieces and of the rows within a window.
- `pass_order.py` puts those together, as each lane's windows for a pass.
- `mix_pattern.py` says which input of a mix each row comes from.

In this package a "window" is a shuffle window, and a "step" is a training step. A checkpoint holds
only a step, so the order for given data and options must never change.
"""
