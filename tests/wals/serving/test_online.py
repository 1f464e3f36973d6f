"""Requests against many columns, in Python and in an export, which must not differ from NumPy."""

import itertools

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorflow as tf

import inputfns as ifn
from inputfns.wals.resources import limit_threads
from tests.wals.plain import fit, ratings, read

ROWS, COLS = 12, 150_000


@pytest.fixture(scope="module", params=["long-tailed", "gaussian", "tied"])
def large(request):
    """Return a model, its entries, and all its scores with those left out."""
    random = np.random.default_rng(0)
    cols = random.normal(size=(COLS, 8))
    cols *= random.lognormal(0, 1, (COLS, 1)) if request.param == "long-tailed" else 1
    # Whole numbers multiply without rounding, so their ties are exact.
    cols, rows = (
        each.round()
        for each in (
            cols * (1 if request.param == "tied" else 30),
            3 * random.normal(size=(ROWS, 8)),
        )
    )
    scores = rows @ cols.T
    seen = np.argsort(-scores)[:, :6:2].ravel()
    pairs = pd.DataFrame({"row_id": np.repeat(np.arange(ROWS), 3), "col_id": seen})
    scores[pairs["row_id"], seen] = -np.inf
    model = ifn.WALSMatrixFactorization(ROWS, COLS, 8, 0.1, 1.0, rows, cols)
    data = ifn.wals_input_fn(scipy.sparse.eye(ROWS, COLS, format="csr"))
    model.fit(data, steps=1)
    model._factors(0)[:] = rows  # In place of the solved ones.
    return model, pairs, scores


def best_of(scores, k=5):
    return np.argsort(-scores, kind="stable")[:, :k]


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("count", [1, 3, ROWS])
def test_python_gives_the_exact_best(large, count, threads):
    model, pairs, scores = large
    banned, scores = best_of(scores)[:, 1], scores[:count].copy()
    scores[:, banned] = -np.inf
    with limit_threads(threads):
        found = model.recommend(range(count), 5, pairs, exclude_cols=banned)
    assert found["col_id"].tolist() == best_of(scores).ravel().tolist()


def test_the_export_gives_the_exact_best(large, tmp_path):
    model, pairs, scores = large
    served = tf.saved_model.load(model.export_saved_model(tmp_path, 5, pairs))
    for rows in [0], [5], list(range(ROWS)):
        answer = served.signatures["serving_default"](row_ids=tf.constant(rows, tf.int64))
        assert answer["col_ids"].numpy().tolist() == best_of(scores[rows]).tolist()


def test_no_signature_changes_what_another_answers(tmp_path):
    model = fit(read(ratings()))
    served = tf.saved_model.load(model.export_saved_model(tmp_path, 3, exclude_cols=[20]))
    ids = tf.constant([10, 20, 50, 70], tf.int64)
    given = {
        "row_ids": tf.constant(["u0002"]),
        "history": ids[:2],
        "candidates": ids,
        "col_ids": ids,
    }

    def ask(name):
        signature = served.signatures[name]
        answer = signature(**{key: given[key] for key in signature.structured_input_signature[1]})
        return {key: each.numpy() for key, each in answer.items()}

    first = {name: ask(name) for name in served.signatures}
    for pair in itertools.permutations(first, 2):
        for name in pair:
            np.testing.assert_equal(ask(name), first[name])
    [rows], [cols] = model.get_row_factors(), model.get_col_factors()
    assert 20 not in first["with_candidates"]["col_ids"]
    np.testing.assert_array_equal(first["row_vectors"]["vectors"], rows[2:3])
    np.testing.assert_array_equal(first["col_vectors"]["vectors"], cols[[1, 2, 5, 7]])
    scores = first["history_vector"]["vectors"] @ cols[first["from_history"]["col_ids"][0] // 10].T
    np.testing.assert_allclose(scores, first["from_history"]["scores"], atol=1e-5)
    # A gather straight from a variable would make each later read copy all of it.
    assert "ResourceGather" not in str(served.graph.as_graph_def())


@pytest.mark.parametrize("form", ["dict", "frame", "series"])
def test_each_row_may_have_its_own_candidates(form):
    model = fit(data := read(ratings()))
    own = {"u0001": [30, 40, 50, 60, 9], "u0002": [70, 80, 90]}
    pairs = pd.DataFrame([(r, c) for r in own for c in own[r]], columns=["user", "item"])
    found = model.recommend(
        [*own, "u0003"],
        2,
        data,
        candidates={"dict": own, "frame": pairs, "series": pd.Series(own)}[form],
    )
    expected = pd.concat([model.recommend([r], 2, data, candidates=own[r]) for r in own])
    pd.testing.assert_frame_equal(found, expected.reset_index(drop=True), atol=1e-5)


def test_the_popular_columns_are_not_ranked_for_a_known_row(monkeypatch):
    model = fit(read(ratings()))
    monkeypatch.delattr("inputfns.wals.serving.recommender.popularity")
    assert len(model.recommend(["u0001"], 2, unknown="popular")) == 2


def test_embeddings_follow_a_vocabulary():
    model = fit(read(ratings()))
    vocabulary = ifn.Vocabulary([30, 7, 0])
    found, [cols] = model.col_embeddings(vocabulary), model.get_col_factors()
    np.testing.assert_array_equal(found[vocabulary.lookup([30, 0])], cols[[3, 0]])
    assert found.shape == (len(vocabulary), 4) and found.any(axis=1).sum() == 2
    users = ifn.Vocabulary(["u0002"], reserved=["<pad>"], hash_buckets=3)
    found = model.row_embeddings(users)
    np.testing.assert_array_equal(found[users.lookup(["u0002"])[0]], model.get_row_factors()[0][2])
    assert found.any(axis=1).sum() == 1
