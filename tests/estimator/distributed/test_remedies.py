"""Each case makes a mistake in a cluster, and then does what the message says."""

import functools
import json
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorflow as tf

import inputfns as ifn
from inputfns.estimator.distributed import roles
from tests.estimator.cluster_support import (
    BATCH,
    ROWS,
    After,
    await_server,
    config_of,
    free_cluster,
    model_fn,
    rows,
    tf_config,
)
from tests.estimator.loops.evaluated_runs import evaluated
from tests.helpers import refused

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::inputfns.InputWarning")]

# No server starts at these addresses: they are only parsed.
A, B, C = ([f"127.0.0.1:{port}"] for port in (1, 2, 3))
FULL = {"chief": A, "worker": B, "ps": C}

# A part of the remedy, a wrong and a right TF_CONFIG, and the role that the right one gives.
CONFIGS = [
    ("Correct it", tf_config(FULL, "ps").replace('"', "'"), tf_config(FULL, "ps"), "ps"),
    ("or unset it", "[", None, "worker"),
    ("Add one", tf_config({}, "chief"), tf_config(FULL, "chief"), "chief"),
    ("or unset it", tf_config({}, "chief"), None, "worker"),
    (
        'Rename "master" to "chief"',
        tf_config({"master": A}, "evaluator"),
        tf_config({"chief": A}, "evaluator"),
        "evaluator",
    ),
    ("Indexes start at 0", tf_config(FULL, "ps", 1), tf_config(FULL, "ps", 0), "ps"),
    (
        'one trainer under "chief"',
        tf_config({"worker": A + B, "ps": C}, "worker"),
        tf_config(FULL, "chief"),
        "chief",
    ),
    ("Give each a port", tf_config(FULL | {"ps": A}, "ps"), tf_config(FULL, "ps"), "ps"),
    ("Did you mean 'chief'", tf_config(FULL, "cheif"), tf_config(FULL, "chief"), "chief"),
]


@pytest.mark.parametrize(("remedy", "wrong", "right", "role"), CONFIGS, ids=[c[0] for c in CONFIGS])
def test_the_mended_tf_config_gives_a_role(monkeypatch, remedy, wrong, right, role):
    monkeypatch.setenv("TF_CONFIG", wrong)
    with refused(remedy):
        ifn.RunConfig()
    if right is None:
        monkeypatch.delenv("TF_CONFIG")
    else:
        monkeypatch.setenv("TF_CONFIG", right)
    assert ifn.RunConfig().task_type == role


def test_a_job_that_is_spelled_right_takes_part():
    with pytest.warns(UserWarning, match="Did you mean 'worker'"):
        config_of({"chief": A, "workers": B, "ps": C}, "chief")
    assert config_of(FULL, "chief").num_worker_replicas == 2


def test_model_dir_is_given_once(monkeypatch):
    monkeypatch.setenv("TF_CONFIG", json.dumps({"model_dir": "shared"}))
    with refused("Give one"):
        ifn.RunConfig("own")
    assert ifn.RunConfig().model_dir == "shared"


def train(estimator):
    return estimator.train(rows())


def train_and_evaluate(estimator, hooks=()):
    specs = ifn.TrainSpec(rows(), hooks=hooks), ifn.EvalSpec(rows(), start_delay_secs=0)
    return ifn.train_and_evaluate(estimator, *specs)


def ends_of(folder, cluster, role=train, jobs=("ps", "chief", "worker"), **settings):
    """Run `role(estimator)` for each job at once, and return the finished futures by job."""
    settings = {"cluster_timeout_secs": 60} | settings
    configs = {job: config_of(cluster, job, **settings) for job in jobs}
    futures = {}
    with ThreadPoolExecutor(len(jobs)) as pool:
        for job in jobs:
            futures[job] = pool.submit(role, ifn.Estimator(model_fn, folder, configs[job]))
            if job == "ps":
                await_server(cluster["ps"][0])
    return futures


def play(*arguments, **settings):
    return {job: future.result() for job, future in ends_of(*arguments, **settings).items()}


def assert_each_row_was_seen_once(folder):
    assert tf.train.load_variable(str(folder), "seen").tolist() == [1] * ROWS


def test_a_cluster_trains_once_each_task_has_its_job(tmp_path):
    cluster = free_cluster(chief=1, worker=1, ps=1)
    with refused('Add a "ps" job'):
        play(tmp_path, cluster | {"ps": []}, jobs=["chief"])
    with refused('List it under "worker"'):
        play(tmp_path, cluster | {"worker": [], "gpu": cluster["worker"]}, jobs=["gpu"])
    play(tmp_path, cluster)
    assert_each_row_was_seen_once(tmp_path)


