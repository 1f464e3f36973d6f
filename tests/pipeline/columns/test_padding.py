import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf
from hypothesis import given, settings, strategies as st

import inputfns as ifn
from tests.helpers import batches

KINDS = {
    "numbers": (pa.int32(), lambda n: n, -1, -1),
    "text": (pa.string(), str, "?", "?"),
    "pairs": (pa.list_(pa.float32(), 2), lambda n: [n, -n], None, [0, 0]),
    "pairs of text": (pa.list_(pa.string(), 2), lambda n: [str(n), "é"], None, ["", ""]),
}


@settings(max_examples=40)
@given(
    st.lists(st.lists(st.integers(1, 9), max_size=5), min_size=1, max_size=6),
    st.sampled_from(list(KINDS)),
    st.integers(1, 4),
    st.sampled_from(["first", "last"]),
)
def test_padded_cuts_and_fills_each_list(lists, kind, length, keep):
    value_type, make, value, pad = KINDS[kind]
    lists = [[make(number) for number in each] for each in lists]
    table = pa.table({"x": pa.array(lists, pa.list_(value_type))})
    fn = ifn.arrow_input_fn(table, batch_size=4, ragged={"x": ifn.Padded(length, value, keep)})
    kept = [each[:length] if keep == "first" else each[-length:] for each in lists]
    found = [row for batch in fn.as_numpy_iterator() for row in batch["x"].tolist()]
    assert found == [each + [pad] * (length - len(each)) for each in kept]


def test_each_column_has_its_own_form_and_padded_is_static():
    table = pa.table({name: [[1], [2, 3, 4]] for name in "abcd"} | {"s": [["x"], []]})
    forms = {"a": ifn.Padded(2), "b": "padded", "c": "sparse", "s": ifn.Padded(1)}
    fn = ifn.arrow_input_fn(table, ragged=forms, batch_size=2, remainder="drop")
    assert fn.element_spec == {
        "a": tf.TensorSpec([2, 2], tf.int64),
        "b": tf.TensorSpec([2, None], tf.int64),
        "c": tf.SparseTensorSpec([2, None], tf.int64),
        "d": fn.replace(ragged=None).element_spec["d"],
        "s": tf.TensorSpec([2, 1], tf.string),
    }
    assert batches(fn.replace(columns=["a", "b", "s"], pad_value=9)()) == [
        {"a": [[1, 9], [2, 3]], "b": [[1, 9, 9], [2, 3, 4]], "s": [[b"x"], [b""]]}
    ]


def test_rows_of_one_length_can_be_padded_too():
    fn = ifn.numpy_input_fn({"x": np.eye(2)}, shuffle=False, ragged={"x": ifn.Padded(3)})
    assert batches(fn()) == [{"x": [[1, 0, 0], [0, 1, 0]]}]


def test_lists_within_lists_are_refused_and_the_remedy_works():
    fn = ifn.arrow_input_fn(pa.table({"x": [[[1], [2, 3]]]}))
    with pytest.raises(ifn.InputError, match=r"ragged=\{'x': 'padded'\}"):
        fn.replace(ragged=ifn.Padded(2))
    assert batches(fn.replace(ragged={"x": "padded"})()) == [{"x": [[[1, 0], [2, 3]]]}]


def padding_share(fn):
    found = [batch["history"] for batch in fn.as_numpy_iterator()]
    return sum((each == 0).sum() for each in found) / sum(each.size for each in found)


def test_buckets_leave_little_padding_on_movielens_histories(public_data):
    """A history is what its user had rated by then, for every tenth rating."""
    ratings = pd.read_csv(public_data / "movielens-small" / "ratings.csv").sort_values("timestamp")
    users = [each.to_numpy() for _, each in ratings.groupby("userId")["movieId"]]
    table = pa.table({"history": [each[:end] for each in users for end in range(1, len(each), 10)]})
    fn = ifn.arrow_input_fn(table, shuffle=True, ragged="padded")
    assert padding_share(fn) > 0.7
    assert padding_share(fn.replace(bucket_by="history")) < 0.15


def test_buckets_keep_the_rows_of_each_run_of_steps_and_do_not_disorder_predictions():
    table = pa.table({"id": range(300), "x": [[1] * (i * 7 % 13) for i in range(300)]})
    fn = ifn.arrow_input_fn(table, batch_size=2, bucket_by="x")
    found = np.concatenate([batch["id"] for batch in fn.as_numpy_iterator()])
    for run in np.split(found, [128, 256]):
        assert (np.diff(run * 7 % 13) >= 0).all() and np.ptp(run) == len(run) - 1
    assert [each["id"] for each in batches(fn(mode="infer"))][:2] == [[0, 1], [2, 3]]
