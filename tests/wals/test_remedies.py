"""Each case makes a mistake, reads the error's remedy, and then follows it."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import inputfns as ifn
from tests.wals.plain import fit, ratings, read

WALS = ifn.WALSMatrixFactorization
TABLE = ratings()
NEW_ITEM = pd.concat([TABLE, TABLE[:1].assign(item=5)])
WEIGHTS = pd.Series(1.0, TABLE["user"].unique()[::-1])
SPARSE = scipy.sparse.eye(3)


def train(shape=(30, 40), data=None, **options):
    return WALS(*shape, 2, **{"max_sweeps": 1, **options}).fit(data or read(TABLE))


def refit(data):
    return WALS(30, 40, 2).fit(read(TABLE), steps=1).fit(data, steps=1)


def exclude_pairs(row_and_col):
    square = pd.DataFrame({"a": [1, 2], "b": [3, 4]})
    model = fit(ifn.wals_input_fn(square, row="a", col="b"), 1)
    row, col = row_and_col
    return model.recommend([1], exclude=ifn.wals_input_fn(square, row=row, col=col))


CASES = {
    "Raise it": (
        lambda weight: train(row_weights=None, col_weights=None, unobserved_weight=weight),
        0,
        0.1,
    ),
    "Pass 1": (lambda weights: train(row_weights=weights), None, 1),
    "Give 0 or more": (lambda weight: train(row_weights=[weight] * 30), -1, 0),
    "Give finite numbers": (lambda x: train(col_init=np.full((40, 2), x)), np.nan, 1),
    "row_weights.sort_index()": (lambda w: train(row_weights=w), WEIGHTS, WEIGHTS.sort_index()),
    "max_sweeps=20": (lambda sweeps: train(max_sweeps=sweeps), None, 20),
    "swap num_rows and num_cols": (train, (40, 30), (30, 40)),
    "*input_fn.shape": (train, (31, 40), (30, 40)),
    "Leave out shard=": (lambda shard: train(data=read(TABLE, shard=shard)), (0, 2), None),
    "Scale down the values": (lambda x: fit(read(TABLE.assign(stars=x))), 1e30, 1.0),
    "Pass input_fn=wals_input_fn": (lambda f: WALS(30, 40, 2).fit(f(TABLE), 1), pd.DataFrame, read),
    "duplicates='sum'": (lambda x: read(pd.concat([TABLE] * 2), duplicates=x), "error", "sum"),
    "Add it to col_ids": (lambda x: read(NEW_ITEM, col_ids=[*{*TABLE["item"]}, x]), 6, 5),
    "Give each id once": (lambda x: read(TABLE, col_ids=[*{*TABLE["item"]}, x]), 0, 5),
    "Drop or fill": (lambda x: read(TABLE.assign(stars=x)), np.nan, 0.0),
    "Convert it to numbers": (lambda x: read(TABLE.assign(stars=x)), "1", 1),
    "scale it down": (lambda x: read(TABLE.assign(stars=x)), 1e300, 1e3),
    "weights of 0 or more": (lambda x: read(TABLE.assign(w=x), weight="w"), -1, 0),
    "Leave out 'row'": (lambda row: ifn.wals_input_fn(SPARSE, row=row), "user", None),
    "leave out weight=": (lambda name: read(TABLE, weight=name).dataset(), "stars", None),
    "leave out batch_size": (lambda size: read(TABLE, batch_size=size)(), 2, None),
    "leave out the others": (lambda table: refit(read(table)), NEW_ITEM, TABLE),
    "pass unknown='skip'": (lambda x: train().evaluate(read(NEW_ITEM), unknown=x), "error", "skip"),
    "Leave out its entries": (lambda table: [*train().predict(read(table))], NEW_ITEM, TABLE),
    "pass [id]": (lambda ids: train().recommend(ids), "u0001", ["u0001"]),
    "convert yours": (lambda item: train().similar_cols([item]), "10", 10),
    "one of each for every pair": (lambda ids: train().score(["u0001"], ids), [0, 10], [0]),
    "Swap row= and col=": (exclude_pairs, ("b", "a"), ("a", "b")),
    "pass row_weights=": (
        lambda weights: train(row_weights=np.ones(30)).recommend_new(
            read(TABLE[:3].assign(user="new")), row_weights=weights
        ),
        None,
        1,
    ),
}


@pytest.mark.parametrize("remedy", CASES)
def test_the_remedy_works(remedy):
    call, mistake, correction = CASES[remedy]
    with pytest.raises(ifn.InputError) as caught:
        call(mistake)
    assert remedy in caught.value.remedy
    call(correction)
