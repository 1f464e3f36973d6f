"""Matrices past the memory budget, and shards."""

import gc
import pickle
import tempfile

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import inputfns as ifn
from inputfns.wals.inputs.input_fn import matrix_of
from tests.helpers import open_scratch
from tests.wals.inputs.test_input_fn import COLS, ROWS, SMALL, triples
from tests.wals.plain import assert_peak_below, factors, fit, ratings, read

TINY = 4096


def messy():
    """Unsorted, with repeated pairs and one column far larger than a block."""
    table = ratings(120, 25, 0.2)
    popular = pd.DataFrame({"user": table["user"].unique(), "item": 70})
    table = pd.concat([table, table[::3], table[::6], popular]).sample(frac=1, random_state=0)
    random = np.random.default_rng(0)
    return table.assign(stars=random.normal(size=len(table)), w=random.random(len(table)))


def on_disk(data):
    return len(list(matrix_of(data, "data").blocks(0))) > 1


@pytest.mark.parametrize("rule", ["sum", "mean", "last"])
@pytest.mark.parametrize("solver", ["exact", "cg"])
def test_a_tiny_budget_gives_the_same_factors_to_the_bit(rule, solver):
    options = {"weight": "w", "duplicates": rule, "col_ids": range(0, 400, 10)}
    whole, parts = read(messy(), **options), read(messy(), memory_budget=TINY, **options)
    assert on_disk(parts)
    assert not on_disk(whole)
    first, second = (fit(each, solver=solver, regularization_exponent=1) for each in (whole, parts))
    np.testing.assert_array_equal(factors(first), factors(second))
    pd.testing.assert_frame_equal(
        first.recommend(whole.row_ids, exclude=whole), first.recommend(whole.row_ids, exclude=parts)
    )


@pytest.mark.parametrize("rule", ["sum", "mean", "last"])
def test_duplicates_merge_as_in_pandas(rule):
    expected = messy().groupby(["user", "item"])["stars"].agg(rule)
    found = read(messy(), duplicates=rule, memory_budget=TINY)()[0][ROWS]
    np.testing.assert_allclose(found.values, expected, atol=1e-6)


def test_the_error_for_duplicates_is_the_same():
    messages = set()
    for budget in TINY, 1 << 20:
        with pytest.raises(ifn.InputError, match="is duplicated") as caught:
            read(messy(), memory_budget=budget)
        messages.add(str(caught.value))
    (message,) = messages
    assert f"repeats in all: {messy().duplicated(['user', 'item']).sum()})" in message


def test_scipy_past_the_budget_and_wider_than_one_digit():
    random = np.random.default_rng(0)
    positions = random.integers(0, [[50], [5000]], (2, 600))
    sparse = scipy.sparse.coo_matrix((random.random(600), positions), (50, 5000))
    whole, parts = (
        ifn.wals_input_fn(sparse, duplicates="sum", memory_budget=each) for each in (1e6, TINY)
    )
    assert on_disk(parts)
    for key in ROWS, COLS:
        assert triples(parts()[0][key]) == triples(whole()[0][key])


def test_memory_stays_within_twice_the_budget():
    random, budget = np.random.default_rng(0), 1 << 20
    table = pd.DataFrame(random.integers(1, 2000, (400_000, 3)), columns=["user", "item", "stars"])
    read(table[:1000], duplicates="sum", memory_budget=TINY)
    assert_peak_below(2 * budget, lambda: read(table, duplicates="sum", memory_budget=budget))


def test_scratch_is_pickled_and_goes_with_the_input(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    data = read(ratings(), memory_budget=TINY)
    assert len(open_scratch(tmp_path)) == 2
    copy = pickle.loads(pickle.dumps(data))
    np.testing.assert_array_equal(factors(fit(copy)), factors(fit(data)))
    del data, copy
    gc.collect()
    assert not open_scratch(tmp_path)


@pytest.mark.parametrize(("budget", "batch_size"), [(TINY, 7), (1 << 20, None)])
def test_shards_hold_each_row_and_column_once_in_as_many_batches(budget, batch_size):
    whole = read(messy(), duplicates="sum")
    options = {"duplicates": "sum", "memory_budget": budget, "batch_size": batch_size}
    shards = [read(messy(), shard=(index, 3), **options) for index in range(3)]
    assert (
        len({(each.shape, each.num_batches, *each.row_ids, *each.col_ids) for each in shards}) == 1
    )
    elements = [list(each.dataset().take(2 * max(each.num_batches))) for each in shards]
    for side, key in enumerate([ROWS, COLS]):
        count, expected = shards[0].num_batches[side], triples(whole()[0][key])
        sweeps = [[triples(element[key]) for element in each] for each in elements]
        assert all(each[:count] == each[count : 2 * count] for each in sweeps)
        batches = [batch for each in sweeps for batch in each[:count]]
        assert [entry for batch in batches for entry in batch] == expected
        sizes = [len({row for row, *_ in batch}) for batch in batches]
        assert sum(sizes) == whole.shape[side]
        assert max(sizes) <= (batch_size or whole.shape[side])
        assert all(sum(map(len, each[:count])) < len(expected) / 2 for each in sweeps)


def test_a_shard_without_rows_gives_empty_batches():
    found = [triples(read(SMALL, shard=(index, 4))()[0][ROWS]) for index in range(4)]
    assert [entry for each in found for entry in each] == triples(read(SMALL)()[0][ROWS])
    assert [] in found


def test_a_shard_is_refused_where_the_whole_is_needed():
    model, part = fit(read(SMALL, shard=(0, 1))), read(SMALL, shard=(0, 2))
    for use in model.fit, model.evaluate:
        with pytest.raises(ifn.InputError, match="Leave out shard="):
            use(input_fn=part)
    with pytest.raises(ifn.InputError, match="exclude holds only shard"):
        model.recommend(["a"], exclude=part)
