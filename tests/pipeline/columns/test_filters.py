import datetime
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import inputfns as ifn
from tests.helpers import rows, write
from tests.tables import pipeline_of, read, values_of


@pytest.fixture(scope="module")
def sales(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sales")
    for part in range(3):
        ids = range(10 * part, 10 * part + 10)
        columns = {
            "id": ids,
            "shop": pa.array(["ab"[i % 2] for i in ids]).dictionary_encode(),
            "price": [None if i % 7 == 0 else i / 2 for i in ids],
            "day": [datetime.date(2020, 1, i + 1) for i in ids],
            "s": [{"n": i % 3} for i in ids],
        }
        write(folder / f"year={2020 + part}" / "0.parquet", columns, row_group_size=4)
    return folder


@pytest.mark.parametrize(
    "filters",
    [
        [("id", ">=", 13)],
        [("id", "<", 0)],
        [("year", "=", 2021)],
        [("year", "in", {2020, 2022}), ("shop", "!=", "a")],
        [[("year", "==", 2020)], [("price", ">", 12)]],
        [("shop", "not in", ["b"]), ("day", "<", datetime.date(2020, 1, 9))],
        (pc.field("year") > 2020) & pc.field("price").is_null(),
        pc.field("s", "n") == 1,
        pc.field("shop").isin(["a", "price"]),
        pc.scalar(True),
    ],
    ids=str,
)
def test_the_rows_are_pyarrows(sales, filters):
    wanted = pq.read_table(sales, filters=filters)["id"].to_pylist()
    pipeline = pipeline_of(sales, columns=["id"], filters=filters)
    assert (pipeline.inputs[0].feed.num_rows, values_of(pipeline)["id"]) == (len(wanted), wanted)


@pytest.mark.parametrize("shuffle", [False, True])
def test_filtered_rows_shard_resume_and_pickle(sales, shuffle):
    filters = (pc.field("year") == 2021) & (pc.field("id") != 12)
    pipeline = pipeline_of(sales, filters=filters, nulls="drop", batch_size=2, shuffle=shuffle)
    shards = [values_of(pipeline, worker=worker, workers=2)["id"] for worker in (0, 1)]
    assert list(map(len, shards)) == [4, 4]
    assert sorted(shards[0] + shards[1]) == [10, 11, 13, 15, 16, 17, 18, 19]
    whole, copy = values_of(pipeline)["id"], pickle.loads(pickle.dumps(pipeline))
    for step in range(4):
        assert values_of(copy, start_step=step)["id"] == whole[2 * step :]


def test_through_the_factories(sales):
    fn = ifn.parquet_input_fn(sales, columns=["id", "year"], filters=[("id", "in", [3, 25])])
    assert rows(fn) == {"id": [3, 25], "year": [2020, 2022]}
    assert fn.replace(filters=None).num_rows == 30
    frame = pd.DataFrame({"x": [1, 2, 3], "c": pd.Categorical(["a", "b", "a"])})
    fn = ifn.pandas_input_fn(frame, shuffle=False, columns=["x"], filters=[("c", "=", "a")])
    assert rows(fn) == {"x": [1, 3]}


def test_an_error_counts_rows_as_the_file_does(sales):
    with pytest.raises(ifn.InputError, match=r"row 4 of .*year=2021"):
        read(sales, filters=[("id", "in", [13, 14])])


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ([("yaer", "=", 1)], "Did you mean 'year'"),
        (pc.field("yaer") == 1, "yaer.* does not fit"),
        ([("year", "=", "2020")], "year is int64"),
        ([("id", "~", 1)], "list of tuples"),
        ("id > 1", "list of tuples"),
        ([("shop", "in", "ab")], "takes a list"),
        ([("price", "!=", None)], "is_valid"),
        (pc.field(0) > 1, "by number"),
        (pc.field("id") + 1, "does not fit"),
        (pc.field("id") / 0 > 1, "fails on the rows from row"),
    ],
    ids=str,
)
def test_bad_filters(sales, filters, message):
    with pytest.raises(ifn.InputError, match=message):
        pipeline_of(sales, filters=filters)


def test_columns_that_arrow_cannot_select_from():
    columns = {
        "id": np.arange(3),
        "views": pa.array([["a"], [], ["c"]], pa.list_(pa.string_view())),
        "runs": pc.run_end_encode(pa.array([5, 5, 6])),
    }
    found = read(columns, filters=[("id", "!=", 1)])
    assert found == {"id": [0, 2], "views": [[b"a"], [b"c"]], "runs": [5, 6]}


@pytest.mark.parametrize(
    ("filters", "ids"),
    [
        ([("x", "=", 0.1)], [0]),
        ([("s", "not in", ["a"])], [1]),
        ([("s", "!=", "a")], [1]),
        ([("month", "<", 2)], [0, 1]),
        ([("month", "in", [2, 3])], [2]),
        ([("month", "=", "02")], [2]),
        (pc.field("month") < 2, [0, 1]),
        (pc.field("month").isin([2]), [2]),
        (pc.field("month") == "01", [0, 1]),
    ],
)
def test_inputs_and_shards_keep_the_same_rows(tmp_path, filters, ids):
    x = pa.array([0.1, 0.2, 0.3], pa.float32())
    table = pa.table({"id": [0, 1, 2], "x": x, "s": ["a", "b", None]})
    write(tmp_path / "month=01" / "0.parquet", table[:2])
    write(tmp_path / "month=02" / "0.parquet", table[2:])
    assert read(tmp_path, columns=["id"], filters=filters)["id"] == ids
    parts = ifn.shards.read_parquet(tmp_path, filters=filters).collect()
    assert [row for part in parts for row in part["id"]] == ids


def test_shards_refuse_a_comparison_with_none_as_inputs_do(tmp_path):
    path = write(tmp_path / "t.parquet", {"s": ["a", None]})
    with pytest.raises(ifn.InputError, match=r"is_null\(\)"):
        ifn.shards.read_parquet(path, filters=[("s", "=", None)]).collect()
    assert len(ifn.shards.read_parquet(path, filters=pc.field("s").is_null())) == 1
