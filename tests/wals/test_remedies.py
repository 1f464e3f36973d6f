"""Each case makes a mistake, reads the error's remedy, and then follows it."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorflow as tf

import inputfns as ifn
from tests.helpers import refused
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


def in_graph(values=((1.0, 2.0), (3.0, 4.0)), **options):
    with tf.Graph().as_default():
        arguments = {name: tf.constant(value) for name, value in options.items()}
        ifn.WALSModel(2, 2, 1, **arguments).update_row_factors(tf.sparse.from_dense(values))


def scatter(sharding_func):
    with tf.Graph().as_default():
        shards = ifn.WALSModel(2, 2, 1, num_row_shards=2).row_factors
        ifn.WALSModel.scatter_update(shards, [1], [[1.0]], sharding_func)


def from_reader(batches):
    return ifn.wals_input_fn(ifn.reader_input_fn(iter(batches).__next__), row="a", col="b")


def unweighted_history(row_weights):
    model = train(row_weights=None, col_weights=None)
    return model.recommend_new(read(TABLE), row_weights=row_weights)


IDS = {"a": np.arange(2), "b": np.arange(2)}

CASES = {
    "Give a scalar": (lambda value: in_graph(regularization=value), [0.1], 0.1),
    "Give a matrix": (in_graph, [1.0, 2.0], np.eye(2)),
    "Give real numbers": (in_graph, np.eye(2, dtype=complex), np.eye(2)),
    "Pass a sharding_func": (scatter, None, lambda rows: (rows, rows * 0)),
    "Give flat arrays": (from_reader, [IDS | {"b": np.arange(3)}], [IDS]),
    "Keep to one type": (
        from_reader,
        [IDS, IDS | {"b": np.ones(2)}],
        [IDS, IDS | {"b": IDS["b"] + 2}],
    ),
    "one of real numbers": (ifn.wals_input_fn, SPARSE.astype(complex), SPARSE),
    "an id for each position": (lambda x: read(TABLE, col_ids=[*{*TABLE["item"]}, x]), None, 5),
    "Did you mean 'global_step'": (
        lambda x: train().get_variable_value(x),
        "globalstep",
        "global_step",
    ),
    "Leave out row_weights": (unweighted_history, 1, None),
    "Raise it": (
        lambda weight: train(row_weights=None, col_weights=None, unobserved_weight=weight),
        0,
        0.1,
    ),
    "Pass 1": (lambda weights: train(row_weights=weights), None, 1),
    "Give 0 or more": (lambda weight: train(row_weights=[weight] * 30), -1, 0),
    "Give finite numbers": (lambda x: train(col_init=np.full((40, 2), x)), np.nan, 1),
    "row_weights.sort_index()": (lambda w: train(row_weights=w), WEIGHTS, WEIGHTS.sort_index()),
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
    with refused(remedy):
        call(mistake)
    call(correction)


def test_a_model_dir_that_cannot_be_made_is_replaced(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ifn.InputError, match="Choose another folder"):
        train(model_dir=tmp_path / "file" / "model")
    train(model_dir=tmp_path / "model")
    assert (tmp_path / "model" / "wals.npz").exists()


def test_options_for_reading_go_through_a_factory(tmp_path):
    (path := tmp_path / "t.csv").write_text('user,item,n\n1,1,"1,234"\n2,1,"5,678"\n')
    with pytest.raises(ifn.InputError, match=r"(?s)decimal=.*csv_input_fn\(paths, \.\.\.\)"):
        ifn.wals_input_fn(path, row="user", col="item", value="n")
    data = ifn.csv_input_fn(path, decimal=".", thousands=",")
    assert ifn.wals_input_fn(data, row="user", col="item", value="n").shape == (2, 1)
