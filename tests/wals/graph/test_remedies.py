"""Each case misuses a WALSModel, and then does what the error's remedy says."""

import re

import numpy as np
import pytest
import tensorflow as tf

import inputfns as ifn
from tests.wals.model_support import prepare, start, v1

pytestmark = pytest.mark.slow

INDICES, VALUES = [[0, 0], [1, 2]], [2.0, 4.0]


def solved(indices=INDICES, values=VALUES, shape=(2, 3), transposed=False, column=1.0, scale=1.0):
    """Return the best row factors where all column factors are alike: here, the rows' means."""
    with tf.Graph().as_default():
        model = ifn.WALSModel(
            2, 3, 1, 1.0, 0, "random", np.ones((3, 1)), row_weights=None, col_weights=None
        )
        fed = v1.sparse_placeholder(tf.float32)
        update = model.update_row_factors(fed, transpose_input=transposed)[0]
        with start(model) as session:
            session.run(model.col_factors[0].assign(np.full((3, 1), column, np.float32)))
            prepare(session, model, "row")
            return session.run(update, {fed: (indices, values, shape)}).ravel() * scale


TRANSPOSE = {"indices": np.fliplr(INDICES), "shape": (3, 2)}

# A part of the remedy, and the wrong and the right arguments of `solved`.
CASES = {
    "Give one of each": ({"values": [2.0]}, {}),
    "Change transpose_input": (TRANSPOSE, {**TRANSPOSE, "transposed": True}),
    "Number rows and columns from 0": ({"indices": np.add(INDICES, 1)}, {}),
    "Merge its entries": ({"indices": [[0, 0], *INDICES], "values": [0.5, 1.5, 4]}, {}),
    "Check row_init and col_init": ({"column": np.nan}, {"column": 1.0}),
    "Scale down the values": (
        {"values": np.multiply(VALUES, 1e37), "column": 1e-3},
        {"column": 1e-3, "scale": 1e-3},
    ),
}


@pytest.mark.parametrize("remedy", CASES)
def test_the_remedy_gives_the_factors(remedy):
    wrong, right = CASES[remedy]
    with pytest.raises(tf.errors.InvalidArgumentError, match=re.escape(remedy)):
        solved(**wrong)
    assert solved(**right) == pytest.approx([2 / 3, 4 / 3], rel=1e-4)


def test_a_model_is_built_in_a_graph_and_given_a_sparse_tensor():
    with pytest.raises(ifn.InputError, match=re.escape("`with tf.Graph().as_default():`")):
        ifn.WALSModel(2, 3, 1)
    with tf.Graph().as_default():
        model = ifn.WALSModel(
            2, 3, 1, 1.0, 0, "random", np.ones((3, 1)), row_weights=None, col_weights=None
        )
        dense = tf.ones([2, 3])
        with pytest.raises(ifn.InputError, match=r"tf\.sparse\.from_dense"):
            model.update_row_factors(dense)
        update = model.update_row_factors(tf.sparse.from_dense(dense))[0]
        with start(model) as session:
            prepare(session, model, "row")
            assert session.run(update).ravel() == pytest.approx([1, 1])
