"""Every step gives the same examples on every source, however the batches are asked for."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf

import inputfns as ifn
from tests.all_sources import SOURCES, row_groups, sources_with
from tests.helpers import our_threads, refused
from tests.pipeline.steps.examples import examples_of, rows_in

LOG = pa.table(
    {
        "user": [row % 3 for row in range(12)],
        "time": list(range(12, 0, -1)),
        "word": ["a", "b", None, "c"] * 3,
    }
)
FILES = [row_groups(LOG[:7], 3), row_groups(LOG[7:], 3)]
USERS = pd.DataFrame({"user": [2, 0, 1], "age": [22, 20, 21]})


def twice(columns):
    return {name: np.repeat(values, 2) for name, values in columns.items()}


def is_late(columns):
    return columns["time"] > 3


def whole_chain(fn, key):
    fn = fn.join(USERS, on="user").filter(is_late).flat_map(twice)
    words = ifn.vocabularies(fn, ["word"], max_size=2, reserved=["<pad>"], hash_buckets=1)
    fn = fn.encode(words).cache(key)
    return fn.windows(3, by="user", order_by="time", stride=2).replace(batch_size=4)


def expected():
    frame = LOG.to_pandas().merge(USERS).query("time > 3")
    frame["word"] = [{"a": 3, "b": 4, "c": 2}.get(word, 1) for word in frame["word"]]
    frame = frame.loc[frame.index.repeat(2)].sort_values(["user", "time"], kind="stable")
    return [
        {"user": user, **group[start : start + 3].drop(columns="user").to_dict("list")}
        for user, group in frame.groupby("user")
        for start in (0, 2)
    ]


def in_a_graph(fn):
    found = []
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        batch = tf.compat.v1.data.make_one_shot_iterator(fn.dataset()).get_next()
        for _ in range(fn.steps_per_epoch):
            found += rows_in(session.run(batch))
    return found


@pytest.mark.parametrize("has_folder", [False, True], ids=["scratch", "cache_dir"])
@pytest.mark.parametrize("source", sources_with(holds_nulls=True))
def test_a_chain_of_all_steps(source, has_folder, tmp_path):
    fn = SOURCES[source](FILES, tmp_path / "data", cache_dir=tmp_path / "c" if has_folder else None)
    if not SOURCES[source].is_counted:
        fn = fn.cache()
    fn = whole_chain(fn, "once" if has_folder else None)
    assert (fn.num_rows, fn.steps_per_epoch) == (6, 2)
    assert examples_of(fn) == expected()
    if has_folder:
        assert examples_of(pickle.loads(pickle.dumps(fn))) == expected()
    else:
        assert [row for batch in fn() for row in rows_in(batch)] == expected()
        assert in_a_graph(fn) == expected()
        assert fn.element_spec["time"] == tf.TensorSpec([None, 3], tf.int64)
    assert not our_threads()


def users():
    for user in range(3):
        yield {"user": user, "time": user}


def test_a_generator_takes_steps_that_keep_every_row_and_needs_cache_for_the_others():
    fn = ifn.generator_input_fn(users, shuffle=False)
    joined = fn.join(USERS, on="user").encode({"age": ifn.Vocabulary([22])})
    assert [(row["user"], row["age"]) for row in examples_of(joined)] == [(0, 0), (1, 0), (2, 1)]
    for step, rows in [
        (lambda fn: fn.filter(lambda c: c["user"] > 0), 2),
        (lambda fn: fn.filter([("user", ">", 1)]), 1),
        (lambda fn: fn.flat_map(twice), 6),
        (lambda fn: fn.windows(2), 2),
        (lambda fn: fn.join(USERS[:1], on="user", missing="drop"), 1),
        (lambda fn: fn.split([2 / 3, 1 / 3])[0], 2),
        (lambda fn: ifn.mix([fn, fn], [1, 1]), 6),
    ]:
        with refused(".cache()"):
            step(fn)
        assert step(fn.cache()).num_rows == len(examples_of(step(fn.cache()))) == rows


def test_a_cached_generator_is_run_once_and_shuffles_fully():
    runs = []

    def numbers():
        runs.append(0)
        for number in range(5000):
            runs[-1] += 1
            yield {"n": number}

    fn = ifn.generator_input_fn(numbers, queue_capacity=10).cache().replace(num_epochs=2)
    found = [row["n"] for row in examples_of(fn.replace(batch_size=500))]
    assert sorted(found) == sorted([*range(5000)] * 2)
    assert np.ptp(found[:50]) > 3000
    assert runs.count(5000) == 1


@pytest.mark.parametrize(
    "step",
    [
        lambda fn: fn.encode({"user": ifn.Vocabulary([1])}),
        lambda fn: fn.filter(is_late),
        lambda fn: fn.flat_map(twice),
        lambda fn: fn.cache(),
        lambda fn: fn.join(USERS, on="user"),
        lambda fn: fn.windows(2),
    ],
)
def test_a_reader_says_why_it_takes_no_such_step(step):
    with pytest.raises(ifn.InputError, match="makes its own batches"):
        step(ifn.reader_input_fn(lambda: {"user": np.arange(3)}))
