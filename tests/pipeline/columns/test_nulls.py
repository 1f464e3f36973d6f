import datetime
import decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf

import inputfns as ifn
from tests.helpers import rows, write
from tests.tables import pipeline_of, read


@pytest.mark.parametrize(
    ("values", "fill", "filled"),
    [
        ([1.0, 2.0, None, 3.0], 0, [1.0, 2.0, 0.0, 3.0]),
        (["a", "b", None, None], "", [b"a", b"b", b"", b""]),
        ([[1], [], [2, None], [3]], -1, [[1], [], [2, -1], [3]]),
        ([[1], [], None, [3]], -1, [[1], [], [], [3]]),
        ([2**53 + 1, 0, None, 0], 2**53 + 3, [2**53 + 1, 0, 2**53 + 3, 0]),
    ],
)
def test_the_rule(tmp_path, values, fill, filled):
    path = write(tmp_path / "t.parquet", {"id": range(4), "x": values}, row_group_size=2)
    with pytest.raises(ifn.InputError, match=r"(?s)'x' is null at row 2 of .*t.parquet.*'drop'"):
        read(path)
    assert read(path, nulls={"x": fill})["x"] == filled
    assert read(path, nulls="drop")["id"] == ([0, 1, 3] if values[3] is not None else [0, 1])
    assert read(path, nulls="drop", columns=["id"]) == {"id": [0, 1, 2, 3]}


def test_a_null_in_the_footer_is_raised_before_the_first_step(tmp_path):
    path = write(tmp_path / "t.parquet", {"x": [1] * 1204 + [None]}, row_group_size=100)
    with pytest.raises(ifn.InputError, match="row 1,204 of"):
        ifn.parquet_input_fn(path)()


def test_nan_is_a_value_in_parquet(tmp_path):
    path = write(tmp_path / "t.parquet", {"x": [np.nan, None]})
    np.testing.assert_equal(read(path, nulls="drop"), {"x": [np.nan]})


def test_pandas_lets_nan_through_unless_nulls_is_given():
    fn = ifn.pandas_input_fn(pd.DataFrame({"x": [1.0, np.nan]}), shuffle=False)
    np.testing.assert_equal(rows(fn), {"x": [1.0, np.nan]})
    assert fn.replace(nulls="drop").num_rows == 1
    with pytest.raises(ifn.InputError, match="'x' is null at row 1"):
        rows(fn.replace(nulls="error"))


def test_every_missing_value_of_pandas():
    frame = pd.DataFrame(
        {
            "int": pd.array([2**53 + 1, pd.NA], "Int64"),
            "flag": pd.array([True, pd.NA], "boolean"),
            "text": ["a", np.nan],
            "category": pd.Categorical(["a", None]),
            "time": pd.to_datetime([0, None]),
            "cell": [np.ones(2), None],
        }
    )
    for name in frame:
        with pytest.raises(ifn.InputError, match=f"'{name}' is null at row 1"):
            ifn.pandas_input_fn(frame[[name]], shuffle=False)()
    fills = {"int": -1, "flag": False, "text": "", "category": "new", "time": 5, "cell": 0}
    assert rows(ifn.pandas_input_fn(frame, shuffle=False, nulls=fills)) == {
        "int": [2**53 + 1, -1],
        "flag": [True, False],
        "text": [b"a", b""],
        "category": [b"a", b"new"],
        "time": [0, 5],
        "cell": [[1, 1], [0, 0]],
    }


def test_a_column_with_no_rows_keeps_its_type(tmp_path):
    fn = ifn.parquet_input_fn(write(tmp_path / "t.parquet", {"x": pa.array([], pa.int16())}))
    assert (fn.element_spec["x"].dtype, list(fn())) == (tf.int16, [])


def test_a_column_of_only_nulls_takes_its_type_from_the_options():
    with pytest.raises(ifn.InputError, match="'x' holds no value"):
        pipeline_of({"x": pa.nulls(2)})
    assert read({"x": pa.nulls(2)}, nulls={"x": "?"}) == {"x": [b"?", b"?"]}


@pytest.mark.parametrize(
    ("kind", "fill", "result"),
    [
        (pa.timestamp("ns"), "1970-01-01 00:00:02", 2 * 10**6),
        (pa.date32(), datetime.date(1970, 1, 2), 86_400 * 10**6),
        (pa.duration("s"), np.timedelta64(2, "s"), 2 * 10**6),
        (pa.duration("s"), "2ms", 2000),
        (pa.time64("us"), datetime.time(0, 0, 2), 2 * 10**6),
        (pa.decimal128(5, 2), decimal.Decimal("0.1"), 0.1),
    ],
)
def test_fills_in_the_columns_own_terms(kind, fill, result):
    assert read({"x": pa.nulls(1, kind)}, nulls={"x": fill}) == {"x": [result]}


@pytest.mark.parametrize(
    ("kind", "fill"),
    [
        (pa.int64(), 0.5),
        (pa.int64(), np.nan),
        (pa.uint8(), -1),
        (pa.float32(), "0"),
        (pa.utf8(), 0),
        (pa.timestamp("s"), pd.NaT),
        (pa.timestamp("s"), datetime.timedelta(1)),
    ],
)
def test_a_fill_that_does_not_fit(kind, fill):
    with pytest.raises(ifn.InputError, match=r"column 'x' is .* cannot hold"):
        pipeline_of({"x": pa.nulls(1, kind)}, nulls={"x": fill})


def test_a_field_of_a_struct_overrides_its_column():
    found = read({"s": [{"a": 1, "b": "x"}, None]}, nulls={"s": 0, "s.b": "?"})
    assert found == {"s.a": [1, 0], "s.b": [b"x", b"?"]}


def test_a_fill_of_the_word_drop_is_refused():
    with pytest.raises(ifn.InputError, match=r"with the word 'drop'.\n.*give it as b'drop'"):
        read({"s": ["a", None]}, nulls={"s": "drop"})
    assert read({"s": ["a", None]}, nulls={"s": b"drop"}) == {"s": [b"a", b"drop"]}
    assert read({"s": ["a", None]}, nulls="drop") == {"s": [b"a"]}
