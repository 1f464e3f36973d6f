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
from tests.helpers import refused, write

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
    with refused(remedy):
        values(mistaken())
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


def reader(*batches):
    return ifn.reader_input_fn(iter(batches).__next__)


def arrays(x):
    return ifn.numpy_input_fn(x, shuffle=False)


BATCH, EXAMPLES = {"a": np.array([1, 2])}, TABLE.to_pylist()

# A part of the remedy, and a wrong and a right way to read the column 'a'.
SLOW_CASES = [
    (
        "leave it out with columns=",
        lambda: frame(MIXED.assign(b=MIXED["a"], a=[1, 2])),
        lambda: ifn.pandas_input_fn(
            MIXED.assign(b=MIXED["a"], a=[1, 2]), shuffle=False, columns=["a"]
        ),
    ),
    (
        "Rename one",
        lambda: arrays({**BATCH, 1: [0, 0], "1": [0, 0]}),
        lambda: arrays({**BATCH, 1: [0, 0], "one": [0, 0]}),
    ),
    (
        "Use parquet_input_fn",
        lambda: ifn.arrow_input_fn(write(Path("t.parquet"), TABLE)),
        lambda: ifn.parquet_input_fn("t.parquet"),
    ),
    (
        "Pass a whole table",
        lambda: ifn.arrow_input_fn(pl.Series("a", [1, 2])),
        lambda: ifn.arrow_input_fn(pl.Series("a", [1, 2]).to_frame()),
    ),
    (
        "pd.to_numeric",
        lambda: ifn.shards_input_fn([MIXED]),
        lambda: ifn.shards_input_fn([MIXED.apply(pd.to_numeric)]),
    ),
    (
        "Did you mean 'a'",
        lambda: ifn.arrow_input_fn(TABLE, columns=["A"]),
        lambda: ifn.arrow_input_fn(TABLE, columns=["a"]),
    ),
    ("use reader_input_fn", lambda: generated(lambda: BATCH), lambda: reader(BATCH)),
    ("Yield {name: value}", lambda: generated(lambda: [1, 2]), lambda: generated(lambda: EXAMPLES)),
    ("at least one dict", lambda: generated(list), lambda: generated(lambda: EXAMPLES)),
    (
        "a new generator at each call",
        lambda: generated(iter(EXAMPLES).__iter__, num_epochs=2),
        lambda: generated(lambda: iter(EXAMPLES)),
    ),
    ("lambda: next(iterator)", lambda: ifn.reader_input_fn(iter([BATCH])), lambda: reader(BATCH)),
    ("Pass the reader itself", lambda: ifn.reader_input_fn(BATCH), lambda: reader(BATCH)),
    ("Pass lambda: next(batches)", lambda: reader(iter([BATCH])), lambda: reader(BATCH)),
    (
        "generator_input_fn for single examples",
        lambda: ifn.reader_input_fn(EXAMPLES.__iter__),
        lambda: generated(EXAMPLES.__iter__),
    ),
    (
        "Pad them to one",
        lambda: reader({**BATCH, "b": [[0], [0, 0]]}),
        lambda: reader({**BATCH, "b": [[0, 0], [0, 0]]}),
    ),
    ("Fill or drop it", lambda: reader({"a": [1, None]}), lambda: reader({"a": [1, 2]})),
    ("by raising StopIteration", lambda: reader(BATCH, None), lambda: reader(BATCH)),
    (
        "Return numbers or text",
        lambda: reader({**BATCH, "b": [Path()] * 2}),
        lambda: reader({**BATCH, "b": ["."] * 2}),
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("remedy", "mistaken", "mended"), SLOW_CASES, ids=[c[0] for c in SLOW_CASES]
)
def test_the_remedy_gives_the_rows(tmp_path, monkeypatch, remedy, mistaken, mended):
    monkeypatch.chdir(tmp_path)
    with refused(remedy):
        values(mistaken())
    assert values(mended()) == [1, 2]
