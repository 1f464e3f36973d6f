import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import inputfns as ifn
from tests.wals import plain
from tests.wals.plain import CONTRIB, contrib_matrix, contrib_model, factors, fit, ratings, read

both = pytest.mark.parametrize("solver", ["exact", "cg"])


@pytest.mark.parametrize("case", CONTRIB, ids=lambda case: case["name"])
def test_fit_matches_contrib(case):
    model = contrib_model(case).fit(input_fn=ifn.wals_input_fn(contrib_matrix(case)))
    expected = case["expected"]
    for side, shards in ("row", model.get_row_factors()), ("col", model.get_col_factors()):
        assert [len(shard) for shard in shards] == [len(shard) for shard in case[f"{side}_init"]]
        wanted = expected[f"fit_{side}_factors"]
        np.testing.assert_allclose(np.concatenate(shards), wanted, rtol=1e-4, atol=1e-4)
    assert model.get_variable_value(model.COMPLETED_SWEEPS) == expected["fit_completed_sweeps"]


def test_entry_weights_and_the_exponent_follow_the_objective():
    table = ratings().assign(w=lambda frame: frame["item"] % 7)
    values, extra = (table.pivot(index="user", columns="item", values=v) for v in ("stars", "w"))
    stored, weights = values.notna().to_numpy(), 0.1 + 2 * extra.fillna(0).to_numpy()
    values, start = values.fillna(0).to_numpy(), np.random.default_rng(0).normal(size=(40, 4))
    u = plain.solve(values, weights, start, 0.5 * (stored.sum(1) + 0.1 * 40) ** 0.5)
    v = plain.solve(values.T, weights.T, u, 0.5 * (stored.sum(0) + 0.1 * 30) ** 0.5)
    options = {"row_weights": 2, "regularization_exponent": 0.5, "col_init": start, "max_sweeps": 2}
    model = fit(read(table, weight="w"), **options)
    np.testing.assert_allclose(factors(model), np.r_[u, v], atol=1e-4)


def test_the_seed_decides_the_factors():
    data = read(ratings())
    one = factors(fit(data, seed=1))
    np.testing.assert_array_equal(factors(fit(data, config=ifn.RunConfig(tf_random_seed=1))), one)
    assert not np.allclose(factors(fit(data, seed=2)), one)


@pytest.mark.slow
def test_conjugate_gradient_keeps_up_on_badly_conditioned_ratings(public_data):
    table = pd.read_csv(public_data / "movielens-small" / "ratings.csv", usecols=[0, 1, 2])
    table.columns = ["user", "item", "stars"]
    train = table.drop(table.index[::10])
    col_weights = 189.8 / train.groupby("item").size()
    test = table[::10][table["item"][::10].isin(train["item"])]
    options = {"unobserved_weight": 0.001, "regularization_coeff": 9.83, "max_sweeps": 40}
    auto, exact = (
        fit(read(train), 34, col_weights=col_weights, solver=solver, **options)
        for solver in ("auto", "exact")
    )
    assert exact.history["loss"][40] == pytest.approx(394_000, rel=0.01)
    assert auto.history["loss"][40] < 1.01 * exact.history["loss"][40]
    assert auto.evaluate(read(test))["rmse"] <= 1.14


def test_conjugate_gradient_keeps_up_on_clicks():
    random = np.random.default_rng(0)
    rows, cols = (random.geometric(odds, 40_000) for odds in (0.002, 0.004))
    table = pd.DataFrame({"user": rows, "item": cols - cols % 10 + rows % 10}).drop_duplicates()
    options = {"unobserved_weight": 1, "row_weights": 39, "max_sweeps": 20}
    auto, exact = (
        fit(read(table, value=None), 32, solver=solver, **options) for solver in ("auto", "exact")
    )
    assert auto.history["loss"][20] < 1.01 * exact.history["loss"][20]


@both
@pytest.mark.parametrize("unobserved", [0, 0.1])
def test_more_dimensions_than_rows_without_regularization(solver, unobserved):
    data = ifn.wals_input_fn(scipy.sparse.eye(10))
    options = {"regularization_coeff": None, "unobserved_weight": unobserved, "max_sweeps": 20}
    model = fit(data, 15, solver=solver, **options)
    np.testing.assert_allclose(model.score(range(10), range(10)), 1, atol=0.01)


