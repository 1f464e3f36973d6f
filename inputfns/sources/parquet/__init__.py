"""Parquet files.

- `source` is the source, and decodes row groups.
- `footers` reads what a file's footer says about its rows, sizes and encodings.
- `logical_types` handles Spark's vectors and INT96 times, and columns that cannot be read.
- `saved_shards` checks that the files of saved shards are all there.
"""
