import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.solving.objective import gramian
from inputfns.wals.solving.solver import Solver
from tests.wals import plain
from tests.wals.plain import fit, ratings, read

both = pytest.mark.parametrize("method", ["exact", "cg"])


def problem(shape, dimension, share, seed=0):
    random = np.random.default_rng(seed)
    rows, cols = np.nonzero(random.random(shape) < share)
    values, weights = random.normal(size=len(rows)), random.random(len(rows))
    block = CSRBlock.from_entries(shape, rows, cols, values, weights)
    start, fixed = (random.standard_normal((count, dimension), np.float32) for count in shape)
    return block, start, fixed


def solved(block, start, fixed, method, **options):
    result = start.copy()
    Solver(fixed, gramian(fixed), 0.1, method=method, **options).solve(block, result, 2.0, 0.5)
    return result


def check(method, shape, dimension, share, unobserved, seed):
    block, result, fixed = problem(shape, dimension, share, seed)
    random = np.random.default_rng(seed + 1)
    row_weights, col_weights = (3 * random.random(count) for count in shape)
    regularization = 0.5 + random.random(shape[0])
    solver = Solver(fixed, gramian(fixed), unobserved, col_weights, method, tolerance=0)
    solver.solve(block, result, row_weights, regularization)

    rows, cols = block.entry_rows(), block.indices
    values, weights = np.zeros(shape), np.full(shape, unobserved)
    values[rows, cols] = block.values
    weights[rows, cols] += row_weights[rows] * col_weights[cols] * block.weights
    expected = plain.solve(values, weights, fixed, regularization)
    np.testing.assert_allclose(result, expected, atol=2e-4)


@both
@settings(max_examples=80)
@given(
    shape=st.tuples(st.integers(1, 20), st.integers(1, 130)),
    dimension=st.integers(1, 32),
    share=st.floats(0, 1),
    unobserved=st.sampled_from([0.0, 0.001, 0.1, 1.0]),
    seed=st.integers(0, 1000),
)
def test_matches_numpy(method, shape, dimension, share, unobserved, seed):
    check(method, shape, dimension, share, unobserved, seed)


@both
@pytest.mark.parametrize(
    ("shape", "dimension", "share"),
    [((9, 9000), 64, 0.5), ((9, 300), 150, 0.2), ((9000, 9), 3, 0.5)],
)
def test_matches_numpy_on_long_rows_wide_factors_and_many_tasks(method, shape, dimension, share):
    check(method, shape, dimension, share, 0.1, 0)


def test_gramian_matches_numpy():
    factors = np.random.default_rng(0).standard_normal((9001, 21), np.float32)
    np.testing.assert_allclose(gramian(factors), factors.T.astype(float) @ factors, atol=0.01)


def test_a_smaller_tolerance_ends_nearer_the_exact_answer():
    case = problem((50, 200), 32, 0.1)
    exact = solved(*case, "exact")
    errors = [np.abs(solved(*case, "cg", tolerance=t) - exact).max() for t in (1e-1, 1e-4, 1e-8)]
    assert errors[0] > 5 * errors[1] > 25 * errors[2]


@both
def test_neither_threads_nor_blocks_change_a_bit(method, monkeypatch):
    block, start, fixed = problem((9000, 100), 20, 0.1)
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 1)
    expected = solved(block, start, fixed, method)
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 5)
    np.testing.assert_array_equal(solved(block, start, fixed, method), expected)

    shared = Solver(fixed, gramian(fixed), 0.1, method=method)

    def solve_part(at):
        shared.solve(block.slice(at, at + 1111), start[at : at + 1111], 2.0, 0.5)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(solve_part, range(0, 9000, 1111)))
    np.testing.assert_array_equal(start, expected)


def test_shapes_that_do_not_fit_are_refused():
    block, start, fixed = problem((5, 6), 3, 0.5)
    with pytest.raises(ValueError, match="do not fit"):
        solved(block, start, fixed[:5], "exact")


SCRIPT = """
import sys
from numba.core import event
from tests.wals import plain
from tests.wals.solving import test_solver
with event.install_recorder("numba:compile") as compiled:
    for method in ("exact", "cg"):
        test_solver.check(method, (20, 90), 20, 0.3, 0.1, 0)
    assert len(plain.fit(plain.read(plain.ratings())).recommend(["u0001"])) == 10
assert "tensorflow" not in sys.modules
print(len(compiled.buffer))
"""


@pytest.mark.slow
def test_a_plain_processor_works_and_a_second_process_compiles_nothing(tmp_path, pytestconfig):
    env = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_CPU_NAME": "generic"}
    command = [sys.executable, "-c", SCRIPT]
    first, second = (
        int(subprocess.check_output(command, env=env, cwd=pytestconfig.rootpath)) for _ in range(2)
    )
    assert first > 0
    assert second == 0


@pytest.mark.parametrize("dimension", [72, 128])
def test_fixed_factors_in_float16_cost_next_to_no_loss(dimension, monkeypatch):
    data = read(ratings(900, 700, 0.05))
    halves = fit(data, dimension, max_sweeps=6).history["loss"]
    monkeypatch.setattr("inputfns.wals.solving.solver.HAS_HALVES", False)
    np.testing.assert_allclose(halves, fit(data, dimension, max_sweeps=6).history["loss"], 1e-3)
