import datetime
import decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf
from hypothesis import given, settings, strategies as st

import inputfns as ifn
from inputfns.sources.schemas import MAX_COLUMNS, MAX_NESTING
from tests.helpers import plain, rows, write
from tests.tables import by_leaf, expected, fills_for, pipeline_of, read


def whole(bits, signed=True):
    return (
        st.integers(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
        if signed
        else st.integers(0, 2**bits - 1)
    )


PLAIN = {
    pa.bool_(): st.booleans(),
    **{pa.type_for_alias(f"int{bits}"): whole(bits) for bits in (8, 16, 32, 64)},
    **{pa.type_for_alias(f"uint{bits}"): whole(bits, False) for bits in (8, 16, 32, 64)},
    pa.float16(): st.floats(width=16, allow_nan=False).map(np.float16),
    pa.float32(): st.floats(width=32, allow_nan=False),
    pa.float64(): st.floats(allow_nan=False),
    **dict.fromkeys([pa.utf8(), pa.large_utf8(), pa.string_view()], st.text("a\0é😀", max_size=4)),
    **dict.fromkeys([pa.binary(), pa.large_binary()], st.binary(max_size=3)),
    pa.binary(2): st.binary(min_size=2, max_size=2),
    pa.dictionary(pa.int32(), pa.utf8()): st.sampled_from(["", "a", "b"]),
    pa.decimal128(25, 3): whole(64).map(lambda n: decimal.Decimal(n).scaleb(-3)),
    pa.date32(): whole(16),
    pa.time32("ms"): whole(16, False),
    pa.timestamp("ns", "Asia/Tokyo"): whole(62),
    pa.timestamp("ms"): whole(40),
    pa.duration("s"): whole(32),
}
TYPES = st.recursive(
    st.sampled_from(list(PLAIN)),
    lambda inner: st.one_of(
        inner.map(pa.list_),
        inner.map(pa.large_list),
        st.builds(pa.list_, inner, st.integers(1, 2)),
        st.builds(pa.map_, st.sampled_from([pa.utf8(), pa.int32()]), inner),
        st.builds(lambda a, b: pa.struct({"a": a, "b": b}), inner, inner),
    ),
    max_leaves=4,
)


def cells(kind, nulls):
    if kind in PLAIN:
        value = PLAIN[kind]
    elif pa.types.is_struct(kind):
        value = st.fixed_dictionaries({field.name: cells(field.type, nulls) for field in kind})
    elif pa.types.is_map(kind):
        value = st.lists(st.tuples(PLAIN[kind.key_type], cells(kind.item_type, nulls)), max_size=2)
    else:
        size = getattr(kind, "list_size", 0)
        value = st.lists(cells(kind.value_type, nulls), min_size=size, max_size=size or 3)
    return st.one_of(value, st.none()) if nulls else value


@st.composite
def tables(draw, columns=1):
    length, skip, arrays = draw(st.integers(1, 7)), draw(st.integers(0, 2)), {}
    for number in range(columns):
        kind, size = draw(TYPES), length + skip + 1
        values = draw(st.lists(cells(kind, draw(st.booleans())), min_size=size, max_size=size))
        arrays[f"c{number}"] = pa.array(values, kind).slice(skip, length)
    return pa.record_batch({**arrays, "id": np.arange(length)})


def picked(values, order):
    return {name: [column[row] for row in order] for name, column in values.items()}


@settings(max_examples=100, phases=["generate"])
@given(tables(), st.booleans())
def test_any_nested_type_follows_the_table_and_the_null_rule(table, shuffle):
    columns = dict(zip(table.schema.names, table.columns, strict=True))
    values, with_null = expected(table)
    options = {"shuffle": shuffle, "batch_size": 3}
    filled = read(columns, nulls=fills_for(table.schema), **options)
    assert sorted(filled["id"]) == values["id"]
    assert filled == picked(values, filled["id"])
    assert read(columns, nulls=fills_for(table.schema), transform=dict, **options) == filled
    kept = read(columns, nulls="drop", **options)
    assert sorted(kept["id"]) == sorted(set(values["id"]) - with_null)
    assert kept == picked(values, kept["id"])
    if with_null:
        with pytest.raises(ifn.InputError, match=r"column 'c0.* is null at row (\d)") as caught:
            read(columns, **options)
        assert any(f"row {row} " in str(caught.value) for row in with_null)


@pytest.mark.slow
@settings(max_examples=5, phases=["generate"])
@given(tables(columns=5), st.booleans())
def test_any_nested_type_reaches_tensorflow(table, shuffle):
    arrays = map(pd.arrays.ArrowExtensionArray, table.columns)
    frame = pd.DataFrame(dict(zip(table.schema.names, arrays, strict=True)))
    fn = ifn.pandas_input_fn(frame, batch_size=3, shuffle=shuffle, nulls=fills_for(table.schema))
    found = by_leaf(rows(fn))
    assert found == picked(expected(table)[0], found["id"])
    assert len(found["id"]) == len(table)


def test_parquet_types(tmp_path):
    noon = pd.Timestamp("1970-01-01 12:00", tz="Asia/Tokyo")
    table = {
        "large": (pa.array(["é", ""], pa.large_utf8()), tf.string, ["é".encode(), b""]),
        "bytes": (pa.array([b"\0a\0", b"\0"]), tf.string, [b"\0a\0", b"\0"]),
        "coded": (pa.array(["b", "a"]).dictionary_encode(), tf.string, [b"b", b"a"]),
        "huge": (pa.array([1e300, -0.5]), tf.float64, [1e300, -0.5]),
        "money": (pa.array([decimal.Decimal("0.10")] * 2), tf.float64, [0.1, 0.1]),
        "zoned": (pa.array([noon] * 2), tf.int64, [3 * 3600 * 10**6] * 2),
        "lists": (pa.array([[[1], []], []]), tf.int64, [[[1], []], []]),
        "long": (pa.array([[], [2]], pa.large_list(pa.uint16())), tf.uint16, [[], [2]]),
        "a.b": (pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2)), tf.int8, [[1, 2], [3, 4]]),
    }
    columns = {name: array for name, (array, _, _) in table.items()}
    path = write(tmp_path / "t.parquet", {**columns, "a": [{"b": True}, {"b": False}]})
    fn = ifn.parquet_input_fn(path, batch_size=1)
    assert rows(fn) == {"a": {"b": [True, False]}} | {k: v for k, (_, _, v) in table.items()}
    assert all(fn.element_spec[name].dtype == dtype for name, (_, dtype, _) in table.items())
    assert fn.element_spec["a.b"] == tf.TensorSpec([None, 2], tf.int8)


