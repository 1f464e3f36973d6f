"""Each case makes a mistake, finds the remedy in the error, and then follows it."""

import types
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import inputfns as ifn
from inputfns.sources.schemas import MAX_COLUMNS
from tests.helpers import write

TABLE = pa.table({"a": [1, 2]})
MIXED = pd.DataFrame({"a": [1, "2"]})
TWICE = pa.table([[1, 2], [3, 4], [5, 6]], ["a", "b", "b"])


def values(fn, column="a"):
    return np.concatenate([batch[column] for batch in fn.as_numpy_iterator()]).tolist()


def custom(result, columns="a", rows=2):
    schema = pa.schema([(name, pa.int64()) for name in columns])
    source = types.SimpleNamespace(schema=schema, piece_rows=[rows], read=lambda *_: result)
    return ifn.source_input_fn(source)


def generated(function, **options):
    return ifn.generator_input_fn(function, shuffle=False, **options)


def frame(data):
    return ifn.pandas_input_fn(data, shuffle=False)


CASES = {
    "pd.to_numeric": (lambda: frame(MIXED), lambda: frame(MIXED.apply(pd.to_numeric))),
    "Use a type such as": (
        lambda: ifn.arrow_input_fn(TABLE, dtypes={"a": "number"}),
        lambda: ifn.arrow_input_fn(TABLE, dtypes={"a": "float32"}),
    ),
    "Collect a lazy query": (
        lambda: ifn.arrow_input_fn(pl.LazyFrame({"a": [1, 2]})),
        lambda: ifn.arrow_input_fn(pl.LazyFrame({"a": [1, 2]}).collect()),
    ),
    "Pass some DataFrames": (
        lambda: ifn.shards_input_fn([]),
        lambda: ifn.shards_input_fn([TABLE.to_pandas()]),
    ),
    "Rename them, or leave them out": (
        lambda: ifn.arrow_input_fn(TWICE),
        lambda: ifn.arrow_input_fn(TWICE, columns=["a"]),
    ),
    "Rename them.": (
        lambda: frame(TWICE.to_pandas()),
        lambda: frame(TWICE.to_pandas().set_axis(list("abc"), axis=1)),
    ),
    "Return an Arrow table": (lambda: custom([1, 2]), lambda: custom(TABLE)),
    "Return all that is asked": (
        lambda: custom(TABLE, "ab"),
        lambda: custom({"a": [1, 2], "b": [3, 4]}, "ab"),
    ),
    "Give each a value per row": (
        lambda: custom({"a": [1, 2], "b": [3]}, "ab"),
        lambda: custom({"a": [1, 2], "b": [3, 4]}, "ab"),
    ),
    "Count the rows exactly": (lambda: custom(TABLE, rows=3), lambda: custom(TABLE, rows=2)),
    "Pass the function itself": (
        lambda: generated(iter(TABLE.to_pylist())),
        lambda: generated(lambda: iter(TABLE.to_pylist())),
    ),
    "None marks a missing value": (
        lambda: generated(lambda: [{"a": 1, "b": 0}, {"a": 2}]),
        lambda: generated(lambda: [{"a": 1, "b": 0}, {"a": 2, "b": None}], nulls={"b": 0}),
    ),
    "Pass '.' for the current folder": (
        lambda: ifn.parquet_input_fn(""),
        lambda: ifn.parquet_input_fn(write(Path("t.parquet"), TABLE).parent),
    ),
    "a glob such as '*.parquet'": (
        lambda: ifn.parquet_input_fn([write(Path("t.parquet"), TABLE), __file__]),
        lambda: ifn.parquet_input_fn("*.parquet"),
    ),
}


@pytest.mark.parametrize("remedy", CASES)
def test_the_remedy_works(tmp_path, monkeypatch, remedy):
    monkeypatch.chdir(tmp_path)
    mistaken, mended = CASES[remedy]
    with pytest.raises(ifn.InputError) as caught:
        values(mistaken())
    assert remedy in caught.value.remedy
    assert values(mended()) == [1, 2]


def test_too_many_columns_fit_in_one_list_column():
    row = np.zeros((1, MAX_COLUMNS + 1))
    with pytest.raises(ifn.InputError, match="as one list column"):
        ifn.numpy_input_fn(dict(enumerate(row.T)), shuffle=False)
    assert values(ifn.numpy_input_fn({"a": row}, shuffle=False)) == row.tolist()


def test_a_spent_stream_is_read_again_through_replace():
    fn = ifn.arrow_input_fn(stream := TABLE.to_reader())
    with pytest.raises(ifn.InputError, match=r"use replace\(\)"):
        ifn.arrow_input_fn(stream)
    assert values(fn.replace(batch_size=1)) == [1, 2]


def test_a_file_with_an_encrypted_footer_is_refused(tmp_path):
    (tmp_path / "t.parquet").write_bytes(b"PARE" + bytes(20) + b"PARE")
    with pytest.raises(ifn.InputError, match=r"t\.parquet is encrypted.*\nWrite a decrypted copy"):
        ifn.parquet_input_fn(tmp_path)
