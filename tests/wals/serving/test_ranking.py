import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st

import inputfns as ifn
from inputfns.wals.inputs import adapter
from inputfns.wals.inputs.input_fn import matrix_of
from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.serving.ranking import Ranker
from tests.wals.plain import assert_peak_below, fit, ratings, read, solve


@settings(max_examples=40)
@given(st.integers(1, 600), st.integers(1, 1200), st.integers(1, 20), st.integers(1, 30))
def test_top_matches_a_stable_sort(num_rows, num_cols, dimension, k):
    random = np.random.default_rng(0)
    u, v = (random.integers(-3, 4, (n, dimension)).astype("f") for n in (num_rows, num_cols))
    cols, scores = Ranker(v).top(u, np.arange(num_rows), k)
    np.testing.assert_array_equal(cols, np.argsort(-u @ v.T, kind="stable")[:, :k])
    np.testing.assert_array_equal(scores, np.take_along_axis(u @ v.T, cols, 1))


@pytest.mark.parametrize("k", [3, 1000])
@pytest.mark.parametrize("other_ids", [False, True])
def test_recommend_gives_the_best_unseen_columns(k, other_ids):
    table = ratings()
    data = read(table)
    model = fit(data)
    if other_ids:
        strangers = pd.DataFrame({"user": ["a", "u0007"], "item": [10, 15], "stars": 1.0})
        table = pd.concat([table[(table["user"] != "u0002") & (table["item"] > 50)], strangers])
    users = ["u0007", "u0002", "u0029"]
    result = model.recommend(users, k, exclude=read(table))
    assert list(result) == ["row_id", "col_id", "score", "rank"]
    assert list(result["row_id"].unique()) == users
    for user, got in result.groupby("row_id"):
        unseen = np.setdiff1d(data.col_ids, table["item"][table["user"] == user])
        scores = model.score([user] * len(unseen), unseen)
        best = np.argsort(-scores)[:k]
        assert list(got["col_id"]) == list(unseen[best])
        assert list(got["rank"]) == list(range(1, len(best) + 1))
        np.testing.assert_allclose(got["score"], scores[best], atol=1e-5)


def test_score_is_the_product_of_the_factors():
    model = fit(read(ratings()))
    (u,), (v,) = model.get_row_factors(), model.get_col_factors()
    scores = model.score(["u0003", "u0000"], [50, 390])
    np.testing.assert_allclose(scores, [u[3] @ v[5], u[0] @ v[39]], atol=1e-6)
    assert len(model.score([], [])) == len(model.recommend([])) == 0


def test_bad_questions_are_named():
    table = pd.DataFrame({"user": list("aab"), "item": [7, 2**40, 2**53 + 1], "stars": 1})
    model = fit(read(table))
    for ask, message in [
        (lambda: model.recommend(["c"]), "unknown row id 'c'"),
        (lambda: model.score(["a"], ["7"]), "unknown col id '7'"),
        (lambda: model.score(["a"], [float(2**53)]), "unknown col id"),
        (lambda: model.score(["a", "b"], [7]), "2 row ids and 1 col ids"),
        (lambda: model.similar_cols([8]), "unknown col id 8"),
        (lambda: model.recommend_new(table), "history must come from"),
        (lambda: model.recommend_new(read(table), row_weights=-1), "row_weights"),
        (lambda: model.ranking_metrics(read(table), unknown="drop"), "'miss'"),
        (lambda: model.ranking_metrics(read(table.assign(item=[1, 2, 3]))), "no entry whose"),
        (lambda: model.ranking_metrics(same := read(table), exclude=same), "exclude is test"),
        (lambda: model.recommend("a"), r"pass \[id\]"),
        (lambda: model.recommend(["a"], k=0), "k must be at least 1"),
        (lambda: model.recommend(["a"], exclude={"a": 7}), "must come from wals_input_fn"),
        (lambda: model.recommend(["a"], exclude=read(table.astype({"item": str}))), "Convert"),
        (lambda: ifn.WALSMatrixFactorization(2, 3, 4).recommend(["a"]), "Call fit first"),
    ]:
        with pytest.raises(ifn.InputError, match=message):
            ask()


