"""`Estimator.from_graph`, in-process and on a Dask cluster."""

import errno
import itertools
import os
import re
import runpy
import sys
import threading
import time
import warnings
from unittest import mock

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pytest
import tensorflow.compat.v1 as tf
from distributed import Client, LocalCluster
from hypothesis import given, strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import inputfns as ifn
from inputfns.from_graph.training import planned
from inputfns.input_fn import as_one_share
from inputfns.shards import Shards
from tests.helpers import ROOT, run_python

COLUMNS = {"feature_cols": ["id", "x"], "label_cols": ["y"]}
IDS = 40
NCF = ROOT / "docs" / "examples" / "ncf.py"


def frames(*sizes):
    ids = np.arange(sum(sizes))
    x = np.random.default_rng(0).normal(size=len(ids))
    whole = pd.DataFrame({"id": ids, "x": x, "y": 2 * x + ids % 3}, index=ids[::-1])
    ends = np.cumsum([0, *sizes])
    return [whole.iloc[a:b] for a, b in itertools.pairwise(ends)]


def model(rate=0.1, optimizer=tf.train.GradientDescentOptimizer):
    """`w * x + table[id % 3]`, with a moving mean of x."""
    with tf.Graph().as_default():
        ids = tf.placeholder(tf.int32, (None,), "id")
        x, y = (tf.placeholder(tf.float32, (None, 1), name) for name in "xy")
        table = tf.get_variable("table", initializer=tf.zeros([3, 1]))
        out = tf.get_variable("w", initializer=0.0) * x + tf.gather(table, ids % 3)
        mean = tf.get_variable("mean", initializer=0.0, trainable=False)
        tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, mean.assign((mean + tf.reduce_mean(x)) / 2))
        return {
            "inputs": [ids, x],
            "outputs": out,
            "labels": y,
            "loss": tf.reduce_mean((out - y) ** 2),
            "optimizer": optimizer(rate() if callable(rate) else rate),
            "metrics": {"mean_y": tf.reduce_mean(y)},
        }


def counter():
    """A step takes 1 / (rows in the global batch) from `seen[id]` for each row."""
    with tf.Graph().as_default():
        ids = tf.placeholder(tf.int64, (None,))
        seen = tf.get_variable("seen", initializer=tf.zeros([IDS]))
        loss = tf.reduce_mean(tf.gather(seen, ids))
        return {"inputs": ids, "loss": loss, "optimizer": tf.train.GradientDescentOptimizer(1.0)}


def weights(estimator):
    return {name: estimator.get_variable_value(name) for name in estimator.get_variable_names()}


def assert_same_weights(one, other):
    one, other = weights(one), weights(other)
    assert one.keys() == other.keys()
    for name in one:
        np.testing.assert_allclose(one[name], other[name], atol=1e-5, err_msg=name)


def logged(folder, tag):
    return [event.step for event in EventAccumulator(str(folder)).Reload().Scalars(tag)]


def check_scores_and_predictions(estimator, parts):
    whole, found = pd.concat(parts), weights(estimator)
    expected = found["w"] * whole.x.to_numpy() + found["table"][whole.id % 3, 0]
    scores = estimator.evaluate(parts, batch_size=7, **COLUMNS)
    loss = np.mean((expected - whole.y) ** 2)
    assert scores == pytest.approx({"loss": loss, "mean_y": whole.y.mean()}, abs=1e-5)
    shards = estimator.predict(Shards.from_pandas(parts), 7, ["id", "x"]).collect()
    assert list(map(len, shards)) == list(map(len, parts))
    predicted = pd.concat(shards)
    pd.testing.assert_frame_equal(predicted.drop(columns="prediction"), whole)
    np.testing.assert_allclose(np.stack(predicted.prediction)[:, 0], expected, atol=1e-5)


def test_fit_evaluate_and_predict(tmp_path):
    parts = frames(30, 0, 3)
    estimator = ifn.Estimator.from_graph(**model(), model_dir=tmp_path)
    estimator.fit(parts, epochs=2, batch_size=4, validation_data=parts[0], **COLUMNS)
    assert (estimator.last_run.steps, estimator.last_run.rows) == (18, 66)
    first, second = estimator.history
    assert second["loss"] < first["loss"] < 2
    assert logged(tmp_path / "eval", "mean_y") == [first["global_step"], 18] == [9, 18]
    assert logged(tmp_path, "loss") == [1]
    check_scores_and_predictions(estimator, parts)


