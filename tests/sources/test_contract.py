"""What every source must do. The sources are listed in tests/all_sources.py."""

import json
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf

import inputfns as ifn
from tests.all_sources import SOURCES, row_groups
from tests.helpers import batches, ids, our_threads

ROWS = 11
FRAME = pd.DataFrame(
    {"id": range(ROWS), "half": np.arange(ROWS) / 2, "word": [f"é{i}" for i in range(ROWS)]}
)
PARTS = [FRAME[:7], FRAME[7:7], FRAME[7:]]
SCHEMA = pa.schema({"id": pa.int64(), "half": pa.float64(), "word": pa.string()})
FILES = [row_groups(pa.Table.from_pandas(part, SCHEMA, preserve_index=False), 3) for part in PARTS]


@pytest.fixture(params=SOURCES)
def fn(request, tmp_path):
    return SOURCES[request.param](FILES, tmp_path).replace(batch_size=4, remainder="keep")


def test_values_types_and_counts_also_after_pickling(fn):
    assert fn.element_spec == {
        "id": tf.TensorSpec([None], tf.int64),
        "half": tf.TensorSpec([None], tf.float64),
        "word": tf.TensorSpec([None], tf.string),
    }
    assert (fn.num_rows, fn.steps_per_epoch) in [(ROWS, 3), (None, None)]
    found = batches(fn())
    assert [batch["id"] for batch in found] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10]]
    assert found[2]["half"] == [4.0, 4.5, 5.0]
    assert found[2]["word"] == [f"é{i}".encode() for i in (8, 9, 10)]
    assert batches(pickle.loads(pickle.dumps(fn))()) == found
    assert not our_threads()


@pytest.mark.parametrize("budget", [64, pytest.param(1 << 20, marks=pytest.mark.slow)])
def test_shuffled_shards_hold_each_row_once_in_equal_steps_and_resume(fn, budget):
    fn = fn.replace(shuffle=True, batch_size=2, num_epochs=2, memory_budget=budget)
    shards = [ids(fn.replace(shard=(index, 2))()) for index in range(2)]
    assert [len(shard) for shard in shards] == [6, 6]
    epochs = [[i for s in shards for batch in s[at : at + 3] for i in batch] for at in (0, 3)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(ROWS))
    assert epochs[0] != epochs[1]
    assert ids(fn.replace(shard=(1, 2), start_step=2)()) == shards[1][2:]


def test_dataset_in_a_graph_with_label_dtypes_and_transform(fn):
    def add_twice(columns):
        return {**columns, "twice": columns["half"] * 2}

    fn = fn.replace(columns=["half"], label="id", dtypes={"half": "float32"}, transform=add_twice)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        features, labels = tf.compat.v1.data.make_one_shot_iterator(fn.dataset()).get_next()
        assert features["twice"].dtype == tf.float32
        twice, found = session.run([features["twice"], labels])
    assert twice.tolist() == found.tolist() == [0, 1, 2, 3]


def test_for_keras_moves_the_weights(fn):
    fn = fn.replace(columns=["half"], label="id", remainder="pad")
    assert fn.element_spec[0][ifn.WEIGHT] == tf.TensorSpec([4], tf.float32)
    if fn.num_rows is None:  # A stream's filler cannot be made up for, so it is left out.
        assert batches(fn.for_keras())[2] == ({"half": [4, 4.5, 5]}, [8, 9, 10])
        return
    weights = pytest.approx([12 / ROWS] * 3 + [0])
    assert batches(fn.for_keras())[2] == ({"half": [4, 4.5, 5, 4]}, [8, 9, 10, 8], weights)


def test_a_state_goes_through_json_and_gives_the_rest(fn):
    fn = fn.replace(shuffle=True, num_epochs=2)
    whole, iterator = ids(fn()), fn.as_numpy_iterator()
    assert ids(fn.restore(json.loads(json.dumps(fn.state(4))))()) == whole[4:]
    next(iterator)
    other = fn.as_numpy_iterator()
    other.load_state_dict(iterator.state_dict())
    assert [batch["id"].tolist() for batch in other] == whole[1:]
    assert other.state_dict()["step"] == 6
    with pytest.raises(ifn.InputError, match="seed was 0 and is now 1"):
        fn.replace(seed=1).restore(fn.state(4))


def test_an_unknown_column_is_refused_with_the_nearest_name(fn):
    with pytest.raises(ifn.InputError, match="Did you mean 'word'"):
        fn.replace(columns=["wrod"])


class Counter:
    def __init__(self):
        self.next_id = 0

    def __call__(self):
        if self.next_id >= ROWS:
            raise StopIteration
        self.next_id += 4
        return FRAME[self.next_id - 4 : self.next_id]


def test_a_reader_keeps_the_part_of_the_contract_that_applies_to_whole_batches():
    fn = ifn.reader_input_fn(Counter())
    assert fn.element_spec == ifn.shards_input_fn(PARTS).element_spec
    assert (fn.num_rows, fn.steps_per_epoch) == (None, None)
    copy = pickle.loads(pickle.dumps(fn))
    expected = batches(ifn.shards_input_fn(PARTS, batch_size=4, label="id")())
    assert batches(fn.replace(label="id").for_keras()) == expected
    assert batches(copy.replace(label="id").dataset()) == expected
    with pytest.raises(ifn.InputError, match="no option 'batch_size'"):
        fn.replace(batch_size=2)
