"""What the store keeps: nothing is decoded twice, and nothing is written that is not read."""

import os

import numpy as np
import pyarrow as pa
import pytest

import inputfns as ifn
from tests.helpers import counting_decodes, refused, scratch_bytes, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ROWS, ROW_BYTES = 80_000, 21 * 8
SMALL = {"batch_size": 4000, "memory_budget": 4 << 20}  # The data takes 13 MB.


def table(rows=ROWS):
    random = np.random.default_rng(0)
    return pa.table({"id": np.arange(rows), **{f"x{n}": random.random(rows) for n in range(20)}})


@pytest.fixture(scope="module")
def large_groups(tmp_path_factory):
    """A shuffle of these needs scratch space."""
    return write(tmp_path_factory.mktemp("large") / "t.parquet", table(), ROWS // 4)


@pytest.fixture(scope="module")
def small_groups(tmp_path_factory):
    """These are taken whole, so one epoch needs none."""
    return write(tmp_path_factory.mktemp("small") / "t.parquet", table(), 250)


def ids(fn):
    batches = (each[0] if isinstance(each, tuple) else each for each in fn.as_numpy_iterator())
    return np.concatenate([batch["id"] for batch in batches]).tolist()


def test_new_iterators_batch_options_and_splits_decode_nothing_twice(large_groups):
    with counting_decodes() as counts:
        fn = ifn.parquet_input_fn(large_groups, shuffle=True, **SMALL)
        assert ids(fn) == ids(fn)
        ids(fn.replace(batch_size=777, seed=3, num_epochs=2, label="x3", weight="x4"))
        assert ids(fn.replace(shuffle=False)) == list(range(ROWS))
        parts = [*fn.split([0.7, 0.3]), *fn.split([0.9, 0.1], by="id")]
        assert sorted(row for part in parts for row in ids(part)) == sorted(2 * [*range(ROWS)])
    assert len(counts) == 4 * 21
    assert set(counts.values()) == {1}


def test_the_parts_of_a_filtered_split_share_their_pieces(small_groups):
    fn = ifn.parquet_input_fn(small_groups, filters=[("x0", "<", 0.8)], **SMALL)
    with counting_decodes() as counts:
        found = [row for part in fn.split([0.5, 0.5]) for row in ids(part)]
    assert set(counts.values()) == {1}
    assert sorted(found) == np.flatnonzero(table()["x0"].to_numpy() < 0.8).tolist()


def test_a_label_that_columns_does_not_list_leaves_the_features_stored(large_groups):
    names = ["id", *(f"x{n}" for n in range(15))]
    fn = ifn.parquet_input_fn(large_groups, columns=names, label="x18", shuffle=True, **SMALL)
    with counting_decodes() as counts:
        assert ids(fn) == ids(fn.replace(label="x19"))
    assert set(counts.values()) == {1}


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_pass_that_needs_no_scratch_writes_only_once_it_is_repeated(
    small_groups, scratch, shuffle
):
    fn = ifn.parquet_input_fn(small_groups, shuffle=shuffle, **SMALL)
    fn.replace(num_epochs=9).head()
    first = ids(fn)
    assert not scratch_bytes(scratch)
    assert ids(fn) == first
    assert scratch_bytes(scratch) == ROWS * ROW_BYTES
    with counting_decodes() as counts:
        assert ids(fn) == first
    assert not counts


def test_several_epochs_decode_once(small_groups):
    with counting_decodes() as counts:
        ids(ifn.parquet_input_fn(small_groups, shuffle=True, num_epochs=3, **SMALL))
    assert set(counts.values()) == {1}


def test_small_data_stays_in_memory(small_groups, scratch):
    fn = ifn.parquet_input_fn(small_groups, shuffle=True, batch_size=4000)
    with counting_decodes() as counts:
        assert ids(fn) == ids(fn)
    assert set(counts.values()) == {1}
    assert not scratch_bytes(scratch)


def test_beyond_the_budget_the_first_pieces_stay_for_later_epochs(small_groups, scratch):
    budget = ROWS * ROW_BYTES // 2
    fn = ifn.parquet_input_fn(small_groups, num_epochs=3, disk_budget=budget, **SMALL)
    with counting_decodes() as counts:
        assert ids(fn) == 3 * [*range(ROWS)]
    assert 0.45 < sum(count == 1 for count in counts.values()) / len(counts) <= 0.5
    assert scratch_bytes(scratch) <= budget


def test_columns_that_are_no_longer_read_make_way(small_groups):
    fn = ifn.parquet_input_fn(small_groups, num_epochs=2, disk_budget=15 << 20, **SMALL)
    ids(fn)
    with counting_decodes() as counts:
        ids(fn.replace(dtypes={"x0": "float32"}))
    assert set(counts.values()) == {1}


def test_other_options_get_other_rows(tmp_path):
    fn = ifn.parquet_input_fn(write(tmp_path / "t.parquet", {"id": [1, None, 3]}), nulls={"id": 7})
    assert ids(fn) == [1, 7, 3]
    assert ids(fn.replace(nulls={"id": 8})) == [1, 8, 3]
    assert ids(fn.replace(nulls="drop")) == [1, 3]
    assert ids(fn.replace(encode={"id": ifn.Vocabulary([3, 7])})) == [0, 2, 1]
    assert ids(fn.replace(encode={"id": ifn.Vocabulary([7, 3])})) == [0, 1, 2]
    assert ids(fn.filter([("id", ">", 1)])) == [3]


def test_a_bad_value_in_one_part_of_a_split_spoils_no_other(tmp_path):
    path = write(tmp_path / "t.parquet", {"id": range(100), "x": [[None]] + [[1]] * 99})
    parts = ifn.parquet_input_fn(path).split([0.5, 0.5], by="id")
    bad, good = sorted(parts, key=lambda part: min(ids(part.replace(columns=["id"]))))
    assert len(ids(good)) == good.num_rows
    with pytest.raises(ifn.InputError, match="'x' is null at row 0 of"):
        ids(bad)


def test_stored_rows_are_checked_when_they_become_weights(tmp_path):
    fn = ifn.parquet_input_fn(
        write(tmp_path / "t.parquet", {"id": range(9), "w": [1] * 8 + [-1]}, 4)
    )
    assert len(ids(fn)) == 9
    with pytest.raises(ifn.InputError, match=r"is -1 at row 8 of .*t\.parquet"):
        ids(fn.replace(weight="w", shuffle=True))


def test_a_new_pass_notices_that_a_stored_file_has_changed(tmp_path):
    fn = ifn.parquet_input_fn(path := write(tmp_path / "t.parquet", {"id": [1, 2]}))
    assert ids(fn) == [1, 2]
    write(path, {"id": [3, 4]})
    os.utime(path, (1, 1))
    with refused("Make the input_fn or the shards again"):
        ids(fn)


def test_filtered_arrays_are_read_where_they_lie():
    values = np.arange(4)
    fn = ifn.numpy_input_fn({"id": values}, shuffle=False, filters=[("id", ">", 1)])
    assert ids(fn) == [2, 3]
    values[3] = 9
    assert ids(fn) == [2, 9]
