"""TF_CONFIG, and clusters whose tasks are threads with real servers."""

import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

import inputfns as ifn
from inputfns.estimator.distributed.membership import Membership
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
from tests.helpers import refused

A = [f"127.0.0.1:{port}" for port in range(1, 6)]
FULL = {"chief": A[:1], "worker": A[1:3], "ps": A[3:]}
PLACE = "global_id_in_cluster is_chief num_worker_replicas num_ps_replicas master".split()  # noqa: SIM905


@pytest.mark.parametrize(
    ("cluster", "job", "index", "expected"),
    [
        (FULL, "chief", 0, [0, True, 3, 2, f"grpc://{A[0]}"]),
        (FULL, "worker", 1, [2, False, 3, 2, f"grpc://{A[2]}"]),
        (FULL, "ps", 1, [4, False, 3, 2, f"grpc://{A[4]}"]),
        (FULL, "evaluator", 0, [None, False, 0, 0, ""]),
        ({"master": A[:1], "ps": A[1:2]}, "master", 0, [0, True, 1, 1, f"grpc://{A[0]}"]),
        ({"chief": A[:1]}, "chief", 0, [0, True, 1, 0, ""]),
    ],
)
def test_the_place_is_that_of_tf_estimator(cluster, job, index, expected, monkeypatch):
    configs = [config_of(cluster, job, index).replace(model_dir="kept")]
    if hasattr(tf, "estimator"):
        monkeypatch.setenv("TF_CONFIG", tf_config(cluster, job, index))
        configs.append(tf.estimator.RunConfig())
    for config in configs:
        assert [getattr(config, name) for name in PLACE] == expected
        assert (config.task_type, config.task_id) == (job, index)
        assert config.cluster_spec.as_dict() == ({} if job == "evaluator" else cluster)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[", "not a JSON object"),
        (json.dumps({"cluster": FULL}), '"task" must be like'),
        (tf_config(FULL, "worker", -1), '"task" must be like'),
        (tf_config(FULL, "worker", 2), "task is worker 2"),
        (tf_config(FULL, "wroker"), "'worker'"),
        (tf_config({}, "chief"), 'no "cluster"'),
        (tf_config({"worker": A}, "worker"), "and has 0"),
        (tf_config({"chief": A[:1], "master": A[1:2]}, "chief"), "and has 2"),
        (tf_config({"chief": A[0]}, "chief"), "must be a list"),
        (tf_config({"chief": ["127.0.0.1"]}, "chief"), "host:port"),
        (tf_config({"chief": A[:1], "ps": A[:1]}, "chief"), "several tasks"),
        (tf_config({"master": A[:1]}, "evaluator"), "Rename"),
    ],
)
def test_a_malformed_tf_config_is_named(text, message, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", text)
    with pytest.raises(ifn.InputError, match=message):
        ifn.RunConfig()


def test_a_job_that_may_be_misspelled_is_a_warning():
    with pytest.warns(UserWarning, match="job 'workers'.*Did you mean 'worker'"):
        assert config_of({"chief": A[:1], "workers": A[1:]}, "chief").num_worker_replicas == 1


def test_a_cluster_that_cannot_train_is_refused(tmp_path):
    with pytest.raises(ifn.InputError, match="needs a model_dir"):
        ifn.Estimator(model_fn, config=config_of(FULL, "chief"))
    with pytest.raises(ifn.InputError, match="no parameter server"):
        ifn.Estimator(model_fn, tmp_path, config_of(FULL | {"ps": []}, "chief")).train(rows())
    with pytest.raises(ifn.InputError, match="Call train_and_evaluate"):
        ifn.Estimator(model_fn, tmp_path, config_of(FULL, "evaluator")).train(rows())


def play(folder, role, jobs=("ps", "chief", "worker"), model=model_fn, timeout=60, **sizes):
    """Run `role(estimator)` for each job at once, and return each one's future."""
    cluster = free_cluster(**sizes or {"chief": 1, "worker": 1, "ps": 1})
    configs = {job: config_of(cluster, job, cluster_timeout_secs=timeout) for job in jobs}
    futures = {}
    with ThreadPoolExecutor(len(jobs)) as pool:
        for job in jobs:
            futures[job] = pool.submit(role, ifn.Estimator(model, folder, configs[job]))
            if job == "ps":
                await_server(cluster["ps"][0])
    return futures


def seen(folder):
    return tf.train.load_variable(str(folder), "seen")


@pytest.mark.slow
def test_two_calls_train_on_each_row_once_and_only_the_chief_writes(tmp_path):
    chief_hook_ran, devices = [], {}

    def model(features, mode, config):
        spec = model_fn(features, mode)
        [variable] = tf.compat.v1.global_variables("seen")
        devices[config.task_type] = variable.device, features["id"].device.split("/device")[0]
        hook = After(1, lambda _: chief_hook_ran.append(config.task_type))
        return spec._replace(training_chief_hooks=[hook])

    def role(estimator):
        return estimator.train(rows(), steps=9).train(rows())

    done = {job: each.result() for job, each in play(tmp_path, role, model=model).items()}
    assert seen(tmp_path).tolist() == [1] * ROWS
    assert done["chief"].get_variable_value("global_step") == ROWS // BATCH
    assert devices == {job: ("/job:ps/task:0", f"/job:{job}/task:0") for job in ("chief", "worker")}
    assert chief_hook_ran == ["chief"] * 2
    assert len(list(tmp_path.glob("events.*"))) == 2


def test_a_trainer_whose_rows_are_in_another_order_raises(tmp_path):
    def role(estimator):
        ids = np.arange(ROWS)[:: 1 if estimator.config.is_chief else -1]
        fn = ifn.arrow_input_fn(pa.table({"id": ids}).to_reader(), batch_size=BATCH)
        estimator.train(fn)

    done = play(tmp_path, role, timeout=2)
    with refused("sort a query") as caught:
        done["worker"].result()
    assert "differ in the rows" in caught.value.problem


def test_a_failed_chief_ends_endless_training_for_all(tmp_path):
    def role(estimator):
        hooks = [After(5, lambda _: 1 / 0)] * estimator.config.is_chief
        specs = ifn.TrainSpec(rows(num_epochs=None), hooks=hooks), ifn.EvalSpec(rows())
        ifn.train_and_evaluate(estimator, *specs)

    ended = play(tmp_path, role, ("evaluator", "ps", "chief", "worker"))
    assert isinstance(ended.pop("chief").exception(), ZeroDivisionError)
    assert all("failed, so training has ended" in str(each.exception()) for each in ended.values())


def test_a_process_that_was_paused_sees_no_time_out_until_it_has_read_again():
    cluster = free_cluster(chief=1, ps=1)
    server = tf.distribute.Server(cluster, "ps", 0)
    members = Membership(config_of(cluster, "ps"), "table", timeout=60)
    members.timeout = 0
    members.table.write({"chief 0/heartbeats": 1})
    members.read()
    time.sleep(0.02)
    assert members.timed_out(["chief 0"]) == []
    members.read()
    assert members.timed_out(["chief 0"]) == ["chief 0"]
    members.table.close()
    del server


@pytest.mark.slow
def test_a_master_trains_then_evaluates_and_exports_after_the_last_worker(tmp_path):
    receiver = ifn.export.build_raw_serving_input_receiver_fn(
        {"id": tf.TensorSpec([None], tf.int64)}
    )

    def role(estimator):
        evaluation = ifn.EvalSpec(rows(), None, exporters=ifn.FinalExporter("last", receiver))
        return ifn.train_and_evaluate(estimator, ifn.TrainSpec(rows()), evaluation)

    ended = play(tmp_path, role, ("ps", "master", "worker"), master=1, worker=1, ps=1)
    metrics, [export] = ended.pop("master").result()
    assert metrics == {"loss": 1, "global_step": ROWS // BATCH}
    served = tf.train.load_variable(f"{export.decode()}/variables/variables", "seen")
    assert served.tolist() == [1] * ROWS
    assert [each.result() for each in ended.values()] == [({}, [])] * 2


@pytest.mark.slow
@pytest.mark.parametrize("ps", [True, False], ids=["a smaller cluster", "a lone process"])
def test_fewer_trainers_go_on_from_the_slowest_one_s_step(tmp_path, ps):
    def begin(estimator):
        steps = 8 if estimator.config.is_chief else 6
        fn = rows(lanes=2)
        estimator.train(lambda mode, config: fn.dataset(mode=mode, config=config).take(steps))

    def finish(estimator):
        whole_batches = rows(lanes=2, batch_size=2 * BATCH)
        estimator.train(whole_batches, steps=3).train(whole_batches)

    assert [each.result() for each in play(tmp_path, begin).values()] == [None] * 3
    if ps:
        play(tmp_path, finish, ("ps", "chief"), chief=1, ps=1)["chief"].result()
    else:
        finish(ifn.Estimator(model_fn, tmp_path))
    assert Counter(seen(tmp_path).tolist()) == {1: ROWS - 2 * BATCH, 2: 2 * BATCH}
    (tmp_path / "checkpoint").unlink()  # A new model, to which the old counts do not apply.
    anew = ifn.Estimator(model_fn, tmp_path).train(rows(), steps=40).train(rows())
    assert anew.get_variable_value("seen").tolist() == [1] * ROWS


@pytest.mark.slow
def test_a_missing_worker_is_named_and_a_new_cluster_resumes_each_trainer(tmp_path):
    ended = play(tmp_path, lambda each: each.train(rows()), ("ps", "chief"), timeout=5)
    with pytest.raises(TimeoutError, match="worker 0 showed no life for 5 s"):
        ended["chief"].result()
    assert seen(tmp_path).sum() == ROWS // 2
    resumed = play(tmp_path, lambda each: each.train(rows()).last_run.steps)
    assert [each.result() for each in resumed.values()] == [0, 0, ROWS // BATCH // 2]
    assert seen(tmp_path).tolist() == [1] * ROWS


@pytest.mark.slow
def test_a_chief_s_hook_stops_everyone_and_the_last_checkpoint_has_every_step(tmp_path):
    def role(estimator):
        hooks = [After(300, lambda run: run.request_stop())] * estimator.config.is_chief
        return estimator.train(rows(num_epochs=None), hooks).last_run.steps

    steps = sum(each.result() for each in play(tmp_path, role).values())
    assert seen(tmp_path).sum() == steps * BATCH
    assert tf.train.load_variable(str(tmp_path), "global_step") == steps