def test_train_and_evaluate_gives_the_evaluator_its_role(tmp_path):
    cluster, role = free_cluster(chief=1, ps=1), train_and_evaluate
    with refused("Call train_and_evaluate"):
        play(tmp_path, cluster, jobs=["evaluator"])
    metrics, _ = play(tmp_path, cluster, role, ["evaluator", "ps", "chief"])["evaluator"]
    assert metrics["loss"] == 1


def test_a_task_starts_once_its_port_is_free(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        cluster = {"chief": [f"127.0.0.1:{holder.getsockname()[1]}"], **free_cluster(ps=1)}
        with refused("Free that port"):
            play(tmp_path, cluster, jobs=["chief"])
    play(tmp_path, cluster, jobs=["ps", "chief"])
    assert_each_row_was_seen_once(tmp_path)


def test_a_task_starts_without_a_server_of_the_user_s_own(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        cluster = {"chief": [f"127.0.0.1:{probe.getsockname()[1]}"], **free_cluster(ps=1)}
    own = tf.distribute.Server(cluster, "chief", 0)
    with refused("start no tf.distribute.Server yourself"):
        play(tmp_path, cluster, jobs=["chief"], cluster_timeout_secs=1)
    play(tmp_path, free_cluster(chief=1, ps=1), jobs=["ps", "chief"])
    assert_each_row_was_seen_once(tmp_path)
    del own


def test_a_task_of_another_job_does_work_of_its_own(tmp_path):
    def role(estimator):
        if estimator.config.task_type == "reporter":
            return sum(len(batch["id"]) for batch in rows(resume=False).as_numpy_iterator())
        return train(estimator)

    cluster = free_cluster(chief=1, ps=1, reporter=1)
    with refused("or give it work of its own"):
        play(tmp_path, cluster, jobs=["reporter"])
    assert play(tmp_path, cluster, role, ["ps", "chief", "reporter"])["reporter"] == ROWS
    assert_each_row_was_seen_once(tmp_path)


def test_restarted_parameter_servers_train_anew(tmp_path, monkeypatch):
    cluster = free_cluster(chief=1, ps=1)
    play(tmp_path / "first", cluster, jobs=["ps", "chief"])
    # A chief that is started again has no count of its earlier calls.
    monkeypatch.setattr("inputfns.estimator.distributed.roles._calls", Counter())
    with pytest.warns(UserWarning, match="To train anew, restart them too"):
        play(tmp_path / "second", cluster, jobs=["chief"])
    play(tmp_path / "second", free_cluster(chief=1, ps=1), jobs=["ps", "chief"])
    assert_each_row_was_seen_once(tmp_path / "second")


def test_more_checkpoints_are_kept_for_a_slow_evaluator(tmp_path):
    def evaluated_steps(folder, **settings):
        is_evaluating, is_trained = threading.Event(), threading.Event()

        def late_rows():
            is_evaluating.set()
            is_trained.wait(60)
            return rows(resume=False, shard=False)()

        def role(estimator):
            training = ifn.TrainSpec(rows(), 4, [After(1, lambda _: is_evaluating.wait(60))])
            ifn.train_and_evaluate(estimator, training, ifn.EvalSpec(late_rows, start_delay_secs=0))
            if estimator.config.is_chief:
                is_trained.set()
            return estimator

        cluster, jobs = free_cluster(chief=1, ps=1), ["evaluator", "ps", "chief"]
        ended = play(tmp_path / folder, cluster, role, jobs, save_checkpoints_steps=1, **settings)
        return evaluated(ended["evaluator"])

    with pytest.warns(UserWarning, match="Raise keep_checkpoint_max"):
        assert evaluated_steps("few", keep_checkpoint_max=1) == [4]
    early, last = evaluated_steps("many", keep_checkpoint_max=5)
    assert early < last == 4


def test_the_remedies_of_a_barrier():
    def meet(config, name):
        with ifn.Barrier(config, name, timeout_secs=60) as barrier:
            with refused("A trainer calls wait()"):
                barrier.join()
            barrier.wait()
            barrier.wait()
        return config.task_type

    cluster = free_cluster(chief=1, worker=1, ps=1)
    with refused('Add a "ps"'):
        ifn.Barrier(config_of(cluster | {"ps": []}, "chief"))
    server = tf.distribute.Server(cluster, "ps", 0)
    ps, *trainers = (config_of(cluster, job) for job in ("ps", "chief", "worker"))
    with refused("A ps calls join()"):
        meet(ps, "first")
    with ThreadPoolExecutor(3) as pool:
        served = pool.submit(ifn.Barrier(ps, "first", timeout_secs=60).join)
        assert list(pool.map(meet, trainers, ["first"] * 2)) == ["chief", "worker"]
        served.result()
        with refused("use another name"):
            meet(trainers[0], "first")
        assert list(pool.map(meet, trainers, ["second"] * 2)) == ["chief", "worker"]
    del server


def test_a_longer_timeout_waits_for_a_late_trainer():
    def meet(job, name, timeout_secs, delay=0):
        time.sleep(delay)
        with ifn.Barrier(configs[job], name, timeout_secs) as barrier:
            barrier.wait()
        return job

    cluster = free_cluster(chief=1, worker=1, ps=1)
    configs = {job: config_of(cluster, job) for job in ("chief", "worker")}
    server = tf.distribute.Server(cluster, "ps", 0)
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(TimeoutError, match="raise timeout_secs"):
            meet("chief", "hasty", 1)
        late = pool.submit(meet, "worker", "patient", 60, delay=1.5)
        assert [meet("chief", "patient", 60), late.result()] == ["chief", "worker"]
    del server


def test_trainers_meet_once_they_wait_equally_often():
    def meet(job, name, waits):
        with ifn.Barrier(configs[job], name, timeout_secs=60) as barrier:
            for _ in range(waits):
                barrier.wait()
        return job

    cluster = free_cluster(chief=1, worker=1, ps=1)
    configs = {job: config_of(cluster, job) for job in cluster}
    server, trainers = tf.distribute.Server(cluster, "ps", 0), ["chief", "worker"]
    with ThreadPoolExecutor(2) as pool:
        with pytest.raises(RuntimeError, match="check that all trainers wait equally often"):
            list(pool.map(meet, trainers, ["uneven"] * 2, [2, 1]))
        with pytest.raises(RuntimeError, match=r"^chief 0 failed\. See their output"):
            ifn.Barrier(configs["ps"], "uneven").join()
        assert list(pool.map(meet, trainers, ["even"] * 2, [2, 2])) == trainers
    del server


def test_a_restarted_cluster_finishes_what_a_failed_chief_began(tmp_path):
    def fail_as_chief(estimator):
        hooks = [After(5, lambda _: 1 / 0)] * estimator.config.is_chief
        return train_and_evaluate(estimator, hooks)

    jobs, sizes = ["evaluator", "ps", "chief", "worker"], {"chief": 1, "worker": 1, "ps": 1}
    ended = ends_of(tmp_path, free_cluster(**sizes), fail_as_chief, jobs)
    assert isinstance(ended["chief"].exception(), ZeroDivisionError)
    assert "The chief failed, so training has ended. See its" in str(ended["evaluator"].exception())
    assert "See its output. Restart every process" in str(ended["ps"].exception())
    metrics, _ = play(tmp_path, free_cluster(**sizes), train_and_evaluate, jobs)["evaluator"]
    assert metrics["loss"] == 1
    assert_each_row_was_seen_once(tmp_path)


def test_a_chief_trains_again_once_its_parameter_server_runs(tmp_path):
    cluster = free_cluster(chief=1, worker=1, ps=1)
    with pytest.raises(TimeoutError, match="Check that it runs, with the same TF_CONFIG cluster"):
        play(tmp_path, cluster, jobs=["chief"], cluster_timeout_secs=0.1)
    play(tmp_path, cluster)
    assert_each_row_was_seen_once(tmp_path)


def test_longer_timeouts_wait_for_a_late_chief(tmp_path):
    def late_as_chief(estimator):
        time.sleep(0.6 * estimator.config.is_chief)
        return train_and_evaluate(estimator)

    for job, check, setting in [
        ("evaluator", "Check that it runs and shares that folder", "cluster_timeout_secs"),
        ("worker", "Check that it runs", "cluster_timeout_secs"),
        ("worker", "See its output", "session_creation_timeout_secs"),
    ]:
        cluster = free_cluster(chief=1, worker=1, ps=1)
        server = tf.distribute.Server(cluster, "ps", 0)
        with pytest.raises(TimeoutError, match=f"{check}, or raise the RunConfig's {setting}"):
            play(tmp_path, cluster, train_and_evaluate, [job], **{setting: 0.3})
        del server
    cluster, jobs = free_cluster(chief=1, worker=1, ps=1), ["evaluator", "ps", "chief", "worker"]
    patient = {"cluster_timeout_secs": 60, "session_creation_timeout_secs": 60}
    metrics, _ = play(tmp_path, cluster, late_as_chief, jobs, **patient)["evaluator"]
    assert metrics["loss"] == 1
    assert_each_row_was_seen_once(tmp_path)


def test_a_longer_timeout_waits_for_a_late_worker(tmp_path):
    def after_the_chief_s_rows(estimator):
        if estimator.config.is_chief:
            return estimator.train(rows(), [After(ROWS // BATCH // 2, lambda _: is_through.set())])
        if estimator.config.task_type == "worker":
            is_through.wait(60)
            time.sleep(1)
        return train(estimator)

    cluster, is_through = free_cluster(chief=1, worker=1, ps=1), threading.Event()
    server = tf.distribute.Server(cluster, "ps", 0)
    with pytest.raises(TimeoutError, match=r"unfinished.* raise the RunConfig's cluster_timeout"):
        play(tmp_path / "hasty", cluster, jobs=["chief"], cluster_timeout_secs=1)
    play(tmp_path / "patient", free_cluster(chief=1, worker=1, ps=1), after_the_chief_s_rows)
    assert_each_row_was_seen_once(tmp_path / "patient")
    del server


def test_a_failed_worker_that_is_started_again_in_time_finishes_training(tmp_path):
    def with_a_failure(estimator, restarts=False):
        if estimator.config.task_type == "worker":
            with pytest.raises(ZeroDivisionError):
                estimator.train(rows(), [After(3, lambda _: 1 / 0)])
            if not restarts:
                return None
            # A worker that is started again has no count of its earlier calls.
            del roles._calls[estimator.config.cluster_spec.task_address("worker", 0)]
        return train(estimator)

    cluster = free_cluster(chief=1, worker=1, ps=1)
    server, trainers = tf.distribute.Server(cluster, "ps", 0), ["chief", "worker"]
    with pytest.raises(TimeoutError, match="Next time, start a lost worker again sooner"):
        play(tmp_path / "lost", cluster, with_a_failure, trainers, cluster_timeout_secs=3)
    restarting = functools.partial(with_a_failure, restarts=True)
    play(tmp_path / "restarted", free_cluster(chief=1, worker=1, ps=1), restarting)
    assert_each_row_was_seen_once(tmp_path / "restarted")
    del server


def test_an_evaluator_finds_the_chief_in_a_shared_folder(tmp_path):
    cluster, role = free_cluster(chief=1, ps=1), train_and_evaluate
    with pytest.raises(TimeoutError, match="Check that it runs and shares that folder"):
        play(tmp_path / "own", cluster, role, ["evaluator"], cluster_timeout_secs=0.3)
    jobs = ["evaluator", "ps", "chief"]
    metrics, _ = play(tmp_path / "shared", free_cluster(chief=1, ps=1), role, jobs)["evaluator"]
    assert metrics["loss"] == 1


def test_a_barrier_is_used_twice_in_one_block_or_in_a_restarted_cluster():
    def meet(config, waits):
        with ifn.Barrier(config, timeout_secs=60) as barrier:
            for _ in range(waits):
                barrier.wait()
        return config.task_type

    for waits in 1, 2:
        cluster, jobs = free_cluster(chief=1, worker=1, ps=1), ["chief", "worker"]
        server = tf.distribute.Server(cluster, "ps", 0)
        trainers = [config_of(cluster, job) for job in jobs]
        with pytest.raises(ifn.InputError, match=r"Call wait\(\) inside `with Barrier"):
            ifn.Barrier(trainers[0]).wait()
        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(meet, trainers, [waits] * 2)) == jobs
        with refused("Keep one `with` block open, use another name, or restart the whole cluster"):
            meet(trainers[0], 1)
        del server


def test_a_parameter_server_joins_trainers_that_run_or_that_come_late():
    def meet(name, delay):
        time.sleep(delay)
        with ifn.Barrier(chief, name, timeout_secs=60) as barrier:
            barrier.wait()
            met.append(name)

    cluster, met = free_cluster(chief=1, ps=1), []
    chief, ps = (config_of(cluster, job) for job in ("chief", "ps"))
    server = tf.distribute.Server(cluster, "ps", 0)
    with pytest.raises(
        TimeoutError, match=r"no life .* Check that they run, or raise timeout_secs"
    ):
        ifn.Barrier(ps, "hasty", timeout_secs=0.5).join()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(meet, "patient", delay=1)
        ifn.Barrier(ps, "patient", timeout_secs=60).join()
        assert met == ["patient"]
    del server
