"""A folder or a glob gives one whole data set, or an error whose remedy does."""

import json
import re

import pyarrow as pa
import pytest

import inputfns as ifn
from inputfns.shards import read_csv, read_parquet
from inputfns.storage.listing import find_files
from tests.helpers import refused, rows, write, write_examples


def save(path, *numbers):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table({"n": pa.array(numbers, pa.int64())})
    if ".tfrecord" in path.name:
        write_examples(path, table.to_pylist())
    elif path.suffix == ".arrow":
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write(table)
    elif path.suffix == ".parquet":
        write(path, table)
    else:
        table.to_pandas().to_csv(path, index=False)
    return path


def advised_glob(caught):
    return re.search("such as '(.*?)'", caught.value.remedy)[1]


@pytest.mark.parametrize(
    ("read", "name"),
    [
        (ifn.tfrecord_input_fn, "pets-{}.tfrecord-00000-of-00001"),
        (ifn.arrow_input_fn, "csv-{}.arrow"),
        (ifn.parquet_input_fn, "data/{}/part-0.parquet"),
        (ifn.csv_input_fn, "{}.csv"),
    ],
)
def test_splits_are_not_mixed(tmp_path, read, name):
    files = [save(tmp_path / name.format(split), n) for n, split in enumerate(["train", "test"])]
    with refused("a list of the files") as caught:
        read(tmp_path)
    assert "'test', 'train'" in caught.value.problem
    assert rows(read(advised_glob(caught))) == {"n": [0]}
    assert rows(read(files)) == {"n": [0, 1]}


def test_shards_and_wals_mix_no_splits(tmp_path):
    for name in "train.csv", "test.csv", "train.parquet", "test.parquet":
        save(tmp_path / name, 1)
    with refused("Pass a glob for one"):
        read_csv(tmp_path / "*.csv")
    with refused("Pass a glob for one"):
        read_parquet(tmp_path / "*.parquet")
    with refused("Pass a glob for one"):
        ifn.wals_input_fn(tmp_path / "*.csv", row="n", col="m")


@pytest.mark.parametrize(
    "names",
    [
        ["split=train/a.csv", "split=test/a.csv"],
        ["trains.csv", "latest.csv"],
        ["top-10-of-2023.csv", "top-10-of-2024.csv"],
        ["a/train.csv", "b/train.csv"],
    ],
)
def test_names_that_only_resemble_splits_are_read(tmp_path, names):
    for name in names:
        save(tmp_path / "test" / name, 1)
    assert len(find_files(tmp_path)) == 2


def test_two_numbered_sets_are_refused_and_temporary_folders_left_out(tmp_path):
    for number, name in enumerate(["00000-of-00002", "00001-of-00002", "00000-of-00001"]):
        save(tmp_path / f"d-{name}.parquet", number)
    save(tmp_path / "beam-temp-d-4f2a" / "9c1e.parquet", 3)
    with refused("Delete the stale set") as caught:
        ifn.parquet_input_fn(tmp_path)
    assert "of-00001" in caught.value.problem and "of-00002" in caught.value.problem
    assert rows(ifn.parquet_input_fn(advised_glob(caught))) == {"n": [2]}
    (tmp_path / "d-00000-of-00001.parquet").unlink()
    assert rows(ifn.parquet_input_fn(tmp_path)) == {"n": [0, 1]}


def test_a_gap_is_refused_unless_the_glob_makes_it(tmp_path):
    files = [save(tmp_path / f"d-{n:05}-of-00012.csv", n) for n in range(12) if n != 10]
    for paths in tmp_path, tmp_path / "d-*":
        with refused("a list of the files") as caught:
            find_files(paths)
        assert caught.value.path == str(tmp_path / "d-00010-of-00012.csv")
    assert len(find_files(tmp_path / "d-0000*")) == 10
    assert len(find_files(files)) == 11


def test_only_the_shards_of_the_latest_save_are_read(tmp_path):
    for number, name in enumerate(["00000-of-00002", "00001-of-00002", "00000-of-00001"]):
        save(tmp_path / f"data-{name}.arrow", number)
    state = {"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}
    (tmp_path / "state.json").write_text(json.dumps(state))
    assert rows(ifn.arrow_input_fn(tmp_path)) == {"n": [2]}


@pytest.mark.parametrize(
    ("read", "suffix"), [(ifn.csv_input_fn, "csv"), (ifn.tfrecord_input_fn, "tfrecord")]
)
def test_an_empty_file_is_refused_unless_its_job_succeeded(tmp_path, read, suffix):
    save(tmp_path / "day=1" / f"a.{suffix}", 1)
    (empty := tmp_path / "day=1" / f"b.{suffix}").touch()
    with refused("_SUCCESS") as caught:
        read(tmp_path)
    assert caught.value.path == str(empty)
    (tmp_path / "_SUCCESS").touch()
    assert rows(read(tmp_path))["n"] == [1]


def test_a_path_as_hadoop_prints_it(tmp_path):
    assert rows(ifn.parquet_input_fn(f"file:{save(tmp_path / 't.parquet', 1)}")) == {"n": [1]}


def test_tfrecords_with_zlib(tmp_path):
    path = write_examples(tmp_path / "t", [{"n": 1}, {"n": 2}], "ZLIB")
    assert rows(ifn.tfrecord_input_fn(path)) == {"n": [1, 2]}


@pytest.mark.parametrize("name", ["2024-01-0{}-{}.csv", "day{}/{}.csv", "d{}/{}Data/part.csv"])
def test_the_advised_glob_holds_every_day_of_the_split(tmp_path, name):
    for day in 1, 2:
        save(tmp_path / name.format(day, "train"), day)
        save(tmp_path / name.format(day, "test"), -day)
    with refused("Pass a glob for one") as caught:
        ifn.csv_input_fn(tmp_path)
    assert rows(ifn.csv_input_fn(advised_glob(caught))) == {"n": [1, 2]}


def test_two_files_of_one_number_are_refused(tmp_path):
    for digest in "4f2a", "9c1e":
        save(tmp_path / f"d-00000-of-00001-{digest}.parquet", 1)
    with refused("Delete the stale set"):
        ifn.parquet_input_fn(tmp_path)
