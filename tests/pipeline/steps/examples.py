"""Reads an input's examples as plain Python values, for the tests of steps."""

import numpy as np


def plain_value(value):
    if isinstance(value, np.ndarray):
        return [plain_value(each) for each in value]
    if isinstance(value, bytes):
        return value.decode()
    return value.item() if isinstance(value, np.generic) else value


def rows_in(batch):
    columns = {name: plain_value(np.asarray(values)) for name, values in batch.items()}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def steps_of(fn):
    """Return a list of examples for each step. Each example is a dict."""
    return [rows_in(batch) for batch in fn.as_numpy_iterator()]


def examples_of(fn):
    return [example for step in steps_of(fn) for example in step]


def column_of(fn, name):
    return [example[name] for example in examples_of(fn)]
