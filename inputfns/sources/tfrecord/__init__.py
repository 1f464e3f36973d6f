"""TFRecord files.

- `records` finds the records in a file's bytes, and verifies their checksums.
- `source` is the source. It is given a parser, since this layer cannot import TensorFlow.
- `unpacked` keeps a compressed file's bytes in the store, where they can be read by position.
- `unparsed` gives the raw records as rows, for parsing after the shuffle.
"""
