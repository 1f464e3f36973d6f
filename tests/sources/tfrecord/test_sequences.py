"""The feature lists of `tf.train.SequenceExample`s, against TensorFlow's own parser."""

import pytest
import tensorflow as tf

import inputfns as ifn
from tests.helpers import refused, rows, write_examples

STEPS = [[[1], [2, 3]], [], [[], [4], [5, 6]]]


def sequence(number, steps):
    example = tf.train.SequenceExample()
    example.context.feature["id"].int64_list.value.append(number)
    lists = example.feature_lists.feature_list
    for step in steps:
        lists["items"].feature.add().int64_list.value.extend(step)
        lists["word"].feature.add().bytes_list.value.append(b"w%d" % len(step))
        lists["point"].feature.add().float_list.value.extend([number, len(step)])
    return example.SerializeToString()


@pytest.fixture
def path(tmp_path):
    return write_examples(tmp_path / "t.tfrecord", map(sequence, range(3), STEPS))


def test_feature_lists_are_found_and_are_ragged(path):
    assert rows(ifn.tfrecord_input_fn(path)) == {
        "id": [0, 1, 2],
        "items": STEPS,
        "point": [[[number, len(step)] for step in steps] for number, steps in enumerate(STEPS)],
        "word": [[b"w%d" % len(step) for step in steps] for steps in STEPS],
    }


def test_named_feature_lists_give_the_tensors_of_parse_sequence_example(path):
    features = {
        "items": tf.io.RaggedFeature(tf.int64),
        "point": tf.io.FixedLenSequenceFeature([2], tf.float32, allow_missing=True),
    }
    records = list(map(sequence, range(3), STEPS))
    _, expected, _ = tf.io.parse_sequence_example(records, None, features)
    batch = next(iter(ifn.tfrecord_input_fn(path, features)()))
    assert batch["items"].to_list() == expected["items"].to_list()
    assert batch["point"].numpy().tolist() == expected["point"].numpy().tolist()


def test_a_step_of_another_size_names_its_record(path):
    fn = ifn.tfrecord_input_fn(path, {"items": tf.io.FixedLenSequenceFeature([], tf.int64)})
    with refused("RaggedFeature") as caught:
        rows(fn)
    assert "record 0" in caught.value.problem
