"""A step sees what the steps before it made, and nothing of those after it."""

import numpy as np
import pyarrow as pa
import pytest

import inputfns as ifn
from tests.helpers import refused, write
from tests.pipeline.steps.examples import column_of, examples_of

WORDS = ifn.Vocabulary(["b", "a"])


def input_of(**columns):
    return ifn.arrow_input_fn(pa.table(columns))


@pytest.mark.parametrize("how", ["replace", "step"])
def test_a_map_before_encode_gets_the_values(how):
    price = np.array([0, 10, 20, 30])
    fn = input_of(item=[3, 3, 1, 2]).map(lambda c: c | {"price": price[c["item"]]})
    items = ifn.vocabularies(fn, ["item"])
    fn = fn.replace(encode=items) if how == "replace" else fn.encode(items)
    assert column_of(fn, "price") == [30, 30, 10, 20]
    assert column_of(fn, "item") == [1, 1, 2, 3]


def test_what_a_map_rewrites_is_counted_and_encoded():
    fn = input_of(age=[21, 25, 38]).map(lambda c: {"age": c["age"] // 10})
    fn = fn.replace(encode=(ages := ifn.vocabularies(fn, ["age"])))
    assert (ages["age"].values.tolist(), column_of(fn, "age")) == ([2, 3], [1, 1, 2])
    assert ifn.vocabularies(fn, ["age"]) == ages


def test_the_factory_encodes_before_its_transform():
    table = pa.table({"c": ["a", "b"]})
    fn = ifn.arrow_input_fn(table, encode={"c": WORDS}, transform=lambda c: {"c": c["c"] * 10})
    assert column_of(fn, "c") == [20, 10]


def test_ids_are_not_standardized():
    fn = input_of(item=[3, 3, 1, 2], x=[1.0, 2, 3, 4])
    stats, encoded = ifn.column_stats(fn), fn.encode(ifn.vocabularies(fn, ["item"]))
    with refused("exclude=['item']"):
        encoded.map(ifn.standardize(stats))
    for scale in (
        ifn.standardize(stats, exclude=["item"]),
        ifn.standardize(ifn.column_stats(encoded)),
    ):
        assert column_of(encoded.map(scale), "item") == [1, 1, 2, 3]


@pytest.mark.parametrize("shuffle", [False, True])
def test_null_text_reaches_a_function_and_then_encode(shuffle):
    fn = input_of(c=["a", None]).replace(shuffle=shuffle)
    fn = fn.map(lambda c: c | {"known": np.array([each is not None for each in c["c"]])})
    found = examples_of(fn.replace(encode={"c": WORDS}))
    assert sorted((row["c"], row["known"]) for row in found) == [(0, False), (2, True)]
    with pytest.raises(ifn.InputError, match="'c' is null at row 1"):
        examples_of(fn)


def test_any_other_null_raises_before_the_function():
    with refused("nulls="):
        examples_of(input_of(n=[1, None]).map(dict))


def test_a_file_that_lacks_an_encoded_column_is_named(tmp_path):
    write(tmp_path / "1.parquet", {"item": ["a"], "n": [1]})
    write(tmp_path / "2.parquet", {"item_id": ["b"], "n": [2]})
    fn = ifn.parquet_input_fn(tmp_path, columns=["item", "n"])
    with refused("nulls={'item'") as caught:
        fn.encode({"item": WORDS})
    assert caught.value.path.endswith("2.parquet")
    assert column_of(fn.replace(nulls={"item": "?"}).encode({"item": WORDS}), "item") == [2, 0]


def test_replace_swaps_the_one_encode_step_and_refuses_to_choose():
    fn = input_of(c=["a"], d=["b"]).encode({"c": WORDS}).map(lambda c: c | {"seen": c["c"]})
    assert column_of(fn.replace(encode={"c": ifn.Vocabulary(["a"])}), "seen") == [1]
    with refused("Build the chain again"):
        fn.encode({"d": WORDS}).replace(encode={"c": WORDS})
    with pytest.raises(ifn.InputError, match="'c' is encoded twice"):
        fn.encode({"c": ifn.Vocabulary([1])})


def test_what_a_later_map_takes_from_ids_is_not_encoded_again():
    numbers = ifn.Vocabulary([2, 0])
    with refused("Leave 'copy' out of encode"):
        ifn.arrow_input_fn(
            pa.table({"n": [0, 1, 2]}),
            encode={"n": numbers, "copy": numbers},
            transform=lambda c: c | {"copy": c["n"]},
        )
    fn = input_of(n=[0, 1, 2]).map(lambda c: c | {"copy": c["n"]})
    assert column_of(fn.replace(encode={"n": numbers, "copy": numbers}), "copy") == [2, 0, 1]


def test_a_tuple_filter_tests_the_stored_values_wherever_it_stands():
    fn = input_of(n=[1, 2, 3]).map(lambda c: {"n": c["n"] * 10})
    assert column_of(fn.filter([("n", ">", 1)]), "n") == [20, 30]
    assert column_of(fn.filter(lambda c: c["n"] > 20), "n") == [30]


def test_a_new_column_that_begins_with_many_nulls_is_text():
    fn = input_of(c=[None] * 20 + ["A"]).map(lambda c: {"t": [x and x.lower() for x in c["c"]]})
    assert column_of(fn.encode({"t": WORDS}), "t") == [0] * 20 + [2]
    with refused("Encode it"):
        examples_of(fn.cache())


def test_after_windows_a_rewritten_group_cannot_be_tested_as_stored():
    fn = input_of(user=range(40)).map(lambda c: {"user": c["user"] % 2, "n": c["user"]})
    with refused("call it before windows"):
        fn.windows(2, by="user").filter([("user", "=", 1)])
