"""Inputs that are large in one respect are read within bounds, or refused at once."""

import gzip
import os
import tempfile
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pytest
import tensorflow as tf
from pyarrow import feather, orc

import inputfns as ifn
from inputfns.sources.arrow import dictionary_files, files
from inputfns.sources.parquet import footers
from inputfns.support import machine, spill
from tests.helpers import (
    open_scratch,
    refused,
    rows,
    run_python,
    scratch_bytes,
    write,
    write_examples,
)


def count_of(fn):
    return sum(len(next(iter(batch.values()))) for batch in fn.as_numpy_iterator())


def spy_on(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def test_a_footer_is_not_read_again_for_each_row_group(tmp_path):
    for number in range(40):
        write(tmp_path / f"{number}.parquet", {"id": np.arange(3000)}, 100)
    fn = ifn.parquet_input_fn(tmp_path, shuffle=True, batch_size=9000, memory_budget=900_000)
    with spy_on(footers, "read_footer") as spy:
        assert count_of(fn) == 120_000
    assert spy.call_count < 40 * 30 / 4


@pytest.mark.parametrize("save", [orc.write_table, feather.write_feather])
def test_a_wide_file_is_not_opened_for_each_column(tmp_path, save):
    values = np.random.default_rng(0).random(1000)
    save(pa.table({f"x{number}": values for number in range(500)}), tmp_path / "t.orc")
    with spy_on(files, "_read_units") as spy:
        assert count_of(ifn.arrow_input_fn(tmp_path, shuffle=True, batch_size=1000)) == 1000
    assert 1 < spy.call_count < 20


def test_a_category_is_loaded_once_and_not_for_each_batch(tmp_path):
    codes = np.random.default_rng(0).integers(0, 40_000, 400_000)
    words = pd.Categorical.from_codes(codes, [f"word {number}" for number in range(40_000)])
    pd.DataFrame({"word": words, "x": np.random.default_rng(1).random(len(codes))}).to_feather(
        tmp_path / "t.feather"
    )
    with spy_on(dictionary_files, "open_ipc") as spy:
        fn = ifn.arrow_input_fn(tmp_path, columns=["word"], batch_size=len(codes))
        assert next(fn.as_numpy_iterator())["word"].tolist() == words.tolist()
    assert len(fn._pipeline.inputs[0].feed.source.piece_rows) > 3
    assert spy.call_count == 1


@pytest.mark.slow
def test_many_lanes_share_one_store(tmp_path):
    values = np.random.default_rng(0).random(500_000)
    path = write(tmp_path / "t.parquet", {f"x{number}": values for number in range(11)})
    done = run_python(
        """
        import os, re, sys
        import inputfns as ifn

        def mib(name):
            return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10

        fn = ifn.parquet_input_fn(
            sys.argv[1], shuffle=True, lanes=510, batch_size=5100, memory_budget=16 << 20
        )
        idle, files, rows = mib("VmRSS"), 0, 0
        for batch in fn.as_numpy_iterator():
            files, rows = max(files, len(os.listdir("/proc/self/fd"))), rows + len(batch["x0"])
        print(rows, files, mib("VmHWM") - idle)
        """,
        path,
    )
    assert done.returncode == 0, done.stderr
    found, open_files, peak = map(int, done.stdout.split())
    assert (found, open_files < 30) == (500_000, True)
    assert peak < 44 + 2 * 16 + 60  # the data, the budget and Arrow's allocator


@pytest.fixture
def tmpfs(monkeypatch):
    if not machine.is_in_memory("/dev/shm") or not os.access("/dev/shm", os.W_OK):
        pytest.skip("there is no tmpfs to write to")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield folder


def test_scratch_space_is_never_tmpfs(tmp_path, tmpfs, monkeypatch):
    if machine.is_in_memory(str(tmp_path)):
        pytest.skip("the tests' own folder is not on a disk")
    path = write(tmp_path / "t.parquet", {"id": np.arange(200_000)})
    options = {"num_epochs": 2, "batch_size": 50_000, "memory_budget": 1 << 20}
    monkeypatch.setattr(spill, "_ON_DISK", str(tmp_path))
    fn = ifn.parquet_input_fn(path, **options)
    assert count_of(fn) == 400_000
    assert open_scratch(tmp_path) and not open_scratch(tmpfs)
    monkeypatch.setattr(spill, "_ON_DISK", str(tmp_path / "absent"))
    fn = ifn.parquet_input_fn(path, **options)
    with pytest.warns(UserWarning, match="held in memory"):
        assert count_of(fn) == 400_000
    assert not open_scratch(tmpfs)


@pytest.mark.parametrize("texts", [1, 4], ids=["parsed first", "parsed late"])
def test_a_rare_tfrecord_feature_is_named(tmp_path, texts):
    examples = [{"id": row, **dict.fromkeys("abcd"[:texts], "x")} for row in range(8000)]
    examples[4321]["rare"] = 1.5
    path = write_examples(tmp_path / "t.tfrecord", examples)
    fn = ifn.tfrecord_input_fn(path, batch_size=4000)
    with pytest.raises(ifn.InputError, match=r"record 4,321 of .* has the feature 'rare'"):
        rows(fn)
    assert len(rows(fn.replace(columns=["id"]))["id"]) == 8000
    named = ifn.tfrecord_input_fn(path, {"rare": tf.io.RaggedFeature(tf.float32)}, batch_size=4000)
    assert rows(named)["rare"][4321] == [1.5]


@pytest.mark.parametrize("records", [0, 1])
def test_a_gzip_of_zeros_is_refused_before_it_is_unpacked(tmp_path, scratch, records):
    start = write_examples(tmp_path / "start", [{"id": 1}] * records).read_bytes()
    (path := tmp_path / "t.gz").write_bytes(
        gzip.compress(start) + 200 * gzip.compress(bytes(10 << 20))
    )
    with pytest.raises(ifn.InputError, match=f"record {records}.* is damaged"):
        ifn.tfrecord_input_fn(path)
    assert not scratch_bytes(scratch)


def test_blank_lines_are_not_parsed(tmp_path):
    blank = gzip.compress(b"\r\n" * (4 << 20))
    (path := tmp_path / "t.csv.gz").write_bytes(
        gzip.compress(b"a,b\n1,2\n") + 6 * blank + gzip.compress(b"3,4\n")
    )
    with spy_on(pyarrow.csv, "read_csv") as spy:
        assert rows(ifn.csv_input_fn(path)) == {"a": [1, 3], "b": [2, 4]}
    assert spy.call_count < 10
    path.write_bytes(blank + gzip.compress(b"a,b\n1,2\n"))
    with refused("Remove them"):
        ifn.csv_input_fn(path)


def test_absurd_options_are_refused():
    fn = ifn.arrow_input_fn(pa.table({"tokens": [[1], [2, 3]]}))
    with refused("the most workers that the job will ever have"):
        fn.replace(lanes=10**8, batch_size=10**8)
    with refused("Pass a shorter length"):
        fn.replace(ragged=ifn.Padded(10**9))


def test_orc_that_is_nested_too_deep_is_refused(tmp_path):
    column = pa.array([1])
    for _ in range(500):
        column = pa.StructArray.from_arrays([column], ["inner"])
    orc.write_table(pa.table({"deep": column}), tmp_path / "t.orc")
    with pytest.raises(ifn.InputError, match=r"'deep' of .*t\.orc is nested more than 32 deep"):
        ifn.arrow_input_fn(tmp_path)
