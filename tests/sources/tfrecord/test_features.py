"""TFRecord features, against `tf.io.parse_example` on the same records."""

import pickle

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings, strategies as st

import inputfns as ifn
from tests.helpers import batches, rows, run_python, serialized, write_examples

io = tf.io
FEATURES = {
    "one": io.FixedLenFeature([], tf.int64),
    "grid": io.FixedLenFeature([2, 1], tf.float32, default_value=[1.5, 2]),
    "word": io.FixedLenFeature([], tf.string, default_value="none"),
    "tags": io.VarLenFeature(tf.string),
    "pairs": io.FixedLenSequenceFeature([2], tf.int64, allow_missing=True, default_value=-1),
    "clicks": io.RaggedFeature(tf.int64),
    "visits": io.RaggedFeature(tf.int64, "clicks", [io.RaggedFeature.RowLengths("per_visit")]),
    "twos": io.RaggedFeature(tf.int64, "pairs", [io.RaggedFeature.UniformRowLength(2)]),
}
INTEGERS = st.integers(-(2**63), 2**63 - 1)


@st.composite
def examples(draw):
    visits = draw(st.lists(st.lists(INTEGERS, max_size=3), max_size=3))
    optional = {
        "grid": st.lists(st.floats(width=32, allow_nan=False), min_size=2, max_size=2),
        "word": st.binary(max_size=5),
        "tags": st.lists(st.binary(max_size=3), min_size=1, max_size=3),
        "pairs": st.lists(INTEGERS, min_size=1, max_size=2).map(lambda half: half * 2),
    }
    return draw(st.fixed_dictionaries({"one": INTEGERS}, optional=optional)) | {
        "clicks": [click for visit in visits for click in visit],
        "per_visit": list(map(len, visits)),
    }


def comparable(value):
    if isinstance(value, tf.SparseTensor):
        return "sparse", [each.numpy().tolist() for each in (value.indices, value.values)]
    if isinstance(value, tf.RaggedTensor):
        return "ragged", value.to_list()
    return value.dtype, value.numpy().tolist()


@pytest.mark.slow
@settings(max_examples=8)
@given(st.lists(examples(), min_size=1, max_size=9))
@pytest.mark.filterwarnings("ignore:no sampled record")
def test_batches_are_those_of_parse_example(tmp_path_factory, records):
    path = write_examples(tmp_path_factory.mktemp("data") / "a.tfrecord", records)
    ours = ifn.tfrecord_input_fn(path, FEATURES, batch_size=4)()
    for found, raw in zip(ours, tf.data.TFRecordDataset(str(path)).batch(4), strict=True):
        expected = {key: io.parse_example(raw, {key: each})[key] for key, each in FEATURES.items()}
        assert {key: comparable(each) for key, each in found.items()} == {
            key: comparable(each) for key, each in expected.items()
        }


def test_types_come_from_the_records(tmp_path):
    records = [
        {"id": i, "name": f"é{i}", "point": [0.5, 1.5], "seen": [7] * (i % 2)} for i in range(3)
    ]
    write_examples(tmp_path / "day=1" / "a.tfrecord", records)
    write_examples(tmp_path / "day=2" / "a.tfrecord", [records[0] | {"late": 1.0}])
    fn = ifn.tfrecord_input_fn(tmp_path, nulls={"late": -1})
    assert fn.element_spec == {
        "id": tf.TensorSpec([None], tf.int64),
        "late": tf.TensorSpec([None], tf.float32),
        "name": tf.TensorSpec([None], tf.string),
        "point": tf.TensorSpec([None, 2], tf.float32),
        "seen": tf.RaggedTensorSpec([None, None], tf.int64, 1),
        "day": tf.TensorSpec([None], tf.int64),
    }
    found = rows(fn)
    assert (found["late"], found["day"]) == ([-1, -1, -1, 1], [1, 1, 1, 2])
    assert rows(fn.filter([("name", "==", "é1")]))["seen"] == [[7]]
    assert rows(fn.replace(columns=["day"])) == {"day": [1, 1, 1, 2]}
    with pytest.raises(ifn.InputError, match=r"'late' .* record 0 of .*day=1"):
        rows(fn.replace(nulls="error"))


def test_options_go_before_the_forms_of_features(tmp_path):
    path = write_examples(tmp_path / "a", [{"tags": ["a"]}, {"tags": ["b", "a"]}])
    fn = ifn.tfrecord_input_fn(path, {"tags": FEATURES["tags"]})
    assert isinstance(fn.map(dict).element_spec["tags"], tf.SparseTensorSpec)
    assert rows(fn.replace(ragged="ragged")) == {"tags": [[b"a"], [b"b", b"a"]]}
    encoded = fn.replace(encode=ifn.vocabularies(fn, ["tags"]), ragged=ifn.Padded(3))
    assert [np.count_nonzero(row) for row in rows(encoded)["tags"]] == [1, 2]
    assert batches(pickle.loads(pickle.dumps(encoded))()) == batches(encoded())


def many(odd, count=5000, at=2077):
    return [odd if i == at else {"a": i, "b": 1} for i in range(count)]