def test_large_ids_survive_load_and_k_may_exceed_the_unseen(tmp_path):
    data = read(pd.DataFrame({"user": list("aab"), "item": [7, 2**40, 2**53 + 1], "stars": 1}))
    fit(data, model_dir=tmp_path)
    model = ifn.WALSMatrixFactorization.load(tmp_path)
    for best in (model.recommend(["a", "b"], 5, data), model.recommend_new(data, 5)):
        assert best.groupby("row_id")["col_id"].agg(set).tolist() == [{2**53 + 1}, {7, 2**40}]
    assert set(model.similar_cols([7])["similar_id"]) == {2**40, 2**53 + 1}
    assert model.ranking_metrics(data, 3)["recall"] == 1
    with pytest.raises(ifn.InputError, match="unknown row id 'c'"):
        model.similar_rows(["c"])


@pytest.mark.parametrize("side", ["row", "col"])
def test_similar_ids_have_the_highest_cosines_after_each_fit(side):
    data = read(ratings())
    ids = getattr(data, f"{side}_ids")
    model = ifn.WALSMatrixFactorization(*data.shape, 4, regularization_coeff=0.5)
    for _ in range(2):
        (factors,) = getattr(model.fit(data, steps=2), f"get_{side}_factors")()
        units = factors / np.linalg.norm(factors, axis=1, keepdims=True)
        cosines = (units @ units.T - 3 * np.eye(len(ids)))[[5, 2]]
        got = getattr(model, f"similar_{side}s")(ids[[5, 2]], 4)
        assert list(got) == [f"{side}_id", "similar_id", "score", "rank"]
        assert list(got["similar_id"]) == list(ids[np.argsort(-cosines)[:, :4].ravel()])
        np.testing.assert_allclose(got["score"], -np.sort(-cosines)[:, :4].ravel(), atol=1e-5)


def test_a_row_of_zeros_is_similar_to_nothing():
    table = pd.DataFrame({"user": [0, 2], "item": [0, 2], "stars": 1})
    model = fit(read(table, row_ids=range(3), col_ids=range(3)))
    for got in (model.similar_rows([1, 0, 2]), model.similar_cols([1, 0, 2])):
        assert list(got["similar_id"][:2]) == [0, 2]
        assert list(got["score"][:2]) == [0, 0]
        assert len(got) == 6 and np.isfinite(got["score"]).all()