def test_pandas_types():
    day = 86_400 * 10**6
    table = {
        "category": (pd.Categorical([7, 5]), [7, 5]),
        "nullable": (pd.array([2**53 + 1, 0], "Int64"), [2**53 + 1, 0]),
        "text": (pd.array(["a\0", "null"], "string"), [b"a\0", b"null"]),
        "bytes": ([b"a\0", b"\0"], [b"a\0", b"\0"]),
        "seconds": (np.array([1, -1], "M8[s]"), [10**6, -(10**6)]),
        "zoned": (pd.to_datetime([0, 1], unit="D", utc=True).tz_convert("Asia/Tokyo"), [0, day]),
        "date": ([datetime.date(1970, 1, 2)] * 2, [day, day]),
        "period": (pd.period_range("1970-01", periods=2, freq="M"), [0, 31 * day]),
        "span": (pd.to_timedelta([1, 2], unit="ms"), [1000, 2000]),
        "sparse": (pd.arrays.SparseArray([0, 3]), [0, 3]),
        "complex": (np.array([1j, 2], np.complex64), [1j, 2]),
        "equal": ([np.eye(2), np.eye(2)], [[[1, 0], [0, 1]]] * 2),
        "unequal": ([np.arange(2), np.arange(0)], [[0, 1], []]),
        "record": ([{"a": 1}, {"a": 2}], {"a": [1, 2]}),
        "bin": (pd.cut([1, 3], [0, 2, 4]), {"left": [0, 2], "right": [2, 4]}),
    }
    frame = pd.DataFrame({name: values for name, (values, _) in table.items()})
    fn = ifn.pandas_input_fn(frame, shuffle=False)
    assert rows(fn) == {name: values for name, (_, values) in table.items()}
    assert fn.element_spec["equal"] == tf.TensorSpec([None, 2, 2], tf.float64)


def test_a_column_with_no_tensor_fails_at_once_and_only_if_asked_for():
    frame = pd.DataFrame({"mixed": [1, "a"], "thing": [object()] * 2, "x": [1, 2]})
    for name in ("mixed", "thing"):
        with pytest.raises(ifn.InputError, match=f"column '{name}' cannot become a tensor"):
            ifn.pandas_input_fn(frame, shuffle=False, columns=[name])
    assert rows(ifn.pandas_input_fn(frame, shuffle=False, columns=["x"])) == {"x": [1, 2]}