@both
def test_a_row_without_entries_is_zero(solver):
    data = ifn.wals_input_fn(scipy.sparse.coo_matrix(([1, 1], ([0, 2], [0, 2]))))
    (rows,) = fit(data, 2, solver=solver, row_init=np.ones((3, 2))).get_row_factors()
    assert rows.any(axis=1).tolist() == [True, False, True]


@pytest.mark.slow
def test_a_wide_model_needs_little_more_memory_than_its_factors():
    rows = np.arange(210_000)
    data = ifn.wals_input_fn(scipy.sparse.coo_matrix((rows * 0 + 1, (rows, rows % 44_000))))
    fit(read(ratings()), 150, max_sweeps=2)  # Compiling is slow under the trace.
    plain.assert_peak_below(1.5 * sum(data.shape) * 150 * 4, lambda: fit(data, 150, max_sweeps=2))


def test_contribs_other_calls():
    data = read(ratings())
    model = ifn.WALSMatrixFactorization(*data.shape, 2).fit(input_fn=data, steps=2, monitors=[])
    assert model.partial_fit(input_fn=data).get_variable_value("completed_sweeps:0") == 3
    assert len(list(model.predict(input_fn=data, outputs=[model.PROJECTION_RESULT]))) == 30
    with pytest.raises(ifn.InputError, match="outputs"):
        model.predict(input_fn=data, outputs=["loss"])
    with pytest.raises(ifn.InputError, match="no session for monitors"):
        model.fit(input_fn=data, monitors=[object()])


def test_a_later_input_is_matched_by_id(tmp_path):
    table = ratings()
    first = fit(read(table), model_dir=tmp_path)
    (u,), (v,) = first.get_row_factors(), first.get_col_factors()
    later, weights = read(table[table["user"] != "u0000"]), np.arange(30.0)
    model = ifn.WALSMatrixFactorization(
        30, 40, 4, 0.1, 0.5, row_weights=weights, max_sweeps=5, model_dir=tmp_path
    )
    with pytest.warns(UserWarning, match="other 'row_weights'"):
        (after,) = model.fit(input_fn=later).get_row_factors()
    (alone,) = fit(later, col_init=v, row_weights=weights[1:], max_sweeps=1).get_row_factors()
    np.testing.assert_array_equal(after, np.r_[u[:1], alone])
    with pytest.raises(ifn.InputError, match="unknown row id 'new'"):
        model.fit(input_fn=read(table[:1].assign(user="new")))
    with pytest.warns(UserWarning, match="5 sweeps are complete"):
        model.fit(input_fn=later)


@both
def test_overflow_is_an_error(solver):
    with pytest.raises(ifn.InputError, match="overflowed"):
        fit(read(ratings().assign(stars=1e30)), solver=solver)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_rows": 40, "num_cols": 30}, "transposed"),
        ({"num_rows": 31}, r"shape \(30, 40\) and the model \(31, 40\)"),
        ({"embedding_dimension": 0}, "embedding_dimension must be at least 1"),
        ({"row_weights": -1}, "row_weights must be finite and not negative"),
        ({"col_weights": [1] * 39 + [-1]}, "negative weight at 39"),
        ({"col_weights": [[1, 2], [3]]}, r"has shape \(3,\)"),
        ({"col_weights": ratings()["item"].value_counts()}, "sort_index"),
        ({"row_weights": None}, "both be None"),
        ({"col_init": np.full((40, 4), np.nan)}, "NaN"),
        ({"row_init": "zeros"}, "must be 'random'"),
        ({"solver": "exakt"}, "Did you mean 'exact'"),
        ({"model_dir": "s3://bucket/model"}, "local folder"),
    ],
)
def test_bad_arguments_are_named(options, message):
    good = {"num_rows": 30, "num_cols": 40, "embedding_dimension": 4, "max_sweeps": 2}
    with pytest.raises(ifn.InputError, match=message):
        ifn.WALSMatrixFactorization(**good | options).fit(input_fn=read(ratings()))
