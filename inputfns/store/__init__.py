"""Keeps what was decoded: in memory, in scratch space, or in a folder that outlives the process.

- `entries.py` says what an entry is, and how it is written and named.
- `store.py` holds an input's entries, and decides where each goes and which are evicted.
- `pinned.py` holds content that may not be evicted, such as a parsed text file.
- `folder.py` is the folder `cache_dir`, and `plain_data.py` writes an entry's index for it.
- `budget.py` divides `memory_budget` among all the parts of a pass.
"""
