"""How well sorted data is mixed within the memory budget."""

import re
import warnings

import duckdb
import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

import inputfns as ifn
from inputfns.pipeline.assignment import Assignment
from tests.helpers import pipeline_batches, write

ROWS = 1_000_000
A_FIFTH = ROWS * 16 // 5


def labelled(start, stop):
    """Rows whose ten classes come one after another."""
    return {"id": np.arange(start, stop), "label": np.arange(stop - start) * 10 // (stop - start)}


def classes_in_a_batch(path, rows=ROWS, **options):
    """The first column numbers the rows, and the last is the class."""
    fn = ifn.parquet_input_fn(path, batch_size=1000, shuffle=True, **options)
    found = pipeline_batches(fn._pipeline)
    assert np.array_equal(np.sort(np.concatenate([ids for ids, _ in found])), np.arange(rows))
    return np.mean([len(np.unique(labels)) for _, labels in found])


@pytest.mark.parametrize("groups", [100, 1])
def test_one_sorted_file(tmp_path, groups):
    path = write(tmp_path / "t.parquet", labelled(0, ROWS), ROWS // groups)
    assert classes_in_a_batch(path, memory_budget=A_FIFTH) >= 9.5


@pytest.mark.parametrize("groups", [10, 1])
def test_files_that_are_each_sorted(tmp_path, groups):
    for start in range(0, ROWS, 100_000):
        write(tmp_path / f"{start}.parquet", labelled(start, start + 100_000), 100_000 // groups)
    assert classes_in_a_batch(tmp_path, memory_budget=A_FIFTH) >= 9.5


def write_days(folder, writer="pyarrow", rows=40_000):
    """Ten wide files of one day each, in the writer's default row groups."""
    random = np.random.default_rng(0)
    values = {f"x{number}": random.standard_normal(rows, np.float32) for number in range(39)}
    for day in range(10):
        ids = np.arange(day * rows, (day + 1) * rows)
        table = pa.table({"id": ids, **values, "day": np.full(rows, day)})
        if writer == "duckdb":
            duckdb.from_arrow(table).to_parquet(str(folder / f"{day}.parquet"))
        else:
            write(folder / f"{day}.parquet", table)
    return 10 * rows


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("writer", ["pyarrow", "duckdb"])
def test_a_batch_holds_every_day_of_daily_files(tmp_path, writer):
    rows = write_days(tmp_path, writer)
    assert classes_in_a_batch(tmp_path, rows, memory_budget=8 << 20) >= 9.5
    fn = ifn.parquet_input_fn(tmp_path, shuffle=True, memory_budget=8 << 20)
    assert "about 32 places" in fn.describe().details["Order"]


@pytest.mark.slow
def test_poor_mixing_is_a_warning_whose_remedy_works(tmp_path):
    rows, small = write_days(tmp_path), {"memory_budget": 8 << 20}
    fn = ifn.parquet_input_fn(tmp_path, shuffle=True, disk_budget=0, **small)
    with pytest.warns(UserWarning, match="from only 1 place") as caught:
        fn()
    assert "a larger disk_budget mixes more" in fn.describe().details["Order"]
    assert classes_in_a_batch(tmp_path, rows, disk_budget=0, **small) < 2
    advised = int(re.search(r"disk_budget=([\d_]+)", str(caught[0].message))[1])
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        fn.replace(disk_budget=advised)()
        assert classes_in_a_batch(tmp_path, rows, disk_budget=advised, **small) >= 9.5


def test_a_few_huge_cells_do_not_shrink_the_windows_of_small_data(tmp_path):
    short = pa.table({"id": np.arange(200_000), "text": ["short"] * 200_000})
    huge = pa.table({"id": range(200_000, 200_004), "text": [c * (1 << 20) for c in "abcd"]})
    with pq.ParquetWriter(tmp_path / "t.parquet", short.schema) as writer:
        writer.write_table(short)
        writer.write_table(huge)
    fn = ifn.parquet_input_fn(tmp_path, shuffle=True, batch_size=1000)
    assert fn.describe().details["Order"] == "a full permutation, new each epoch"
    assert np.ptp(next(iter(fn()))["id"]) > 190_000


def test_a_file_has_one_order_wherever_it_is_stored(tmp_path):
    random = np.random.default_rng(0)
    columns = {"id": np.arange(ROWS), **{name: random.random(ROWS) for name in "abc"}}
    path = write(tmp_path / "t.parquet", columns, 20_000)
    remote = fsspec.filesystem("dir", path="/", fs=fsspec.filesystem("file"))
    for disk_budget in 0, 1 << 30:
        options = {"shuffle": True, "memory_budget": 24 << 20, "disk_budget": disk_budget}
        here, there = (
            ifn.parquet_input_fn(str(path), filesystem=system, batch_size=1000, **options)._pipeline
            for system in (None, remote)
        )
        assert here.order_record(Assignment()) == there.order_record(Assignment())
        assert np.array_equal(pipeline_batches(here)[0][0], pipeline_batches(there)[0][0])


def test_data_that_fits_the_budget_gets_a_full_permutation(tmp_path):
    path = write(tmp_path / "t.parquet", labelled(0, ROWS), 10_000)
    fn = ifn.parquet_input_fn(path, batch_size=1000, shuffle=True, memory_budget=ROWS * 16)
    order = np.concatenate([ids for ids, _ in pipeline_batches(fn._pipeline)])
    # Where a row lands is independent of where it lay: 10,000 cells that expect 100 rows each.
    cells = np.bincount(order // 10_000 * 100 + np.arange(ROWS) // 10_000, minlength=10_000)
    chi_square = np.sum((cells - 100) ** 2 / 100)
    assert chi_square < 99**2 + 5 * np.sqrt(2) * 99


@pytest.mark.slow
def test_no_buffer_is_used_again_while_a_batch_holds_it(tmp_path):
    ids = np.arange(60_000)
    vectors = pa.FixedSizeListArray.from_arrays(np.repeat(ids, 16).astype(np.float32), 16)
    lists = pa.ListArray.from_arrays(np.r_[0, np.cumsum(ids % 3)], np.repeat(ids, ids % 3))
    columns = {"id": ids, "half": ids / 2, "vector": vectors, "list": lists}
    path = write(tmp_path / "t.parquet", columns, 1000)
    fn = ifn.parquet_input_fn(
        path, batch_size=256, shuffle=True, num_epochs=2, memory_budget=1 << 20
    )
    held = list(fn())
    whole = {name: tf.concat([batch[name] for batch in held], 0) for name in columns}
    order = whole["id"].numpy()
    assert np.array_equal(np.sort(order.reshape(2, -1)), [ids, ids])
    assert np.array_equal(whole["half"], order / 2)
    assert np.array_equal(whole["vector"], np.repeat(order, 16).reshape(-1, 16))
    assert np.array_equal(whole["list"].flat_values, np.repeat(order, order % 3))


@pytest.mark.slow
def test_one_large_example_does_not_shrink_a_generators_pool():
    def examples():
        return ({"id": row, "text": "x" * (10**6 if row == 7 else 9)} for row in range(6000))

    fn = ifn.generator_input_fn(
        examples, queue_capacity=3000, batch_size=500, memory_budget=4 << 20
    )
    assert "3,000 rows being held back" in fn.describe().details["Order"]
    assert np.ptp(next(iter(fn()))["id"]) > 5000
    assert (
        fn._pipeline.inputs[0].feed.held_back(Assignment(recorded_shuffle=())) == 8
    )  # as version 1 recorded it
