"""TFRecord files: their framing, and their rows."""
