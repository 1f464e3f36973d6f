"""TFRecord files: damage, compression, and which records a shard parses."""

import gzip
import pickle
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings, strategies as st

import inputfns as ifn
from inputfns.sources.tfrecord import records
from inputfns.tensors.example_parser import ExampleParser
from tests.helpers import rows, serialized, write_examples


def ids(fn):
    return [i for batch in fn.as_numpy_iterator() for i in batch["id"].tolist()]


def numbered(count):
    return [{"id": i, "text": "x" * (i % 50)} for i in range(count)]


def all_records(data, span_bytes, seeks):
    def read(size, position):
        return data[position : position + size]

    spans, rest = records.find_spans(read, lambda at: at < len(data), span_bytes, "the file", seeks)
    found = []
    for span in spans:
        part, damaged = records.sound_records(read(span.size, span.position), span, "the file")
        for at in damaged:
            raise records.damaged("the file", span.first + at, "data")
        found += part
    if rest:
        raise ifn.InputError(rest.problem)
    return found


@settings(max_examples=150)
@given(
    st.lists(st.binary(max_size=30) | st.just(bytes(20_000)), min_size=1, max_size=12),
    st.integers(1, 200),
    st.booleans(),
    st.data(),
)
def test_any_flipped_bit_or_cut_names_its_record(tmp_path_factory, written, span, seeks, draws):
    path = write_examples(tmp_path_factory.getbasetemp() / "records", written)
    data = path.read_bytes()
    assert all_records(data, span, seeks) == written
    number = draws.draw(st.integers(0, len(written) - 1))
    start, size = sum(16 + len(each) for each in written[:number]), 16 + len(written[number])
    damaged = bytearray(data)
    damaged[start + draws.draw(st.integers(0, size - 1))] ^= 1 << draws.draw(st.integers(0, 7))
    with pytest.raises(ifn.InputError, match=f"record {number} of the file is damaged"):
        all_records(bytes(damaged), span, seeks)
    with pytest.raises(ifn.InputError, match=f"the file ends in the middle of record {number}\\."):
        all_records(data[: start + draws.draw(st.integers(1, size - 1))], span, seeks)


def test_damage_deep_in_a_file_raises_until_it_is_written_again(tmp_path):
    path = write_examples(tmp_path / "a.tfrecord", numbered(60_000))
    whole = path.read_bytes()
    at = sum(16 + len(serialized(each)) for each in numbered(41_001)) - 6
    path.write_bytes(whole[:at] + b"!" + whole[at + 1 :])
    with pytest.raises(ifn.InputError, match=r"record 41,000 of .*a.tfrecord is damaged.*\nWrite"):
        ids(ifn.tfrecord_input_fn(path, columns=["id"]))
    path.write_bytes(whole)
    assert ids(ifn.tfrecord_input_fn(path, batch_size=4096)) == list(range(60_000))


def test_gzip_empty_and_plain_files_are_told_by_their_bytes(tmp_path):
    (tmp_path / "_SUCCESS").touch()
    like_gzip = next(
        record
        for size in range(0x088B1F - 60, 0x088B1F)
        if len(record := serialized({"id": 0, "text": "x" * size})) == 0x088B1F
    )
    assert write_examples(tmp_path / "0.tfrecord", [like_gzip]).read_bytes()[:3] == b"\x1f\x8b\x08"
    write_examples(tmp_path / "1.tfrecord", numbered(900)[1:], "GZIP")
    write_examples(tmp_path / "2.tfrecord", [])
    write_examples(tmp_path / "3.tfrecord.gz", [], "GZIP")
    (tmp_path / "dataset_info.json").write_text("{}")
    fn = ifn.tfrecord_input_fn(tmp_path)
    assert ids(fn) == list(range(900))
    assert len(sent := pickle.dumps(fn)) < 20_000
    assert ids(pickle.loads(sent)) == list(range(900))


def test_a_cut_gzip_file_and_a_cut_file_in_gzip(tmp_path):
    plain = write_examples(tmp_path / "a", numbered(40_000)).read_bytes()
    (path := tmp_path / "a.gz").write_bytes(gzip.compress(plain, 1)[:-100])
    with pytest.raises(
        ifn.InputError, match=r"a.gz.* From record [1-3]\d,\d\d\d on.*\n.*cut short"
    ):
        ifn.tfrecord_input_fn(path)
    path.write_bytes(gzip.compress(plain[:-1], 1))
    with pytest.raises(ifn.InputError, match=r"a.gz ends in the middle of record 39,999"):
        ifn.tfrecord_input_fn(path)


