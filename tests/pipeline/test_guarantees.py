"""Once, in step, repeatable and resumable: on real files, whatever their shape and the options."""

import dataclasses
import functools
import tempfile
import time
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from hypothesis import assume, given, settings, strategies as st

import inputfns as ifn
from inputfns.pipeline.feeds import table as table_feed
from tests.all_sources import SOURCES, Pieces, sources_with, table_of
from tests.helpers import batches, ids, write

SCHEMA = pa.schema({"id": pa.int64(), "kind": pa.int64(), "x": pa.float64()})

# The other sources share most of their code with these, and so are left to the slow tests.
QUICK_SOURCES = ["parquet", "csv", "json", "arrow_table", "frames", "shards", "custom", "pandas"]
COUNTED_SOURCES = [
    name if name in QUICK_SOURCES else pytest.param(name, marks=pytest.mark.slow)
    for name in sources_with(is_counted=True, holds_nulls=True)
]


@dataclasses.dataclass
class Case:
    files: list
    options: dict
    workers: int
    kept: list

    @property
    def global_batch(self):
        return self.workers * self.options["batch_size"]

    @property
    def is_impossible(self):
        """Whether no loader could give equal steps without an empty batch."""
        remainder, rows = self.options["remainder"], len(self.kept)
        if remainder == "drop":
            return rows < self.global_batch
        rows *= self.options["num_epochs"] if remainder == "carry" else 1
        return remainder != "pad" and rows < self.workers * -(-rows // self.global_batch)

    def shards(self, source, folder):
        options = {**self.options, "remainder": "pad", "shard": (0, self.workers)}
        fn = SOURCES[source](self.files, folder, **options)
        changed = functools.partial(fn.replace, remainder=self.options["remainder"])
        return [functools.partial(changed, shard=(i, self.workers)) for i in range(self.workers)]


@st.composite
def cases(draw):
    sizes = draw(st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=4), max_size=4))
    rng, files, rows = np.random.default_rng(draw(st.integers(0, 99))), [], 0
    for groups in [[draw(st.integers(1, 9))], *sizes]:
        files.append([])
        for size in groups:
            x = pa.array(np.full(size, 0.5), mask=rng.random(size) < 0.2)
            columns = [np.arange(rows, rows + size), rng.integers(0, 3, size), x]
            files[-1].append(pa.table(columns, schema=SCHEMA))
            rows += size
    workers, batch_size = draw(st.integers(1, 4)), draw(st.integers(1, 5))
    options = {
        "columns": ["id", "x"],
        "batch_size": batch_size,
        "num_epochs": draw(st.integers(1, 3)),
        "shuffle": draw(st.booleans()),
        "seed": draw(st.integers(0, 3)),
        "lanes": workers * draw(st.sampled_from([1, 1, batch_size])),
        "remainder": draw(st.sampled_from(["keep", "drop", "pad", "carry"])),
        "nulls": draw(st.sampled_from(["drop", {"x": 0.0}])),
        "filters": draw(st.sampled_from([None, [("kind", "!=", 0)]])),
        "memory_budget": draw(st.sampled_from([100, 400, 1 << 20])),
    }
    kept = table_of(files).to_pandas()
    kept = kept.dropna() if options["nulls"] == "drop" else kept
    kept = kept[kept["kind"] != 0] if options["filters"] else kept
    assume(len(kept))
    return Case(files, options, workers, kept["id"].tolist())


def real_rows(fn, **options):
    """Return each batch's ids without filler."""
    found = list((fn.replace(**options) if options else fn).as_numpy_iterator())
    assert all(len(batch["id"]) for batch in found)
    return [b["id"][b[ifn.WEIGHT] == 1 if ifn.WEIGHT in b else ...].tolist() for b in found]


