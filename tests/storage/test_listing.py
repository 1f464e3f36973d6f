import fsspec
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import fs as pafs

import inputfns as ifn
from tests.helpers import rows, write
from tests.tables import read


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate(["p-2.parquet", "p-10.parquet", "sub/q [1].parquet"]):
        write(tmp_path / "d" / name, {"id": [number]})
    write(tmp_path / "d" / "p-3.parquet", {"id": pa.array([], pa.int64())})
    write(tmp_path / "d" / "_temporary" / "p-0.parquet", {"id": [99]})
    for name in ("_SUCCESS", ".p-2.parquet.crc", "_metadata", "README.md", "sub_$folder$"):
        (tmp_path / "d" / name).write_text("not data")
    return tmp_path / "d"


@pytest.mark.parametrize(
    ("paths", "ids"),
    [
        ("d/", [0, 1, 2]),
        ("d/*.parquet", [0, 1]),
        ("d/p-?.parquet", [0]),
        ("d/**/*.parquet", [0, 1, 2]),
        ("*/sub", [2]),
        ("d/sub/q [1].parquet", [2]),
        (["d/sub", "d/p-2.parquet"], [2, 0]),
        ({"d/sub", "d/p-2.parquet", "d/p-10.parquet"}, [1, 0, 2]),
        ("d/_temporary", [99]),
    ],
)
def test_ways_to_name_files(folder, paths, ids):
    assert read(paths) == {"id": ids}


def test_local_uris_and_file_systems(folder):
    assert rows(ifn.parquet_input_fn(folder.as_uri())) == {"id": [0, 1, 2]}
    inside = pafs.SubTreeFileSystem(str(folder.parent), pafs.LocalFileSystem())
    for filesystem in (inside, fsspec.filesystem("file")):
        assert read("d", filesystem) == read("d/**/*.parquet", filesystem) == {"id": [0, 1, 2]}


def test_a_scheme_that_only_fsspec_knows(tmp_path):
    uri = f"memory://{tmp_path.name}"
    pd.DataFrame({"id": [1]}).to_parquet(f"{uri}/k=a/0.parquet")
    assert read(uri) == {"id": [1], "k": [b"a"]}


@pytest.mark.parametrize(
    ("paths", "error", "message"),
    [
        ("d/*.pq", FileNotFoundError, r"no file matches 'd/\*.pq'"),
        ("absent/", FileNotFoundError, "no file matches"),
        ([], FileNotFoundError, "is empty"),
        ("", FileNotFoundError, "is empty"),
        (["d", "d/sub"], ValueError, "named twice"),
        (pd.DataFrame({"d": [1]}), TypeError, "use pandas_input_fn"),
    ],
)
def test_bad_paths(folder, paths, error, message):
    with pytest.raises(error, match=message) as caught:
        ifn.parquet_input_fn(paths)
    assert isinstance(caught.value, ifn.InputError)


def test_a_delta_table_is_not_read_as_a_folder(folder):
    (folder / "_delta_log").mkdir()
    (folder / "_delta_log" / "0.json").write_text("{}")
    with pytest.raises(ifn.InputError, match="Delta Lake"):
        ifn.parquet_input_fn(folder)


def test_hive_partitions(tmp_path):
    root = tmp_path / "run=1" / "sales"
    table = {"id": [0, 1, 2], "n": [1, 2, 10], "zip": ["007", "1", "2"], "s": ["a/é", None, "b c"]}
    pq.write_to_dataset(pa.table(table), root, ["n", "zip", "s"])
    assert rows(ifn.parquet_input_fn(root, nulls={"s": "?"})) == {
        **table,
        "zip": [b"007", b"1", b"2"],
        "s": ["a/é".encode(), b"?", b"b c"],
    }
    assert read(root / "n=1?", columns=["n"]) == {"n": [10]}
    assert read([root / "n=10", root / "n=2"], columns=["n"]) == {"n": [10, 2]}
    with pytest.raises(ifn.InputError, match="'s' is null"):
        read(root)


def test_a_stored_column_wins_over_its_folder(tmp_path):
    write(tmp_path / "k=1" / "0.parquet", {"k": [1.5], "id": [0]})
    write(tmp_path / "k=2" / "0.parquet", {"id": [1]})
    assert read(tmp_path) == {"k": [1.5, 2.0], "id": [0, 1]}


@pytest.mark.parametrize("paths", ["d", "d/*.parquet", "d/**/*.parquet"])
def test_a_link_that_leads_nowhere_is_an_error(folder, paths):
    (folder / "p-4.parquet").symlink_to("gone.parquet")
    with pytest.raises(ifn.InputError, match=r"d/p-4\.parquet is a link to gone\.parquet"):
        ifn.parquet_input_fn(paths)
    (folder / "p-4.parquet").unlink()
    assert ifn.parquet_input_fn(paths).num_rows >= 2


def test_a_glob_does_not_skip_a_lost_partition(folder):
    (folder / "month=04").symlink_to("gone")
    with pytest.raises(ifn.InputError, match="month=04 is a link to gone"):
        ifn.parquet_input_fn("d/**/*.parquet")


def test_a_folder_beside_a_link_to_it_is_an_error(tmp_path):
    write(tmp_path / "v1" / "0.parquet", {"id": [0]})
    (tmp_path / "latest").symlink_to("v1")
    with pytest.raises(ifn.InputError, match=r"v1/0.parquet and .*latest/0.parquet are one file"):
        ifn.parquet_input_fn(tmp_path)
    assert read(tmp_path / "latest") == {"id": [0]}