def test_each_row_is_trained_on_once_an_epoch():
    estimator = ifn.Estimator.from_graph(**counter()).fit(frames(33, 7), 2, 8, ["id"])
    np.testing.assert_allclose(weights(estimator)["seen"], -2 / 8)


@pytest.mark.slow
def test_a_new_estimator_resumes_with_the_optimizer_and_its_decay(tmp_path):
    def decay():
        return tf.train.exponential_decay(0.1, tf.train.create_global_step(), 1, 0.5)

    arguments, data = model(decay, tf.train.AdamOptimizer), frames(12)
    for _ in range(2):
        resumed = ifn.Estimator.from_graph(**arguments, model_dir=tmp_path).fit(data, **COLUMNS)
    assert_same_weights(resumed, ifn.Estimator.from_graph(**arguments).fit(data, 2, **COLUMNS))
    assert weights(resumed)["w"] == pytest.approx(0.1 + 0.05, abs=0.002)
    assert weights(resumed)["mean"] == pytest.approx(0.75 * data[0].x.mean(), abs=1e-6)
    with pytest.raises(ifn.InputError, match="has no variable 'seen'"):
        ifn.Estimator.from_graph(**counter(), model_dir=tmp_path).fit(data, feature_cols="id")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("clip", "expected"), [({"clip_norm": 0.5}, [0.474, 0.158]), ({"clip_value": 0.5}, [0.5, 0.25])]
)
def test_clipping_applies_to_the_sum_for_an_id(clip, expected):
    estimator = ifn.Estimator.from_graph(**counter(), **clip).fit({"x": np.array([0, 0, 0, 1])})
    np.testing.assert_allclose(-weights(estimator)["seen"][:2], expected, atol=1e-3)


def test_sess_feed_dict_text_and_dict_shards():
    with tf.Graph().as_default(), tf.Session() as session:
        text, x = tf.placeholder(tf.string, (None, 1)), tf.placeholder(tf.float32, (None, 2))
        scale, w = tf.placeholder(tf.float32, [], "scale"), tf.Variable(0.0)
        out = w * scale * x[:, 0] * tf.cast(tf.strings.length(text[:, 0]), tf.float32)
        session.run(w.assign(10.0))
        estimator = ifn.Estimator.from_graph(
            inputs=[text, x],
            outputs=[out, x],
            loss=tf.reduce_mean(out),
            optimizer=tf.train.GradientDescentOptimizer(1.0),
            sess=session,
        )
    shard = {"x": [np.array(["a", "abc"]), np.ones((2, 2))]}
    with pytest.raises(ifn.InputError, match="Nothing feeds the placeholder 'scale:0'"):
        estimator.fit(shard)
    estimator.fit([shard], feed_dict={scale: (2, 1)})
    [result] = estimator.predict(shard).collect()
    assert result["prediction"][0].tolist() == [6, 18]
    frame = pd.DataFrame({"t": ["ab"], "x": [[3, 4]]})
    [result] = estimator.predict(frame, feature_cols=["t", "x"], feed_dict={scale: 2}).collect()
    assert [each.tolist() for each in result.prediction[0]] == [72, [3, 4]]


def test_keras_batch_normalization_moves_its_averages():
    with tf.Graph().as_default():
        x = tf.placeholder(tf.float32, (None, 1))
        layer = sys.modules["tensorflow"].keras.layers.BatchNormalization(momentum=0.5)
        loss = tf.reduce_mean(layer(x, training=True) ** 2)
        estimator = ifn.Estimator.from_graph(
            inputs=x,
            loss=loss,
            optimizer=tf.train.AdamOptimizer(),
            updates=getattr(layer, "updates", None),
        )
    found = weights(estimator.fit({"x": np.array([3.0, 5.0])}, epochs=2))
    assert [value.item() for name, value in found.items() if "moving_mean" in name] == [3]


@pytest.mark.slow
@pytest.mark.parametrize("form", [dict.values, dict, lambda ops: [ops.values()]])
def test_updates_may_be_a_dict_or_a_view_of_one(form):
    arguments = counter()
    with arguments["loss"].graph.as_default():
        runs = tf.get_variable("runs", initializer=0, trainable=False)
        updates = form({"runs": runs.assign_add(1)})
    estimator = ifn.Estimator.from_graph(**arguments, updates=updates)
    assert weights(estimator.fit({"x": np.arange(4)}, batch_size=2))["runs"] == 2


