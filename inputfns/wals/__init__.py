"""Weighted alternating least squares. Start at `estimator.py` and `inputs/input_fn.py`.

A side is the rows or the columns. A sweep solves one side while the other is fixed. A block is
consecutive rows of one side in CSR form. `training/checkpoint.py` saves and restores a model.
"""
