"""A position in the data is a training step, and a record of all that the order of rows depends on.

`record.py` makes and compares records, and `growth.py` says how a run goes on from one.
"""
