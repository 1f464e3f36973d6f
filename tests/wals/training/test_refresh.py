"""`warm_start_from`, `save`, and the warning for an input that is only a part."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st

import inputfns as ifn
from inputfns.wals.training import factors as lazy
from tests.wals.plain import factors, fit, ratings, read, solve

WALS = ifn.WALSMatrixFactorization
QUIET = ifn.RunConfig(save_summary_steps=0)
CLICKS = {"unobserved_weight": 1, "row_weights": 9, "regularization_coeff": 10}


def days():
    """Today lacks two of yesterday's ids, and has new ones on both sides."""
    table = ratings(60, 80)
    return table.query("user < 'u0050' and item % 70 > 0"), table.query(
        "user > 'u0000' and item != 10"
    )


def loss(model):
    return model.history["loss"].iloc[-1]


@pytest.mark.parametrize("solver", ["exact", "cg"])
def test_factors_are_matched_by_id_and_new_columns_are_solved(solver):
    old, today = fit(read(days()[0])), read(table := days()[1])
    before = factors(old)
    new = fit(today, warm_start_from=old, max_sweeps=1, solver=solver)
    np.testing.assert_array_equal(factors(old), before)
    assert (list(new.row_ids), list(new.col_ids)) == (list(today.row_ids), list(today.col_ids))
    cols = pd.DataFrame(new.get_col_factors()[0], new.col_ids)
    kept = pd.DataFrame(old.get_col_factors()[0], old.col_ids).drop(10)
    np.testing.assert_allclose(cols.loc[kept.index], kept, atol=1e-6)
    rows = pd.DataFrame(old.get_row_factors()[0], old.row_ids).reindex(today.row_ids).fillna(0)
    stars = table.pivot(index="item", columns="user", values="stars").drop(kept.index)
    expected = solve(
        stars.fillna(0).to_numpy(), stars.notna().to_numpy() + 0.1, rows.to_numpy(), 0.5
    )
    np.testing.assert_allclose(
        cols.loc[stars.index], expected, atol=0.01 if solver == "exact" else 0.2
    )
    assert len(stars) == 12 and list(new.history.index) == [1]


@pytest.mark.slow
def test_two_iterations_come_near_fifteen_on_movielens(public_data, tmp_path):
    table = pd.read_csv(public_data / "movielens-small" / "ratings.csv").sort_values("timestamp")
    old, new = (
        ifn.wals_input_fn(table[:count], row="userId", col="movieId")
        for count in (int(len(table) / 1.05), None)
    )
    assert old.shape[0] < new.shape[0] and old.shape[1] < new.shape[1]
    fit(old, 64, max_sweeps=30, model_dir=tmp_path, config=QUIET, **CLICKS)
    refreshed = fit(new, 64, max_sweeps=4, warm_start_from=tmp_path, **CLICKS)
    scratch = fit(new, 64, max_sweeps=30, **CLICKS)
    assert loss(refreshed) < 1.01 * loss(scratch) < scratch.history["loss"][4]


def test_yesterdays_folder_is_only_read_and_only_at_first(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    fit(read(days()[0]), num_row_shards=3).save(old)
    stored = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in old.iterdir()}
    options = {"warm_start_from": old, "config": QUIET}
    whole = fit(today := read(days()[1]), **options)
    fit(today, model_dir=new, max_sweeps=2, **options)
    assert stored == {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in old.iterdir()}
    with pytest.raises(ifn.InputError, match=r"both warm_start_from and model_dir.*\nChoose a new"):
        fit(today, model_dir=f"{old}/.", **options)
    shutil.rmtree(old)
    np.testing.assert_array_equal(factors(fit(today, model_dir=new, **options)), factors(whole))
    assert list(WALS.load(new).row_ids) == list(today.row_ids)


