"""The files of a table format are refused, and the way that the error gives reads the table."""

import re

import pyarrow as pa
import pytest

import inputfns as ifn
from tests.helpers import rows, write

TABLE = pa.table({"id": [1, 2, 3, 4], "day": [1, 1, 2, 2]})


def advice(paths, what):
    with pytest.raises(ifn.InputError, match=f"holds {what}") as caught:
        ifn.parquet_input_fn(paths)
    return re.search(r"arrow_input_fn\(.*\)", str(caught.value))[0]


@pytest.mark.parametrize("inside", ["", "/day=1", "/day=*/*.parquet", "/**/*.parquet", "/.."])
@pytest.mark.parametrize(
    ("marker", "what"),
    [
        ("_delta_log/0.json", "a Delta Lake table"),
        (".hoodie/hoodie.properties", "a Hudi table"),
        ("_spark_metadata/0", "the output of a Spark stream"),
        ("metadata/v1.metadata.json", "an Iceberg table"),
    ],
)
def test_every_way_into_a_table_is_refused_but_a_list_of_its_files(tmp_path, marker, what, inside):
    path = write(tmp_path / "table" / "day=1" / "part-0.parquet", {"id": [1]})
    (tmp_path / "table" / marker).parent.mkdir()
    (tmp_path / "table" / marker).touch()
    assert advice(f"{tmp_path}/table{inside}", what)
    assert ifn.parquet_input_fn([path]).num_rows == 1


def test_a_folder_may_be_called_metadata(tmp_path):
    write(tmp_path / "metadata" / "0.parquet", {"id": [1]})
    assert ifn.parquet_input_fn(tmp_path).num_rows == 1


@pytest.mark.slow
def test_the_way_through_delta_leaves_deleted_rows_out(tmp_path):
    deltalake = pytest.importorskip("deltalake")
    deltalake.write_deltalake(tmp_path, TABLE, partition_by=["day"])
    deltalake.DeltaTable(tmp_path).delete("id = 2")
    query = deltalake.QueryBuilder().register("t", deltalake.DeltaTable(tmp_path))
    assert advice(tmp_path / "day=1", "a Delta").endswith(
        "QueryBuilder().register('t', deltalake.DeltaTable(path)).execute('select * from t'))"
    )
    assert sorted(rows(ifn.arrow_input_fn(query.execute("select * from t")))["id"]) == [1, 3, 4]


@pytest.mark.slow
def test_the_way_through_iceberg_leaves_deleted_rows_out(tmp_path):
    sql = pytest.importorskip("pyiceberg.catalog.sql")
    catalog = sql.SqlCatalog("c", uri="sqlite:///:memory:", warehouse=tmp_path.as_uri())
    catalog.create_namespace("db")
    table = catalog.create_table("db.t", TABLE.schema)
    table.append(TABLE)
    table.delete("id = 2")
    assert "scan().to_arrow_batch_reader()" in advice(f"{table.location()}/data", "an Iceberg")
    stream = catalog.load_table("db.t").scan().to_arrow_batch_reader()
    assert sorted(rows(ifn.arrow_input_fn(stream))["id"]) == [1, 3, 4]
