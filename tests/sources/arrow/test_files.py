"""Arrow IPC, Feather and ORC files, as their writers save them."""

import itertools
import pickle
import tempfile
import warnings

import fsspec
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings, strategies as st
from pyarrow import feather, orc

import inputfns as ifn
from inputfns.input_fn import pipeline_of
from tests.helpers import open_scratch, rows


def table_of(count):
    words = [f"é{i % 7}" * (i % 9) for i in range(count)]
    return pa.table(
        {"id": range(count), "word": words, "seen": [[i] * (i % 3) for i in range(count)]}
    )


def with_writer(new):
    def save(table, path, step=None):
        with new(str(path), table.schema) as writer:
            writer.write_table(table, step)

    return save


WRITERS = {
    "file": with_writer(pa.ipc.new_file),
    "stream": with_writer(pa.ipc.new_stream),
    "feather": lambda table, path, step=None: feather.write_feather(table, path, chunksize=step),
    "orc": lambda table, path, step=None: orc.write_table(table, path, stripe_size=1 << 16),
    "polars": lambda table, path, step=None: pl.from_arrow(table).write_ipc(path),
    "polars stream": lambda table, path, step=None: pl.from_arrow(table).write_ipc_stream(path),
}


def ids(fn):
    return np.concatenate([batch["id"] for batch in fn.as_numpy_iterator()]).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("writer", WRITERS)
def test_files_are_read_in_place_and_as_the_table_is(tmp_path, writer):
    table = table_of(150_000)
    WRITERS[writer](table, tmp_path / "t", 70_000)
    before = open_scratch(tempfile.gettempdir())
    fn = ifn.arrow_input_fn(tmp_path / "t", batch_size=10_000)
    assert len(open_scratch(tempfile.gettempdir())) <= len(before)
    assert len(pickle.dumps(fn)) < 20_000
    found = list(fn.replace(ragged="padded").as_numpy_iterator())
    expected = ifn.arrow_input_fn(table, batch_size=10_000, ragged="padded").as_numpy_iterator()
    np.testing.assert_equal(found, list(expected))
    small = fn.replace(shuffle=True, memory_budget=2 << 20, columns=["word", "id"])
    shards = [ids(small.replace(shard=(index, 2))) for index in range(2)]
    assert sorted(shards[0] + shards[1]) == list(range(150_000))
    assert ids(small.replace(shard=(1, 2), start_step=5)) == shards[1][50_000:]


@settings(max_examples=20)
@given(st.lists(st.sampled_from([0, 1, 900, 70_000, 300_000]), max_size=6), st.booleans())
def test_batches_of_any_size_become_small_pieces_in_order(tmp_path_factory, counts, is_stream):
    path, ends = tmp_path_factory.getbasetemp() / "batches", np.cumsum([0, 1, *counts])
    new = pa.ipc.new_stream if is_stream else pa.ipc.new_file
    with new(str(path), pa.schema({"id": pa.int64()})) as writer:
        for start, stop in itertools.pairwise(ends):
            writer.write_batch(pa.record_batch([np.arange(start, stop)], ["id"]))
    fn = ifn.arrow_input_fn(path, batch_size=50_000)
    assert max(pipeline_of(fn).inputs[0].feed.source.piece_rows) * 8 < 2 << 20
    assert ids(fn) == list(range(ends[-1]))


def test_a_folder_of_mixed_formats_partitions_and_schemas(tmp_path):
    for day in "123":
        (tmp_path / f"day={day}").mkdir()
    frame = pd.DataFrame({"id": np.int8([0, 1]), "kind": pd.Categorical(["a", "b"])}, [5, 3])
    feather.write_feather(frame, tmp_path / "day=1" / "a.feather")
    WRITERS["stream"](pa.Table.from_pandas(frame), tmp_path / "day=2/a.arrows", 1)
    orc.write_table(pa.table({"id": [300]}), tmp_path / "day=3" / "a.orc")
    (tmp_path / "README.md").write_text("Sales")
    fn = ifn.arrow_input_fn(tmp_path, nulls={"kind": "?"})
    expected = {"id": [0, 1, 0, 1, 300], "kind": [b"a", b"b"] * 2 + [b"?"], "day": [1, 1, 2, 2, 3]}
    assert rows(fn) == rows(pickle.loads(pickle.dumps(fn))) == expected
    assert ids(ifn.arrow_input_fn(tmp_path.glob("*/*.orc"))) == [300]
    assert ids(ifn.arrow_input_fn(f"{tmp_path}/**/*.feather")) == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("writer", ["file", "stream", "feather", "orc"])
