"""`candidates`, `exclude` and `unknown` together, in Python and in the export; and `explain`."""

import functools
import os

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import given, settings, strategies as st

import inputfns as ifn
from tests.wals.plain import assert_peak_below, fit, ratings, read

TABLE = ratings(12, 15, 0.4)
USERS, ITEMS = [f"u{n:04}" for n in range(15)], list(range(0, 170, 10))
pairs = st.lists(st.tuples(st.sampled_from(USERS), st.sampled_from(ITEMS)), max_size=60).map(
    lambda each: pd.DataFrame(each, columns=["user", "item"])
)
some_items = st.lists(st.sampled_from(ITEMS), max_size=12)


@functools.cache
def trained():
    return fit(read(TABLE))


def by_hand(users, k, frames, candidates, unknown):
    model, counts, rows = trained(), TABLE["item"].value_counts(), []
    banned = {pair for frame in frames for pair in zip(frame["user"], frame["item"], strict=True)}
    for user in users:
        items = [each for each in model.col_ids if candidates is None or each in candidates]
        items = [each for each in items if (user, each) not in banned]
        if user in model.row_ids:
            items.sort(key=lambda item: -model.score([user], [item])[0])
        elif unknown == "popular":
            items.sort(key=lambda item: -counts[item])
        else:
            continue
        rows += [(user, item, rank + 1) for rank, item in enumerate(items[:k])]
    return rows


@pytest.mark.filterwarnings("ignore:the model knows none of the candidates")
@settings(max_examples=40)
@given(
    st.lists(st.sampled_from(USERS), max_size=5),
    st.integers(1, 16),
    st.lists(pairs, max_size=3),
    st.none() | some_items,
    st.sampled_from(["skip", "popular"]),
    st.booleans(),
)
def test_they_work_together(users, k, frames, candidates, unknown, on_disk):
    exclude = [
        read(each, value=None, duplicates="count", memory_budget=1)
        if on_disk and len(each)
        else each
        for each in frames
    ]
    got = trained().recommend(users, k, exclude, candidates=candidates, unknown=unknown)
    rows = list(got[["row_id", "col_id", "rank"]].itertuples(index=False))
    assert rows == by_hand(users, k, frames, candidates, unknown)
    assert list(got["score"].isna()) == [each not in trained().row_ids for each in got["row_id"]]


def answer(loaded, signature, **inputs):
    dtypes = {"row_ids": tf.string, "row_weight": tf.float32}
    tensors = {key: tf.constant(each, dtypes.get(key, tf.int64)) for key, each in inputs.items()}
    got = {key: each.numpy() for key, each in loaded.signatures[signature](**tensors).items()}
    real = np.arange(got["scores"].shape[1]) < got["counts"][:, None]
    assert (got["col_ids"][~real] == -1).all() and np.isneginf(got["scores"][~real]).all()
    return got["col_ids"][real], got["scores"][real]


def assert_same(served, expected):
    assert list(served[0]) == list(expected["col_id"])
    np.testing.assert_allclose(served[1], expected["score"], atol=1e-4)


@pytest.mark.parametrize(
    ("unknown", "stocked"),
    [pytest.param("skip", None, marks=pytest.mark.slow), ("popular", ITEMS[2:])],
)
def test_the_export_gives_the_same_answers(tmp_path, unknown, stocked):
    model, exclude = trained(), [read(TABLE), ratings(14, 17, seed=1)]
    folder = model.export_saved_model(tmp_path, 4, exclude, candidates=stocked, unknown=unknown)
    loaded, options = tf.saved_model.load(os.fsdecode(folder)), {"unknown": unknown}
    expected = model.recommend(USERS, 4, exclude, candidates=stocked, **options)
    assert_same(answer(loaded, "serving_default", row_ids=USERS), expected)
    for asked in ([50, 0, 50, 160, 20], ITEMS, []):
        both = [each for each in asked if each in (stocked or ITEMS)]
        expected = model.recommend(USERS, 4, exclude, candidates=both, **options)
        assert_same(answer(loaded, "with_candidates", row_ids=USERS, candidates=asked), expected)
        for history in ([30, 999, 70, 30], [999]):
            visit = read(pd.DataFrame({"user": 0, "item": history}), value=None, duplicates="count")
            got = answer(loaded, "from_history_with_candidates", history=history, candidates=asked)
            assert_same(got, model.recommend_new(visit, 4, candidates=both, **options))
    assert len(answer(loaded, "from_history", history=[])[0]) == 4 * (unknown == "popular")


