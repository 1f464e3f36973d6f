"""The steps of a chain, one in each file, behind the interface in `base.py`.

- `map.py`, `flat_map.py` and `filter.py` call a user's function. `function.py` holds what they
  share, and `workers.py` runs their calls in other processes.
- `encode.py`, `join.py`, `windows.py` and `cache.py` are the methods of those names. `sorting.py`
  sorts rows for `windows`.
- `select.py` applies a generator's splits and tuple filters.
- `chunks.py` defines the chunks that steps get, and `stored.py` keeps the result of a step that is
  run once.

In this package, a step is always a step of the chain, and never a training step.
"""
