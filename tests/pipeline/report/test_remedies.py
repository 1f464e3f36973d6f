"""Each case makes a mistake with `standardize`, and then does what the error's remedy says."""

import numpy as np
import pytest

import inputfns as ifn
from tests.helpers import refused

pytestmark = pytest.mark.slow

AGE = np.array([10.0, 30.0])


def data(age=AGE, **others):
    return ifn.numpy_input_fn({"age": age, **others}, shuffle=False)


def stats(**columns):
    return ifn.column_stats(data(**columns))


# A part of the remedy, and the wrong and the right way to make the transform.
CASES = {
    "standardize(column_stats(input_fn))": (
        lambda: ifn.standardize(data()),
        lambda: ifn.standardize(ifn.column_stats(data())),
    ),
    "Name one with columns=": (
        lambda: ifn.standardize(ifn.column_stats(data(word=["a", "b"]).replace(label="age"))),
        lambda: ifn.standardize(
            ifn.column_stats(data(word=["a", "b"]).replace(label="age")), columns=["age"]
        ),
    ),
    "exclude=['void']": (
        lambda: ifn.standardize(stats(void=AGE * np.nan)),
        lambda: ifn.standardize(stats(void=AGE * np.nan), exclude=["void"]),
    ),
    "standardize(stats, columns=[...])": (
        lambda: ifn.standardize(stats(height=AGE), columns=["age", "height"]),
        lambda: ifn.standardize(stats(height=AGE), columns=["age"]),
    ),
    "data of the same shape": (
        lambda: ifn.standardize(stats(age=np.ones((2, 3)))),
        lambda: ifn.standardize(stats()),
    ),
    "Did you mean 'age'": (
        lambda: ifn.standardize(stats(), ["agee"]),
        lambda: ifn.standardize(stats(), ["age"]),
    ),
    "Check its data": (
        lambda: ifn.standardize(ifn.column_stats(lambda: data()().take(0))),
        lambda: ifn.standardize(ifn.column_stats(lambda: data()().take(1))),
    ),
}


@pytest.mark.parametrize("remedy", CASES)
def test_the_remedy_gives_standard_scores(remedy):
    mistaken, mended = CASES[remedy]
    with refused(remedy):
        data().replace(transform=mistaken()).head()
    assert data().replace(transform=mended()).head()["age"].tolist() == [-1, 1]
