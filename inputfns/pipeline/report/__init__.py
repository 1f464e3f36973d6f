"""What an input tells about itself, and the reads of all its rows that serve no training.

- `coverage.py` works out what `describe()` says, and `description.py` shows it.
- `head.py` and `profile.py` are behind the methods of those names.
- `scan.py` reads some columns of every row once. `statistics.py` sums them up for `column_stats`,
  and `value_counts.py` counts their values for vocabularies.
- `standardize.py` is the transform that uses those statistics.
- `scored_rows.py` gives `predict` its rows, beside the columns that it keeps.
"""
