"""Data that comes as Arrow: tables, streams, files and the data sets of other libraries."""
