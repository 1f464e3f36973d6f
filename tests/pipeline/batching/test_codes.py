"""Text that is stored as codes travels as codes, and arrives as the same strings."""

import threading

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import inputfns as ifn
from inputfns.pipeline.assignment import Assignment
from tests.helpers import rows, write

ROWS = 30_000
IDS = np.arange(ROWS)
WORDS = {
    "few": [["", "é", "b\0"][row % 3] for row in IDS],
    "drifting": [f"w{row // 40}" for row in IDS],  # each row group has values of its own
    "gappy": [None if row % 7 == 0 else f"g{row % 5}" for row in IDS],
}
TABLE = pa.table({"id": IDS, **WORDS})
WRITERS = {
    "pyarrow": lambda path: write(path, TABLE, 7000),
    "categories": lambda path: TABLE.to_pandas(strings_to_categorical=True).to_parquet(path),
    "duckdb": lambda path: duckdb.from_arrow(TABLE).to_parquet(str(path)),
    "polars": lambda path: pl.from_arrow(TABLE).write_parquet(path),
}


def check(fn, words=WORDS):
    found = rows(fn)
    assert sorted(found["id"]) == IDS.tolist()
    for name, values in words.items():
        expected = ["?" if values[row] is None else values[row] for row in found["id"]]
        assert found[name] == [word.encode() for word in expected]


def coded_in_blocks(fn, name):
    place = [field.name for field in fn._pipeline.inputs[0].fields].index(name)
    blocks = fn._pipeline.blocks(Assignment(), 0, threading.Event())
    return {isinstance(block.columns[place], pa.DictionaryArray) for block in blocks}


@pytest.mark.slow
@pytest.mark.parametrize("memory_budget", [1 << 18, 1 << 28])
@pytest.mark.parametrize("writer", WRITERS)
def test_every_writers_dictionaries_stay_codes_until_the_end(tmp_path, writer, memory_budget):
    WRITERS[writer](tmp_path / "t.parquet")
    options = {"batch_size": 3000, "shuffle": True, "memory_budget": memory_budget}
    fn = ifn.parquet_input_fn(tmp_path, nulls={"gappy": "?"}, **options)
    assert coded_in_blocks(fn, "few") == coded_in_blocks(fn, "gappy") == {True}
    check(fn)


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", [False, True])
def test_files_may_store_a_column_as_codes_or_as_text(tmp_path, shuffle):
    write(tmp_path / "a.parquet", TABLE[:20_000])
    write(tmp_path / "b.parquet", TABLE[20_000:25_000], use_dictionary=False)
    write(tmp_path / "c.parquet", TABLE[25_000:])
    fn = ifn.parquet_input_fn(tmp_path, nulls={"gappy": "?"}, batch_size=3000, shuffle=shuffle)
    check(fn)
    check(fn.replace(memory_budget=1 << 18, lanes=2))


def test_a_dictionary_that_outgrows_its_share_of_memory_gives_way_to_text(tmp_path):
    words = {"word": [f"{row // 10:01000}" for row in IDS]}
    path = write(tmp_path / "t.parquet", {"id": IDS, **words}, 5000)
    fn = ifn.parquet_input_fn(path, batch_size=500, memory_budget=4 << 20)
    assert coded_in_blocks(fn, "word") == {True, False}
    check(fn.replace(shuffle=True, batch_size=3000), words)


def test_values_that_never_repeat_are_read_as_text(tmp_path):
    path = write(tmp_path / "t.parquet", {"id": IDS, "word": IDS.astype(str)})
    assert coded_in_blocks(ifn.parquet_input_fn(path), "word") == {False}


@pytest.mark.parametrize("factory", ["pandas", "arrow", "shards"])
def test_categories_in_memory(factory):
    frame = TABLE.to_pandas(strings_to_categorical=True)
    data = {"pandas": frame, "arrow": pa.table(frame), "shards": [frame[:9], frame[9:]]}[factory]
    options = {"nulls": {"gappy": "?"}, "batch_size": 7000, "shuffle": True}
    fn = getattr(ifn, f"{factory}_input_fn")(data, **options)
    assert coded_in_blocks(fn, "few") == {True}
    check(fn)


def test_codes_meet_filters_nulls_padding_and_transforms(tmp_path):
    fn = ifn.parquet_input_fn(write(tmp_path / "t.parquet", TABLE), batch_size=4096)
    with pytest.raises(ifn.InputError, match="'gappy' is null at row 0"):
        rows(fn)
    kept = fn.replace(nulls="drop", filters=[("few", "=", "é")], remainder="pad")
    found = pd.DataFrame(rows(kept)).query(f"{ifn.WEIGHT} == 1")
    assert found["id"].tolist() == [row for row in IDS if row % 7 and row % 3 == 1]
    assert found["gappy"].tolist() == [f"g{row % 5}".encode() for row in found["id"]]
    shout = fn.replace(columns=["few"], transform=lambda given: {"few": given["few"] + "!"})
    assert rows(shout)["few"] == [f"{word}!".encode() for word in WORDS["few"]]
