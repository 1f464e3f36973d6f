"""Asynchronous training on the processes that TF_CONFIG names."""
