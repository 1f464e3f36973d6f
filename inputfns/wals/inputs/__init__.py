"""`wals_input_fn`, and the adapters through which a model reads any input."""
