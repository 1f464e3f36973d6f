"""`filter` with a function, `flat_map` and `cache`: when they run, and what they keep."""

import os
import signal
import traceback

import cloudpickle
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf

import inputfns as ifn
from tests.helpers import refused, run_python, write
from tests.pipeline.steps.examples import column_of, examples_of


@pytest.fixture
def numbers(tmp_path):
    return write(tmp_path / "n.parquet", {"n": np.arange(6000)}, row_group_size=700)


class Doubling:
    def __init__(self):
        self.sizes = []

    def __call__(self, columns):
        self.sizes.append(len(columns["n"]))
        return {"n": np.repeat(columns["n"], 2)}


def test_it_runs_when_first_needed_and_again_only_for_other_rows(numbers):
    function = Doubling()
    fn = ifn.parquet_input_fn(numbers).flat_map(function)
    assert "yet to be counted" in repr(fn)
    assert fn.element_spec["n"].dtype == tf.int64
    assert sum(function.sizes) < 100
    function.sizes.clear()
    derived = fn.replace(batch_size=1000, shuffle=True, num_epochs=3).map(dict)
    assert len(column_of(derived, "n")) == 36_000
    assert (fn.num_rows, sum(function.sizes)) == (12_000, 6000)
    assert fn.replace(filters=[("n", "<", 10)]).num_rows == 20


def test_the_chunks_follow_from_the_data_alone(numbers):
    def sized(columns):
        return {"n": columns["n"], "size": np.full(len(columns["n"]), len(columns["n"]))}

    fn = ifn.parquet_input_fn(numbers, batch_size=6000)
    expected = column_of(fn.flat_map(sized), "size")
    assert len(set(expected)) > 1
    assert column_of(fn.replace(memory_budget=3000).flat_map(sized), "size") == expected
    assert column_of(fn.flat_map(sized, workers=2), "size") == expected


def test_workers_run_it_and_the_maps_before_it(numbers):
    fn = ifn.parquet_input_fn(numbers, batch_size=6000)
    fn = fn.map(lambda c: {"first": np.full(len(c["n"]), os.getpid())}, workers=1)
    fn = fn.flat_map(lambda c: c | {"second": np.full(len(c["first"]), os.getpid())}, workers=1)
    [batch] = fn.as_numpy_iterator()
    assert os.getpid() not in {*batch["first"], *batch["second"]}


def test_cache_changes_no_value_and_no_split(numbers):
    fn = ifn.parquet_input_fn(numbers, batch_size=6000).map(lambda c: {"m": c["n"] + 1, **c})
    for by in (None, "n"):
        plain, cached = (each.split([0.3, 0.7], by=by)[0] for each in (fn, fn.cache()))
        assert examples_of(cached) == examples_of(plain)


def test_progress_is_shown(numbers, monkeypatch, capsys):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True, raising=False)
    monkeypatch.setattr("inputfns.support.progress._QUIET_SECONDS", 0)
    assert ifn.parquet_input_fn(numbers).flat_map(Doubling()).num_rows == 12_000
    assert "Running flat_map(Doubling)" in capsys.readouterr().err


def test_an_exception_names_the_step_and_the_source_rows(numbers):
    def failing(columns):
        return 1 / int(not (columns["n"] == 3000).any()) and columns

    with pytest.raises(ZeroDivisionError) as caught:
        examples_of(ifn.parquet_input_fn(numbers).map(dict).flat_map(failing))
    told = "".join(traceback.format_exception(caught.value))
    assert "step 2, flat_map(failing)" in told
    assert "rows 2,048 to 3,071 of" in told
    assert "n.parquet" in told


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fn: fn.flat_map(lambda c: {"a": [1], "b": [1, 2]}), "unequal length"),
        (lambda fn: fn.flat_map(lambda c: {"a": []}), "leaves no rows"),
        (lambda fn: fn.filter(lambda c: c["n"] < 0).num_rows, "leaves no rows"),
        (lambda fn: fn.filter(lambda c: c["n"]), "True or False"),
        (lambda fn: fn.filter(lambda c: True), "True or False"),
        (lambda fn: fn.flat_map("n"), "needs a function"),
        (lambda fn: fn.map(lambda c, rng: c).cache(), "Put that map after"),
        (lambda fn: fn.map(lambda c, rng: c).filter(lambda c: c["n"] > 0), "Put that map after"),
        (lambda fn: fn.map(lambda c: {"m": c["n"]}).filter([("m", ">", 0)]), "Use a function"),
        (lambda fn: fn.cache(key="a").num_rows, "cache_dir"),
    ],
)
def test_a_mistake_is_named(numbers, call, message):
    with pytest.raises(ifn.InputError, match=message):
        call(ifn.parquet_input_fn(numbers))


