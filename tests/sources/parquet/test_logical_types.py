"""A column gives its value or is refused, and never gives the way it is stored."""

import base64
import json

import dask.dataframe
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import inputfns as ifn
from tests.helpers import rows, run_python, write
from tests.tables import values_of


def test_dasks_index_is_no_feature(tmp_path):
    dask.dataframe.from_pandas(pd.DataFrame({"a": [1, 2]}), 2).to_parquet(tmp_path)
    assert rows(ifn.parquet_input_fn(tmp_path)) == {"a": [1, 2]}


@pytest.mark.parametrize("kind", [pl.Categorical, pl.Enum(["x", "y"])])
def test_polars_categories(kind):
    frame = pl.DataFrame({"id": [1, 2], "c": ["y", "x"], "l": [["x"], []]})
    frame = frame.cast({"c": kind, "l": pl.List(kind)})
    assert rows(ifn.arrow_input_fn(frame, columns=["id"])) == {"id": [1, 2]}
    assert rows(ifn.arrow_input_fn(frame)) == {"id": [1, 2], "c": [b"y", b"x"], "l": [[b"x"], []]}


@pytest.mark.parametrize(
    "column",
    [
        pa.array(["a", "b"], pa.string_view()),
        pa.array([["a"], []], pa.list_view(pa.string())),
        pa.array([1.5, 2.5]).dictionary_encode(),
        pa.RunEndEncodedArray.from_arrays([2], ["a"]),
        pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int8())),
        pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 2, 2))),
        pa.array(pd.period_range("2024-01", periods=2, freq="M")),
        pa.array(np.float16([1, 2])),
    ],
    ids=lambda column: str(column.type),
)
def test_a_stream_reads_like_its_table(column):
    table = pa.table({"c": column})
    from_stream = values_of(ifn.arrow_input_fn(table.to_reader())._pipeline)
    assert from_stream == values_of(ifn.arrow_input_fn(table)._pipeline)


def test_a_period_is_its_start_also_in_a_process_that_made_none(tmp_path):
    months = pd.DataFrame({"month": pd.PeriodIndex(["2024-01", None], freq="M")})
    months.to_parquet(tmp_path / "t.parquet")
    code = """
        import sys
        from tests.tables import read
        print(read(sys.argv[1], nulls={"month": 0})["month"])
    """
    assert run_python(code, tmp_path).stdout.strip() == "[1704067200000000, 0]"


def test_types_whose_storage_is_not_their_value_are_refused(tmp_path):
    coded = pa.field("c", pa.int64(), metadata={"ARROW:extension:name": "acme.money"})
    write(tmp_path / "a.parquet", pa.table([[1], [648]], pa.schema([("id", pa.int64()), coded])))
    duckdb.sql("select 1 id, interval 3 day c").to_parquet(str(tmp_path / "b.parquet"))
    for name, what in ("a", "acme.money"), ("b", "an interval"):
        with pytest.raises(ifn.InputError, match=rf"{what}.*\n.*columns=\[\.\.\.\]"):
            ifn.parquet_input_fn(tmp_path / f"{name}.parquet")
        assert rows(ifn.parquet_input_fn(tmp_path / f"{name}.parquet", columns=["id"]))["id"] == [1]


def test_int96_keeps_its_nanoseconds(tmp_path):
    times = pa.array([1_700_000_000_123_456_789, -86_400 * 10**9, None], pa.timestamp("ns"))
    lists = pa.ListArray.from_arrays([0, 2, 2, 2], times)
    old = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    path = write(tmp_path / "t.parquet", {"t": times, "l": lists}, **old)
    found = rows(ifn.parquet_input_fn(path, dtypes={"t": "ns", "l": "ns"}, nulls={"t": 0}))
    assert found == {
        "t": [1_700_000_000_123_456_789, -86_400 * 10**9, 0],
        "l": [found["t"][:2], [], []],
    }
    far = write(tmp_path / "far.parquet", {"t": pa.array([10**17], pa.timestamp("us"))}, **old)
    with pytest.raises(ifn.InputError, match=r"dtypes=\{'t': 'us'\}"):
        rows(ifn.parquet_input_fn(far, dtypes={"t": "ns"}))
    assert rows(ifn.parquet_input_fn(far, dtypes={"t": "us"})) == {"t": [10**17]}


def spark_vectors(path, vectors):
    fields = {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32())}
    column = pa.array(vectors, pa.struct({**fields, "values": pa.list_(pa.float64())}))
    kind = {"type": "udt", "class": "org.apache.spark.ml.linalg.VectorUDT"}
    schema = json.dumps({"type": "struct", "fields": [{"name": "v", "type": kind}]})
    metadata = {"org.apache.spark.sql.parquet.row.metadata": schema}
    return write(path, pa.table({"v": column}, metadata=metadata))


def test_spark_vectors_are_dense(tmp_path):
    dense = {"type": 1, "values": [1, 2, 3]}
    sparse = {"type": 0, "size": 3, "indices": [2], "values": [9]}
    spark_vectors(tmp_path / "a.parquet", [None, dense, sparse])
    spark_vectors(tmp_path / "b.parquet", [None])
    fn = ifn.parquet_input_fn(tmp_path, nulls="drop")
    assert rows(fn) == {"v": [[1, 2, 3], [0, 0, 9]]}
    assert fn.element_spec["v"].shape.as_list() == [None, 3]
    spark_vectors(tmp_path / "b.parquet", [dense, {**sparse, "size": 4}])
    with pytest.raises(ifn.InputError, match=r"4 values at row 1 of .*b\.parquet"):
        ifn.parquet_input_fn(tmp_path, nulls="drop")


def test_plain_columns_read_beside_an_encrypted_one(tmp_path):
    encryption = pytest.importorskip("pyarrow.parquet.encryption")

    class Keys(encryption.KmsClient):
        def wrap_key(self, key, name):
            return base64.b64encode(key)

    settings = encryption.EncryptionConfiguration(
        "footer", column_keys={"key": ["secret"]}, plaintext_footer=True, double_wrapping=False
    )
    properties = encryption.CryptoFactory(lambda _: Keys()).file_encryption_properties(
        encryption.KmsConnectionConfig(), settings
    )
    table = pa.table({"id": [1, 2], "secret": ["a", "b"]})
    pq.write_table(table, tmp_path / "t.parquet", encryption_properties=properties)
    with pytest.raises(ifn.InputError, match=r"'secret' of .* is encrypted"):
        ifn.parquet_input_fn(tmp_path)
    assert rows(ifn.parquet_input_fn(tmp_path, columns=["id"], shuffle=False)) == {"id": [1, 2]}
    assert len(ifn.shards.read_parquet(tmp_path, columns=["id"]).collect()[0]) == 2
