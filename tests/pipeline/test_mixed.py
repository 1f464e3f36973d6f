from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from hypothesis import given, settings, strategies as st

import inputfns as ifn
from tests.helpers import ids


def numbered(number, rows, **options):
    return ifn.arrow_input_fn(pa.table({"id": 1000 * number + np.arange(rows)}), **options)


def batches_of(fn):
    return [batch["id"] for batch in fn.as_numpy_iterator()]


@settings(max_examples=40)
@given(st.lists(st.integers(1, 20), min_size=2, max_size=4), st.integers(1, 33), st.integers(1, 3))
def test_each_batch_holds_each_share_to_within_a_row(weights, batch_size, workers):
    inputs = [numbered(n, 7 + 30 * n, shuffle=True) for n in range(len(weights))]
    fn = ifn.mix(inputs, weights).replace(batch_size=batch_size, remainder="carry", num_epochs=None)
    shares = np.array(weights) / sum(weights) * batch_size
    found = fn.replace(shard=(workers - 1, workers)).as_numpy_iterator()
    counts = np.array(
        [np.bincount(next(found)["id"] // 1000, None, len(weights)) for _ in range(64)]
    )
    assert np.abs(counts - shares).max() < 1
    assert np.abs(counts.sum(axis=0) - 64 * shares).max() < 2


def test_an_epoch_is_one_pass_over_the_first_and_the_others_go_on():
    fn = ifn.mix([numbered(0, 4, batch_size=4), numbered(1, 6, batch_size=99)], [1, 1])
    assert (fn.num_rows, fn.steps_per_epoch) == (8, 2)
    dataset = fn()
    epochs = ids(dataset) + ids(dataset)
    assert epochs == [
        [0, 1000, 1, 1001],
        [2, 1002, 3, 1003],
        [0, 1004, 1, 1005],
        [2, 1000, 3, 1001],
    ]
    assert ids(fn.replace(num_epochs=2)()) == epochs


def test_a_mix_in_a_mix_shares_out_its_weight():
    inner = ifn.mix([numbered(0, 10, batch_size=8), numbered(1, 10)], [1, 3])
    first = batches_of(ifn.mix([inner, numbered(2, 10)], [1, 1]))[0]
    assert Counter(first // 1000) == {0: 1, 1: 3, 2: 4}


def test_each_input_keeps_its_own_transforms_and_order_of_columns():
    first = ifn.arrow_input_fn(pa.table({"a": [1, 2], "s": ["x", "y"]}), label="a")
    other = ifn.arrow_input_fn(pa.table({"s": ["z"], "b": [9]}))
    other = other.map(lambda c: {"s": c["s"], "a": c["b"]}).replace(label="a")
    fn = ifn.mix([first, other], [1, 1])
    assert fn.head(4).to_dict("list") == {"s": list("xzyz"), "a": [1, 9, 2, 9]}
    assert ifn.column_stats(fn)["a"].mean == 4
    assert ifn.vocabularies(fn, ["s"])["s"].values.tolist() == list("xyz")


def test_describe_counts_what_each_input_gives():
    fn = ifn.mix([numbered(0, 31, batch_size=10, num_epochs=2), numbered(1, 500)], [7, 3])
    seen, found = np.concatenate(batches_of(fn)), fn.describe()
    others = int((seen >= 1000).sum())
    assert (found.steps, found.rows_seen, found.epochs) == (10, len(seen), 2)
    assert f": {others} rows" in found.details["Input 1"]
    assert f"never reaches at least {500 - others} of" in found.summary


def test_an_estimator_resumes_a_mix(tmp_path):
    fn = ifn.mix([numbered(0, 20, batch_size=4, shuffle=True), numbered(1, 3)], [3, 1])

    def model_fn(features, mode):
        step = tf.compat.v1.train.get_global_step()
        total = tf.compat.v1.get_variable("total", initializer=np.int64(0))
        add = total.assign(total * 3 + tf.reduce_sum(features["id"]))
        return ifn.EstimatorSpec(
            mode, loss=tf.constant(0.0), train_op=tf.group(add, step.assign_add(1))
        )

    for steps in 3, None:
        estimator = ifn.Estimator(model_fn, tmp_path).train(fn.replace(resume=True), steps=steps)
    sums = [batch.sum() for batch in batches_of(fn)]
    assert estimator.get_variable_value("total") == np.polyval(sums, 3)


def test_wals_reads_each_row_of_a_mix_once():
    data = pa.table({"user": [1, 2, 3], "item": [5, 5, 6]})
    fn = ifn.mix([ifn.arrow_input_fn(data[:2]), ifn.arrow_input_fn(data[2:])], [1, 9])
    assert ifn.wals_input_fn(fn, row="user", col="item").shape == (3, 2)


@pytest.mark.parametrize(
    ("change", "weights", "message"),
    [
        ({"dtypes": {"id": "int32"}}, [1, 1], "'id' is int64 .* in input 0 and int32 .* input 1"),
        ({"transform": lambda c: c | {"x": c["id"]}}, [1, 1], "'x' is missing in input 0"),
        ({"label": "id"}, [1, 1], "label is None in input 0"),
        ({"encode": {"id": ifn.Vocabulary([1])}}, [1, 1], "the vocabulary of 'id' is missing"),
        ({"filters": [("id", "<", 0)]}, [1, 1], "input 1 of the mix, .* has no rows"),
        ({}, [1, -1], "above 0"),
        ({}, [1], "2 inputs and 1 weights"),
        ({}, [1, 1e-12], "less than one row"),
    ],
)
def test_a_bad_mix_is_refused(change, weights, message):
    with pytest.raises(ifn.InputError, match=message):
        ifn.mix([numbered(0, 5), numbered(1, 5).replace(**change)], weights)


def test_buckets_keep_the_shares_and_one_source_is_shuffled_twice_over():
    table = pa.table({"id": range(600), "x": [[1] * (i % 9) for i in range(600)]})
    short = ifn.arrow_input_fn(table, shuffle=True, batch_size=20)
    long = short.map(lambda c: {"id": c["id"] + 1000, "x": [[*x, *[1] * 9] for x in c["x"]]})
    fn = ifn.mix([short, long], [3, 1])
    assert len(set(batches_of(fn)[0] % 1000)) > 17
    for batch in fn.replace(bucket_by="x").as_numpy_iterator():
        assert (batch["id"] >= 1000).sum() == 5
        assert np.ptp([len(x) for x in batch["x"][batch["id"] < 1000]]) <= 1


def test_a_small_share_gets_its_rows_over_many_short_epochs():
    tables = (pa.table({"input": np.full(1400, number)}) for number in range(3))
    fn = ifn.mix([ifn.arrow_input_fn(table) for table in tables], [700, 1, 299])
    fn = fn.replace(batch_size=32, num_epochs=50)
    shards = (fn.replace(shard=(index, 4)).as_numpy_iterator() for index in range(4))
    counts = np.bincount(np.concatenate([batch["input"] for each in shards for batch in each]))
    assert counts[0] == 70_000
    assert 96 <= counts[1] <= 104
