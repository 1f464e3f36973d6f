"""`wals_input_fn`, and the adapters through which a model reads any input.

- `input_fn.py`: the public `wals_input_fn`, which reads data into a `Matrix`.
- `from_input_fn.py`: the rows of an `InputFn`, as a table of entries.
- `dataset.py`: a matrix as a Dataset of sparse tensors.
- `adapter.py`: what a model needs from an input, and how a matrix gives it.
- `tensor_adapter.py`: how a hand-written input_fn gives it.
- `features.py`: the keys of the features.
"""
