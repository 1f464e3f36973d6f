"""The files of a table format are refused, and the remedy in the error reads the table."""

import json

import pyarrow as pa
import pytest

import inputfns as ifn
from tests.helpers import rows, write

TABLE = pa.table({"id": [1, 2, 3, 4], "day": [1, 1, 2, 2]})


def remedy_for(paths, what):
    with pytest.raises(ifn.InputError, match=f"holds {what}") as caught:
        ifn.parquet_input_fn(paths)
    return caught.value.remedy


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
def test_every_path_into_a_table_is_refused_but_a_list_of_its_files(tmp_path, marker, what, inside):
    path = write(tmp_path / "table" / "day=1" / "part-0.parquet", {"id": [1]})
    (tmp_path / "table" / marker).parent.mkdir()
    (tmp_path / "table" / marker).touch()
    assert remedy_for(f"{tmp_path}/table{inside}", what)
    assert ifn.parquet_input_fn([path]).num_rows == 1


def test_a_folder_may_be_called_metadata(tmp_path):
    write(tmp_path / "metadata" / "0.parquet", {"id": [1]})
    assert ifn.parquet_input_fn(tmp_path).num_rows == 1


@pytest.mark.slow
def test_the_remedy_for_delta_leaves_deleted_rows_out(tmp_path):
    deltalake = pytest.importorskip("deltalake")
    deltalake.write_deltalake(tmp_path, TABLE, partition_by=["day"])
    deltalake.DeltaTable(tmp_path).delete("id = 2")
    query = deltalake.QueryBuilder().register("t", deltalake.DeltaTable(tmp_path))
    assert remedy_for(tmp_path / "day=1", "a Delta").endswith(
        "DeltaTable(path)).execute(f'select * from t order by {key}'))."
    )
    assert rows(ifn.arrow_input_fn(query.execute("select * from t order by id")))["id"] == [1, 3, 4]


@pytest.mark.slow
def test_the_remedy_for_delta_applies_deletion_vectors(tmp_path):
    """Delta's Python library writes no deletion vector, so this commits one itself."""
    deltalake = pytest.importorskip("deltalake")
    enabled = {"delta.enableDeletionVectors": "true"}
    deltalake.write_deltalake(tmp_path, pa.table({"id": range(30)}), configuration=enabled)
    (first,) = (tmp_path / "_delta_log").glob("*.json")
    actions = map(json.loads, first.read_text().splitlines())
    (added,) = (action["add"] for action in actions if "add" in action)
    deleted = {3, 4, 7, 11, 18, 29}
    bitmap = "^Bg9^0rr910000000000iXQKl0rr91000f55c8Xg0@@D72lkbi5=-{L"  # Those rows, in Z85.
    vector = {"storageType": "i", "pathOrInlineDv": bitmap, "sizeInBytes": 44, "cardinality": 6}
    commit = [
        {"remove": {"path": added["path"], "dataChange": True}},
        {"add": {**added, "deletionVector": vector}},
    ]
    first.with_stem(f"{1:020}").write_text("\n".join(map(json.dumps, commit)))
    assert "QueryBuilder()" in remedy_for(tmp_path, "a Delta")
    query = deltalake.QueryBuilder().register("t", deltalake.DeltaTable(tmp_path))
    found = rows(ifn.arrow_input_fn(query.execute("select * from t order by id")))["id"]
    assert found == sorted(set(range(30)) - deleted)


@pytest.mark.slow
def test_the_remedy_for_iceberg_leaves_deleted_rows_out(tmp_path):
    sql = pytest.importorskip("pyiceberg.catalog.sql")
    catalog = sql.SqlCatalog("c", uri="sqlite:///:memory:", warehouse=tmp_path.as_uri())
    catalog.create_namespace("db")
    table = catalog.create_table("db.t", TABLE.schema)
    table.append(TABLE)
    table.delete("id = 2")
    assert "scan().to_arrow_batch_reader()" in remedy_for(f"{table.location()}/data", "an Iceberg")
    stream = catalog.load_table("db.t").scan().to_arrow_batch_reader()
    assert sorted(rows(ifn.arrow_input_fn(stream))["id"]) == [1, 3, 4]


@pytest.mark.slow
def test_the_remedy_for_hudi_leaves_deleted_rows_out(tmp_path):
    """Hudi's Python library only reads, so this writes a copy-on-write table's files itself."""
    hudi = pytest.importorskip("hudi")
    (tmp_path / ".hoodie").mkdir()
    (tmp_path / ".hoodie" / "hoodie.properties").write_text(
        "hoodie.table.name=t\nhoodie.table.type=COPY_ON_WRITE\nhoodie.table.version=6\n"
        "hoodie.timeline.layout.version=1\nhoodie.populate.meta.fields=false\n"
    )
    for instant, ids in ("20240101000000000", [1, 2, 3, 4]), ("20240102000000000", [1, 3, 4]):
        name = write(tmp_path / f"group-0_0-0-0_{instant}.parquet", {"id": ids}).name
        commit = {"partitionToWriteStats": {"": [{"fileId": "group-0", "path": name}]}}
        (tmp_path / ".hoodie" / f"{instant}.commit").write_text(json.dumps(commit))
    assert remedy_for(tmp_path, "a Hudi").endswith(
        "(pyarrow.Table.from_batches(hudi.HudiTable(path).read()).sort_by(key))."
    )
    table = pa.Table.from_batches(hudi.HudiTable(str(tmp_path)).read()).sort_by("id")
    assert rows(ifn.arrow_input_fn(table))["id"] == [1, 3, 4]


@pytest.mark.slow
def test_the_remedy_for_a_spark_stream_leaves_uncommitted_files_out(tmp_path, spark):
    source, path = write(tmp_path / "in" / "0.parquet", TABLE).parent, str(tmp_path / "out")
    writer = spark.readStream.schema("id long").parquet(str(source)).writeStream
    writer = writer.trigger(availableNow=True).option("checkpointLocation", f"{tmp_path}/state")
    writer.start(path).awaitTermination()
    write(tmp_path / "out" / "part-00000-of-a-failed-task.parquet", {"id": [2]})
    assert remedy_for(path, "the output").endswith("(spark.read.load(path).sort(key).toArrow()).")
    assert rows(ifn.arrow_input_fn(spark.read.load(path).sort("id").toArrow()))["id"] == [
        1,
        2,
        3,
        4,
    ]
