"""Weighted alternating least squares (WALS), which factors a sparse matrix.

A *side* is the rows or the columns. A *sweep* solves one side while the other is fixed, and an
*iteration* is a sweep of each. A *block* is consecutive rows of one side in CSR form. Both sides
share their code, in which "rows" are the side being solved and "columns" the fixed one. An *id* is
the user's name for a row, and a *position* is its number among the sorted ids.

Start at `estimator.py` and `inputs/input_fn.py`.

- `estimator.py`: the public `WALSMatrixFactorization`.
- `fitting.py`, `validation.py`: one call of `fit`, and what it does after each iteration.
- `resources.py`: threads and memory.
- `inputs/`: `wals_input_fn`, and how a model reads an input.
- `matrices/`: ids, and the sorting of entries into blocks.
- `solving/`: the objective, and the best factors for a block.
- `training/`: the loop of sweeps and the model's state, which `training/checkpoint.py` saves.
- `serving/`: recommendations, metrics and the SavedModel.
- `kernels/`: the inner loops, compiled by Numba.
- `cluster/`: training and ranking on Dask's workers.
- `graph/`: `WALSModel`, for TensorFlow graphs.
"""