@pytest.mark.parametrize(("given", "row_weight"), [(None, 7), (2, 2), ([3, 1], 3)])
def test_a_new_row_is_solved_with_the_objective_of_the_model(given, row_weight):
    col_weights = np.linspace(1, 2, 40)
    model = fit(read(ratings()), row_weights=7, col_weights=col_weights, regularization_exponent=1)
    table = pd.DataFrame({"user": [1, 1, 1, 2], "item": [15, 20, 50, 15], "stars": [1, 4, 2, 1]})
    history = read(table.assign(weight=[9, 2, 3, 9]), weight="weight")
    with pytest.raises(ifn.InputError, match=r"unknown col id 15.*\n.*unknown='skip'"):
        model.recommend_new(history)
    got = model.recommend_new(history, 100, row_weights=given, unknown="skip")
    values, weights = np.zeros((2, 1, 40))
    values[0, [2, 5]], weights[0, [2, 5]] = [4, 2], [2, 3]
    (v,) = model.get_col_factors()
    (u,) = solve(values, 0.1 + row_weight * col_weights * weights, v, 0.5 * (2 + 0.1 * 40))
    best = [col for col in np.argsort(-v @ u) if col not in (2, 5)]
    assert set(got["row_id"]) == {1}
    assert list(got["col_id"] // 10) == best
    np.testing.assert_allclose(got["score"], v[best] @ u, atol=1e-4)


def test_a_known_row_keeps_its_own_weight_and_a_new_one_needs_one():
    table = ratings()
    model = fit(data := read(table), row_weights=np.arange(1, 31), max_sweeps=5)
    again = model.recommend_new(read(table[table["user"] > "u0020"]))
    expected = model.recommend(data.row_ids[21:], exclude=data)
    pd.testing.assert_frame_equal(again, expected, atol=1e-4)
    with pytest.raises(ifn.InputError, match="pass row_weights="):
        model.recommend_new(read(table.replace("u0000", "new")))


def plain_metrics(model, train, test, k, skip):
    known = test["user"].isin(train["user"]) & test["item"].isin(train["item"])
    items, results = np.unique(train["item"]), []
    for user, held in (test[known] if skip else test).groupby("user")["item"]:
        seen, hits = train["item"][train["user"] == user], np.zeros(k)
        if len(seen):
            unseen = np.setdiff1d(items, seen)
            best = unseen[np.argsort(-model.score([user] * len(unseen), unseen))[:k]]
            hits[: len(best)] = np.isin(best, held)
        ranks, most = np.flatnonzero(hits) + 1, min(k, len(held))
        ndcg = sum(1 / np.log2(ranks + 1)) / sum(1 / np.log2(np.arange(most) + 2))
        average = sum((found + 1) / rank for found, rank in enumerate(ranks)) / most
        results.append([hits.sum() / len(held), hits.mean(), ndcg, average, hits.any()])
    names = ["recall", "precision", "ndcg", "map", "hit_rate"]
    return dict(zip(names, np.mean(results, 0), strict=True)) | {
        "rows": len(results),
        "unknown_rows": len(set(test["user"]) - set(train["user"])),
        "unknown_entries": sum(~known),
    }


def in_passing_blocks(data, size):
    """Make an input give blocks of `size` rows, each spoilt once the next is asked for."""
    matrix = matrix_of(data, "data")
    ((_, whole),) = matrix.blocks(0)

    def blocks(side, start=0):
        for first in range(start - start % size, whole.shape[0], size):
            part = whole.slice(first, first + size)
            part = CSRBlock(part.indptr, part.indices.copy(), part.values, None, part.num_cols)
            yield slice(first, first + part.shape[0]), part
            part.indices[:] = 0

    matrix.blocks = blocks
    return data


@pytest.mark.parametrize("unknown", ["miss", "skip"])
@pytest.mark.parametrize("k", [1, 5, 60])
@pytest.mark.parametrize("blocks", [False, True])
def test_metrics_match_a_plain_version(k, unknown, blocks, monkeypatch):
    train, test = ratings(), ratings(35, 50, 0.1, seed=1)
    test = test[(test["user"] != "u0003") | (test["item"] >= 400)]
    model, seen, held = fit(read(train)), read(train), read(test, row_ids=[*{*test["user"]}, "x"])
    if blocks:
        monkeypatch.setattr(adapter, "_SELECTION_ENTRIES", 14)
        seen, held = in_passing_blocks(seen, 4), in_passing_blocks(held, 7)
    got = model.ranking_metrics(held, k, seen, unknown=unknown)
    assert got["unknown_rows"] and got["recall"]
    assert got == pytest.approx(plain_metrics(model, train, test, k, unknown == "skip"))


def test_blocks_give_the_same_recommendations():
    model, whole = fit(read(ratings())), read(ratings(25, seed=1))
    parts, users = in_passing_blocks(read(ratings(25, seed=1)), 4), ["u0021", "u0029", "u0006"] * 2
    assert model.recommend(users, 40, parts).equals(model.recommend(users, 40, whole))
    pd.testing.assert_frame_equal(model.recommend_new(parts), model.recommend_new(whole))


def test_memory_follows_neither_the_scores_nor_the_exclusions(monkeypatch):
    monkeypatch.setattr(adapter, "_SELECTION_ENTRIES", 5000)
    table = ratings(1000, 1000, 0.5)
    model, test = fit(data := read(table), max_sweeps=2), read(table[::2])
    expected = model.ranking_metrics(test, 3, data)

    def ask():
        assert model.ranking_metrics(test, 3, data) == expected
        model.recommend(data.row_ids, 3, data)

    assert_peak_below(2 * len(table), ask)
