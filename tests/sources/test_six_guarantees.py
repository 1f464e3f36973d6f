"""The six guarantees hold for every source, on text and lists, whatever the store still holds."""

import collections
import random
from unittest import mock

import pyarrow as pa
import pytest
import tensorflow as tf

import inputfns as ifn
from inputfns.pipeline.batching.window import Window
from inputfns.store import budget
from inputfns.store.store import Store
from tests.all_sources import SOURCES, row_groups
from tests.helpers import batches

ROWS, SHARDS, EPOCHS, BUDGET = 45, 2, 2, 1500


def cells_of(row, has_lists):
    """Every value follows from the row's number. One row in eleven is far larger than the rest."""
    size = 20 if row % 11 == 7 else row % 3
    cells = {"id": row, "kind": f"k{row % 3}", "text": "t" + f"{row};" * size}
    return cells | {"list": [row] * size, "words": [f"w{row}"] * size} if has_lists else cells


def files_of(rows):
    table = pa.Table.from_pylist(rows)
    return [row_groups(table[:20], 6), row_groups(table[20:], 11)]


def plain(value):
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list):
        return list(map(plain, value))
    return value.decode() if isinstance(value, bytes) else value


def steps_of(fn, has_lists):
    """Return each batch's row numbers, having checked every other value against them."""
    steps = []
    for batch in fn.as_numpy_iterator():
        columns = {name: plain(values) for name, values in batch.items()}
        found = [
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        ]
        assert found == [cells_of(row, has_lists) for row in columns["id"]]
        steps.append(columns["id"])
    return steps


@pytest.fixture
def evictions():
    """Let a budget of a few rows bind, and evict kept pieces at random. Yields their number."""
    draws, find, evicted = random.Random(0), Store.find, []

    def find_or_evict(store, key):
        if find(store, key) is not None and draws.random() < 0.3:
            store.forget(key)
            evicted.append(key)
        return find(store, key)

    with (
        mock.patch.object(budget, "LEAST_BYTES", 1),
        mock.patch.object(Store, "find", find_or_evict),
    ):
        yield evicted


@pytest.mark.parametrize("shuffle", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SOURCES)
def test_once_in_step_repeatable_and_resumable(tmp_path, evictions, name, shuffle):
    has_lists = SOURCES[name].holds_lists
    files = files_of([cells_of(row, has_lists) for row in range(ROWS)])
    options = {"batch_size": 6, "num_epochs": EPOCHS, "remainder": "keep", "memory_budget": BUDGET}
    fn = SOURCES[name](files, tmp_path / "first", shuffle=shuffle, **options)
    shards = [steps_of(fn.replace(shard=(index, SHARDS)), has_lists) for index in range(SHARDS)]
    assert [len(shard) for shard in shards] == [4 * EPOCHS] * SHARDS
    for first in range(0, 4 * EPOCHS, 4):
        epoch = (row for shard in shards for step in shard[first : first + 4] for row in step)
        assert collections.Counter(epoch) == dict.fromkeys(range(ROWS), 1)
    again = SOURCES[name](files, tmp_path / "again", shuffle=shuffle, shard=(1, SHARDS), **options)
    for step in range(4 * EPOCHS):
        assert steps_of(again.replace(start_step=step), has_lists) == shards[1][step:]
    assert evictions or name in ("indexed", "numpy", "pandas", "generator")


@pytest.mark.parametrize("name", SOURCES)
def test_bounded_and_loud(tmp_path, evictions, name):
    has_lists = SOURCES[name].holds_lists
    rows = [cells_of(row, has_lists) for row in range(ROWS)]
    options = {"batch_size": 6, "shuffle": True, "memory_budget": BUDGET}
    fn = SOURCES[name](files_of(rows), tmp_path / "good", **options)
    held, finish = [0], Window.finish

    def measured(window):
        finish(window)
        held.append(0 if window.is_full else window.varying_sizes(range(window.rows)).sum())

    with mock.patch.object(Window, "finish", measured):
        assert sum(map(len, steps_of(fn, has_lists))) == ROWS
    assert max(held) <= 1.25 * BUDGET
    with tf.Graph().as_default() as graph:
        specs = tf.nest.flatten(fn.dataset().element_spec)
        assert b"40;" not in graph.as_graph_def().SerializeToString()
    assert all(spec.shape.rank is not None for spec in specs)
    rows[40]["id"] = None
    with pytest.raises(ifn.InputError, match="'id' is null at"):
        batches(SOURCES[name](files_of(rows), tmp_path / "bad", **options).dataset())
