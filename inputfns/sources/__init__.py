"""Where rows come from. A source has a schema, and gives its rows as Arrow record batches.

Start with `base`, the interface that the pipeline reads. The kinds of source are:

- `parquet/`, `arrow/`, `tfrecord/` and `text/` (CSV and JSON): files, and data that comes as Arrow.
- `memory`: NumPy arrays and DataFrames.
- `indexed`: any object with `len()` and `[i]`.
- `custom`: a user's own `Source`.
- `generator` and `reader`: Python functions. Their rows cannot be counted, so these two do not
  implement `BaseSource`.

The other modules serve several of those:

- `schemas` makes one schema of many files' schemas, and casts rows to it.
- `arrays` converts Python's, NumPy's and pandas' columns to Arrow.
- `examples` copies and measures the values of single examples.
- `slices` cuts record batches into pieces.
- `skipping` finds damage, for `skip_errors`.
- `remote_reads` keeps samples of remote files in `cache_dir`.
- `by_suffix` chooses a source by the names of the files.
"""
