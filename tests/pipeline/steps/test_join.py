import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import inputfns as ifn
from tests.helpers import refused, write
from tests.pipeline.steps.examples import column_of, examples_of

ITEMS = pd.DataFrame({"item": ["b", "a"], "price": [2.0, 1.0], "brand": ["x", "y"]})


def sales(items=("a", "b", "a"), **options):
    return ifn.arrow_input_fn(
        pa.table({"item": pa.array(items), "n": range(len(items))}), **options
    )


def test_the_table_may_be_a_frame_an_arrow_table_a_path_or_an_input(tmp_path):
    ITEMS.to_csv(tmp_path / "items.csv", index=False)
    ITEMS.to_json(tmp_path / "items.jsonl", orient="records", lines=True)
    path = write(tmp_path / "items.parquet", pa.Table.from_pandas(ITEMS))
    as_input = ifn.parquet_input_fn(path, shuffle=True, num_epochs=None, shard=(1, 2))
    paths = [path, str(tmp_path / "items.csv"), tmp_path / "items.jsonl"]
    for table in [ITEMS, pa.Table.from_pandas(ITEMS), as_input, *paths]:
        found = examples_of(sales().join(table, on="item"))
        assert [(row["price"], row["brand"]) for row in found] == [(1, "y"), (2, "x"), (1, "y")]


def test_a_missing_or_null_key_raises_is_dropped_or_is_filled():
    fn = sales(["a", "c", None, "b"])
    with refused("missing='drop'") as caught:
        examples_of(fn.join(ITEMS, on="item"))
    assert "item='c'" in caught.value.problem
    assert column_of(fn.join(ITEMS, on="item", missing="drop"), "n") == [0, 3]
    filled = fn.join(ITEMS, on="item", missing={"price": -1, "brand": "none"})
    filled = filled.encode({"item": ifn.Vocabulary(["a"])})
    assert column_of(filled, "price") == [1, -1, -1, 2]
    assert column_of(filled, "brand") == ["y", "none", "none", "x"]


def test_a_column_without_a_fill_is_null_for_a_missing_key():
    fn = sales(["a", "c"]).join(ITEMS, on="item", missing={"price": 0})
    assert column_of(fn.encode({"brand": ifn.Vocabulary(["y"])}), "brand") == [1, 0]
    with refused("`missing`"):
        examples_of(fn)


def test_several_keys_of_any_integer_type_and_dates():
    days = [datetime.date(2024, 1, day) for day in (1, 2, 1)]
    table = pa.table({"shop": pa.array([7, 7, 10**9], pa.int32()), "day": days, "v": [1, 2, 3]})
    rows = pd.DataFrame({"shop": [10**9, 7, 10**9], "day": pd.to_datetime([*days[:2], days[1]])})
    fn = ifn.shards_input_fn([rows]).join(table, on=["shop", "day"], missing={"v": 0})
    assert column_of(fn, "v") == [3, 2, 0]


def test_lists_and_a_label_come_from_the_table():
    table = pa.table({"item": ["a", "b"], "tags": [["p", "q"], []], "y": [0, 1]})
    [(features, label)] = sales().join(table, on="item").replace(label="y")()
    assert features["tags"].to_list() == [[b"p", b"q"], [], [b"p", b"q"]]
    assert label.numpy().tolist() == [0, 1, 0]


def test_the_frame_may_change_afterwards():
    table = ITEMS.copy()
    fn = sales().join(table, on="item")
    table.loc[:, "price"] = np.nan
    assert column_of(fn, "price") == [1, 2, 1]


@pytest.mark.parametrize(
    ("table", "arguments", "message"),
    [
        (pd.concat([ITEMS, ITEMS[:1]], ignore_index=True), {}, "item='b' in row 0.* in row 2"),
        (ITEMS.assign(n=1), {}, "both have 'n'"),
        (ITEMS, {"on": "itm"}, "Did you mean 'item'"),
        (ITEMS, {"on": "brand"}, "on names 'brand'"),
        (ITEMS.assign(item=[1, 2]), {}, "dtypes={'item'"),
        (ITEMS[:0], {}, "no rows|no type"),
        (ITEMS, {"missing": "skip"}, "missing"),
        (ITEMS, {"missing": {"prize": 0}}, "Did you mean 'price'"),
        (ITEMS, {"missing": {"price": "free"}}, "'price'"),
        ({"item": ["a"]}, {}, "DataFrame"),
    ],
)
def test_a_mistake_is_named_at_once(table, arguments, message):
    with pytest.raises(ifn.InputError, match=message):
        sales().join(table, **{"on": "item", **arguments})


def test_ids_are_not_joined_with_values():
    with refused("Join first"):
        sales().encode({"item": ifn.Vocabulary(["a"])}).join(ITEMS, on="item")


def test_times_in_two_units_are_refused():
    times = pa.table({"day": pd.to_datetime(["2024-01-01 05:00"])})
    holidays = pd.DataFrame({"day": pd.to_datetime(["2024-01-01"]), "h": [1]})
    fn = ifn.arrow_input_fn(times, dtypes={"day": "D"})
    with refused("arrow_input_fn(table, dtypes="):
        fn.join(holidays, on="day", missing={"h": 0})
    assert column_of(fn.join(ifn.arrow_input_fn(holidays, dtypes={"day": "D"}), "day"), "h") == [1]


def test_a_joined_date_keeps_its_unit_for_its_fill_and_for_the_next_join():
    day, in_days = datetime.date(1970, 1, 3), {"day": "datetime64[D]"}
    days = ifn.arrow_input_fn(pa.table({"item": ["a"], "day": [day]}), dtypes=in_days)
    joined = sales().join(days, "item", missing={"day": day})
    assert column_of(joined, "day") == [2, 2, 2]
    holidays = pa.table({"day": [day], "is_free": [True]})
    for fn in joined, joined.cache():
        fitting = fn.join(ifn.arrow_input_fn(holidays, dtypes=in_days), "day")
        assert column_of(fitting, "is_free") == [True] * 3
        with pytest.raises(ifn.InputError, match="counts time in 'D'"):
            fn.join(holidays, "day", missing={"is_free": False})