def check_once_and_in_step(case, shards, steps_per_epoch):
    epochs, remainder = case.options["num_epochs"], case.options["remainder"]
    [steps] = {len(shard) for shard in shards}
    by_step = [[row for shard in shards for row in shard[step]] for step in range(steps)]
    if remainder == "carry":
        assert steps == -(-epochs * len(case.kept) // case.global_batch)
        assert Counter(row for step in by_step for row in step) == dict.fromkeys(case.kept, epochs)
        return
    assert steps == epochs * steps_per_epoch
    dropped = len(case.kept) % case.global_batch if remainder == "drop" else 0
    for first in range(0, steps, steps_per_epoch):
        epoch = [row for step in by_step[first : first + steps_per_epoch] for row in step]
        assert len(set(epoch)) == len(epoch) == len(case.kept) - dropped
        assert set(epoch) <= set(case.kept)


@pytest.mark.parametrize("source", COUNTED_SOURCES)
@settings(max_examples=8)
@given(cases())
def test_each_row_once_in_equal_steps_and_every_start_step_gives_the_tail(source, case):
    with tempfile.TemporaryDirectory() as folder:
        makers = case.shards(source, folder)
        if case.is_impossible:
            for make in makers:
                with pytest.raises(ifn.InputError, match="'pad'"):
                    make()
            return
        fns = [make() for make in makers]
        shards = [real_rows(fn) for fn in fns]
        [(rows, steps_per_epoch)] = {(fn.num_rows, fn.steps_per_epoch) for fn in fns}
        assert rows == len(case.kept)
        check_once_and_in_step(case, shards, steps_per_epoch)
        for step in range(len(shards[-1]) + 2):
            assert real_rows(fns[-1], start_step=step) == shards[-1][step:]


@pytest.mark.slow
@settings(max_examples=12)
@given(cases().filter(lambda case: not case.is_impossible), st.data())
def test_the_dataset_has_those_batches_and_knows_their_number(case, data):
    with tempfile.TemporaryDirectory() as folder:
        fn = data.draw(st.sampled_from(case.shards("parquet", folder)))()
        expected, dataset = real_rows(fn), fn()
        found = batches(dataset)
        weights = [batch.get(ifn.WEIGHT, [1] * len(batch["id"])) for batch in found]
        assert [b["id"][: int(sum(w))] for b, w in zip(found, weights, strict=True)] == expected
        assert dataset.cardinality() == len(expected)
        step = data.draw(st.integers(0, len(expected)))
        assert batches(fn.replace(start_step=step)()) == found[step:]


@pytest.mark.slow
@settings(max_examples=30)
@given(cases(), st.integers(0, 12))
def test_with_lanes_a_run_moves_from_two_workers_to_four(case, stop):
    options = {**case.options, "lanes": 4, "remainder": "pad"}

    def steps(workers, start_step):
        sized = {"remainder": case.options["remainder"], "batch_size": 8 // workers}
        fns = [fn.replace(shard=(i, workers), **sized) for i in range(workers)]
        shards = [real_rows(each, start_step=start_step) for each in fns]
        return [
            sorted(row for batch in step for row in batch) for step in zip(*shards, strict=True)
        ]

    assume(len(case.kept) >= 8)
    with tempfile.TemporaryDirectory() as folder:
        fn = SOURCES["parquet"](case.files, folder, **{**options, "batch_size": 8})
        assert steps(4, stop) == steps(2, 0)[stop:] == steps(1, 0)[stop:]


def test_row_groups_of_five_rows_and_one_give_two_workers_equal_steps(tmp_path):
    fn = ifn.parquet_input_fn(write(tmp_path / "t.parquet", {"id": range(6)}, 5), batch_size=2)
    assert [ids(fn.replace(shard=(i, 2))()) for i in range(2)] == [[[0, 1], [2]], [[3, 4], [5]]]


def test_a_filter_that_matches_in_one_file_only_still_feeds_both_workers(tmp_path):
    write(tmp_path / "a.parquet", {"id": range(6)})
    write(tmp_path / "b.parquet", {"id": range(6, 12)})
    fn = ifn.parquet_input_fn(tmp_path, filters=[("id", ">", 7)], batch_size=2)
    assert [ids(fn.replace(shard=(i, 2))()) for i in range(2)] == [[[8, 9]], [[10, 11]]]


def test_filler_weighs_nothing():
    fn = ifn.numpy_input_fn({"id": np.arange(11)}, batch_size=4, shuffle=True, remainder="pad")
    found = [batch for i in range(2) for batch in batches(fn.replace(shard=(i, 2))())]
    assert [len(batch["id"]) for batch in found] == [4] * 4
    assert sum(np.dot(batch["id"], batch[ifn.WEIGHT]) for batch in found) == 55


def test_threads_and_a_slow_piece_do_not_change_the_order(monkeypatch):
    class OneSlowPiece(Pieces):
        def read(self, piece, columns):
            time.sleep(0.05 * (piece == 3))
            return super().read(piece, columns)

    table = pa.table([range(2000), range(2000), np.ones(2000)], schema=SCHEMA)
    tables = [table.slice(start, 10) for start in range(0, 2000, 10)]
    options = {"batch_size": 2000, "num_epochs": 2, "shuffle": True, "memory_budget": 40_000}
    orders = []
    for threads, source in [(1, Pieces), (4, OneSlowPiece)]:
        monkeypatch.setattr(table_feed, "cores", lambda count=threads: count)
        orders.append(ids(ifn.source_input_fn(source(tables), **options)()))
    assert orders[0] == orders[1]
    assert orders[0][0] != orders[0][1]


@pytest.mark.parametrize("mapped", [False, True])
def test_a_large_array_is_neither_in_the_graph_nor_copied(tmp_path, mapped):
    x = np.zeros((12_500, 1000), np.float32)
    if mapped:
        np.save(tmp_path / "x.npy", x)
        x = np.load(tmp_path / "x.npy", mmap_mode="r+")
    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        features = ifn.numpy_input_fn({"x": x}, batch_size=2, shuffle=True)()
        assert graph.as_graph_def().ByteSize() < 100_000
        x[:, 0] = 7  # a copy would not show this
        assert session.run(features)["x"][:, 0].tolist() == [7, 7]


def test_lanes_may_wait_for_their_workers_and_leave_predictions_in_order():
    fn = ifn.numpy_input_fn({"id": np.arange(12)}, batch_size=6, shuffle=False)
    fn = fn.replace(lanes=4, shard=True)
    assert fn.steps_per_epoch == 2
    assert ids(fn(tf.distribute.InputContext(2, 0, 2))) == [[0, 1, 2, 6, 7, 8]]
    assert ids(fn(mode=ifn.ModeKeys.PREDICT)) == [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 10, 11]]


def test_a_generator_that_ends_before_start_step_says_so():
    fn = ifn.generator_input_fn(lambda: ({"id": i} for i in range(4)), batch_size=2, start_step=2)
    with pytest.warns(UserWarning, match="ended before step 2"):
        assert ids(fn()) == []
