"""Feeds a pipeline to Keras's `fit` and to PyTorch's `DataLoader`, and keeps its position there."""
