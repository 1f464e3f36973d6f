"""Turns the Arrow columns that a source reads into the columns of a batch.

- `fields.py` says which tensors a column becomes. Each is a *field*, described by a `FieldSpec`.
- `layout.py` says where each field lands in a batch: among the features, or as a label or weight.
- `decode.py` makes a field's values. It uses `casts.py` for types, and `encoding.py` for ids.
- `ops.py` defines a decoded column, and gathers, joins and measures it. Start reading there.
- `nullable.py` handles the columns that still hold nulls between the steps of a chain.
- `groups.py` packs decoded columns into records, for the store and for shuffle windows.
- `selection.py` leaves rows out, by `filters.py` and `splits.py`. `row_mask.py` remembers which.
- `hashing.py` is the hash behind splits and vocabularies.
- `padding.py` and `to_numpy.py` make the dense arrays and the NumPy arrays that users get.
"""
