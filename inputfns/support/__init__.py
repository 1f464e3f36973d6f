"""Plumbing that knows nothing of rows.

- `threads` has all of the library's threads. `processes` runs the user's code in worker processes,
  `worker` is what runs inside them, and `sending` pickles the code for them.
- `spill` has scratch files, `locks` locks files and folders, and `machine` finds the cores and
  memory that the process may use.
- `arguments` checks single arguments, `casts` the casts of numbers, and `versioned_json` stored
  records.
- `nests` walks nested dicts and tuples, and `code_digest` tells when a function has changed.
- `user_warnings` and `progress` speak to the user.
- `keras_optimizers`, `keras_symbols` and `keras_weights` look into Keras without importing it.
"""
