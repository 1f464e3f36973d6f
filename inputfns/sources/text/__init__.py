"""CSV and JSON files, parsed once into the store.

Text has no row counts and no types, so every file is read to its end when the source is opened:

- `decoding` turns its bytes into UTF-8.
- A `TextFormat` (in `format`) cuts that into blocks of whole rows, and parses them.
- `cells` notes in a *profile* what each column's cells look like, using `numbers` and `dates`.
- `parsed` drives those three, and stores the blocks with their values as they were written.
- `type_inference` then chooses each column's type from the profiles of all files.
- `source` serves each block as a piece, and converts its cells when it is read.

The CSV format is `csv`, helped by `dialect`, `headers`, `records` and `quotes`. The JSON format is
`json`, helped by `json_records` and `json_lines`. `by_file` holds options that differ between
files.

In this package a *block* is about a mebibyte of a file's text, or the rows in it, and not the
pipeline's block of batches. Lines count from 1 unless it is said otherwise.
"""
