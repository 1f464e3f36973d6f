"""The guarantees hold when rows wait in scratch space, and scratch space changes no order."""

import collections
import contextlib
import dataclasses
import itertools
import pickle
import tempfile
import threading
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings, strategies as st

import inputfns as ifn
from inputfns.pipeline.assignment import Assignment
from inputfns.pipeline.batching import generator_pool
from inputfns.store import budget
from inputfns.support.spill import SpillFile
from tests.helpers import batches, open_scratch, pipeline_batches, run_python, scratch_bytes, write

pytestmark = pytest.mark.filterwarnings("ignore:cannot hold decoded rows")


def cells_of(row):
    """Every value follows from the row's number. One row in eleven is far larger than the rest."""
    size = 60 if row % 11 == 7 else row % 3
    return {
        "id": row,
        "kind": f"k{row % 3}" if row % 5 else None,
        "text": f"{row}," * size,
        "list": [row] * size,
        "x": row / 2,
    }


def delivered(fn, **run):
    """Return each batch's row numbers, having checked every other value against them."""
    result = []
    for block in fn._pipeline.blocks(Assignment(**run), 0, threading.Event()):
        names = [field.name for field in fn._pipeline.inputs[0].fields]
        found = dict(zip(names, (each.tolist() for each in block.columns), strict=True))
        expected = [cells_of(row) for row in found["id"]]
        assert found["kind"] == [(each["kind"] or "?").encode() for each in expected]
        assert found["text"] == [each["text"].encode() for each in expected]
        assert found["list"] == [each["list"] for each in expected]
        assert found["x"] == [each["x"] for each in expected]
        result += [each.tolist() for each in np.split(np.array(found["id"]), block.batches)]
    return result


@contextlib.contextmanager
def without_least_limit():
    """Let budgets of a few hundred bytes bind."""
    with mock.patch.object(budget, "LEAST_BYTES", 1):
        yield


@dataclasses.dataclass
class Layout:
    files: list  # (rows, rows in a row group)
    options: dict
    workers: int
    recorded_shuffle: tuple | None

    def open(self, folder, **changes):
        first = 0
        for number, (rows, group_rows) in enumerate(self.files):
            table = pa.Table.from_pylist([cells_of(row) for row in range(first, first + rows)])
            write(Path(folder, f"{number}.parquet"), table, group_rows)
            first += rows
        options = {"nulls": {"kind": "?"}, "shard": (0, self.workers), **self.options, **changes}
        return ifn.parquet_input_fn(folder, **options)

    def read(self, fn, worker, **run):
        return delivered(
            fn, worker=worker, workers=self.workers, recorded_shuffle=self.recorded_shuffle, **run
        )


@st.composite
def layouts(draw):
    file = st.tuples(st.integers(16, 40), st.sampled_from([5, 17, None]))
    workers = draw(st.integers(1, 2))
    options = {
        "batch_size": draw(st.sampled_from([6, 10])),
        "num_epochs": draw(st.integers(1, 2)),
        "shuffle": draw(st.sampled_from([True, True, True, False])),
        "seed": draw(st.integers(0, 3)),
        "lanes": workers * draw(st.integers(1, 2)),
        "remainder": draw(st.sampled_from(["keep", "carry"])),
        "filters": draw(st.sampled_from([None, [("x", "!=", 2.5)]])),
        "memory_budget": draw(st.sampled_from([1500, 6000])),
    }
    # As a resume record may name them: planned too large for the budget, or as a whole.
    recorded_shuffle = draw(st.sampled_from([None, (), (30, 1), (25, 4), (12, 5, 3), (40, 35, 32)]))
    return Layout(draw(st.lists(file, min_size=1, max_size=3)), options, workers, recorded_shuffle)


@pytest.mark.slow
@settings(max_examples=15)
@given(layouts())
def test_each_row_once_in_equal_steps_and_a_resume_at_every_step(layout):
    with tempfile.TemporaryDirectory() as folder, without_least_limit():
        fn = layout.open(folder)
        shards = [layout.read(fn, worker) for worker in range(layout.workers)]
        [steps] = set(map(len, shards))
        counts = collections.Counter(row for shard in shards for batch in shard for row in batch)
        assert len(counts) == fn.num_rows
        assert set(counts.values()) == {layout.options["num_epochs"]}
        for step in range(steps + 1):
            assert layout.read(fn, 0, start_step=step) == shards[0][step:]


def failing(method, every):
    """Make every n-th call of a SpillFile's method fail as a disk does."""
    calls, real = itertools.count(1), getattr(SpillFile, method)

    def flaky(*arguments):
        if next(calls) % every == 0:
            raise OSError(5, "Input/output error")
        real(*arguments)

    return mock.patch.object(SpillFile, method, flaky)


