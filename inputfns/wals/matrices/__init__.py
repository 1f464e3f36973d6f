"""A sparse matrix with ids: its blocks, and how they are built from unsorted entries.

An *entry* is a stored cell: a row, a column, a value and perhaps a weight. A *chunk* is the entries
that are read from a table at a time.

- `entries.py`: reads and checks entries.
- `numbering.py`, `ids.py`: number the ids, and look up their positions.
- `csr.py`: a block, in memory or on disk.
- `sorting.py`: sorts entries into blocks, and merges duplicates.
- `matrix.py`: `Matrix`, which holds the blocks of both sides, and the choice of how to build it.
- `partitions.py`: finds a table's ids on Dask's workers.
"""