def test_an_unsampled_record_of_another_length_is_named(tmp_path):
    path = write_examples(tmp_path / "a", many({"a": [1, 2], "b": 1}))
    message = r"'a' has 2 values in record 2,077 of .*, not 1 as in the sampled.*\n.*RaggedFeature"
    with pytest.raises(ifn.InputError, match=message):
        rows(ifn.tfrecord_input_fn(path))
    assert rows(ifn.tfrecord_input_fn(path, {"a": io.RaggedFeature(tf.int64)}))["a"][2077] == [1, 2]


@pytest.mark.parametrize("at", [0, 2077])
def test_a_feature_of_two_types_can_be_left_out(tmp_path, at):
    path = write_examples(tmp_path / "a", many({"a": b"\xff", "b": 1}, at=at))
    with pytest.raises(ifn.InputError, match=rf"'a' is string in record {at:,} .*\n.*leave it out"):
        rows(ifn.tfrecord_input_fn(path))
    assert rows(ifn.tfrecord_input_fn(path, columns=["b"])) == {"b": [1] * 5000}


@pytest.mark.slow
@pytest.mark.parametrize("at", [0, 2077])
def test_a_record_that_is_no_example_is_named(tmp_path, at):
    path = write_examples(tmp_path / "a", many(b"\xff\xfe not one", at=at))
    with pytest.raises(ifn.InputError, match=rf"record {at:,} of .* no tf.train.Example.\nRead"):
        rows(ifn.tfrecord_input_fn(path))
    assert tf.data.TFRecordDataset(str(path)).reduce(0, lambda count, _: count + 1) == 5000
    records = list(tf.data.TFRecordDataset(str(path)).as_numpy_iterator())
    again = write_examples(tmp_path / "b", records[:at] + records[at + 1 :])
    assert ifn.tfrecord_input_fn(again).num_rows == 4999


def test_the_context_of_a_sequence_example_can_be_read_alone(tmp_path):
    sequence = tf.train.SequenceExample.FromString(serialized({"one": 4}))
    sequence.feature_lists.feature_list["steps"].feature.add().int64_list.value.append(1)
    path = write_examples(tmp_path / "a", [sequence.SerializeToString()])
    assert rows(ifn.tfrecord_input_fn(path, {"one": FEATURES["one"]})) == {"one": [4]}


@pytest.mark.parametrize(
    ("wrong", "message", "right", "options"),
    [
        (["a"], r"columns=\[...\] picks", None, {"columns": ["a"]}),
        (
            {"a": io.SparseFeature("b", "a", tf.int64, 9)},
            "each of its keys a VarLenFeature",
            {"a": io.VarLenFeature(tf.int64), "b": io.VarLenFeature(tf.int64)},
            {"ragged": "padded"},
        ),
        (
            {"a": io.FixedLenFeature([2], tf.int32)},
            r"cast it with dtypes=\{'a': 'int32'\}",
            {"a": io.FixedLenFeature([2], "int64")},
            {"dtypes": {"a": "int32"}},
        ),
        (
            {"a": io.FixedLenFeature([None], tf.int64)},
            "give a tf.io.RaggedFeature",
            {"a": io.RaggedFeature(tf.int64)},
            {},
        ),
        (
            {"a": io.FixedLenFeature([2], tf.float32)},
            r"is int64 in record 0 .*\nGive the stored type",
            {"a": io.FixedLenFeature([2], tf.int64)},
            {},
        ),
        (
            {"a": io.FixedLenFeature([2], tf.int64, [0.5, 1])},
            r"no int64 of shape \[2\]",
            {"a": io.FixedLenFeature([2], tf.int64, np.zeros(2, np.int64))},
            {},
        ),
        (
            {"a": io.RaggedFeature(tf.int64, partitions=[io.RaggedFeature.RowLengths("b")])},
            r"record 0 .* partitions.*\n.*without partitions",
            {"a": io.RaggedFeature(tf.int64)},
            {},
        ),
    ],
)
@pytest.mark.slow
def test_wrong_features_and_their_remedies(tmp_path, wrong, message, right, options):
    path = write_examples(tmp_path / "a", [{"a": [1, 2], "b": 7}])
    with pytest.raises(ifn.InputError, match=message):
        rows(ifn.tfrecord_input_fn(path, wrong))
    assert rows(ifn.tfrecord_input_fn(path, right, **options))["a"] == [[1, 2]]


def test_a_misspelt_list_is_not_empty_in_silence(tmp_path):
    path = write_examples(tmp_path / "a", [{"tags": ["a"]}])
    with pytest.warns(UserWarning, match="no sampled record has the feature 'tag'. Did you mean"):
        ifn.tfrecord_input_fn(path, {"tag": io.VarLenFeature(tf.string)})


@pytest.mark.slow
def test_reading_leaves_tensorflow_free_to_be_set_up(tmp_path):
    path = write_examples(tmp_path / "a", [{"a": "x"}])
    code = """
        import sys, tensorflow as tf, inputfns as ifn
        features = {"a": tf.io.FixedLenFeature([], tf.string, "")}
        fn = ifn.tfrecord_input_fn(sys.argv[1], features)
        fn.head()
        Device = tf.config.LogicalDeviceConfiguration
        cpu, two = tf.config.list_physical_devices("CPU")[0], [Device(), Device()]
        tf.config.set_logical_device_configuration(cpu, two)
        print(next(iter(fn()))["a"].numpy())
    """
    done = run_python(code, path)
    assert done.stdout == "[b'x']\n", done.stderr