def test_a_history_is_solved_under_the_models_own_weights(tmp_path):
    weights = {"row_weights": np.arange(12.0), "col_weights": np.arange(15.0) / 5}
    model = fit(read(TABLE), 20, regularization_exponent=0.5, **weights)
    loaded = tf.saved_model.load(os.fsdecode(model.export_saved_model(tmp_path)))
    visit = read(pd.DataFrame({"user": "new", "item": [20, 90]}), value=None)
    got = answer(loaded, "from_history", history=[90, 20], row_weight=3)
    assert_same(got, model.recommend_new(visit, row_weights=3))
    with pytest.raises(
        tf.errors.InvalidArgumentError, match=r"unknown col id.*Export with unknown="
    ):
        answer(loaded, "from_history", history=[5], row_weight=3)


def test_the_columns_of_a_frame_are_found_by_name_also_after_load(tmp_path):
    trained().save(tmp_path)
    model = ifn.WALSMatrixFactorization.load(tmp_path)
    expected = model.recommend(exclude=read(TABLE))
    assert set(expected["row_id"]) == set(model.row_ids)
    renamed = TABLE.set_axis(["a", "b", "c"], axis=1)
    for frame in (TABLE[["item", "user"]], TABLE, renamed[["a", "b"]]):
        pd.testing.assert_frame_equal(model.recommend(exclude=frame), expected)
    with pytest.raises(ifn.InputError, match=r"which columns.*\nPass just those two"):
        model.recommend(exclude=renamed)
    first, both = model.recommend(k=1), model.recommend(k=2)
    assert list(model.recommend(k=1, exclude=first)["col_id"]) == list(both["col_id"][1::2])


def test_ids_of_another_type_are_not_taken_for_unknown_ones():
    model = trained()
    for ask in (
        lambda: model.recommend([1], unknown="popular"),
        lambda: model.recommend(USERS[:1], candidates=[0, "10"]),
        lambda: model.score(USERS[:1], ["10"], unknown="skip"),
    ):
        with pytest.raises(ifn.InputError, match="convert yours"):
            ask()
    with pytest.raises(ifn.InputError, match="Pass unknown='skip' to get NaN"):
        model.score(["new"], [0])
    scores = model.score(["new", USERS[0], USERS[0]], [0, 0, 1], unknown="skip")
    np.testing.assert_array_equal(scores, [np.nan, *model.score(USERS[:1], [0]), np.nan])


def test_similar_columns_and_new_rows_take_candidates():
    model, chosen = trained(), {0, 30, 60, 999}
    every = model.similar_cols([0], 20).query("similar_id in @chosen")
    assert list(model.similar_cols([0], candidates=chosen)["similar_id"]) == list(
        every["similar_id"]
    )
    visit = pd.DataFrame({"user": "new", "item": [0, 30], "stars": 1})
    got = model.recommend_new(read(visit[:1]), candidates=chosen, exclude=visit[1:])
    assert list(got["col_id"]) == [60]
    with pytest.warns(UserWarning, match="knows none of the candidates"):
        assert model.recommend(candidates=[999]).empty


