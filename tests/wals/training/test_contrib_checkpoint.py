"""A model_dir that TensorFlow 1.15.5 wrote, after three sweeps over MATRIX."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf

import inputfns as ifn
from tests.helpers import refused
from tests.wals.plain import solve

MATRIX = np.random.RandomState(0).rand(5, 4).astype("f")
MATRIX[MATRIX < 0.3] = 0
DATA = ifn.wals_input_fn(scipy.sparse.csr_matrix(MATRIX))


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).with_name("contrib_model_dir"), tmp_path / "run")


def model_in(folder, **options):
    return ifn.WALSMatrixFactorization(5, 4, 2, 0.1, 0.1, model_dir=folder, **options)


def test_training_goes_on_and_leaves_its_files(folder):
    before = {each: each.read_bytes() for each in folder.iterdir()}
    reader = tf.train.load_checkpoint(str(folder))
    rows = np.concatenate([reader.get_tensor(f"row_factors_shard_{n}") for n in range(2)])
    np.testing.assert_array_equal(model_in(folder).get_row_factors()[0], rows)
    specs = ifn.TrainSpec(DATA, max_steps=4), ifn.EvalSpec(DATA)
    metrics, exports = ifn.train_and_evaluate(model_in(folder), *specs)
    assert metrics["global_step"] == 4 and np.isfinite(metrics["loss"]) and exports == []
    expected = solve(MATRIX.T, 0.1 + (MATRIX.T > 0), rows, 0.1)
    found = ifn.WALSMatrixFactorization.load(folder)
    np.testing.assert_allclose(found.get_col_factors()[0], expected, atol=1e-5)
    assert np.isfinite(found.history["loss"][4])
    assert {each: each.read_bytes() for each in before} == before


def test_load_cannot_know_its_arguments_and_damage_is_named(folder):
    with refused("Make a WALSMatrixFactorization"):
        ifn.WALSMatrixFactorization.load(folder)
    (folder / "model.ckpt-3.data-00000-of-00001").unlink()
    with refused("Restore its files"):
        model_in(folder).fit(DATA)
