"""A mean and biases beside the factors."""

import itertools

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import inputfns as ifn
from tests.wals.plain import factors, fit, ratings, read

TABLE = ratings().assign(stars=lambda t: t["stars"] / 4 + t["item"] / 100 + 2)


def all_scores(model):
    pairs = list(itertools.product(model.row_ids, model.col_ids))
    return model.score(*map(list, zip(*pairs, strict=True))).reshape(len(model.row_ids), -1)


def test_with_no_factors_to_speak_of_it_is_ridge_regression():
    model = fit(read(TABLE), biases=True, regularization_coeff=1e6)
    design = pd.get_dummies(TABLE[["user", "item"]].astype("category")).to_numpy(float)
    mean = TABLE["stars"].mean()
    system = design.T @ design + 5 * np.eye(design.shape[1])
    expected = mean + design @ np.linalg.solve(system, design.T @ (TABLE["stars"] - mean))
    np.testing.assert_allclose(model.score(TABLE["user"], TABLE["item"]), expected, atol=2e-3)


def test_every_answer_includes_them(tmp_path):
    model = fit(data := read(TABLE), biases=True, max_sweeps=61)
    scores, best = all_scores(model), model.recommend(k=3)
    np.testing.assert_allclose(best["score"], -np.sort(-scores)[:, :3].ravel(), atol=1e-5)
    errors = model.score(TABLE["user"], TABLE["item"]) - TABLE["stars"]
    assert model.evaluate(data)["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-3)
    new = model.recommend_new(data, 3)
    pd.testing.assert_frame_equal(new, model.recommend(k=3, exclude=data), atol=1e-3)
    parts = model.explain(new["row_id"][0], new["col_id"][0], data)
    assert parts["contribution"].sum() == pytest.approx(new["score"][0], abs=1e-4)
    model.save(tmp_path / "model")
    loaded = ifn.WALSMatrixFactorization.load(tmp_path / "model")
    np.testing.assert_array_equal(all_scores(loaded), scores)
    served = tf.saved_model.load(model.export_saved_model(tmp_path / "export", 3))
    answer = served.signatures["serving_default"](row_ids=tf.constant(list(model.row_ids)))
    np.testing.assert_allclose(answer["scores"].numpy().ravel(), best["score"], atol=1e-5)
    visitor = pd.DataFrame({"user": "new", "item": [0, 10, 300], "stars": [1.0, 5, 2]})
    answer = served.signatures["from_history"](
        history=tf.constant(visitor["item"]), values=tf.constant(visitor["stars"], tf.float32)
    )
    expected = model.recommend_new(read(visitor), 3)["score"]
    np.testing.assert_allclose(answer["scores"][0], expected, atol=1e-4)


def test_a_refresh_takes_new_ids():
    old = fit(read(TABLE[TABLE["user"] > "u0003"]), biases=True, max_sweeps=40)
    new = fit(read(TABLE), biases=True, warm_start_from=old, max_sweeps=6)
    scratch = fit(read(TABLE), biases=True, max_sweeps=40)
    assert new.history["loss"].iloc[-1] < 1.03 * scratch.history["loss"].iloc[-1]


def test_a_resumed_fit_equals_one_left_alone(tmp_path):
    fit(read(TABLE), biases=True, max_sweeps=3, model_dir=tmp_path)
    resumed = fit(read(TABLE), biases=True, max_sweeps=6, model_dir=tmp_path)
    expected = fit(read(TABLE), biases=True, max_sweeps=6)
    np.testing.assert_allclose(all_scores(resumed), all_scores(expected), atol=1e-5)


@pytest.mark.slow
def test_a_cluster_gives_the_same(client):
    model, expected = (fit(read(TABLE), biases=True, client=each) for each in (client, None))
    np.testing.assert_allclose(factors(model), factors(expected), atol=1e-4)
    pd.testing.assert_frame_equal(
        pd.concat(model.recommend(k=2).collect(), ignore_index=True),
        expected.recommend(k=2),
        atol=1e-4,
    )