def test_divergence_keeps_the_last_finite_checkpoint():
    estimator = ifn.Estimator.from_graph(**model(rate=1e12))
    with pytest.raises(ifn.DivergenceError, match="diverged") as caught:
        estimator.fit(frames(40), batch_size=4, **COLUMNS)
    assert caught.value.checkpoint == estimator.latest_checkpoint()
    assert caught.value.remedy.endswith(estimator.latest_checkpoint())
    assert "diagnose" not in str(caught.value)
    assert weights(estimator)["w"] == 0


def test_weights_that_start_non_finite_are_named():
    arguments = counter()
    with arguments["loss"].graph.as_default(), tf.Session() as session:
        session.run(tf.trainable_variables()[0].assign(np.full(IDS, np.nan)))
        estimator = ifn.Estimator.from_graph(**arguments, sess=session)
    with pytest.raises(ifn.DivergenceError, match=r"cannot start.*'seen'") as caught:
        estimator.fit({"x": np.arange(4)})
    assert caught.value.remedy == "Start from finite weights."


def test_fit_works_once_a_null_is_filled_and_the_disk_has_space(tmp_path, monkeypatch):
    estimator = ifn.Estimator.from_graph(**model(), model_dir=tmp_path / "model")
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    data = Shards.from_pandas(frames(2)[0].assign(x=[1, np.nan]), 1)
    with pytest.raises(ifn.InputError, match=r"takes float32.\nFill .* transform_shard\.$"):
        estimator.fit(data, **COLUMNS)
    data = data.transform_shard(lambda frame: frame.fillna(0))
    with (
        mock.patch("pyarrow.parquet.write_table", side_effect=OSError(errno.ENOSPC, "No space")),
        pytest.raises(ifn.InputError, match=r"cannot write the rows to train on.*\nFree some"),
    ):
        estimator.fit(data, **COLUMNS)
    assert estimator.fit(data, **COLUMNS).last_run.rows == 2
    assert not list(scratch.glob("inputfns-*"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"id": [0.5, 1]}, r"'id' .*0\.5.* row 0 of shard 0.* 'id:0' takes int32"),
        ({"x": [1, np.nan]}, r"'x' is null at row 1 of shard 0\. The placeholder"),
        ({"x": [np.ones(2)] * 2}, r"shape \(None, 2\), but the placeholder 'x:0' has \(None, 1\)"),
        ({"x": [[1], [1, 2]]}, "varying length"),
    ],
)
def test_columns_that_do_not_fit_their_placeholder(change, message):
    with pytest.raises(ifn.InputError, match=message):
        ifn.Estimator.from_graph(**model()).fit(frames(2)[0].assign(**change), **COLUMNS)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"feature_cols": ["id", "xx"]}, "no column 'xx'.\nDid you mean 'x'"),
        ({"feature_cols": ["id"]}, "feature_cols names 1 of the columns, but inputs has 2"),
        ({"label_cols": None}, "pass label_cols"),
        ({"data": frames(0)}, "no rows"),
        ({"data": np.ones(3)}, "data must be Shards"),
        ({"feed_dict": {"x:0": 1}}, "a tuple"),
    ],
)
def test_bad_arguments_of_fit(change, message):
    with pytest.raises(ifn.InputError, match=message):
        ifn.Estimator.from_graph(**model()).fit(**{"data": frames(2), **COLUMNS, **change})


def test_bad_arguments_of_from_graph():
    good = model()
    with good["loss"].graph.as_default():
        fixed = tf.placeholder(tf.float32, (8, 1))
    for change, message in [
        ({"inputs": fixed}, "first dimension None"),
        ({"inputs": np.ones(2)}, "dense tensors"),
        ({"loss": good["outputs"]}, "must be a scalar"),
        ({"loss": model()["loss"]}, "not in the graph"),
        ({"metrics": {"a": (fixed, fixed)}}, "streaming"),
        ({"optimizer": "adam"}, "tf.compat.v1.train"),
        ({"clip_value": (1, -1)}, r"\(low, high\)"),
        ({"backend": "bigdl"}, "backend"),
    ]:
        with pytest.raises((ifn.InputError, TypeError), match=message):
            ifn.Estimator.from_graph(**good | change)


