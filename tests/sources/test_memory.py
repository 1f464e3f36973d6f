"""Arrays, DataFrames, Arrow data and users' own sources."""

import tracemalloc
from types import SimpleNamespace

import duckdb
import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pytest
import tensorflow as tf

import inputfns as ifn
from tests.helpers import batches, ids, rows

A, B = np.arange(5), np.arange(5) * 10.0


def first(fn):
    return batches(fn.replace(batch_size=2)())[0]


def test_batches_run_across_epochs_and_a_graph_gets_tensors():
    expected = [[0, 1], [2, 3], [4, 0], [1, 2], [3, 4]]
    for fn in (
        ifn.numpy_input_fn({"id": A}, B, 2, 2, False),
        ifn.pandas_input_fn(pd.DataFrame({"id": A}), pd.Series(B), 2, 2, False),
    ):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            features, _ = fn()
            assert [session.run(features["id"]).tolist() for _ in range(5)] == expected
            with pytest.raises(tf.errors.OutOfRangeError):
                session.run(features)


def test_the_forms_of_x_and_y():
    assert first(ifn.numpy_input_fn(A, shuffle=False)) == [0, 1]
    assert first(ifn.numpy_input_fn(A, {"x": B}, shuffle=False)) == ([0, 1], {"x": [0, 10]})
    assert first(ifn.numpy_input_fn({"y": A}, B, shuffle=False)) == ({"y": [0, 1]}, [0, 10])
    frame = pd.DataFrame({0: A, 1: B})
    assert first(ifn.pandas_input_fn(frame, frame[[1]], shuffle=False)) == (
        {0: [0, 1], 1: [0, 10]},
        {1: [0, 10]},
    )


def test_keys_are_sorted_but_a_frames_columns_keep_their_order():
    with tf.Graph().as_default():
        features, labels = ifn.numpy_input_fn({10: A, 9: B}, {"y": A, "b": B}, shuffle=False)()
        assert (list(features), list(labels)) == ([9, 10], ["b", "y"])
        frame = pd.DataFrame({"z": A, "a": B})
        assert list(ifn.pandas_input_fn(frame, shuffle=False, queue_capacity=None)()) == ["z", "a"]


@pytest.mark.filterwarnings("ignore:the matrix subclass")
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_numpy_matrix_as_scipys_todense_gives(shuffle):
    fn = ifn.numpy_input_fn({"m": np.matrix([[1, 2], [3, 4]])}, shuffle=shuffle)
    assert sorted(rows(fn)["m"]) == [[1, 2], [3, 4]]


def test_arrays_of_any_layout_and_type():
    cube = np.arange(24).reshape(2, 3, 4)
    x = {
        "strided": np.asfortranarray(cube),
        "big_endian": np.array([1, 2], ">i4"),
        "complex": np.array([[1j], [2]], np.complex64),
        "text": np.array([["a", "é"], ["", "b"]]),
        "lists": [[1, 2], [3, 4]],
        "days": np.array(["1970-01-02", "1970-01-01"], "M8[D]"),
    }
    assert rows(ifn.numpy_input_fn(x, shuffle=False)) == {
        "strided": cube.tolist(),
        "big_endian": [1, 2],
        "complex": [[1j], [2]],
        "text": [[b"a", "é".encode()], [b"", b"b"]],
        "lists": [[1, 2], [3, 4]],
        "days": [86_400_000_000, 0],
    }


FRAME = pd.DataFrame({"target": A})


@pytest.mark.parametrize(
    ("factory", "arguments", "kind", "message"),
    [
        (ifn.numpy_input_fn, [[1, 2]], TypeError, "x must be a dict or array"),
        (ifn.numpy_input_fn, [{}], ValueError, "x cannot be empty"),
        (ifn.numpy_input_fn, [{1: A, "1": B}], ValueError, "1 and '1' read alike"),
        (ifn.numpy_input_fn, [A, {}], ValueError, "y cannot be empty"),
        (ifn.numpy_input_fn, [{"a": A}, {"a": B}], ValueError, "1 duplicate keys"),
        (ifn.numpy_input_fn, [{"a": A}, B[:4]], ValueError, r"mismatched.*\(5,\).*\(4,\)"),
        (ifn.pandas_input_fn, [FRAME, FRAME["target"]], ValueError, "target_column"),
        (ifn.pandas_input_fn, [FRAME, FRAME["target"][::-1]], ValueError, "index"),
    ],
)
def test_errors_have_the_types_that_they_had(factory, arguments, kind, message):
    with pytest.raises(kind, match=message):
        factory(*arguments, shuffle=False)
    with pytest.raises(ValueError, match="shuffle must be provided"):
        factory(*arguments)


