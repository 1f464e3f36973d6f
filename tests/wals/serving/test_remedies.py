"""Each case asks a model in a way that is refused, and then follows the error's remedy."""

import pandas as pd
import pytest

from tests.helpers import refused
from tests.wals.plain import fit, read

pytestmark = pytest.mark.slow

# Each user has seen two of the three items, so the one left is the only one to recommend.
TRAIN = pd.DataFrame({"user": list("aabb"), "item": [1, 2, 2, 3], "stars": 1.0})
TEST = pd.DataFrame({"user": list("ab"), "item": [3, 1], "stars": 1.0})


@pytest.fixture(scope="module")
def model():
    return fit(read(TRAIN))


# A part of the remedy, and the wrong test and exclude of `ranking_metrics`.
MISTAKES = {
    "Pass exclude=wals_input_fn(data, ...)": lambda: (read(TEST), dict(TRAIN)),
    "Pass the training input": lambda: (read(TEST),) * 2,
    "Convert them": lambda: (read(TEST), read(TRAIN.astype({"item": str}))),
    "Hold out entries of the training rows": lambda: (read(TEST.assign(user=["c", "d"])), None),
}


@pytest.mark.parametrize("remedy", MISTAKES)
def test_held_out_entries_are_ranked_without_the_training_input(model, remedy):
    test, exclude = MISTAKES[remedy]()
    with refused(remedy):
        model.ranking_metrics(test, 1, exclude=exclude)
    assert model.ranking_metrics(read(TEST), 1, exclude=read(TRAIN))["recall"] == 1


def test_evaluate_works_once_an_entry_is_left(model):
    with refused("Check its data and filters"):
        model.evaluate(read(TEST.assign(user=["c", "d"])), unknown="skip")
    error = model.score(["a"], [3]).item() - 1
    scores = model.evaluate(read(TEST.assign(user=["a", "d"])), unknown="skip")
    assert scores["rmse"] == pytest.approx(abs(error))
