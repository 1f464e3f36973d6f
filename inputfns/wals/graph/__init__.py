"""`WALSModel`: the solver as ops and variables in the user's own graph.

- `model` has the public class, which builds the ops.
- `variables` has the shared variables and each worker's caches.
- `numpy_ops` has the Python functions that the ops call to solve a batch.
"""
