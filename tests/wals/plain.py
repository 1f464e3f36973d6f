"""WALS in dense float64 NumPy, and small inputs."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse

import inputfns as ifn
from inputfns.wals.resources import limit_threads

# Figures recorded from tf.contrib.factorization on TensorFlow 1.15.5.
CONTRIB = json.loads(Path(__file__).with_name("contrib.json").read_text())


def contrib_matrix(case):
    return scipy.sparse.coo_matrix((case["values"], np.transpose(case["indices"])), case["shape"])


def contrib_model(case, **options):
    names = "k unobserved_weight regularization row_init col_init num_row_shards num_col_shards"
    arguments = [case[name] for name in [*names.split(), "row_weights", "col_weights"]]
    options = {"max_sweeps": case["max_sweeps"], **options}
    return ifn.WALSMatrixFactorization(*case["shape"], *arguments, True, True, **options)


def solve(values, weights, fixed, regularization):
    """Return the best factors for each row, given a value and a weight for every cell."""
    fixed, eye = fixed.astype(np.float64), np.eye(fixed.shape[1])
    rows = zip(values, weights, np.broadcast_to(regularization, len(values)), strict=True)
    return np.array(
        [np.linalg.solve(fixed.T * w @ fixed + reg * eye, fixed.T @ (w * a)) for a, w, reg in rows]
    )


def ratings(users=30, items=40, share=0.3, seed=0):
    random = np.random.default_rng(seed)
    rows, cols = np.nonzero(random.random((users, items)) < share)
    stars = random.integers(1, 6, len(rows)).astype(float)
    return pd.DataFrame({"user": [f"u{r:04}" for r in rows], "item": cols * 10, "stars": stars})


def read(data, **options):
    return ifn.wals_input_fn(data, **{"row": "user", "col": "item", "value": "stars", **options})


def fit(data, dimension=4, **options):
    options = {"regularization_coeff": 0.5, "max_sweeps": 4, **options}
    return ifn.WALSMatrixFactorization(*data.shape, dimension, **options).fit(input_fn=data)


def assert_peak_below(max_bytes, work):
    """Trace `work` on two threads, since each thread has its own scratch arrays.

    The trace also counts imports, compiling and other tests' threads. Those pass, so it retries.
    """
    peaks = []
    with limit_threads(2):
        while len(peaks) < 3 and min(peaks, default=max_bytes) >= max_bytes:
            tracemalloc.start()
            try:
                work()
                peaks.append(tracemalloc.get_traced_memory()[1])
            finally:
                tracemalloc.stop()
    assert min(peaks) < max_bytes, peaks


def factors(model):
    return np.concatenate(model.get_row_factors() + model.get_col_factors())
