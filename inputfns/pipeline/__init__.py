"""Turns the rows of a source into NumPy batches. Nothing here needs TensorFlow.

An input is built by these modules:

- `options.py` holds and checks the options, and `option_help.py` shows them in `help()`.
- `tf1_compat.py` makes options and a feed from the arguments of TensorFlow 1's input functions.
- `assembly.py` builds a chain of steps from the options, as a `OneInput` of `one_input.py`.

A pass over it goes through these:

- `callers.py` finds out which shard to read, and `assignment.py` holds the answer.
- `feeds/` reads the rows. It asks `order/` which come when, and `batching/` gathers them.
- `step_rows.py` carries those rows through `steps/`. `columns/` handles their values.
- `base.py` makes them into finished blocks, and `mixed.py` does so for a mix.
- `numpy_batches.py` cuts blocks into batches, which `batch_iterator.py` hands to the user.

`reader.py` stands apart, since a reader makes its own batches. `positions/` records where a run is,
and `report/` describes an input to its user.
"""
