"""Rows and columns that are solved outside training."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import inputfns as ifn
from tests.helpers import refused
from tests.wals.plain import factors, fit, ratings, read, solve

TABLE = ratings()
WALS = ifn.WALSMatrixFactorization
NEW = pd.DataFrame(
    {"user": ["a", "a", "u0003", "u0003", "z"], "item": [0, 50, 10, 70, 20], "stars": [5.0] * 5}
)


def by_numpy(entries, own, other, other_ids, fixed, weight=3):
    values = entries.pivot(index=own, columns=other, values="stars").reindex(columns=other_ids)
    return solve(values.fillna(0).to_numpy(), 0.1 + weight * values.notna().to_numpy(), fixed, 0.5)


def test_rows_agree_with_numpy_and_nothing_else_changes():
    model = fit(read(TABLE), row_weights=3)
    [before], [cols] = model.get_row_factors(), model.get_col_factors()
    expected = by_numpy(NEW, "user", "item", model.col_ids, cols)
    old = pd.DataFrame(before, model.row_ids).drop("u0003")
    after = pd.DataFrame(model.update_rows(read(NEW)).get_row_factors()[0], model.row_ids)
    np.testing.assert_allclose(after.loc[["a", "u0003", "z"]], expected, atol=1e-4)
    pd.testing.assert_frame_equal(after.drop(["a", "u0003", "z"]), old)
    np.testing.assert_array_equal(model.get_col_factors()[0], cols)


def test_columns_agree_with_numpy():
    model = fit(read(TABLE), row_weights=3)
    new = pd.DataFrame({"user": ["u0001", "u0002", "u0004"], "item": [5, 5, 10], "stars": 4.0})
    expected = by_numpy(new, "item", "user", model.row_ids, model.get_row_factors()[0])
    after = pd.DataFrame(model.update_cols(read(new)).get_col_factors()[0], model.col_ids)
    np.testing.assert_allclose(after.loc[[5, 10]], expected, atol=1e-4)
    assert 5 in set(model.recommend(["u0001"], k=99)["col_id"])


@pytest.mark.parametrize("biases", [False, True])
def test_an_update_reaches_answers_checkpoint_and_export(tmp_path, biases):
    model = fit(read(TABLE), biases=biases)
    expected = model.recommend_new(read(NEW), 3)
    model.update_rows(read(NEW.assign(stars=1.0))).update_rows(read(NEW))
    asked = ["a", "u0003", "z"]
    waiting = model.recommend(asked, 3, read(NEW))
    model.save(tmp_path / "model")
    loaded = WALS.load(tmp_path / "model")
    for found in waiting, model.recommend(asked, 3, read(NEW)), loaded.recommend(asked, 3, NEW):
        pd.testing.assert_frame_equal(found, expected, atol=1e-4)
    served = tf.saved_model.load(loaded.export_saved_model(tmp_path / "export", 3, read(NEW)))
    answer = served.signatures["serving_default"](row_ids=tf.constant(asked))
    assert answer["col_ids"].numpy().ravel().tolist() == expected["col_id"].tolist()


def test_an_update_and_its_request_leave_the_large_arrays_alone():
    model = fit(read(TABLE))
    rows = model._store.state.factors[0]
    for user in "abc":
        model.update_rows(read(NEW[:2].assign(user=user)))
        assert len(model.recommend([user, "u0001"], 2, exclude=NEW)) == 4
    assert model._store.state.factors[0] is rows


def test_unknown_columns_and_missing_weights_are_named():
    strange = read(NEW.assign(item=[0, 51, 10, 70, 20]))
    with refused("update_cols"):
        fit(read(TABLE)).update_rows(strange)
    assert "a" in fit(read(TABLE)).update_rows(strange, unknown="skip").row_ids
    model = fit(read(TABLE), row_weights=np.full(30, 3.0))
    with refused("weights="):
        model.update_rows(read(NEW))
    expected = factors(fit(read(TABLE), row_weights=3).update_rows(read(NEW)))
    np.testing.assert_allclose(
        factors(model.update_rows(read(NEW), weights=3)), expected, atol=1e-4
    )


def test_training_goes_on_after_an_update(tmp_path):
    model = fit(read(TABLE), model_dir=tmp_path, max_sweeps=None).update_rows(read(NEW))
    whole = read(pd.concat([TABLE[TABLE["user"] != "u0003"], NEW]))
    model.fit(whole, steps=2)
    assert list(WALS.load(tmp_path).row_ids) == list(whole.row_ids)


def test_a_row_with_no_usable_entry_stays_as_it_is():
    model = fit(read(TABLE))
    before = factors(model)
    model.update_rows(read(NEW.assign(item=[1, 2, 3, 4, 5])), unknown="skip")
    np.testing.assert_array_equal(factors(model), before)
    with pytest.warns(ifn.InputWarning, match="under half"):
        model.update_cols(read(NEW[2:3]))


def test_updates_do_not_replace_what_another_model_has_saved(tmp_path):
    fit(data := read(TABLE), model_dir=tmp_path)
    stale = WALS.load(tmp_path).update_rows(read(NEW[:2]))
    WALS.load(tmp_path).update_rows(read(NEW[4:])).save(tmp_path)
    for call in (lambda: stale.fit(data, steps=2)), (lambda: stale.save(tmp_path)):
        with refused("repeat the updates"):
            call()
    again = WALS.load(tmp_path)
    for user in "ab":
        again.update_rows(read(NEW[:2].assign(user=user))).save(tmp_path)
    assert {"a", "b", "z"} <= set(WALS.load(tmp_path).row_ids)


def test_a_history_is_read_as_the_training_data_was(tmp_path):
    counted = {"value": None, "duplicates": "count"}
    fit(read(pd.concat([TABLE, TABLE[::3]]), damping="log", **counted)).save(tmp_path / "model")
    model, log = WALS.load(tmp_path / "model"), pd.DataFrame({"user": "a", "item": [0] + [50] * 9})
    with refused("damping='log'"):
        model.update_rows(read(log, **counted))
    served = tf.saved_model.load(model.export_saved_model(tmp_path / "export", 3))
    found = served.signatures["from_history"](history=tf.constant(log["item"]))["scores"][0]
    expected = model.recommend_new(read(log, damping="log", **counted), 3)["score"]
    np.testing.assert_allclose(found, expected, atol=1e-5)
    with refused("value="):
        fit(read(TABLE), biases=True).recommend_new(read(NEW, value=None))