def test_files_on_another_file_system(tmp_path, writer):
    WRITERS[writer](table_of(50), tmp_path / "t", 7)
    memory = fsspec.filesystem("memory")
    memory.put_file(tmp_path / "t", remote := f"{tmp_path}/remote/t")
    expected = rows(ifn.arrow_input_fn(table_of(50)))
    assert rows(ifn.arrow_input_fn(f"memory://{tmp_path}/remote")) == expected
    assert rows(ifn.arrow_input_fn(remote, filesystem=memory)) == expected
    with pytest.raises(ifn.InputError, match=r"filesystem is for paths.*\nLeave it out"):
        ifn.arrow_input_fn(table_of(50), filesystem=memory)


@pytest.mark.parametrize("writer", ["file", "stream", "feather", "orc"])
@pytest.mark.parametrize("kept", [0.001, 0.5, 0.999])
@pytest.mark.slow
def test_a_cut_or_changed_file_raises(tmp_path, writer, kept):
    WRITERS[writer](table_of(5000), path := tmp_path / "t", 700)
    fn, whole = ifn.arrow_input_fn(path), path.read_bytes()
    path.write_bytes(whole[: int(kept * len(whole))])
    with pytest.raises(ifn.InputError, match="has changed"):
        ids(fn)
    with pytest.raises(ifn.InputError, match=r"cannot read .*/t\b"):
        ifn.arrow_input_fn(path)
    path.write_bytes(whole)
    assert len(ids(ifn.arrow_input_fn(path))) == 5000


def test_damaged_offsets_are_an_error_and_no_crash(tmp_path):
    WRITERS["file"](pa.table({"word": ["abc", "defgh", "ij"]}), path := tmp_path / "t")
    offsets = np.int32([0, 3, 8, 10]).tobytes()
    path.write_bytes(path.read_bytes().replace(offsets, np.int32([0, 2**30, 8, 10]).tobytes()))
    with pytest.raises(ifn.InputError, match=r"cannot read .*/t\b"):
        rows(ifn.arrow_input_fn(path))


def test_a_stream_without_its_end_or_with_two(tmp_path):
    WRITERS["stream"](table_of(4), path := tmp_path / "t", 2)
    whole = path.read_bytes()
    path.write_bytes(whole[:-8])
    with pytest.raises(ifn.InputError, match=r"no end mark.*\n.*pyarrow.ipc.open_stream"):
        ifn.arrow_input_fn(path)
    assert ids(ifn.arrow_input_fn(pa.ipc.open_stream(path))) == [0, 1, 2, 3]
    path.write_bytes(whole * 2)
    with pytest.raises(ifn.InputError, match=r"after its end mark.*\n.*a file of its own"):
        ifn.arrow_input_fn(path)
    for name in "tu":
        (tmp_path / name).write_bytes(whole)
    assert ids(ifn.arrow_input_fn(tmp_path)) == [0, 1, 2, 3] * 2


def test_other_formats_are_named(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        feather.write_feather(pa.table({"id": [1]}), path := tmp_path / "old", version=1)
        with pytest.raises(ifn.InputError, match=r"version 1 of Feather.*\n.*feather.read_table"):
            ifn.arrow_input_fn(path)
        assert ids(ifn.arrow_input_fn(feather.read_table(str(path)))) == [1]
    path.write_text("")
    feather.write_feather(pa.table({"id": [2]}), tmp_path / "new.arrow")
    with pytest.raises(ifn.InputError, match=r"old is no Arrow.*\n.*with a glob"):
        ifn.arrow_input_fn(tmp_path)
    assert ids(ifn.arrow_input_fn(tmp_path / "*.arrow")) == [2]
