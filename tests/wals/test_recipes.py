"""The recipes of docs/wals.md, run as they are written there, on MovieLens."""

import re

import numpy as np
import pandas as pd
import pytest

import inputfns as ifn
from tests.test_docs import DOCS, script_of

pytestmark = pytest.mark.slow
PAGE = DOCS / "wals.md"


@pytest.fixture
def page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(script_of(PAGE, tmp_path).read_text(), names := {})
    return names


@pytest.fixture(scope="module")
def table(public_data):
    names = ["user", "film", "stars", "time"]
    return pd.read_csv(public_data / "movielens-small/ratings.csv", header=0, names=names)


def recalls(model, train, test, col):
    train, test = (ifn.wals_input_fn(each, row="user", col=col) for each in (train, test))
    metrics = model.ranking_metrics(test, 20, train, baseline=True)
    print(metrics["recall"], metrics["popular_recall"])
    return metrics["recall"], metrics["popular_recall"]


def test_clicks_beat_the_most_popular(page, table):
    is_late = table.groupby("user")["time"].rank(method="first", pct=True) > 0.8
    train = table[~is_late]
    ours, popular = recalls(page["fit_clicks"](train), train, table[is_late], "film")
    assert ours > 1.5 * popular


def test_play_counts_of_any_size_do_as_well_as_ignoring_them(page, table, public_data):
    films = pd.read_csv(
        public_data / "movielens-small/movies.csv", header=0, names=["film", "title", "song"]
    )
    counts = table.merge(films).groupby(["user", "song"]).size().rename("plays").reset_index()
    is_held_out = np.random.default_rng(0).random(len(counts)) < 0.2

    def recall(plays):
        train = counts.assign(plays=plays)[~is_held_out]
        return recalls(page["fit_plays"](train), train, counts[is_held_out], "song")

    ignoring, popular = recall(1)
    assert recall(counts["plays"])[0] > ignoring > 1.15 * popular
    assert recall(100 * counts["plays"])[0] > 0.98 * ignoring


def test_biases_beat_the_best_model_without_them(page, table):
    folds = np.random.default_rng(0).permutation(len(table)) % 5

    def rmse(is_centred=False, **changes):
        errors = []
        for fold in range(5):
            train, test = table[folds != fold], table[folds == fold]
            mean = train["stars"].mean()
            model = page["fit_ratings"](
                train.assign(stars=train["stars"] - mean * is_centred), **changes
            )
            scores = model.score(test["user"], test["film"], unknown="skip") + mean * is_centred
            scores = np.nan_to_num(scores, nan=mean).clip(0.5, 5)
            errors.append(np.sqrt(np.mean((scores - test["stars"]) ** 2)))
        print(changes, np.mean(errors))
        return np.mean(errors)

    plain = [(0, 12), (0.5, 1.3), (1, 0.11), (1, 0.13), (1, 0.15)]
    without = min(
        rmse(True, biases=False, regularization_exponent=power, regularization_coeff=size)
        for power, size in plain
    )
    assert rmse() < without - 0.02
    assert rmse(regularization_exponent=0, regularization_coeff=15) < without  # As in the README.


def test_a_faiss_index_finds_what_recommend_does(page):
    pytest.importorskip("faiss")
    [block] = re.findall(r"```python title=.*?\n(.*?)```", PAGE.read_text(), re.DOTALL)
    exec(block, page)
    assert page["places"].shape == (1, 2)