def test_the_resume_record_knows_of_the_chain(numbers, tmp_path):
    def chain(limit, stride=1):
        fn = ifn.parquet_input_fn(numbers, batch_size=2, resume=True)
        return fn.filter(lambda c: c["n"] % limit > 0).windows(2, stride=stride)

    config = ifn.RunConfig(model_dir=tmp_path / "model")
    chain(3)(mode="train", config=config)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        session.run(tf.compat.v1.train.create_global_step().assign(1))
        tf.compat.v1.train.Saver().save(session, f"{config.model_dir}/model.ckpt")
    assert next(iter(chain(3)(mode="train", config=config)))["n"][0].numpy().tolist() == [4, 5]
    for changed in chain(4), chain(3, stride=2):
        with pytest.raises(ifn.InputError, match="the chain of steps was filter with 4,000 rows"):
            changed(mode="train", config=config)


KEYED = """
    import os, signal, sys
    import inputfns as ifn

    path, folder = sys.argv[1:]

    def slow(columns):
        if len(columns["n"]) > 16:
            print("chunk", columns["n"][0], flush=True)
            if columns["n"][0] >= int(os.environ["DIE_AT"]):
                os.kill(os.getpid(), signal.SIGKILL)
        return {"n": columns["n"][::2]}

    fn = ifn.parquet_input_fn(path, cache_dir=folder, batch_size=6000)
    [batch] = fn.flat_map(slow).cache(key="v1").as_numpy_iterator()
    assert batch["n"].tolist() == list(range(0, 6000, 2))
"""


def test_a_keyed_cache_keeps_what_was_finished_before_a_kill(numbers, tmp_path):
    def run(die_at):
        result = run_python(KEYED, numbers, tmp_path / "cache", DIE_AT=str(die_at))
        return result.returncode, [int(each) for each in result.stdout.split()[1::2]]

    assert run(4000) == (-signal.SIGKILL, [0, 1024, 2048, 3072, 4096])
    code, chunks = run(9999)
    assert (code, chunks[-2:]) == (0, [4096, 5120])
    assert len(chunks) <= 3  # A chunk is written when the next one comes.
    assert run(0) == (0, [])


def test_a_keyed_cache_is_made_again_for_another_key_code_sample_or_file(numbers, tmp_path):
    state = {"add": 0, "rows": 0}

    def plus(columns):
        state["rows"] += len(columns["n"])
        return {"n": columns["n"] + state["add"]}

    def other_code(columns):
        state["rows"] += len(columns["n"])
        return {"n": np.where(columns["n"] > 100, -1, columns["n"] + state["add"])}

    def last(function, key):
        state["rows"] = 0
        fn = ifn.parquet_input_fn(numbers, cache_dir=tmp_path / "cache", batch_size=6000)
        return column_of(fn.map(function).cache(key), "n")[-1], state["rows"] > 1000

    assert [last(plus, "a"), last(plus, "a")] == [(5999, True), (5999, False)]
    assert last(plus, "b") == (5999, True)
    assert last(other_code, "a") == (-1, True)
    state["add"] = 1
    assert last(plus, "a") == (6000, True)
    write(numbers, {"n": [*range(5999), 0]})
    assert last(plus, "a") == (1, True)


def test_what_a_function_made_is_not_in_cache_dir_without_a_key(numbers, tmp_path):
    function, folder = Doubling(), tmp_path / "cache"
    for _ in range(2):
        assert ifn.parquet_input_fn(numbers, cache_dir=folder).flat_map(function).cache().num_rows
    assert sum(function.sizes) >= 12_000


def test_a_copy_whose_step_comes_out_otherwise_raises(numbers):
    fn = ifn.parquet_input_fn(numbers).filter(lambda c: np.random.random(len(c["n"])) < 0.5)
    assert fn.num_rows
    with refused("deterministic"):
        examples_of(cloudpickle.loads(cloudpickle.dumps(fn)))


def test_steps_act_on_every_input_of_a_mix():
    inputs = [ifn.arrow_input_fn(pa.table({"n": range(at, at + 4)})) for at in (0, 10)]
    fn = ifn.mix(inputs, [1, 1]).filter(lambda c: c["n"] % 2 == 0).flat_map(Doubling())
    assert column_of(fn, "n") == [0, 10, 0, 10, 2, 12, 2, 12]


def test_a_keyed_cache_notices_any_change_of_a_table_in_memory(tmp_path):
    for top in (50, 70):
        fn = ifn.arrow_input_fn(pa.table({"n": np.minimum(range(99), top)}), cache_dir=tmp_path)
        assert max(column_of(fn.map(dict).cache(key="a"), "n")) == top


def test_a_chunk_may_give_an_empty_data_frame(numbers):
    def few(columns):
        return pd.DataFrame([{"w": n} for n in columns["n"] if n % 2500 == 2000])

    assert column_of(ifn.parquet_input_fn(numbers).flat_map(few), "w") == [2000, 4500]