@pytest.mark.parametrize("unknown", ["miss", "skip", "popular"])
def test_the_baseline_is_the_ranking_by_entries(unknown):
    held = ratings(15, 15, 0.2, seed=3)
    got = trained().ranking_metrics(read(held), 3, TABLE, unknown=unknown, baseline=True)
    order, hits = (
        TABLE["item"].value_counts().sort_index().sort_values(ascending=False, kind="stable"),
        [],
    )
    for user, items in held.groupby("user")["item"]:
        best = order.drop(TABLE["item"][TABLE["user"] == user]).index[:3]
        if user in trained().row_ids or unknown != "skip":
            hits.append(
                items.isin(best).mean() * (user in trained().row_ids or unknown == "popular")
            )
    assert got["popular_recall"] == pytest.approx(np.mean(hits)) != got["recall"]
    assert got["rows"] == len(hits) and got["unknown_rows"] == 3


@pytest.mark.parametrize("options", [{}, {"regularization_exponent": 1, "col_weights": 3}])
def test_the_contributions_sum_to_the_score(options):
    data = read(TABLE.assign(trust=np.arange(len(TABLE)) % 3), weight="trust")
    model = fit(data, max_sweeps=200, **options)
    best = model.recommend_new(data, 1).iloc[4]
    parts = model.explain(best["row_id"], best["col_id"], data)
    assert sorted(parts["col_id"]) == list(TABLE["item"][TABLE["user"] == best["row_id"]])
    assert parts["contribution"].is_monotonic_decreasing
    total = pytest.approx(parts["contribution"].sum(), rel=1e-3)
    assert best["score"] == total == model.score([best["row_id"]], [best["col_id"]])[0]
    with pytest.raises(ifn.InputError, match="Pass a history that has its entries"):
        model.explain("new", 0, data)


def test_memory_follows_the_answer_and_not_the_matrix():
    random = np.random.default_rng(0)
    table = pd.DataFrame({"user": np.arange(40_000) // 2, "item": random.permutation(40_000) // 4})
    model = fit(data := read(table, value=None, duplicates="count"), max_sweeps=1)
    ask = functools.partial(model.recommend, range(22_000), 2, [data, data], unknown="popular")
    assert_peak_below(16 << 20, lambda: ask(candidates=range(9000)))


@pytest.mark.parametrize("budget", [1, 1 << 20])
def test_counting_duplicates_gives_the_value_one_and_the_summed_weight(budget):
    log = TABLE[["user", "item"]].sample(300, replace=True, random_state=0).assign(seconds=0.5)
    with pytest.raises(ifn.InputError, match="\nPass duplicates='count'"):
        read(log, value=None, memory_budget=budget)
    with pytest.raises(ifn.InputError, match="\nPass weight='seconds'"):
        read(log, value="seconds", duplicates="count")
    sums = log.groupby(["user", "item"], as_index=False)["seconds"].agg(["size", "sum"])
    for weight, total in [(None, "size"), ("seconds", "sum")]:
        counted = read(log, value=None, weight=weight, duplicates="count", memory_budget=budget)
        expected = fit(read(sums, value=None, weight=total))
        pd.testing.assert_frame_equal(fit(counted).history, expected.history)
    with pytest.raises(ifn.InputError, match="or use duplicates='last'"):
        read(log, value=None, duplicates="count").dataset()
    assert read(log, value=None, duplicates="last").dataset() is not None


def test_entries_that_are_all_excluded_get_a_warning():
    data, some = read(TABLE), read(TABLE[::3])
    with pytest.warns(UserWarning, match="every pair of test is also in exclude"):
        trained().ranking_metrics(some, exclude=data)
    with pytest.warns(UserWarning, match="leave out validation"):
        ifn.WALSMatrixFactorization(12, 15, 2, max_sweeps=2).fit(data, validation=some)
    assert trained().ranking_metrics(some, exclude=TABLE.drop(TABLE.index[::3]))["recall"] > 0
    with pytest.raises(ifn.InputError, match=r"exclude cannot be read.*\n.*one type"):
        trained().recommend(exclude=pd.DataFrame({"user": "u0001", "item": [0, "10"]}))
