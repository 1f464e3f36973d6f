import datetime
import decimal
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse

import inputfns as ifn
from inputfns.wals import resources
from tests.wals.plain import factors, fit, ratings, read

ROWS, COLS = ifn.WALSMatrixFactorization.INPUT_ROWS, ifn.WALSMatrixFactorization.INPUT_COLS
SMALL = pd.DataFrame({"user": list("caca"), "item": [9, 5, 2, 9], "stars": [1.0, 2, 0, 4]})


def triples(tensor):
    indices, values = np.asarray(tensor.indices).tolist(), np.asarray(tensor.values).tolist()
    return [(*index, value) for index, value in zip(indices, values, strict=True)]


def test_a_call_gives_both_sparse_tensors():
    data = read(SMALL)
    features, labels = data()
    assert (data.shape, list(data.row_ids), list(data.col_ids)) == ((2, 3), ["a", "c"], [2, 5, 9])
    assert labels is None
    assert triples(features[ROWS]) == [(0, 1, 2), (0, 2, 4), (1, 0, 0), (1, 2, 1)]
    assert triples(features[COLS]) == [(0, 1, 0), (1, 0, 2), (2, 0, 4), (2, 1, 1)]
    assert features[COLS].dense_shape.numpy().tolist() == [3, 2]


def test_batches_in_a_graph_keep_true_row_numbers_and_go_round():
    import tensorflow as tf

    data = read(SMALL, batch_size=2)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        features, _ = data()
        batches = [triples(session.run(features)[COLS]) for _ in range(3)]
    assert batches[0] == batches[2] == [(0, 1, 0), (1, 0, 2)]
    assert batches[1] == [(2, 0, 4), (2, 1, 1)]
    with pytest.raises(ifn.InputError, match=r"dataset\(\)"):
        data()


def test_unsorted_files_a_frame_and_scipy_give_the_same_factors(tmp_path):
    table = ratings()
    mixed = table.sample(frac=1, random_state=0)
    mixed[:100].to_parquet(tmp_path / "a.parquet")
    mixed[100:].to_parquet(tmp_path / "b.parquet")
    positions = [pd.factorize(mixed[name], sort=True)[0] for name in ("user", "item")]
    sparse = scipy.sparse.coo_matrix((mixed["stars"], positions))
    expected = factors(fit(read(table)))
    for data in read(tmp_path, batch_size=2), *map(ifn.wals_input_fn, [sparse, sparse.tocsc()]):
        np.testing.assert_array_equal(factors(fit(data)), expected)


@pytest.mark.parametrize(
    "ids",
    [
        [7, 2**40, 2**53, 2**53 + 1],
        np.array([-128, 0, 127], np.int8),
        np.array([3, 4, 6], np.uint64),
        np.array([1, 2**63, 2**64 - 1], np.uint64),
        ["007", "7", "é"],
        [b"\x00", b"\xff"],
        [-0.5, 2.25],
        [False, True],
        pd.Categorical(["a", "b"], categories=["z", "b", "a"]),
        pd.to_datetime(["2020-01-01", "2021-01-01"]).tz_localize("Asia/Tokyo"),
        pd.to_timedelta([1, 2], "s"),
        [datetime.time(1), datetime.time(2)],
        [datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)],
        [decimal.Decimal("1.10"), decimal.Decimal("2.25")],
        [uuid.UUID(int=1), uuid.UUID(int=2)],
    ],
    ids=lambda ids: repr(ids[-1]),
)
@pytest.mark.parametrize("budget", [1, 1 << 20])
def test_ids_of_any_type_come_back_from_model_dir(ids, budget, tmp_path):
    table = pd.DataFrame({"user": ids, "item": ids, "stars": 1.0})[::-1]
    data = read(pd.concat([table] * 20), duplicates="last", memory_budget=budget)
    fit(data, model_dir=tmp_path, regularization_coeff=0.01)
    model = ifn.WALSMatrixFactorization(*data.shape, 4, model_dir=tmp_path)
    best = model.recommend(ids, k=1)
    assert data.shape == (len(ids), len(ids))
    assert list(best["row_id"]) == list(best["col_id"]) == list(ids)
    assert len(model.recommend(data.row_ids, exclude=data)) == len(ids) * (len(ids) - 1)


