"""Arrow data that used to be refused, misread, or fatal to the process."""

import datetime

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from hypothesis import given, settings, strategies as st
from pyarrow import feather

import inputfns as ifn
from inputfns.sources.arrow import sparse_reads
from inputfns.sources.arrow.formats import open_ipc
from tests.helpers import refused, rows, run_python, write


@pytest.mark.slow
@pytest.mark.parametrize("writer", ["new_file", "new_stream"])
def test_a_file_that_is_rewritten_while_it_is_read_has_changed(tmp_path, writer):
    program = """
        import os, sys, threading, numpy as np, pyarrow as pa, inputfns as ifn
        table = pa.table({f"c{at}": np.arange(400_000) for at in range(10)})
        for attempt in range(15):
            with getattr(pa.ipc, sys.argv[2])(sys.argv[1], table.schema) as writer:
                writer.write_table(table)
            small = {"disk_budget": 0, "memory_budget": 2**22, "batch_size": 9999}
            fn = ifn.arrow_input_fn(sys.argv[1], num_epochs=None, **small)
            threading.Timer(0.05 + attempt / 300, os.truncate, [sys.argv[1], 0]).start()
            try:
                all(fn.as_numpy_iterator())
            except ifn.InputError as error:
                print("has changed" in error.problem)
    """
    done = run_python(program, tmp_path / "t.arrow", writer)
    assert (done.returncode, done.stdout.split()) == (0, ["True"] * 15), done.stderr


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 299), st.integers(1, 300))
def test_any_rows_of_any_type_are_fetched_into_blank_memory(start, count):
    numbers = [None if n % 7 == 0 else n for n in range(300)]
    texts = [n and "x" * (n % 5) + str(n) for n in numbers]
    table = pa.table(
        {
            "number": numbers,
            "flag": [n and n % 3 == 0 for n in numbers],
            "text": texts,
            "large": pa.array(texts, pa.large_string()),
            "view": pa.array(texts, pa.string_view()),
            "category": pa.array(texts).dictionary_encode(),
            "lists": [n and [[str(n)] * (n % 3), None] for n in numbers],
            "pairs": pa.array([[n, 1] for n in numbers], pa.list_(pa.int16(), 2)),
            "struct": [n and {"a": n, "b": [1.5] * (n % 4)} for n in numbers],
            "map": pa.array([[("k", n)] for n in numbers], pa.map_(pa.string(), pa.int32())),
            "decimal": pa.array(numbers, pa.decimal128(9, 2)),
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(
                np.arange(1200).reshape(-1, 2, 2)
            ),
            "nothing": pa.nulls(300),
        }
    )
    with pa.ipc.new_file(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table)
    sparse = sparse_reads.SparseReader(pa.BufferReader(sink.getvalue()))
    reader = open_ipc(pa.PythonFile(sparse, "r"), [])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sparse_reads, "_MOST_PLAIN_BYTES", 0)
        sparse.is_sparse = True
        batch = reader.get_batch(0)
    assert batch["number"].buffers()[1].to_pybytes() == bytes(2400)
    for column in batch.columns:
        sparse.fetch(column, start, min(start + count, 300))
    assert batch.slice(start, count).to_pylist() == table.slice(start, count).to_pylist()


def test_int96_times_beyond_nanoseconds_through_a_data_set(tmp_path):
    last = datetime.datetime(9999, 12, 31)
    columns = {"until": pa.array([last], pa.timestamp("us")), "id": [1]}
    write(tmp_path / "t.parquet", columns, use_deprecated_int96_timestamps=True, store_schema=False)
    expected = {"until": [int(np.datetime64(last, "us").astype(np.int64))], "id": [1]}
    as_delta_has_it = ds.dataset(tmp_path, pa.table(columns).schema)
    for data in ds.dataset(tmp_path), as_delta_has_it:
        assert rows(ifn.arrow_input_fn(data)) == expected
    with refused("'us'"):
        rows(ifn.arrow_input_fn(ds.dataset(tmp_path), dtypes={"until": "ns"}))
    with refused("coerce_int96_timestamp_unit='us'"):
        ifn.arrow_input_fn(ds.dataset(tmp_path).filter(ds.field("id") > 0))
    coarse = ds.dataset(tmp_path, format=ds.ParquetFileFormat(coerce_int96_timestamp_unit="us"))
    assert rows(ifn.arrow_input_fn(coarse.filter(ds.field("id") > 0))) == expected


def test_int96_nanoseconds_through_a_data_set_stay_exact(tmp_path):
    columns = {"at": pa.array([1_000_000_123], pa.timestamp("ns"))}
    write(tmp_path / "t.parquet", columns, use_deprecated_int96_timestamps=True)
    assert rows(ifn.arrow_input_fn(ds.dataset(tmp_path), dtypes={"at": "ns"})) == {
        "at": [1_000_000_123]
    }


def test_a_stream_whose_dictionaries_together_outgrow_their_codes(tmp_path):
    words, codes = [f"w{n}" for n in range(200)], pa.array(range(100), pa.int8())
    parts = [pa.DictionaryArray.from_arrays(codes, words[at : at + 100]) for at in (0, 100)]
    with pa.ipc.new_stream(tmp_path / "t.arrows", pa.schema({"w": parts[0].type})) as writer:
        for part in parts:
            writer.write_batch(pa.record_batch({"w": part}))
    assert rows(ifn.arrow_input_fn(tmp_path / "t.arrows")) == {"w": [w.encode() for w in words]}


def test_an_ipc_data_set_with_dictionary_partitions(tmp_path):
    for shop, year in ("a", 2020), ("b", 2021):
        (folder := tmp_path / f"shop={shop}" / f"year={year}").mkdir(parents=True)
        feather.write_feather(pa.table({"n": [1]}), folder / "t.arrow")
    hive = ds.HivePartitioning.discover(infer_dictionary=True)
    fn = ifn.arrow_input_fn(ds.dataset(tmp_path, format="ipc", partitioning=hive))
    assert rows(fn) == {"n": [1, 1], "shop": [b"a", b"b"], "year": [2020, 2021]}
