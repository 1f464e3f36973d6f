"""Training and ranking on Dask. Each block's factors stay on the worker that solves it."""
