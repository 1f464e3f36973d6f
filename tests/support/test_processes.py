"""Worker processes, as `indexed_input_fn` and `map` use them."""

import contextlib
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import inputfns as ifn
from tests.helpers import batches, our_threads, quiet_env


def examples_of(count, make):
    """The class is pickled by value, as a notebook's is."""

    class Examples:
        def __len__(self):
            return count

        def __getitem__(self, index):
            return make(index)

    return Examples()


def column(fn, name="id"):
    return [batch[name].tolist() for batch in fn.as_numpy_iterator()]


def numbers(count, **options):
    return ifn.numpy_input_fn({"id": np.arange(count)}, shuffle=False, **options)


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def have_ended(pids):
    deadline = time.monotonic() + 20
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(is_running, pids))


def test_workers_give_the_same_batches_serve_all_epochs_and_load_no_tensorflow():
    def make(i):
        heavy = {"tensorflow", "pandas", "pyarrow"} & set(sys.modules)
        return {"id": i, "word": "é" * (i % 5), "pid": os.getpid(), "heavy": len(heavy)}

    options = {"batch_size": 7, "shuffle": True, "num_epochs": 3, "shard": (1, 2), "start_step": 2}
    fn = ifn.indexed_input_fn(examples_of(300, make), workers=2, **options)
    found, expected = batches(fn()), batches(fn.replace(workers=0)())
    assert [(b["id"], b["word"]) for b in found] == [(b["id"], b["word"]) for b in expected]
    pids = {pid for batch in found for pid in batch["pid"]}
    assert len(pids) <= 2
    assert os.getpid() not in pids
    assert {count for batch in found for count in batch["heavy"]} == {0}
    gc.collect()
    assert have_ended(pids)
    assert [thread.name for thread in our_threads()] in ([], ["inputfns-user"])  # for `workers=0`


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["arrays", "generator", "mix", "indexed"])
def test_map_in_workers_gives_the_same_batches_and_random_numbers(kind):
    def generate():
        yield from ({"id": i} for i in range(100))

    fn = {
        "arrays": lambda: numbers(100),
        "generator": lambda: ifn.generator_input_fn(generate),
        "mix": lambda: ifn.mix([numbers(100), numbers(30)], [2, 1]),
        "indexed": lambda: ifn.indexed_input_fn(list(generate()), workers=1),
    }[kind]().replace(batch_size=8, shuffle=True, num_epochs=2, shard=(0, 2), start_step=1)

    def mapped(workers):
        noisy = fn.map(lambda c, rng: {**c, "noise": rng.random(len(c["id"]))}, workers=workers)
        return noisy.map(lambda c: {**c, "sum": c["id"] + c["noise"]}, workers=workers // 2)

    assert batches(mapped(2)()) == batches(mapped(0)())


@pytest.mark.slow
def test_the_same_workers_serve_each_pass_over_a_dataset():
    examples = examples_of(50, lambda i: {"read": os.getpid()})
    fn = ifn.indexed_input_fn(examples, workers=1)
    dataset = fn.map(lambda c: {**c, "mapped": c["read"] * 0 + os.getpid()}, workers=1)()
    first, second = batches(dataset), batches(dataset)
    assert first == second
    del dataset
    gc.collect()
    assert have_ended([first[0]["read"][0], first[0]["mapped"][0]])


@pytest.mark.slow
def test_an_exception_arrives_with_its_traceback_and_its_example():
    def decode_picture(i):
        return {"id": {0: i}[int(i == 77)]}

    with pytest.raises(KeyError) as caught:
        batches(ifn.indexed_input_fn(examples_of(99, decode_picture), workers=2)())
    shown = str(caught.getrepr(style="native"))
    assert "It was raised on reading example 77." in shown
    assert "in decode_picture" in shown

    def tokenise(columns):
        return {"id": np.array([1 // (i - 77) for i in columns["id"].tolist()])}

    with pytest.raises(ZeroDivisionError) as caught:
        batches(numbers(99).map(tokenise, workers=2)())
    shown = str(caught.getrepr(style="native"))
    assert "on the row {'id': 77}" in shown
    assert "in tokenise" in shown


@pytest.mark.slow
def test_a_killed_worker_is_replaced_and_no_row_is_lost():
    def make(i):
        time.sleep(0.002)
        return {"id": i, "pid": os.getpid()}

    fn = ifn.indexed_input_fn(examples_of(2000, make), workers=2, batch_size=50)
    found, killed = [], set()
    for step, batch in enumerate(fn.replace(memory_budget=1 << 14).as_numpy_iterator()):
        found += batch["id"].tolist()
        if step % 8 == 1 and is_running(pid := int(batch["pid"][-1])):
            os.kill(pid, signal.SIGKILL)
            killed.add(pid)
    assert len(killed) >= 2
    assert found == list(range(2000))


@pytest.mark.slow
def test_a_worker_that_dies_each_time_names_the_example():
    def make(i):
        return {"id": os.kill(os.getpid(), signal.SIGKILL) if i == 61 else i}

    message = r"died 3 times on example 61 \(signal 9, Killed\).\nMend that example or leave it out"
    with pytest.raises(ifn.InputError, match=message):
        column(ifn.indexed_input_fn(examples_of(99, make), workers=2))
    without = examples_of(98, lambda i: make(i + (i >= 61)))
    assert len(column(ifn.indexed_input_fn(without, workers=2, batch_size=98))[0]) == 98


@pytest.mark.slow
def test_a_map_that_dies_each_time_names_the_row():
    fn = numbers(99, batch_size=99).map(lambda c: os._exit(3) if 61 in c["id"] else c, workers=1)
    with pytest.raises(ifn.InputError, match=r"status 3\), on the row \{'id': 61\}.*\n.*filter"):
        column(fn)
    assert len(column(fn.filter([("id", "!=", 61)]))[0]) == 98


@pytest.mark.slow
def test_a_dropped_iterator_ends_its_busy_workers():
    def make(i):
        time.sleep(0.01 if i < 200 else 600)
        return {"pid": os.getpid()}

    fn = ifn.indexed_input_fn(examples_of(999, make), workers=2, batch_size=100)
    for iterate in (fn.as_numpy_iterator, lambda: iter(fn())):
        iterator = iterate()
        pids = set(np.array(next(iterator)["pid"]).tolist())
        assert all(map(is_running, pids))
        del iterator
        gc.collect()
        assert have_ended(pids)


ENDLESS = """
    import os, sys, time
    import inputfns as ifn

    class Examples:
        def __len__(self):
            return 999

        def __getitem__(self, i):
            time.sleep(0 if i < 100 else 600)
            return {"id": i}

    fn = ifn.indexed_input_fn(Examples(), workers=2, batch_size=1)
    for batch in fn() if sys.argv[1] == "dataset" else fn.as_numpy_iterator():
        print("batch", flush=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("how", ["dataset", "numpy"])
@pytest.mark.parametrize("ending", ["ctrl-c", "sigkill"])
def test_no_process_outlives_its_parent(how, ending, tmp_path):
    """The script has no main guard, which a worker does not need."""
    (script := tmp_path / "train.py").write_text(textwrap.dedent(ENDLESS))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, script, how]
    with subprocess.Popen(command, env=quiet_env(), start_new_session=True, **pipes) as parent:
        try:
            assert parent.stdout.readline() == "batch\n"
            time.sleep(1)
            tasks = Path(f"/proc/{parent.pid}/task").glob("*/children")
            children = [int(pid) for task in tasks for pid in task.read_text().split()]
            assert len(children) >= 2
            if ending == "ctrl-c":
                os.killpg(parent.pid, signal.SIGINT)
                assert parent.communicate(timeout=30)[1].count("Traceback") == 1
        finally:
            parent.kill()
    assert have_ended(children)


@pytest.mark.slow
def test_read_ahead_stays_within_the_budget(tmp_path):
    def make(i):
        (tmp_path / str(i)).touch()
        return {"image": np.zeros(1 << 20, np.uint8)}

    options = {"workers": 2, "batch_size": 2, "memory_budget": 32 << 20}
    iterator = ifn.indexed_input_fn(examples_of(999, make), **options).as_numpy_iterator()
    for _ in range(10):
        next(iterator)
    time.sleep(1.5)
    assert 20 < len(list(tmp_path.iterdir())) <= 20 + 32


@pytest.mark.slow
def test_a_budget_that_leaves_workers_idle_says_what_to_pass(recwarn):
    examples = examples_of(24, lambda i: {"image": np.zeros(1 << 20, np.uint8)})
    fn = ifn.indexed_input_fn(examples, workers=3, batch_size=1, memory_budget=3 << 20)
    with pytest.warns(UserWarning, match="only 1 of 3 workers busy. Pass a memory_budget 3 times"):
        list(fn.as_numpy_iterator())
    list(fn.replace(memory_budget=9 << 20).as_numpy_iterator())
    assert not recwarn


@pytest.mark.slow
def test_what_cannot_be_sent_is_opened_on_first_use():
    lock = threading.Lock()
    examples = examples_of(3, lambda i: {"id": i + lock.locked()})
    with pytest.raises(ifn.InputError, match=r"cannot be sent.*\nOpen files.* or pass workers=0"):
        ifn.indexed_input_fn(examples, workers=1)
    assert column(ifn.indexed_input_fn(examples, workers=0)) == [[0, 1, 2]]
    lazy = examples_of(3, lambda i: {"id": i + threading.Lock().locked()})
    assert column(ifn.indexed_input_fn(lazy, workers=1)) == [[0, 1, 2]]


@pytest.mark.slow
def test_code_that_no_worker_can_load_runs_without_them():
    class Fatal(list):
        def __reduce__(self):
            return os._exit, (7,)

    with pytest.raises(ifn.InputError, match=r"starts \(exit status 7\).\nPass workers=0"):
        ifn.indexed_input_fn(Fatal([{"id": 1}]), workers=1)
    assert column(ifn.indexed_input_fn(Fatal([{"id": 1}]))) == [[1]]


def count_rows(workers):
    return ifn.indexed_input_fn([{"id": 1}], workers=workers).num_rows


@pytest.mark.slow
def test_a_daemonic_process_reads_without_workers():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        with pytest.raises(ifn.InputError, match=r"daemonic.*\nPass workers=0"):
            pool.apply(count_rows, [1])
        assert pool.apply(count_rows, [0]) == 1


def test_workers_of_other_inputs_belong_to_map():
    with pytest.raises(ifn.InputError, match=r"map\(.*workers="):
        numbers(3, workers=2)
    with pytest.raises(ifn.InputError, match="256"):
        numbers(3).map(dict, workers=1000)
    assert column(numbers(3).map(dict, workers=1)) == [[0, 1, 2]]