def test_a_mapped_array_is_neither_copied_nor_put_in_the_graph(tmp_path):
    mapped = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (125_000, 100))
    mapped[:, 0] = np.arange(len(mapped))
    fn = ifn.numpy_input_fn(mapped, shuffle=True, memory_budget=4 << 20)
    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        tensor = fn()
        mapped[:, 1] = 7  # A copy made until now would lack this.
        pooled = pa.total_allocated_bytes()
        tracemalloc.start()
        try:
            batch = session.run(tensor)
            allocated = tracemalloc.get_traced_memory()[1] + pa.total_allocated_bytes() - pooled
        finally:
            tracemalloc.stop()
    assert batch[:, 0].max() > 100_000
    assert (batch[:, 1] == 7).all()
    assert graph.as_graph_def().ByteSize() < 100_000
    assert allocated < mapped.nbytes / 2


def test_polars_duckdb_and_a_stream_too_big_to_hold():
    frame = polars.DataFrame({"t": ["a", "b" * 30], "l": [["x"], []]})
    assert rows(ifn.arrow_input_fn(frame)) == {"t": [b"a", b"b" * 30], "l": [[b"x"], []]}
    query = duckdb.sql("select range as id from range(3000000)")
    fn = ifn.arrow_input_fn(query, shuffle=True, batch_size=500_000, memory_budget=8 << 20)
    assert np.array_equal(np.sort(np.concatenate([b["id"] for b in fn()])), np.arange(3_000_000))


def test_pandas_input_fn_lets_nan_through_unless_nulls_is_given():
    frame = pd.DataFrame({"x": [np.nan, 1], "v": [np.array([np.nan]), np.ones(1)]})
    fn = ifn.pandas_input_fn(frame, shuffle=False)
    assert np.isnan([rows(fn)["x"][0], rows(fn)["v"][0][0]]).all()
    assert rows(fn.replace(nulls="drop")) == {"x": [1], "v": [[1]]}
    assert len(rows(fn.replace(nulls="drop").replace(nulls=None))["x"]) == 2


def test_what_arrow_data_cannot_give_is_refused():
    with pytest.raises(ifn.InputError, match="'b' cannot become a tensor"):
        ifn.arrow_input_fn(duckdb.sql("select 123::bignum as b"))
    with pytest.raises(ifn.InputError, match="whole table"):
        ifn.arrow_input_fn(polars.Series([1]))
    stream = pa.table({"a": np.array([0.1, 0.2], np.float32)}).to_reader()
    assert ifn.arrow_input_fn(stream, filters=[("a", "in", [0.1])]).num_rows == 1
    with pytest.raises(ifn.InputError, match="only once"):
        ifn.arrow_input_fn(stream)


def test_frames_are_matched_by_name_and_nan_is_a_null():
    frames = [pd.DataFrame({"a": [1], "b": [2.0]}), pd.DataFrame({"b": [np.nan], "a": [0.5]})]
    assert rows(ifn.shards_input_fn(frames, nulls={"b": -1})) == {"a": [1, 0.5], "b": [2, -1]}
    with pytest.raises(ifn.InputError, match="'b' is null at row 0 of shard 1"):
        rows(ifn.shards_input_fn(frames))


class Chunked:
    schema = pa.schema({"id": pa.int32()})

    def __init__(self, claimed):
        self.piece_rows = [claimed]

    def read(self, piece, columns):
        yield from ({"id": [i, i + 1]} for i in (0, 2, 4))


@pytest.mark.parametrize(("kind", "value"), [(pa.float32(), 1e300), (pa.bool_(), 5)])
def test_a_value_that_the_declared_schema_would_spoil_is_refused(kind, value):
    source = SimpleNamespace(
        schema=pa.schema({"x": kind}), piece_rows=[1], read=lambda *_: {"x": [value]}
    )
    with pytest.raises(ifn.InputError, match="does not fit"):
        rows(ifn.source_input_fn(source))


def test_a_users_source_may_stream_and_must_count_right():
    assert ids(ifn.source_input_fn(Chunked(6), batch_size=3, start_step=1)()) == [[3, 4, 5]]
    for claimed in (4, 7):
        with pytest.raises(ifn.InputError, match=f"6 rows, but piece_rows says {claimed}"):
            rows(ifn.source_input_fn(Chunked(claimed)))
    with pytest.raises(TypeError, match="'piece_rows', 'read' is missing"):
        ifn.source_input_fn(pa.table({"a": [1]}))