def test_a_call_names_what_from_graph_lacked():
    arguments, data = model(), frames(2)
    with pytest.raises(ifn.InputError, match="Pass loss as well"):
        ifn.Estimator.from_graph(**arguments | {"loss": None})
    bare = ifn.Estimator.from_graph(inputs=arguments["inputs"])
    for call, lacking in [
        (bare.fit, "optimizer"),
        (bare.evaluate, "loss"),
        (bare.predict, "outputs"),
    ]:
        with pytest.raises(ifn.InputError, match=f"needs .*{lacking}.*\nPass them to from_graph"):
            call(data)


@given(st.integers(1, 200), st.integers(1, 64), st.integers(1, 5), st.sampled_from([200, 1 << 20]))
def test_trainers_that_hold_only_their_shares_keep_in_step(rows, batch_size, workers, budget):
    plan = planned(rows, batch_size, 2, workers)
    assert batch_size <= plan.global_batch < batch_size + workers
    seen = []
    for rank in range(plan.workers):
        share = plan.share(rank, epoch=0)
        own = ifn.arrow_input_fn(
            pa.table({"id": share}),
            batch_size=plan.batch_size,
            num_epochs=2,
            shuffle=True,
            shard=(rank, plan.workers),
            remainder="pad",
            memory_budget=budget,
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ifn.InputWarning)  # So small a budget shuffles poorly.
            batches = list(as_one_share(own, rows - len(share)).as_numpy_iterator())
        assert len(batches) == plan.total_steps
        for batch in batches:
            seen += batch["id"][: np.count_nonzero(batch[ifn.WEIGHT])].tolist()
    assert sorted(seen) == sorted([*range(rows)] * 2)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [tf.train.AdamOptimizer, tf.train.AdagradOptimizer])
def test_an_optimizer_that_has_minimized_trains_like_a_fresh_one(optimizer):
    fresh, used = model(optimizer=optimizer), model(optimizer=optimizer)
    with used["loss"].graph.as_default(), tf.name_scope("optimization"):
        used["optimizer"].minimize(used["loss"])
    fresh, used = (
        ifn.Estimator.from_graph(**each).fit(frames(20), 2, 5, **COLUMNS) for each in (fresh, used)
    )
    assert used.get_variable_value("w") == fresh.get_variable_value("w")
    assert len(used.get_variable_names()) == len(fresh.get_variable_names())


def test_the_loss_may_be_given_as_a_metric_too():
    graph = model()
    estimator = ifn.Estimator.from_graph(**graph | {"metrics": {"loss": graph["loss"]}})
    assert estimator.fit(frames(20), 1, 5, **COLUMNS).evaluate(frames(20), **COLUMNS).keys() == {
        "loss"
    }


def check_ncf(output):
    accuracy, guess = map(float, re.findall(r"0\.\d+", output)[:2])
    assert accuracy > guess + 0.03


@pytest.mark.slow
def test_ncf(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["ncf.py"])
    runpy.run_path(str(NCF), run_name="__main__")
    check_ncf(capsys.readouterr().out)


@pytest.mark.slow
def test_ncf_on_movielens_on_a_cluster(public_data):
    ratings = public_data / "movielens-small" / "ratings.csv"
    result = run_python(NCF, ratings, "--workers", 2, "--epochs", 4)
    assert result.returncode == 0, result.stderr
    check_ncf(result.stdout)
    assert "InputWarning" not in result.stderr


def trainers():
    found = []
    for child in psutil.Process().children(recursive=True):
        try:
            if "inputfns.from_graph.trainer_main" in child.cmdline():
                found.append(child)
        except psutil.Error:
            continue
    return found


