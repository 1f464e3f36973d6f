import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from inputfns.wals.kernels.dense import batch_scratch, multiply
from inputfns.wals.solving.basis import Basis
from inputfns.wals.solving.objective import gramian
from inputfns.wals.solving.solver import Solver
from tests.wals.solving.test_solver import problem


def turned(turn, factors):
    turn(factors, out := np.empty_like(factors))
    return out


@settings(max_examples=40)
@given(
    count=st.integers(1, 300),
    dimension=st.integers(1, 70),
    skew=st.sampled_from([1, 10, 1000]),
    unobserved=st.sampled_from([0.0, 0.001, 1.0]),
    regularization=st.sampled_from([None, 0.0, 0.5]),
)
def test_it_keeps_scores_and_the_shared_part_of_the_loss_and_turns_back(
    count, dimension, skew, unobserved, regularization
):
    _, own, fixed = problem((5, count), dimension, 0)
    mixing = np.linalg.qr(np.random.default_rng(0).normal(size=(dimension, dimension)))[0]
    fixed = (fixed * np.geomspace(1, 1 / skew, dimension) @ mixing).astype(np.float32)
    basis = Basis(gramian(fixed), unobserved, regularization)

    def turn(factors, out):
        multiply(factors, basis.turns.into, out, batch_scratch(dimension))

    x, v, scores = turned(turn, own), turned(basis.turn_fixed, fixed), own @ fixed.T
    np.testing.assert_allclose(x @ v.T, scores, atol=1e-4)
    expected = unobserved * (scores**2).sum() + basis.regularization * (own**2).sum()
    assert unobserved * (x**2 @ basis.diagonal).sum() == pytest.approx(expected, rel=1e-4)
    np.testing.assert_allclose(turned(basis.turn_back, x), own, atol=2e-5)
    np.testing.assert_allclose(turned(basis.turn_fixed_back, v), fixed, atol=2e-5)


@pytest.mark.parametrize(
    ("count", "unobserved", "regularization", "is_triangular"),
    [(200, 1, 0.5, True), (200, 1e-4, 0.5, False), (200, 0, 0.5, False), (10, 1, 1e-4, False)],
)
def test_the_triangle_is_used_only_where_it_serves(
    count, unobserved, regularization, is_triangular
):
    basis = Basis(gramian(problem((1, count), 40, 0)[2]), unobserved, regularization)
    assert basis.regularization == regularization * is_triangular


@pytest.mark.parametrize("heavy", [1, 1e6])
def test_solving_in_the_triangle_gives_the_exact_factors_and_loss(heavy):
    block, start, fixed = problem((30, 900), 40, 0.1)
    block.weights[0] *= heavy
    products, found, expected = gramian(fixed), start.copy(), start.copy()
    basis = Basis(products, 0.1, 0.5)
    assert basis.regularization
    totals = Solver(fixed, products, 0.1, tolerance=0, basis=basis).solve(block, found, 2.0, 0.5)
    exact = Solver(fixed, products, 0.1, method="exact").solve(block, expected, 2.0, 0.5)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert totals == pytest.approx(exact, rel=1e-4)
