import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import inputfns as ifn
from tests.helpers import ids, run_python, write

ROWS = 41  # one more than five global batches: too few to go round


@pytest.fixture
def data(tmp_path):
    for number, part in enumerate(np.split(np.arange(ROWS), [34, 35])):
        write(tmp_path / f"{number}.parquet", {"id": part}, 10)
    return tmp_path


def loops_of(data, replicas, **env):
    done = run_python(Path(__file__).parent / "programs" / "replicas.py", data, replicas, **env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def all_ids(*loops):
    return [each for loop in loops for step in loop["steps"] for batch in step for each in batch]


def own_shard(data, index):
    fn = ifn.parquet_input_fn(data, batch_size=4, shuffle=True, shard=(index, 2))
    return [each for batch in ids(fn()) for each in batch]


def check_each_row_once_in_equal_steps(workers):
    for name in ("keep", "again", "pad", "unsharded"):
        assert sorted(all_ids(*(worker[name] for worker in workers))) == list(range(ROWS)), name
        assert {worker[name]["sum"] for worker in workers} == {sum(range(ROWS))}, name
    for worker in workers:
        steps = worker["keep"]["steps"]
        assert len(steps) == len(worker["pad"]["steps"]) == 6
        assert all(batch for step in steps for batch in step)
        assert worker["again"]["steps"] != steps
        assert worker["resumed"]["steps"] == steps[2:]


def test_an_input_context_gives_each_replica_its_own_batches(data):
    fn = ifn.parquet_input_fn(data, batch_size=4, shuffle=True)
    datasets = [fn(tf.distribute.InputContext(2, worker, 4)) for worker in range(2)]
    first, second = map(ids, datasets)
    assert len(first) == len(second) == datasets[0].cardinality() == 6
    assert sorted(np.concatenate(first + second)) == list(range(ROWS))


def test_lanes_need_only_divide_the_global_batch_of_the_callers(data):
    fn = ifn.parquet_input_fn(data, batch_size=3, lanes=2)
    shards = [ids(fn(tf.distribute.InputContext(2, worker, 2))) for worker in range(2)]
    assert sorted(np.concatenate(shards[0] + shards[1])) == list(range(ROWS))
    with pytest.raises(ifn.InputError, match="divide the global batch, 3"):
        fn()


@pytest.mark.slow
def test_two_replicas_in_one_process(data):
    loops = loops_of(data, 2)
    check_each_row_once_in_equal_steps([loops])
    assert all_ids(loops["sharded"]) == own_shard(data, 1)


@pytest.mark.slow
def test_two_processes_finish_on_uneven_files_and_are_not_sharded_twice(data):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in sockets]}

    def worker(index):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        return loops_of(data, 1, TF_CONFIG=config, no_grpc_proxy="127.0.0.1")

    with ThreadPoolExecutor(2) as pool:
        workers = list(pool.map(worker, range(2)))
    check_each_row_once_in_equal_steps(workers)
    for index, loops in enumerate(workers):
        assert all_ids(loops["sharded"]) == own_shard(data, index)
