"""The data sets of pyarrow, Delta Lake and Hugging Face, each against its own reading."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from PIL import Image

import inputfns as ifn
from tests.helpers import rows, write

COUNT = 3000
TABLE = pa.table(
    {
        "id": range(COUNT),
        "a.b": np.arange(COUNT) / 2,
        "seen": [[i] * (i % 3) for i in range(COUNT)],
        "day": np.arange(COUNT) // 1000,
    }
)


def assert_reads_as(data, table, in_place=True):
    fn = ifn.arrow_input_fn(data, batch_size=500)
    assert rows(fn) == table.to_pydict()
    sent = pickle.dumps(fn)
    assert len(sent) < 30_000 or not in_place
    shuffled = pickle.loads(sent).replace(shuffle=True, memory_budget=8000, columns=["id"])
    shards = [rows(shuffled.replace(shard=(index, 2), batch_size=50))["id"] for index in range(2)]
    assert sorted(shards[0] + shards[1]) == sorted(table["id"].to_pylist())


@pytest.mark.slow
@pytest.mark.parametrize("format", ["parquet", "ipc"])
def test_a_data_set_keeps_its_partitions_schema_and_filter(tmp_path, format):
    ds.write_dataset(TABLE, tmp_path, format=format, partitioning=["day"], max_rows_per_group=300)
    dataset = ds.dataset(tmp_path, format=format, partitioning=["day"])
    assert_reads_as(dataset, dataset.to_table())
    assert (
        sorted(rows(ifn.arrow_input_fn(dataset, columns=["day"]))["day"])
        == TABLE["day"].to_pylist()
    )
    narrow = dataset.replace_schema(pa.schema({"day": pa.int32(), "id": pa.int64()}))
    assert_reads_as(narrow, narrow.to_table())
    some = dataset.filter(ds.field("id") > 1700)
    assert_reads_as(some, some.to_table(), in_place=False)
    scanner = dataset.scanner(["id"], ds.field("day") == 1)
    assert_reads_as(scanner, scanner.to_table(), in_place=False)


def test_a_choice_of_row_groups_and_a_change(tmp_path):
    whole = ds.dataset(path := write(tmp_path / "t.parquet", TABLE, 400))
    chosen = next(whole.get_fragments()).split_by_row_group()[1::2]
    dataset = ds.FileSystemDataset(chosen, whole.schema, whole.format, whole.filesystem)
    assert_reads_as(dataset, dataset.to_table())
    fn = ifn.arrow_input_fn(dataset)
    write(path, TABLE[1:], 400)
    with pytest.raises(ifn.InputError, match="has changed"):
        rows(fn)


def test_data_sets_in_memory_and_of_text(tmp_path):
    assert_reads_as(ds.dataset(TABLE), TABLE, in_place=False)
    (tmp_path / "t.csv").write_text("id\n1\n2\n")
    assert rows(ifn.arrow_input_fn(ds.dataset(tmp_path, format="csv"))) == {"id": [1, 2]}


@pytest.mark.slow
def test_a_delta_table_without_its_deleted_rows(tmp_path):
    deltalake = pytest.importorskip("deltalake")
    deltalake.write_deltalake(tmp_path, TABLE.drop_columns("a.b"), partition_by=["day"])
    deltalake.DeltaTable(tmp_path).delete("id % 5 = 0")
    for version, count in [(0, COUNT), (1, COUNT * 4 // 5)]:
        dataset = deltalake.DeltaTable(tmp_path, version).to_pyarrow_dataset()
        assert dataset.count_rows() == count
        assert_reads_as(dataset, dataset.to_table())
    assert ifn.arrow_input_fn(deltalake.DeltaTable(tmp_path)).num_rows == count


@pytest.fixture
def datasets():
    return pytest.importorskip("datasets")


@pytest.mark.slow
def test_a_hugging_face_data_set_keeps_its_selection(datasets, tmp_path):
    datasets.Dataset(TABLE).save_to_disk(tmp_path, num_shards=3)
    assert_reads_as(tmp_path, TABLE)
    whole = datasets.load_from_disk(tmp_path)
    assert_reads_as(whole, TABLE)
    splits = whole.train_test_split(0.3, seed=1)
    for part in (splits["test"], whole.select(range(5, 905)), whole.filter(lambda r: r["id"] % 2)):
        assert_reads_as(part, pa.table(part[:]), in_place=False)
    assert list(rows(ifn.arrow_input_fn(whole.with_format("numpy", ["id"])))) == ["id"]
    with pytest.raises(TypeError, match=r"'train', 'test'.\nPass one .* data\['train'\]"):
        ifn.arrow_input_fn(splits)
    with pytest.raises(ifn.InputError, match=r"is a cache.*\nPass datasets.load_from_disk"):
        ifn.arrow_input_fn(tmp_path)


@pytest.mark.slow
def test_hugging_face_transforms_and_streams_have_factories_of_their_own(datasets):
    data = datasets.Dataset.from_dict({"id": [1, 2]})
    doubled = data.with_transform(lambda batch: {"id": [2 * i for i in batch["id"]]})
    with pytest.raises(ifn.InputError, match=r"indexed_input_fn, or .*with_format\(None\)"):
        ifn.arrow_input_fn(doubled)
    assert rows(ifn.indexed_input_fn(doubled)) == {"id": [2, 4]}
    assert rows(ifn.arrow_input_fn(doubled.with_format(None))) == {"id": [1, 2]}
    stream = data.to_iterable_dataset()
    with pytest.raises(TypeError, match=r"lambda: iter\(data\) to generator_input_fn"):
        ifn.arrow_input_fn(stream)
    assert rows(ifn.generator_input_fn(lambda: iter(stream), shuffle=False)) == {"id": [1, 2]}


@pytest.mark.slow
def test_saved_splits_are_not_mixed(datasets, tmp_path):
    datasets.Dataset(TABLE).train_test_split(1000).save_to_disk(tmp_path)
    with pytest.raises(ifn.InputError, match="'test', 'train'"):
        ifn.arrow_input_fn(tmp_path)
    (tmp_path / "train").rename(tmp_path / "first")  # A split may have any name.
    with pytest.raises(ifn.InputError, match=r"splits would be mixed.\nPass the folder of one"):
        ifn.arrow_input_fn(tmp_path)
    assert ifn.arrow_input_fn(tmp_path / "test").num_rows == 1000


@pytest.mark.slow
def test_hugging_face_images_and_arrays(datasets, tmp_path):
    Image.new("RGB", (2, 2)).save(path := tmp_path / "a.png")
    grids = np.arange(12, dtype=np.int32).reshape(2, 2, 3).tolist()
    kinds = {
        "in": datasets.Image(),
        "by": datasets.Image(),
        "grid": datasets.Array2D((2, 3), "int32"),
    }
    columns = {"in": [Image.new("RGB", (2, 2))] * 2, "by": [str(path)] * 2, "grid": grids}
    data = datasets.Dataset.from_dict(columns, datasets.Features(kinds))
    with pytest.raises(ifn.InputError, match=r"'by' holds the paths.*\n.*indexed_input_fn"):
        ifn.arrow_input_fn(data)
    assert next(ifn.indexed_input_fn(data).as_numpy_iterator())["by"].shape == (2, 2, 2, 3)
    fn = ifn.arrow_input_fn(data.select([1, 0]), columns=["in", "grid"])
    assert fn.element_spec["grid"].shape == [None, 2, 3]
    [batch] = fn()
    assert batch["grid"].numpy().tolist() == grids[::-1]
    assert batch["in"]["bytes"].numpy().tolist() == [path.read_bytes()] * 2
