import numpy as np
import pytest

import inputfns as ifn
from tests.helpers import ROOT, run_python


@pytest.mark.slow
def test_the_example_matches_one_process(tmp_path):
    result = run_python(ROOT / "docs" / "examples" / "distributed_wals.py", tmp_path)
    assert result.returncode == 0, result.stderr  # Only so if all four processes returned 0.
    ratings = ifn.wals_input_fn(tmp_path / "ratings.csv", row="user", col="film", value="stars")
    start = np.random.default_rng(0).standard_normal((ratings.shape[1], 4))
    alone = ifn.WALSMatrixFactorization(
        *ratings.shape, 4, regularization_coeff=1.0, col_init=start, max_sweeps=10, solver="exact"
    ).fit(input_fn=ratings)
    factors = np.load(tmp_path / "factors.npz")
    np.testing.assert_allclose(factors["users"], alone.get_row_factors()[0], atol=1e-4, rtol=0)
    np.testing.assert_allclose(factors["films"], alone.get_col_factors()[0], atol=1e-4, rtol=0)
