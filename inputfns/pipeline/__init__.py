"""Turns the rows of a source into NumPy batches. Nothing here needs TensorFlow."""