@pytest.mark.parametrize("budget", [1, 1 << 20])
def test_text_ids_as_polars_gives_them(budget):
    users = pa.array(SMALL["user"].tolist(), pa.string_view())
    items = pa.array(["9", "5", "2"], pa.string_view())
    categories = pa.DictionaryArray.from_arrays(pa.array([0, 1, 2, 0], pa.uint32()), items)
    table = pa.table({"user": users, "item": categories, "stars": SMALL["stars"]})
    data = read(table, memory_budget=budget)
    assert (list(data.row_ids), list(data.col_ids)) == (["a", "c"], ["2", "5", "9"])
    np.testing.assert_array_equal(factors(fit(data)), factors(fit(read(SMALL))))


def test_given_ids_add_empty_rows():
    data = read(SMALL, row_ids=["c", "b", "a"])
    assert list(data.row_ids) == ["a", "b", "c"]
    assert [row for row, *_ in triples(data()[0][ROWS])] == [0, 0, 2, 2]


@pytest.mark.parametrize(("rule", "merged"), [("sum", 6), ("mean", 3), ("last", 2)])
def test_duplicates_merge_values_and_weights(rule, merged):
    table = pd.concat([SMALL, SMALL[3:].assign(stars=2.0)])
    once = SMALL.assign(stars=[1.0, 2, 0, merged])
    np.testing.assert_array_equal(
        factors(fit(read(table, weight="stars", duplicates=rule))),
        factors(fit(read(once, weight="stars"))),
    )


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (pd.concat([SMALL, SMALL[1:2]]), {}, r"\('a', 5\) is duplicated"),
        (SMALL.assign(stars=[1, np.nan, 1, 1]), {}, "'stars' is null or NaN at row 1"),
        (SMALL.assign(stars=[1, 1, 1e300, 1]), {}, "at row 2 .* not a finite float32"),
        (SMALL.assign(user=["a", "b", "c", None]), {}, "'user' is null or NaN at row 3"),
        (SMALL.assign(w=[1, -2, 1, 1]), {"weight": "w"}, "negative weight -2.0 at row 1"),
        (SMALL.assign(stars=list("1234")), {}, "Convert it to numbers"),
        (SMALL.assign(user=[[1], [2], [3], [4]]), {}, "cannot be sorted as ids"),
        (SMALL[:0], {}, "has no rows"),
        (SMALL, {"row": "usr"}, "Did you mean 'user'"),
        (SMALL, {"col": None}, "pass row= and col="),
        (SMALL, {"batch_size": 0}, "batch_size must be at least 1"),
        (SMALL, {"duplicates": "summ"}, "Did you mean 'sum'"),
        (SMALL, {"row_ids": ["a"]}, "unknown row id 'c'"),
        (SMALL, {"row_ids": ["a", "c", "a"]}, "repeats an id"),
        (SMALL, {"shard": (2, 2)}, "index from 0 to count - 1"),
        (SMALL, {"shard": True}, r"\(index, count\) or None"),
        (SMALL, {"memory_budget": "1GB"}, "in bytes"),
        ("no-such.parquet", {}, "no-such.parquet"),
        (np.eye(2), {}, "data is a ndarray"),
        (scipy.sparse.eye(2), {}, "Leave out 'row', 'col', 'value'"),
    ],
)
@pytest.mark.parametrize("budget", [1, 1 << 20])
def test_bad_input_is_named(data, options, message, budget):
    with pytest.raises(ifn.InputError, match=message):
        read(data, **{"memory_budget": budget, **options})


def test_nan_in_a_sparse_matrix_is_named():
    with pytest.raises(ifn.InputError, match=r"nan at \(0, 1\)"):
        ifn.wals_input_fn(scipy.sparse.csr_matrix([[1, np.nan]]))


def test_raw_ids_as_a_shape_are_refused_at_once(monkeypatch):
    monkeypatch.setattr(resources, "memory_bytes", lambda: 64 << 30)
    sparse = scipy.sparse.coo_matrix(([1, 1, 1], ([0, 5, 2**30], [1, 2, 3])), (2 * 10**9,) * 2)
    with pytest.raises(ifn.InputError, match=r"357\.6 GiB.*\n.* pass the table"):
        ifn.wals_input_fn(sparse)


def test_entry_weights_are_not_lost_in_sparse_tensors():
    with pytest.raises(ifn.InputError, match="cannot hold the entry weights"):
        read(SMALL, weight="stars")()


def test_a_transposed_shape_is_named():
    with pytest.raises(ifn.InputError, match="transposed"):
        ifn.WALSMatrixFactorization(3, 2, 2, max_sweeps=2).fit(input_fn=read(SMALL))
