"""The steps of a chain, one in each file, behind the interface in `base.py`.

`function.py` and `workers.py` serve the steps that call a user's function. `chunks.py`, `stored.py`
and `sorting.py` serve those that are run once.
"""
