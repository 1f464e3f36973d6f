"""Training and ranking on Dask. Each block's factors stay on the worker that solves it.

- `blocks` cuts both sides of the matrix into blocks on the workers, and works out which factors
  each block needs from the others.
- `factors` has the handle on factors that lie on the workers.
- `sweeper` runs the sweeps, and `ranking` finds each row's best columns.
- `tasks` submits the tasks of them all.

A block's *home* is the worker on which its tasks are asked to run.
"""
