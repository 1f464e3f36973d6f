"""`Estimator.from_graph`: trains a graph on placeholders, in-process or on a Dask cluster."""
