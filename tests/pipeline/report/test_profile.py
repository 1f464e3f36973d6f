"""These tests use a clock that only the functions move, so no result depends on the machine."""

import types

import numpy as np
import pandas as pd
import pytest

import inputfns as ifn
from inputfns.estimator.run_stats import RunSummary
from inputfns.pipeline.report import profile
from tests.helpers import refused

ROWS = ifn.shards_input_fn([pd.DataFrame({"x": np.arange(5000), "word": "a"})], batch_size=500)


@pytest.fixture
def costing(monkeypatch):
    """Return a maker of functions that take so many seconds a row."""
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(profile, "time", clock)

    def costing(seconds, result=lambda columns: columns):
        def function(columns):
            clock.now += seconds * len(columns["x"])
            return result(columns)

        return function

    return costing


def of_steps(found):
    table = found.table
    return table[table["stage"].str.startswith("step")]


def test_each_step_gets_its_own_time_for_all_rows(costing):
    fn = ROWS.filter(costing(0.001, lambda columns: columns["x"] % 2 == 0)).map(costing(0.004))
    found = fn.profile(seconds=3)
    assert of_steps(found)["seconds"].tolist() == pytest.approx([5, 10])
    assert of_steps(found)["runs"].tolist() == ["once", "in every epoch"]
    assert "step 2, map(function)" in found.advice and ".cache()" in found.advice
    assert found.advice in repr(found) and "<table" in found._repr_html_()


def test_steps_on_both_sides_of_windows(costing):
    found = ROWS.map(costing(0.003)).windows(2, stride=2).map(costing(0.002)).profile()
    assert of_steps(found)["seconds"].tolist() == pytest.approx([15, 5])
    assert "cache(key=" in found.advice


def test_a_generator_is_scaled_to_a_million_rows_and_a_reader_is_refused(costing):
    fn = ifn.generator_input_fn(lambda: ({"x": n} for n in range(3000)), shuffle=False)
    assert of_steps(fn.map(costing(1e-5)).profile())["seconds"].tolist() == pytest.approx([10])
    with refused("prefetch=2"):
        ifn.reader_input_fn(lambda: {"x": np.ones(2)}).profile()


def test_a_random_map_is_not_told_to_cache(costing):
    slow = costing(0.01)
    advice = ROWS.map(lambda columns, rng: slow(columns)).profile().advice
    assert "workers=" in advice and "cache" not in advice


def test_only_a_long_wait_points_to_it():
    assert ["profile()" in str(RunSummary(input_wait=each)) for each in (0.05, 0.5)] == [
        False,
        True,
    ]


@pytest.mark.parametrize("batch_size", [16, 128, 4096])
def test_the_rate_is_that_of_a_whole_epoch_and_batching_gets_no_blame(costing, batch_size):
    found = ROWS.replace(batch_size=batch_size).map(costing(0.001)).profile()
    assert found.rows_per_second == pytest.approx(1000)
    assert found.table["share"].max() == pytest.approx(1)
    assert "map(function)" in found.advice


def test_it_does_not_advise_what_is_done(costing, tmp_path):
    kept = ROWS.replace(cache_dir=tmp_path).map(costing(0.001)).cache(key="v1")
    assert "Only the first run" in kept.profile().advice


def test_a_mix_shows_the_steps_of_every_input(costing):
    found = ifn.mix([ROWS, ROWS.map(costing(0.001))], [1, 1]).profile()
    assert "map(function) of input 1" in found.advice
    assert of_steps(found)["seconds"].tolist() == pytest.approx([5], rel=0.01)