def test_a_folder_of_the_first_release_is_refreshed_and_gains_its_counts(tmp_path):
    shutil.copy(Path(__file__).with_name("version-1.npz"), tmp_path / "wals.npz")
    old = WALS.load(tmp_path, config=QUIET)
    rows, cols = old.row_ids, old.col_ids
    table = pd.DataFrame({"user": [*rows, rows[0]], "item": [cols[1]] * len(rows) + [cols[0]]})
    data, before = read(table, value=None), factors(old)
    with pytest.warns(UserWarning, match="trained with other"):
        new = fit(
            data, before.shape[1], warm_start_from=tmp_path, max_sweeps=1, regularization_coeff=7
        )
    np.testing.assert_array_equal(new.get_col_factors()[0], before[len(rows) :][:2])
    stranger = [rows.max() * 2]
    with pytest.raises(ifn.InputError, match=r"without the counts.*\nCall fit\(.*max_steps=1"):
        old.recommend(stranger, unknown="popular")
    again = WALS.load(old.fit(data, max_steps=1).model_dir)
    assert list(again.recommend(stranger, 2, unknown="popular")["col_id"]) == [cols[1], cols[0]]
    np.testing.assert_array_equal(factors(again), before)


def test_new_rows_that_have_only_new_columns_are_learnt():
    table = ratings()
    island = pd.DataFrame({"user": list("vvwwxx"), "item": [1, 2] * 3, "stars": 50.0})
    new = fit(read(pd.concat([table, island])), warm_start_from=fit(read(table)), max_sweeps=20)
    assert new.score(["v"], [1]) > 40


def test_a_start_that_does_not_fit_is_refused():
    old = fit(data := read(table := ratings()))
    for message, today, options in [
        (r"dimension 4.*\nPass embedding_dimension=4", data, {"dimension": 8}),
        ("none of the input's col ids", read(table.assign(item=table["item"] + 1)), {}),
        ("col ids of input_fn are string", read(table.astype({"item": str})), {}),
        ("Pass only one", data, {"row_init": np.zeros((30, 4))}),
    ]:
        with pytest.raises(ifn.InputError, match=message):
            fit(today, warm_start_from=old, **options)


def test_a_small_part_of_the_entries_is_a_warning_and_keeps_the_counts():
    today = read((table := ratings()).sample(40, random_state=0))
    model = WALS(30, 40, 4, regularization_coeff=0.5).fit(read(table), steps=4)
    popular = model.recommend(["new"], unknown="popular")
    with pytest.warns(UserWarning, match=f"has 40 entries.* on {len(table)}.*warm_start_from"):
        model.partial_fit(today)
    pd.testing.assert_frame_equal(model.recommend(["new"], unknown="popular"), popular)
    with pytest.warns(UserWarning, match="has 40 entries"):
        fit(today, warm_start_from=model)
    fit(read(table), warm_start_from=model)


@settings(max_examples=40)
@given(st.data())
def test_any_part_of_lazy_factors_equals_that_part_of_the_whole(data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lazy, "_CHUNK_BYTES", data.draw(st.sampled_from([12, 50, 1000])))
        source = lazy.RandomFactors((20, 3), np.random.default_rng(1))
        whole = np.random.default_rng(1).standard_normal((20, 3), np.float32)
        positions = np.array(sorted(data.draw(st.sets(st.integers(0, 19), min_size=1))))
        positions[data.draw(st.lists(st.integers(0, len(positions) - 1)))] = -1
        matched = lazy.MatchedFactors(source, positions, 7.0)
        expected = np.where(positions[:, None] < 0, 7, whole[positions])
        for _ in range(3):
            span = slice(*sorted(data.draw(st.integers(0, len(positions))) for _ in range(2)))
            np.testing.assert_array_equal(lazy.read(matched[span]), expected[span])


def test_a_callback_ends_a_fit_that_solves_no_column():
    table = pd.DataFrame([(u, f) for u in range(10) for f in range(4)], columns=["u", "f"])
    whole, few = (ifn.wals_input_fn(each, row="u", col="f") for each in (table, table[table.u < 2]))
    model = ifn.WALSMatrixFactorization(*whole.shape, 2, regularization_coeff=0.1).fit(whole)
    cols, calls = model.get_col_factors()[0].copy(), []
    model.fit(few, callback=lambda figures: calls.append(figures) or len(calls) == 2)
    assert len(calls) == 2
    np.testing.assert_array_equal(model.get_col_factors()[0], cols)
