"""Data that comes as Arrow: tables, streams, files and the data sets of other libraries.

- `choice` picks the source for what `arrow_input_fn` is given.
- `batches` is the source of tables, streams and lists of DataFrames.
- `files` is the source of IPC, Feather and ORC files, whose layouts `formats` knows.
- `sparse_reads` reads a few rows of a large uncompressed record batch.
- `dictionary_files` keeps the readers of files with dictionaries, which are slow to open.
- `fragments` reads a `pyarrow.dataset.Dataset`, and `hugging_face` a Hugging Face `Dataset`.
"""