@pytest.mark.slow
@pytest.mark.parametrize("remainder", ["keep", "drop"])
@pytest.mark.parametrize("form", ["ragged", "padded", "sparse"])
def test_forms_of_lists(tmp_path, form, remainder):
    pair = pa.list_(pa.float32(), 2)
    columns = {
        "v": [[1, 2, 3], [], [4], [5], [], []],
        "words": [["a"], ["b", "c"], [], [], [], []],
        "points": pa.array([[[1, 2]], [], [], [], [], []], pa.list_(pair)),
        "two": pa.array([[[1], []]] * 6, pa.list_(pa.list_(pa.uint32()), 2)),
        "deep": pa.array([[[[1], [2, 3]]]] + [[]] * 5, pa.list_(pa.list_(pa.list_(pa.int8()), 2))),
    }
    dims = {"v": [None], "words": [None], "points": [None, 2], "two": [2, None]}
    dims["deep"] = [None, 2, None]
    path = write(tmp_path / "t.parquet", {**columns, "id": range(6)})
    dataset = ifn.parquet_input_fn(
        path, label="id", batch_size=2, ragged=form, remainder=remainder
    )()
    kind = {"ragged": tf.RaggedTensor, "padded": tf.Tensor, "sparse": tf.SparseTensor}[form]
    found = list(dataset)
    assert [plain(ids) for _, ids in found] == [[0, 1], [2, 3], [4, 5]]
    for name, shape in dims.items():
        spec = dataset.element_spec[0][name]
        assert spec.shape.as_list() == [2 if remainder == "drop" else None, *shape]
        for features, _ in found:
            assert isinstance(features[name], kind)
            assert spec.shape.is_compatible_with(features[name].shape)
    values = [tf.sparse.to_dense(f["v"]) if form == "sparse" else f["v"] for f, _ in found]
    first = [[1, 2, 3], [] if form == "ragged" else [0, 0, 0]]
    assert list(map(plain, values)) == [first, [[4], [5]], [[], []]]


@pytest.mark.parametrize(
    ("values", "dtype", "result"),
    [
        ([1.0, -128.0], "int8", [1, -128]),
        ([0, 1], bool, [False, True]),
        ([0.1, np.inf], tf.float32, [float(np.float32(0.1)), np.inf]),
        ([[1], []], pa.float16(), [[1.0], []]),
        (["007", "-1"], np.int32, [7, -1]),
        ([7, 8], "string", [b"7", b"8"]),
        ([decimal.Decimal(2**53 + 1)], "int64", [2**53 + 1]),
        (pa.array([-1, 1999], pa.timestamp("ms")), "datetime64[s]", [-1, 1]),
        (pa.array([123], pa.timestamp("ns")), "ns", [123]),
        (pa.array([3], pa.date32()), pa.date32(), [3]),
        (pa.array([7200], pa.duration("s")), "timedelta64[h]", [2]),
    ],
)
def test_casts(values, dtype, result):
    assert read({"x": values}, dtypes={"x": dtype}) == {"x": result}


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([0, 128], "int8"),
        ([0, -1], "uint64"),
        (np.array([0, 2**63], np.uint64), "int64"),
        ([0, 2], "bool"),
        ([0.0, 0.5], "int32"),
        ([0.0, np.nan], "int32"),
        ([0.0, 2.0**63], "int64"),
        ([0.0, 1e300], "float32"),
        ([0, 70_000], "float16"),
        ([[1, 2], [3, 300]], "uint8"),
        (["1", "x"], "float32"),
        ([decimal.Decimal("1.0"), decimal.Decimal("1.5")], "int64"),
        (pa.array([0, 2**40], pa.timestamp("s")), "ns"),
        (pa.array([0, 2**40], pa.timestamp("us")), "int32"),
    ],
)
def test_a_cast_that_would_spoil_a_value_names_its_row(values, dtype):
    with pytest.raises(ifn.InputError, match=r"column 'x' holds .* at row 1 of the table"):
        read({"x": values}, dtypes={"x": dtype})


@pytest.mark.parametrize(
    ("dtypes", "message"),
    [
        ({"prise": "int8"}, "Did you mean 'price'"),
        ({"price": "floaty"}, "no tensor type"),
        ({"price": "ms"}, "dates, times and durations only"),
        ({"price": "complex64"}, "ragged tensor cannot be complex64"),
    ],
)
def test_bad_dtypes(dtypes, message):
    with pytest.raises(ifn.InputError, match=message):
        pipeline_of({"price": [[1.0]]}, dtypes=dtypes)


def nested(depth):
    value = 1
    for _ in range(depth):
        value = [value]
    return value


def test_the_nesting_limit(tmp_path):
    deepest = nested(MAX_NESTING)
    path = write(tmp_path / "t.parquet", {"ok": [deepest], "deep": [[deepest]]})
    assert read(path, columns=["ok"]) == read({"ok": [deepest]}) == {"ok": [deepest]}
    for data in (path, {"deep": [nested(100_000)]}):
        with pytest.raises(ifn.InputError, match=r"'deep'.* nested more than 32 deep"):
            pipeline_of(data)


@pytest.mark.slow
def test_the_column_limit(tmp_path):
    names, column = list(map(str, range(MAX_COLUMNS + 1))), pa.array([], pa.int8())
    wide = pa.StructArray.from_arrays([column] * len(names), names)
    path = write(tmp_path / "t.parquet", {"s": wide}, store_schema=False, use_dictionary=False)
    for data in (path, dict.fromkeys(names, column)):
        with pytest.raises(ifn.InputError, match="50,001 columns, and the limit is 50,000"):
            pipeline_of(data)