@pytest.mark.slow
@settings(max_examples=25)
@given(layouts().filter(lambda layout: layout.recorded_shuffle is not None), st.integers(1, 5))
def test_the_order_is_the_same_with_any_memory_and_any_disk(layout, every):
    with tempfile.TemporaryDirectory() as folder:
        fn = layout.open(folder)
        expected = layout.read(fn.replace(memory_budget=1 << 30, disk_budget=0), 0)
        with without_least_limit():
            for disk_budget in 0, 700, 1 << 30:
                fn = layout.open(folder, disk_budget=disk_budget)
                assert layout.read(fn, 0) == layout.read(fn, 0) == expected
            for method in "read", "write":
                with failing(method, every):
                    assert layout.read(layout.open(folder), 0) == expected


@settings(max_examples=15)
@given(st.integers(1, 150), st.integers(1, 40), st.sampled_from([0, 700, 1 << 30]))
def test_a_generator_keeps_its_order_when_large_rows_go_to_disk(rows, capacity, disk_budget):
    def examples():
        return (
            {**cells_of(row), "kind": cells_of(row)["kind"] or "?"} for row in range(1, rows + 1)
        )

    options = {"batch_size": 7, "queue_capacity": capacity, "ragged": "ragged"}
    fn = ifn.generator_input_fn(examples, memory_budget=1 << 20, **options)
    expected = delivered(fn)
    assert sorted(row for batch in expected for row in batch) == list(range(1, rows + 1))
    real = generator_pool._Overflow.__init__

    def cramped(overflow, fields, options):
        real(overflow, fields, options.replace(memory_budget=2000, disk_budget=disk_budget))

    with without_least_limit(), mock.patch.object(generator_pool._Overflow, "__init__", cramped):
        assert delivered(fn) == expected


@pytest.fixture
def sorted_files(tmp_path):
    random = np.random.default_rng(0)
    values = {f"x{number}": random.random(20_000) for number in range(20)}
    for day in range(4):
        ids = np.arange(day * 20_000, (day + 1) * 20_000)
        write(tmp_path / "data" / f"{day}.parquet", {"id": ids, **values})
    options = {"batch_size": 500, "shuffle": True, "memory_budget": 4 << 20}
    return ifn.parquet_input_fn(tmp_path / "data", **options)


def order_of(fn):
    return np.concatenate([ids for ids, _ in pipeline_batches(fn._pipeline)]).tolist()


def test_a_missing_scratch_folder_costs_one_warning(sorted_files, tmp_path, monkeypatch):
    expected = order_of(pickle.loads(pickle.dumps(sorted_files)))  # The copy has its own store.
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.warns(UserWarning, match="absent: No such file.*order stays the same") as caught:
        assert order_of(sorted_files) == expected
    assert len(caught) == 1
    (tmp_path / "absent").mkdir()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert order_of(sorted_files) == expected


def test_a_disk_that_fills_up_gives_the_same_order(sorted_files, tmp_path):
    done = run_python(
        """
        import resource, sys
        import inputfns as ifn

        resource.setrlimit(resource.RLIMIT_FSIZE, (3_000_000, 3_000_000))
        fn = ifn.parquet_input_fn(sys.argv[1], batch_size=500, shuffle=True, memory_budget=4 << 20)
        print([row for batch in fn.as_numpy_iterator() for row in batch["id"].tolist()])
        """,
        tmp_path / "data",
    )
    assert "File too large. The order stays the same" in done.stderr
    assert done.stdout.strip() == str(order_of(sorted_files))


@pytest.mark.filterwarnings("error::UserWarning")
def test_scratch_space_stays_within_its_budget_and_goes_with_the_input(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    values = {f"x{number}": random.random(2000) for number in range(40)}
    for day in range(60):
        ids = np.arange(day * 2000, (day + 1) * 2000)
        write(tmp_path / "data" / f"{day}.parquet", {"id": ids, **values})
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    budgets = {"memory_budget": 4 << 20, "disk_budget": 16 << 20}  # the data takes 39 MB
    fn = ifn.parquet_input_fn(tmp_path / "data", batch_size=1000, shuffle=True, **budgets)
    blocks = fn.replace(num_epochs=2)._pipeline.blocks(Assignment(), 0, threading.Event())
    assert 4 << 20 < max(scratch_bytes(scratch) for _ in blocks) <= 16 << 20
    del fn, blocks
    assert not open_scratch(scratch)


def test_a_null_in_a_spilled_row_is_named_by_its_place(tmp_path):
    lists = [[row] for row in range(50_000)]
    lists[43_210] = [None]
    path = write(tmp_path / "t.parquet", {"id": range(50_000), "list": lists})
    fn = ifn.parquet_input_fn(path, shuffle=True, memory_budget=1 << 16)
    assert fn._pipeline.inputs[0].feed.needs_store(Assignment())
    with pytest.raises(ifn.InputError, match=r"'list' is null at row 43,210 of .*t\.parquet"):
        batches(fn())
