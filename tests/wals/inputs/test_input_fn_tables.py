"""Each kind of table gives the same matrix."""

import itertools

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import inputfns as ifn
from inputfns.wals.inputs.input_fn import matrix_of
from tests.wals.plain import ratings, read

TABLE = ratings()


def entries(data):
    return [
        (data.row_ids[span.start + row], data.col_ids[col], value)
        for span, block in matrix_of(data, "data").blocks(0)
        for row, col, value in zip(block.entry_rows(), block.indices, block.values, strict=True)
    ]


def rows(table):
    return list(table.itertuples(index=False, name=None))


def reader(parts):
    batches = ({name: part[name].to_numpy() for name in part} for part in parts)
    return ifn.reader_input_fn(lambda: next(batches), label="stars")


@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "TXT", "jsonl", "json.bz2", "parquet"])
def test_files_and_folders_by_suffix(suffix, tmp_path):
    paths = [tmp_path / f"{name}.{suffix}" for name in "ab"]
    for path, part in zip(paths, [TABLE[:100], TABLE[100:]], strict=True):
        if "json" in suffix:
            part.to_json(path, orient="records", lines=True)
        else:
            (part.to_parquet if suffix == "parquet" else part.to_csv)(path, index=False)
    (tmp_path / "README.md").write_text("Ratings.")
    assert entries(read(paths)) == entries(read(tmp_path, memory_budget=4096)) == rows(TABLE)


def test_files_of_two_kinds_are_refused(tmp_path):
    TABLE.to_csv(tmp_path / "a.csv")
    TABLE.to_parquet(tmp_path / "b.parquet")
    with pytest.raises(ifn.InputError, match="different kinds"):
        read(tmp_path)


@pytest.mark.parametrize("budget", [4096, 1 << 20])
@pytest.mark.parametrize(
    "make",
    [
        lambda: [TABLE[:50], TABLE[50:]],
        lambda: pa.table(TABLE),
        lambda: pa.table(TABLE).to_reader(50),
        lambda: ifn.arrow_input_fn(
            TABLE, label="stars", num_epochs=None, shuffle=True, shard=(1, 2), remainder="drop"
        ),
        lambda: ifn.pandas_input_fn(
            TABLE[["user", "item"]], TABLE["stars"], shuffle=True, target_column="stars"
        ),
        lambda: ifn.generator_input_fn(
            lambda: (yield from TABLE.to_dict("records")), "stars", num_epochs=None
        ),
        lambda: reader([TABLE[:50], TABLE[:0], TABLE[50:]]),
    ],
    ids=["frames", "arrow", "stream", "input_fn", "pandas", "generator", "reader"],
)
def test_data_in_python_is_read_once_and_whole(make, budget):
    assert entries(read(make(), memory_budget=budget)) == rows(TABLE)


def test_reader_options_come_through_an_input_fn(tmp_path):
    path = tmp_path / "ratings.dat"
    path.write_text("1::0042::9::7\n2::0007::::7\n3::0042::5::8\n")
    data = ifn.csv_input_fn(
        path,
        sep="::",
        names=["user", "item", "stars", "day"],
        dtypes={"item": str},
        nulls={"stars": 1},
        filters=[("day", "=", 7)],
    )
    assert entries(read(data)) == [(1, "0042", 9), (2, "0007", 1)]


def test_a_transform_may_make_the_columns():
    def transform(batch):
        return {"user": batch["user"], "item": batch["item"] + 1, "stars": batch["x"] * 2}

    table = TABLE.rename(columns={"stars": "x"})
    data = ifn.arrow_input_fn(table, transform=transform, label="stars", remainder="pad")
    assert entries(read(data)) == rows(TABLE.assign(item=TABLE.item + 1, stars=TABLE.stars * 2))
    with pytest.raises(ifn.InputError, match="gives no column 'x'"):
        read(data, value="x")


def test_float_ids_are_never_rounded():
    table = pd.DataFrame({"user": [2.0**30, 2.0**30 + 1, np.nan], "item": 1, "stars": 1.0})
    assert read(ifn.arrow_input_fn(table, nulls="drop")).shape == (2, 1)
    assert read(ifn.arrow_input_fn(table, nulls={"user": 0})).shape == (3, 1)
    assert read(ifn.arrow_input_fn(table, nulls="drop", transform=dict)).shape == (2, 1)


def test_an_endless_stream_and_a_spent_one_are_refused():
    with pytest.raises(ifn.InputError, match="may never end"):
        read(reader(itertools.repeat(TABLE)), memory_budget=4096)
    once = reader([TABLE])
    read(once)
    with pytest.raises(ifn.InputError, match="none left"):
        read(once)


@pytest.mark.parametrize("budget", [1 << 18, 1 << 28])
@pytest.mark.parametrize("kind", [pa.string(), pa.large_binary(), "dictionary"])
def test_many_text_ids_are_numbered_in_sorted_order(kind, budget):
    random = np.random.default_rng(0)
    names = pa.array([f"usér-{each}" for each in random.integers(30_000, size=50_000)])
    users = names.dictionary_encode() if kind == "dictionary" else names.cast(kind)
    table = pa.table({"user": users, "item": np.arange(len(users))})
    table = pa.Table.from_batches(table.to_batches(7000))
    data = ifn.wals_input_fn(table, row="user", col="item", memory_budget=budget)
    row_ids, expected = list(data.row_ids), users.to_pylist()
    assert row_ids == sorted(set(expected))
    rows = np.concatenate([block.indices for _, block in matrix_of(data, "data").blocks(1)])
    assert [row_ids[row] for row in rows] == expected
