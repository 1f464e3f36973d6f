"""Feeds read a source's rows in the order of a pass.

- `base.py` has the interface, and what a chain of steps may ask of its feed.
- `table.py` reads a source of counted pieces, such as files, arrays or a step's stored result.
- `examples.py` reads examples by their index, perhaps in worker processes.
- `stream.py` reads a generator, which cannot be counted.
"""
