"""Data and machines that make a fit hard."""

import os
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorflow as tf

import inputfns as ifn
from inputfns.wals.training import loop
from tests.helpers import ROOT


def hard_matrix(kind):
    """Return entries and their weights, as dense arrays."""
    random = np.random.default_rng(0)
    if kind == "long row":
        stored = random.random((12, 300_000)) < [[1], *[[0.05]] * 11]
    else:
        stored = random.random((300, 200)) < 0.2
    weights = np.where(stored, 9.0, 0)
    if kind == "heavy entry":
        weights[tuple(np.argwhere(stored)[100])] = 1e12
    return stored * 1.0, weights


@pytest.mark.parametrize("solver", ["exact", "cg"])
@pytest.mark.parametrize("kind", ["long row", "heavy entry"])
def test_the_loss_and_the_factors_agree_with_float64(kind, solver):
    values, weights = hard_matrix(kind)
    row, col = np.nonzero(values)
    table = pd.DataFrame({"row": row, "col": col, "weight": weights[row, col]})
    data = ifn.wals_input_fn(table, row="row", col="col", weight="weight")
    options = {"unobserved_weight": 1.0, "regularization_coeff": 1.0, "solver": solver}
    model = ifn.WALSMatrixFactorization(*data.shape, 8, max_sweeps=5, **options).fit(data)
    u, v = (each[0].astype(float) for each in (model.get_row_factors(), model.get_col_factors()))

    def loss(u):
        return np.sum((1 + weights) * (values - u @ v.T) ** 2) + np.sum(u**2) + np.sum(v**2)

    systems = [
        (v.T @ (v * (1 + w)[:, None]) + np.eye(8), (1 + w) * a @ v)
        for w, a in zip(weights, values, strict=True)
    ]
    best = np.array([np.linalg.solve(*each) for each in systems])
    assert model.history["loss"].iloc[-1] == pytest.approx(loss(u), rel=1e-4)
    assert loss(u) == pytest.approx(loss(best), rel=1e-4 if solver == "exact" else 5e-3)
    if solver == "exact":
        assert np.linalg.norm(u - best) < 1e-3 * np.linalg.norm(best)


@pytest.fixture
def data():
    return ifn.wals_input_fn(scipy.sparse.random(30, 20, 0.3, random_state=0))


def model(folder, **options):
    return ifn.WALSMatrixFactorization(30, 20, 2, max_sweeps=4, model_dir=folder, **options)


def test_a_second_fit_in_one_folder_is_refused_until_the_first_ends(tmp_path, data):
    real = loop.train

    def train(*arguments):
        refused = pytest.raises(ifn.InputError, match="another fit is training in")
        with mock.patch.object(loop, "train", real), refused:
            model(tmp_path).fit(data)
        real(*arguments)

    with mock.patch.object(loop, "train", train):
        model(tmp_path).fit(data, steps=2)
    assert len(model(tmp_path).fit(data).history) == 4


def test_a_full_disk_loses_no_sweep(tmp_path, data):
    wals = model(tmp_path).fit(data, steps=1)
    full = mock.patch.object(os, "fsync", side_effect=OSError(28, "No space left on device"))
    with full, pytest.raises(ifn.InputError, match=f"in {tmp_path}: No space.*\n.*call fit again"):
        wals.fit(data, steps=2)
    assert len(wals.history) == 3
    assert len(ifn.WALSMatrixFactorization.load(tmp_path).history) == 1
    wals.fit(data, steps=1)
    assert len(ifn.WALSMatrixFactorization.load(tmp_path).history) == 4


def test_the_manuals_way_to_fetch_factors_outside_the_graphs_block():
    assert "session.run(model.row_factors[0])" in (ROOT / "docs" / "wals-model.md").read_text()
    with tf.Graph().as_default() as graph:
        wals = ifn.WALSModel(2, 2, 1, row_init=np.ones((2, 1), np.float32))
        start = wals.initialize_op
    session = tf.compat.v1.Session(graph=graph)
    session.run(start)
    assert session.run(wals.row_factors[0]).tolist() == [[1], [1]]
    with graph.as_default():
        assert wals.row_factors[0].eval(session=session).tolist() == [[1], [1]]