@pytest.mark.parametrize(
    "other", [b"id,text\n1,a\n2,b\n", b"x", gzip.compress(b"id,text\n1,a\n2", mtime=0)]
)
def test_other_files_are_refused_and_a_glob_leaves_them_out(tmp_path, other):
    write_examples(tmp_path / "train-00000-of-00001", numbered(3))
    (tmp_path / "labels").write_bytes(other)
    with pytest.raises(ifn.InputError, match=r"labels is no TFRecord file.*\n.*with a glob"):
        ifn.tfrecord_input_fn(tmp_path)
    assert ids(ifn.tfrecord_input_fn(tmp_path / "train-*")) == [0, 1, 2]


def test_a_changed_file_raises(tmp_path):
    fn = ifn.tfrecord_input_fn(write_examples(tmp_path / "a", numbered(3)))
    write_examples(tmp_path / "a", numbered(4))
    with pytest.raises(ifn.InputError, match="has changed"):
        ids(fn)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("budget", [1 << 17, 1 << 28])
def test_a_shard_parses_its_own_records(tmp_path, shuffle, budget):
    path = write_examples(tmp_path / "a", numbered(20_000))
    options = {"shuffle": shuffle, "memory_budget": budget, "columns": ["id"]}
    found, parse = [], ExampleParser.parse
    with mock.patch.object(ExampleParser, "parse", autospec=True, side_effect=parse) as spy:
        for index in range(4):
            spy.reset_mock()
            found += ids(ifn.tfrecord_input_fn(path, shard=(index, 4), **options))
            counts = [len(call.args[1]) for call in spy.call_args_list]
            assert 5000 <= sum(counts) < 6500
            assert np.median(counts) > 100
    assert sorted(found) == list(range(20_000))


def test_a_flipped_bit_in_gzip_names_its_record(tmp_path):
    plain = write_examples(tmp_path / "a", numbered(40_000)).read_bytes()
    packed = bytearray(gzip.compress(plain, 0))
    packed[packed.index(serialized(numbered(501)[500])) + 3] ^= 1
    (path := tmp_path / "a.gz").write_bytes(packed)
    with pytest.raises(ifn.InputError, match="From record 500 on"):
        ifn.tfrecord_input_fn(path)


@pytest.mark.parametrize("first", [0, 1])
def test_a_missing_or_empty_file_of_a_numbered_set_is_noticed(tmp_path, first):
    names = [f"x.tfrecord-{first + i:05}-of-00003" for i in range(3)]
    paths = [write_examples(tmp_path / name, [{"id": i}]) for i, name in enumerate(names)]
    (tmp_path / "features.json").write_text("{}")
    assert ids(ifn.tfrecord_input_fn(tmp_path)) == [0, 1, 2]
    for spoil in (lambda path: path.write_bytes(b""), lambda path: path.unlink()):
        spoil(paths[1])
        with pytest.raises(ifn.InputError, match=f"{names[1]} is (empty|missing)"):
            ifn.tfrecord_input_fn(tmp_path / "x.*")
    assert ids(ifn.tfrecord_input_fn(paths[::2])) == [0, 2]


def test_a_rare_feature_is_read_once_it_is_named(tmp_path):
    path = write_examples(tmp_path / "a", [{"id": 0}, {"id": 1, "rare": 5}, *numbered(9000)])
    with pytest.raises(ifn.InputError, match=r"no column 'rare'.\n.*that features= leaves out"):
        ifn.tfrecord_input_fn(path, columns=["rare"])
    features = {"rare": tf.io.FixedLenFeature([], tf.int64, 0)}
    assert sum(rows(ifn.tfrecord_input_fn(path, features))["rare"]) == 5


def test_dropping_every_row_for_nulls_is_a_warning(tmp_path):
    path = write_examples(tmp_path / "a", [{"id": 0, "a": 1}, {"id": 1, "b": 1}])
    with pytest.warns(UserWarning, match="leaves none of the 2 rows .* nulls: 'a', 'b'"):
        ifn.tfrecord_input_fn(path, nulls="drop")
    assert ids(ifn.tfrecord_input_fn(path, nulls="drop", columns=["id", "a"])) == [0]
