"""Each case reads Parquet that is refused, and then follows the error's remedy."""

import base64

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import inputfns as ifn
from tests.helpers import refused, write
from tests.sources.parquet.test_logical_types import spark_vectors

pytestmark = pytest.mark.slow

TABLE = pa.table({"a": [1, 2]})


def values(fn):
    return [value for batch in fn.as_numpy_iterator() for value in batch["a"].tolist()]


def read(path, **options):
    return values(ifn.parquet_input_fn(path, **options))


@pytest.mark.parametrize(
    ("remedy", "spoil"),
    [
        ("Write or copy the file again", lambda data: data[:-20]),
        ("Write or copy the file again", lambda data: data[:-60] + b"\xff" * 52 + data[-8:]),
        ("Write it again", lambda data: b""),
        ("Check that it is whole", lambda data: data[:4] + b"\xff" * 20 + data[24:]),
    ],
    ids=["cut short", "footer", "empty", "page"],
)
def test_a_spoilt_file_is_written_again(tmp_path, remedy, spoil):
    path = write(tmp_path / "t.parquet", TABLE)
    path.write_bytes(spoil(path.read_bytes()))
    with refused(remedy):
        read(path)
    assert read(write(path, TABLE)) == [1, 2]


def test_an_empty_file_is_removed(tmp_path):
    write(tmp_path / "0.parquet", TABLE)
    (empty := tmp_path / "1.parquet").touch()
    with refused("or remove it"):
        read(tmp_path)
    empty.unlink()
    assert read(tmp_path) == [1, 2]


@pytest.mark.parametrize(
    ("factory", "text"),
    [(ifn.csv_input_fn, "a\n1\n2\n"), (ifn.json_input_fn, '[{"a": 1}, {"a": 2}]')],
)
def test_text_is_read_by_its_own_factory(tmp_path, factory, text):
    (path := tmp_path / "data").write_text(text)
    with refused(factory.__name__):
        read(path)
    assert values(factory(path)) == [1, 2]


@pytest.mark.parametrize("plaintext_footer", [False, True])
def test_a_decrypted_copy_is_read(tmp_path, plaintext_footer):
    encryption = pytest.importorskip("pyarrow.parquet.encryption")

    class Keys(encryption.KmsClient):
        def wrap_key(self, key, name):
            return base64.b64encode(key)

        def unwrap_key(self, wrapped, name):
            return base64.b64decode(wrapped)

    crypto, kms = encryption.CryptoFactory(lambda _: Keys()), encryption.KmsConnectionConfig()
    settings = encryption.EncryptionConfiguration(
        "footer",
        column_keys={"key": ["a"]},
        plaintext_footer=plaintext_footer,
        double_wrapping=False,
    )
    locked = crypto.file_encryption_properties(kms, settings)
    path = write(tmp_path / "t.parquet", TABLE, encryption_properties=locked)
    with refused("Write a decrypted copy"):
        read(path)
    opened = pq.ParquetFile(path, decryption_properties=crypto.file_decryption_properties(kms))
    assert read(write(tmp_path / "copy.parquet", opened.read())) == [1, 2]


def test_an_interval_is_written_as_seconds(tmp_path):
    path = str(tmp_path / "t.parquet")
    duckdb.sql("select interval 2 minute a").to_parquet(path)
    with refused("as a number of seconds"):
        read(path)
    duckdb.sql("select epoch(interval 2 minute) a").to_parquet(path)
    assert read(path) == [120]


def test_vectors_of_several_sizes_are_written_as_lists(tmp_path):
    lists = [[1.0], [2.0, 3.0]]
    path = spark_vectors(tmp_path / "t.parquet", [{"type": 1, "values": each} for each in lists])
    with refused("Write it as lists"):
        ifn.parquet_input_fn(path).head()
    [batch] = ifn.parquet_input_fn(write(path, {"v": lists}))()
    assert batch["v"].to_list() == lists


def test_spark_writes_its_vectors_as_lists_with_vector_to_array(tmp_path, spark):
    from pyspark.ml.functions import vector_to_array
    from pyspark.ml.linalg import Vectors

    frame = spark.createDataFrame([[Vectors.dense(1)], [Vectors.sparse(3, {1: 2})]], ["v"])
    frame.write.parquet(f"{tmp_path}/vectors")
    with refused("Write it as lists, with Spark's vector_to_array"):
        ifn.parquet_input_fn(tmp_path / "vectors").head()
    frame.withColumn("v", vector_to_array("v")).write.parquet(f"{tmp_path}/lists")
    [batch] = ifn.parquet_input_fn(tmp_path / "lists")()
    assert batch["v"].to_list() == [[1], [0, 2, 0]]


@pytest.mark.parametrize(
    ("remedy", "first", "second"),
    [("Write both with one type", 1, "2"), ("one type throughout", 2**53 + 1, 2.0)],
)
def test_files_are_written_with_one_type(tmp_path, remedy, first, second):
    write(tmp_path / "0.parquet", {"a": [first]})
    write(tmp_path / "1.parquet", {"a": [second]})
    with refused(remedy):
        read(tmp_path)
    write(tmp_path / "1.parquet", {"a": [int(second)]})
    assert read(tmp_path) == [first, 2]
