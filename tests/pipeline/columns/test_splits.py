import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import inputfns as ifn
from tests.helpers import write


def column(fn, name="id"):
    return [value for batch in fn.as_numpy_iterator() for value in batch[name].tolist()]


def test_a_random_split_has_exact_sizes_and_follows_its_seed(tmp_path):
    fn = ifn.parquet_input_fn(
        write(tmp_path / "t", {"id": range(100_003)}, 30_000), batch_size=9999
    )
    parts = [column(part) for part in fn.split([0.7, 0.2, 0.1])]
    assert [len(part) for part in parts] == [70_002, 20_001, 10_000]
    assert sorted(number for part in parts for number in part) == list(range(100_003))
    assert np.abs(np.bincount(np.array(parts[2]) // 10_001) - 1000).max() < 120
    assert column(fn.split([0.7, 0.2, 0.1], seed=1)[2]) != parts[2]


@pytest.mark.parametrize("by", [None, "id"])
def test_a_part_can_be_split_again(by):
    train, _ = ifn.arrow_input_fn(pa.table({"id": range(4000)})).split([0.5, 0.5], by=by)
    first, second = map(column, train.split([0.5, 0.5], by=by))
    assert sorted(first + second) == column(train)
    assert 900 < len(first) < 1100


def test_a_value_keeps_its_part_as_data_is_added_and_whatever_its_type():
    def held_out(users):
        fn = ifn.arrow_input_fn(pa.table({"user": users}), dtypes={"user": "int64"})
        return set(column(fn.split([0.9, 0.1], by="user")[1], "user"))

    users = pa.array(np.arange(3000) // 3)
    expected = held_out(users)
    assert 70 < len(expected) < 130
    assert sorted(expected)[:5] == [5, 15, 18, 19, 20]  # as in every release
    assert {user for user in held_out(pa.array(range(5000, -1, -1))) if user < 1000} == expected
    text = users.cast(pa.string())
    for other in users.cast(pa.int16()), users.cast(pa.float64()), text, text.dictionary_encode():
        assert held_out(other) == expected


def test_dates_and_nulls_have_their_parts_too():
    days = pd.Series([*pd.date_range("2024-01-01", periods=50).repeat(2), None, None])
    fn = ifn.arrow_input_fn(pd.DataFrame({"id": range(102), "day": days}), columns=["id"])
    first, second = map(column, fn.split([0.5, 0.5], by="day"))
    assert sorted(first + second) == list(range(102))
    assert {number ^ 1 for number in first} == set(first)


@pytest.mark.parametrize(
    ("fractions", "by", "message"),
    [
        ([0.8, 0.1], None, "must sum to 1"),
        ([1.2, -0.2], None, "above 0"),
        (0.8, None, "list of numbers"),
        ([0.999, 0.001], None, "part 1 of the split .* has no rows"),
        ([0.5, 0.5], "same", "has no rows"),
        ([0.5, 0.5], "sane", "Did you mean 'same'"),
        ([0.5, 0.5], "list", "one value in each row"),
    ],
)
def test_a_bad_split_is_refused(fractions, by, message):
    fn = ifn.arrow_input_fn(pa.table({"same": [1] * 20, "list": [[1]] * 20}))
    with pytest.raises(ifn.InputError, match=message):
        fn.split(fractions, by=by)


def test_large_ids_keep_their_part_as_floats_decimals_and_struct_fields():
    ids = pa.array(10**12 + np.arange(100))
    forms = {"float": ids.cast(pa.float64()), "decimal": ids.cast(pa.decimal128(38))}
    fn = ifn.arrow_input_fn(
        pa.table({"id": ids, "in": pa.StructArray.from_arrays([ids], ["a"])} | forms)
    )
    expected = column(fn.split([0.5, 0.5], by="id")[0])
    for by in "float", "decimal", "in.a":
        assert column(fn.split([0.5, 0.5], by=by)[0]) == expected


def test_dates_and_uuids_fall_into_the_same_part_however_they_are_stored(tmp_path):
    def first_part(fn, **arguments):
        part = fn.replace(columns=["n"]).split([0.5, 0.5], by="k", **arguments)[0]
        return sorted(n for batch in part.as_numpy_iterator() for n in batch["n"])

    days = pd.date_range("2024-01-01", periods=30).date
    pd.DataFrame({"k": days, "n": range(30)}).to_parquet(tmp_path / "hive", partition_cols=["k"])
    keys = [uuid.UUID(int=n * 7919**8) for n in range(30)]
    packed = pa.array([key.bytes for key in keys], pa.binary(16))
    for usual, other in [
        (days, ifn.parquet_input_fn(tmp_path / "hive")),
        (list(map(str, keys)), ifn.arrow_input_fn(pa.table({"k": packed, "n": range(30)}))),
    ]:
        with pytest.raises(ifn.InputError, match="compare="):
            first_part(other)
        expected = first_part(ifn.arrow_input_fn(pa.table({"k": usual, "n": range(30)})))
        assert first_part(other, compare="values") == expected
        assert first_part(other, compare="stored") != expected
