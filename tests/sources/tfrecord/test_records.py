"""TFRecord files: damage, compression, and which records a shard parses."""

import gzip
import pickle
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import inputfns as ifn
from inputfns.sources.tfrecord import records
from inputfns.tensors.example_parser import ExampleParser
from tests.helpers import serialized, write_examples


def ids(fn):
    return [i for batch in fn.as_numpy_iterator() for i in batch["id"].tolist()]


def numbered(count):
    return [{"id": i, "text": "x" * (i % 50)} for i in range(count)]


def all_records(data, span_bytes, seeks):
    def read(size, position):
        return data[position : position + size]

    spans = records.find_spans(read, len(data), span_bytes, "the file", seeks)
    parts = (records.checked_records(read(s.size, s.position), s, "the file") for s in spans)
    return [record for part in parts for record in part]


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
        ifn.InputError, match=r"a.gz.* in record [1-3]\d,\d\d\d, or .*\n.*cut short"
    ):
        ifn.tfrecord_input_fn(path)
    path.write_bytes(gzip.compress(plain[:-1], 1))
    with pytest.raises(ifn.InputError, match=r"a.gz ends in the middle of record 39,999"):
        ifn.tfrecord_input_fn(path)


@pytest.mark.parametrize("other", [b"id,text\n1,a\n2,b\n", b"x", gzip.compress(b"id,text\n1,a\n2")])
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
    fn = ifn.tfrecord_input_fn(path, shuffle=shuffle, memory_budget=budget, columns=["id"])
    found, parse = [], ExampleParser.parse
    with mock.patch.object(ExampleParser, "parse", autospec=True, side_effect=parse) as spy:
        for index in range(4):
            spy.reset_mock()
            found += ids(fn.replace(shard=(index, 4)))
            counts = [len(call.args[1]) for call in spy.call_args_list]
            assert 5000 <= sum(counts) < 6500
            assert np.median(counts) > 100
    assert sorted(found) == list(range(20_000))
