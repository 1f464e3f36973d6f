import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf

import inputfns as ifn
from tests.helpers import refused, scratch_bytes, write
from tests.pipeline.steps.examples import column_of, examples_of


def events(**options):
    columns = {"user": list("abaabab"), "time": [3, 1, 1, 2, 1, 2, 0], "n": range(7)}
    return ifn.arrow_input_fn(pa.table(columns), **options)


def test_groups_are_sorted_and_ties_keep_the_stored_order():
    fn = events().windows(3, by="user", order_by="time")
    assert [(row["user"], row["n"]) for row in examples_of(fn)] == [
        ("a", [2, 3, 5]),
        ("a", [3, 5, 0]),
        ("b", [6, 1, 4]),
    ]


def test_short_windows_are_ragged_and_can_be_padded():
    fn = events().windows(3, by="user", order_by="time", min_length=2)
    assert column_of(fn, "n") == [[2, 3], [2, 3, 5], [3, 5, 0], [6, 1], [6, 1, 4]]
    assert isinstance(fn.element_spec["n"], tf.RaggedTensorSpec)
    assert column_of(fn.replace(ragged=ifn.Padded(3, -1)), "n")[0] == [2, 3, -1]


def test_columns_of_any_shape_gain_a_first_dimension():
    table = pa.table(
        {
            "text": ["a", "b", "c"],
            "tags": [["x"], [], ["y", "z"]],
            "point": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.int64(), 2)),
            "pair": [{"left": n} for n in range(3)],
        }
    )
    [batch] = ifn.arrow_input_fn(table).windows(2)()
    assert batch["text"].numpy().tolist() == [[b"a", b"b"], [b"b", b"c"]]
    assert batch["tags"].to_list() == [[[b"x"], []], [[], [b"y", b"z"]]]
    assert batch["point"].numpy().tolist() == [[[1, 2], [3, 4]], [[3, 4], [5, 6]]]
    assert batch["pair"]["left"].numpy().tolist() == [[0, 1], [1, 2]]


def test_null_text_goes_through_windows_to_encode():
    fn = ifn.arrow_input_fn(pa.table({"c": ["a", None, "a"]})).windows(2)
    assert column_of(fn.encode({"c": ifn.Vocabulary(["a"])}), "c") == [[1, 0], [0, 1]]
    with refused("nulls="):
        examples_of(fn)


def big_log(folder, rows, users):
    random = np.random.default_rng(0)
    times = random.permutation(rows)
    columns = {"user": times % users, "time": times, "x": random.random(rows), "y": times * 2}
    return write(folder / "log.parquet", columns, row_group_size=20_000)


@pytest.mark.slow
@pytest.mark.parametrize("users", [1, 100])
def test_an_unsorted_log_of_ten_times_the_budget(tmp_path, scratch, users):
    rows, budget, held = 1_250_000, 4_000_000, {}
    path = big_log(tmp_path, rows, users)
    for length in (2, 20):
        fn = ifn.parquet_input_fn(path, memory_budget=budget, batch_size=4096, shuffle=True)
        fn, ends = fn.windows(length, by="user", order_by="time"), []
        for batch in fn.as_numpy_iterator():
            assert (np.diff(batch["time"]) == users).all()
            assert (batch["time"] % users == batch["user"][:, None]).all()
            ends.append(batch["time"][:, -1])
            held[length] = max(held.get(length, 0), scratch_bytes(scratch))
        assert np.array_equal(np.sort(np.concatenate(ends)), np.arange((length - 1) * users, rows))
        assert np.ptp(ends[0]) > rows // 2
        del fn
    assert 0 < held[20] < 3 * rows * 32
    assert held[20] < 1.5 * held[2]


def test_the_windows_do_not_depend_on_the_budget(tmp_path):
    fn = ifn.parquet_input_fn(big_log(tmp_path, 30_000, 7), batch_size=30_000)
    fn = fn.map(lambda c: c | {"time": c["time"] // 100}).windows(3, by="user", order_by="time")
    [roomy], [tight] = (fn.replace(memory_budget=b).as_numpy_iterator() for b in (1 << 28, 20_000))
    assert np.array_equal(roomy["y"], tight["y"])


def test_a_split_or_a_tuple_filter_afterwards_takes_whole_groups_only():
    fn = events().windows(2, by="user", order_by="time")
    assert set(column_of(fn.filter([("user", "=", "b")]), "user")) == {"b"}
    parts = fn.split([0.5, 0.5], by="user", seed=0)
    assert sorted(part.num_rows for part in parts) == [2, 3]
    for call in (
        lambda: fn.split([0.5, 0.5]),
        lambda: fn.split([0.5, 0.5], by="n"),
        lambda: fn.filter([("time", "<", 3)]),
        lambda: fn.replace(filters=[("time", "<", 3)]),
    ):
        with refused("call it before windows"):
            call()
    assert fn.filter(lambda c: c["time"][:, -1] < 3).num_rows == 4


def test_a_weight_cannot_be_a_window():
    with refused("replace(weight='n')"):
        events(weight="n").windows(2)
    with refused(".map"):
        events().windows(2).replace(weight="n")
    fn = events().windows(2).map(lambda c: c | {"n": c["n"][:, -1]}).replace(weight="n")
    assert column_of(fn, ifn.WEIGHT) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fn: fn.windows(0), "length"),
        (lambda fn: fn.windows(2, min_length=3), "min_length"),
        (lambda fn: fn.windows(10**9), "length"),
        (lambda fn: fn.windows(2, by="usr"), "Did you mean 'user'"),
        (lambda fn: fn.windows(5, by="user").num_rows, "no group"),
        (lambda fn: fn.encode({"n": ifn.Vocabulary([1])}).windows(2, order_by="n"), "holds ids"),
        (lambda fn: fn.windows(2).windows(2, by="n"), "one number or text"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(ifn.InputError, match=message):
        call(events())


def test_a_null_or_nan_key_is_named_with_its_row():
    frame = pd.DataFrame({"user": ["a", None, "a"], "time": [1.0, 2.0, 3.0]})
    with pytest.raises(ifn.InputError, match="'user' is null at row 1"):
        examples_of(ifn.shards_input_fn([frame]).windows(2, by="user"))
    with pytest.raises(ifn.InputError, match="'time' is NaN at row 1"):
        examples_of(ifn.arrow_input_fn(pa.table({"time": [1, np.nan]})).windows(2, order_by="time"))