@pytest.mark.slow
def test_a_cluster_gives_the_weights_of_one_process(cluster, tmp_path):
    """Full batches, uneven shards, a sparse gradient, a clip, an update, a resumed optimizer."""
    parts = frames(20, 3, 9)
    arguments = model(optimizer=tf.train.AdagradOptimizer) | {"clip_norm": 1.5}
    alone = ifn.Estimator.from_graph(**arguments).fit(parts, 5, **COLUMNS)
    shared = ifn.Estimator.from_graph(**arguments, model_dir=tmp_path).fit(parts, **COLUMNS)
    driver = os.getpid()

    def only_on_workers(frame):
        assert os.getpid() != driver
        return frame

    with Client(cluster):
        data = Shards.from_pandas(parts).transform_shard(only_on_workers)
        shared.fit(data, 3, validation_data=data, **COLUMNS)
        check_scores_and_predictions(shared, parts)
    assert [each["global_step"] for each in shared.history] == [2, 3, 4]
    assert logged(tmp_path, "loss") == [1, 2]
    assert not trainers()
    assert_same_weights(shared.fit(parts, **COLUMNS), alone)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(37, 3), (40,)], ids=["uneven shards", "one shard"])
def test_a_cluster_trains_on_each_row_once_in_global_batches(client, sizes):
    estimator = ifn.Estimator.from_graph(**counter()).fit(frames(*sizes), 2, 4, ["id"])
    np.testing.assert_allclose(weights(estimator)["seen"], -2 / 4)
    assert (estimator.last_run.steps, estimator.last_run.rows) == (20, 80)


@pytest.mark.slow
def test_a_trainer_without_a_row_in_the_last_step_adds_nothing(client):
    """A batch of 3 becomes 4 for two trainers, so 5 rows make steps of 4 rows and of 1."""
    estimator = ifn.Estimator.from_graph(**counter()).fit(frames(5), 1, 3, ["id"])
    assert sorted(-weights(estimator)["seen"]) == [0] * 35 + [1 / 4] * 4 + [1]
    assert (estimator.last_run.steps, estimator.last_run.rows) == (2, 5)


@pytest.mark.slow
def test_a_cluster_copes_with_slow_answers_and_passes_on_a_shard_s_error(client, monkeypatch):
    monkeypatch.setattr("inputfns.from_graph.dask_driver._CHECK_SECONDS", 1e-4)
    estimator = ifn.Estimator.from_graph(**model())
    good, bad = frames(2, 2)
    with pytest.raises(ifn.InputError, match="'x' is null at row 0 of shard 1"):
        estimator.fit([good, bad.assign(x=np.nan)], **COLUMNS)
    assert not trainers()


@pytest.mark.slow
def test_a_trainer_that_fails_gives_its_cause(client):
    estimator = ifn.Estimator.from_graph(**counter())
    with pytest.raises(RuntimeError, match=r"= 40 is not in \[0, 40\)"):
        estimator.fit(frames(20, 21), 1, 4, ["id"])
    assert estimator.latest_checkpoint().endswith("ckpt-0")
    assert not trainers()


@pytest.mark.slow
def test_divergence_on_a_cluster_names_the_input_of_any_worker(client):
    good, bad = frames(8, 8)
    estimator = ifn.Estimator.from_graph(**model())
    with pytest.raises(ifn.DivergenceError, match="feature 'x'") as caught:
        estimator.fit([good, bad.assign(x=np.inf)], **COLUMNS)
    assert caught.value.checkpoint == estimator.latest_checkpoint()
    assert str(caught.value).endswith(estimator.latest_checkpoint())


@pytest.mark.slow
def test_a_killed_worker_ends_fit_and_the_next_goes_on_from_the_checkpoint(tmp_path):
    def kill_after_an_epoch():
        while not any(tmp_path.glob("model.ckpt-[1-9]*.index")):
            time.sleep(0.05)
        trainers()[0].parent().kill()

    estimator = ifn.Estimator.from_graph(**counter(), model_dir=tmp_path)
    settings = {"n_workers": 2, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**settings) as cluster, Client(cluster):
        threading.Thread(target=kill_after_an_epoch, daemon=True).start()
        with pytest.raises(RuntimeError, match=r"died or left .* Call fit again"):
            estimator.fit(frames(20, 20), 10_000, 2, ["id"])
        assert not trainers()
        epochs, rest = divmod(weights(estimator)["global_step"], 20)
        assert epochs and not rest
        np.testing.assert_allclose(weights(estimator)["seen"], -epochs / 2)
        estimator.fit(frames(40), 1, 2, ["id"])
    assert weights(estimator)["global_step"] == 20 * (epochs + 1)
    np.testing.assert_allclose(weights(estimator)["seen"], -(epochs + 1) / 2)
