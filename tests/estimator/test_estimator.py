import functools
import itertools
import subprocess
import sys
import threading

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import inputfns as ifn
from inputfns.tensors import failures
from tests.estimator.models import Recorder, line_data, line_model, saved_steps, v1, weight_after


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    config = ifn.RunConfig(save_checkpoints_steps=2)
    estimator = ifn.Estimator(line_model(), tmp_path_factory.mktemp("run"), config)
    return estimator.fit(input_fn=line_data(4))


def test_steps_add_up_and_max_steps_is_a_total(tmp_path):
    estimator = ifn.Estimator(line_model(), tmp_path)
    assert estimator.latest_checkpoint() is None
    for limit, total in [({"steps": 2}, 2), ({"steps": 2}, 4), ({"max_steps": 5}, 5)]:
        estimator.train(line_data(), **limit)
        assert estimator.get_variable_value("global_step") == total
    estimator.train(line_data(), max_steps=5)
    assert estimator.get_variable_value("w:0") == pytest.approx(weight_after(5))
    assert estimator.get_variable_names() == ["global_step", "w"]
    assert estimator.latest_checkpoint() == str(tmp_path / "model.ckpt-5")


def test_plain_tensors_are_an_input(tmp_path):
    def input_fn():
        return {"x": tf.constant([1.0, 2.0])}, tf.constant([2.0, 4.0])

    estimator = ifn.Estimator(line_model(), tmp_path).fit(input_fn=input_fn, steps=3)
    error = 2 - weight_after(3)
    assert estimator.evaluate(input_fn, steps=2) == pytest.approx(
        {"loss": 2.5 * error**2, "mae": 1.5 * error, "global_step": 3}
    )


def test_fit_takes_a_frame_and_repeats_it_for_steps(tmp_path):
    x, y = (
        pd.DataFrame({"x": np.float32([1, 2]), "name": ["a", "b"]}),
        pd.Series(np.float32([2, 4])),
    )
    estimator = ifn.Estimator(line_model(), tmp_path).fit(x, y, steps=3)
    assert estimator.get_variable_value("w") == pytest.approx(weight_after(3))
    estimator.fit(x=x, y=y, batch_size=1)
    assert estimator.get_variable_value("global_step") == 5


def test_functions_get_only_what_they_name(tmp_path):
    seen = {}

    def input_fn(size, mode, config):
        seen.update(mode=mode, model_dir=config.model_dir)
        return tf.data.Dataset.range(3).batch(size)

    def model_fn(features, params):
        return ifn.EstimatorSpec("infer", features * params["scale"])

    estimator = ifn.Estimator(model_fn, tmp_path, params={"scale": 3})
    with pytest.warns(UserWarning, match="untrained"):
        assert list(estimator.predict(functools.partial(input_fn, size=2))) == [0, 3, 6]
    assert seen == {"mode": "infer", "model_dir": str(tmp_path)}


def test_predict_keys_and_batches(trained):
    w = weight_after(4)
    rows = list(trained.predict(line_data(2), predict_keys=["y"]))
    assert rows == [{"y": pytest.approx(w * x)} for x in (1, 2, 1, 2)]
    (batch,) = trained.predict(line_data(1), yield_single_examples=False)
    assert batch["x"].tolist() == [1, 2]


def test_predictions_interleave_with_eager_code(trained):
    first, second = trained.predict(line_data()), trained.predict(line_data())
    for one, other in itertools.islice(zip(first, second, strict=True), 3):
        assert tf.constant(one["y"]).numpy() == other["y"]
    first.close()
    assert tf.executing_eagerly()


def test_an_older_checkpoint_can_be_chosen(trained):
    path = f"{trained.model_dir}/model.ckpt-2"
    assert trained.evaluate(line_data(1), checkpoint_path=path)["global_step"] == 2
    row = next(trained.predict(line_data(1), checkpoint_path=path))
    assert row["y"] == pytest.approx(weight_after(2))


def test_tensorboard_reads_the_summaries_of_quick_calls(tmp_path):
    config = ifn.RunConfig(save_summary_steps=3, log_step_count_steps=5)
    estimator = ifn.Estimator(line_model(), tmp_path, config)
    results = [estimator.train(line_data(n)).evaluate(line_data(1), name="a") for n in (7, 1)]
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [event.step for event in events.Scalars("loss")] == [1, 4, 7, 8]
    assert events.Scalars("loss")[0].value == 10
    assert [event.step for event in events.Scalars("global_step/sec")] == [6]
    assert len(events.Scalars("weight")) == 4
    assert "w" in [node.name for node in events.Graph().node]
    scalars = EventAccumulator(str(tmp_path / "eval_a")).Reload().Scalars("mae")
    assert [(e.step, e.value) for e in scalars] == [(r["global_step"], r["mae"]) for r in results]


def test_the_loss_is_logged_at_the_configs_period(tmp_path, caplog):
    config = ifn.RunConfig(log_step_count_steps=3)
    with caplog.at_level("INFO", "tensorflow"):
        ifn.Estimator(line_model(), tmp_path, config).train(line_data(7))
    lines = [line for line in caplog.messages if line.startswith("loss = ")]
    assert lines[0] == "loss = 10, step = 1"
    assert [line.split()[-1] for line in lines] == ["1", "4", "7"]


@pytest.mark.parametrize("seconds, steps", [(None, []), (1e-9, [0, 1, 2, 3]), (3600, [0, 3])])
def test_checkpoints_follow_a_period_in_seconds(tmp_path, seconds, steps):
    config = ifn.RunConfig(save_checkpoints_secs=seconds)
    ifn.Estimator(line_model(), tmp_path, config).train(line_data(3))
    assert saved_steps(tmp_path) == steps


@pytest.mark.parametrize("wanted", [True, False])
def test_the_graph_is_saved_if_wanted(tmp_path, wanted):
    config = ifn.RunConfig(checkpoint_save_graph_def=wanted)
    ifn.Estimator(line_model(), tmp_path, config).train(line_data(1))
    assert (tmp_path / "graph.pbtxt").exists() == wanted
    assert (tmp_path / "model.ckpt-1.meta").exists() == wanted


def test_hooks_run_in_their_modes(tmp_path):
    fields = ["training_hooks", "training_chief_hooks", "evaluation_hooks", "prediction_hooks"]
    hooks = {field: [Recorder()] for field in fields}
    passed = Recorder()
    estimator = ifn.Estimator(line_model(extras=lambda: hooks), tmp_path)
    estimator.fit(input_fn=line_data(), monitors=[passed, v1.train.StopAtStepHook(num_steps=2)])
    estimator.evaluate(line_data(), steps=2, hooks=[passed])
    list(estimator.predict(line_data(2), hooks=[passed]))
    for (hook,) in hooks.values():
        assert hook.calls == ["begin", "run", "run", "end"]
    assert passed.calls == ["begin", "run", "run", "end"] * 3


def test_listeners_hear_saves_and_can_stop(tmp_path):
    heard = []

    class Listener(v1.train.CheckpointSaverListener):
        def after_save(self, session, step):
            heard.append(saved_steps(tmp_path)[-1])
            return step == 4

    estimator = ifn.Estimator(line_model(), tmp_path, ifn.RunConfig(save_checkpoints_steps=2))
    estimator.train(line_data(), saving_listeners=[Listener()])
    assert heard == [0, 2, 4]


def test_old_checkpoints_are_removed_across_calls_after_a_move(tmp_path):
    config = ifn.RunConfig(save_checkpoints_steps=2, keep_checkpoint_max=2)
    ifn.Estimator(line_model(), tmp_path / "a", config).train(line_data(4))
    moved = (tmp_path / "a").rename(tmp_path / "b")
    ifn.Estimator(line_model(), moved, config).train(line_data(3))
    assert saved_steps(moved) == [6, 7]


def test_a_scaffold_initializes_and_saves(tmp_path):
    def extras():
        start = v1.trainable_variables()[0].assign(2.0)
        saver = v1.train.Saver(max_to_keep=1)
        return {"scaffold": v1.train.Scaffold(init_fn=lambda _, s: s.run(start), saver=saver)}

    estimator = ifn.Estimator(line_model(extras=extras), tmp_path).train(line_data(1))
    assert estimator.get_variable_value("w") == 2
    assert saved_steps(tmp_path) == [1]


@pytest.mark.parametrize("settings", [str, lambda path: ifn.WarmStartSettings(path, "w")])
def test_a_warm_start_gives_weights_once_and_no_step(trained, tmp_path, settings):
    estimator = ifn.Estimator(line_model(), tmp_path, warm_start_from=settings(trained.model_dir))
    estimator.train(line_data(1)).train(line_data(1))
    assert estimator.get_variable_value("global_step") == 2
    assert estimator.get_variable_value("w") == pytest.approx(weight_after(6))


@pytest.mark.parametrize("patterns", ["zzz", ["w", "zzz"]])
def test_a_warm_start_pattern_must_match(trained, tmp_path, patterns):
    settings = ifn.WarmStartSettings(trained.model_dir, patterns)
    with pytest.raises(ifn.InputError, match=r"'zzz', which matches no.*\n.*'w'"):
        ifn.Estimator(line_model(), tmp_path, warm_start_from=settings).train(line_data(1))


def test_a_saved_model_gives_a_warm_start(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        w = v1.get_variable("w", initializer=2.0)
        session.run(w.initializer)
        builder = v1.saved_model.Builder(str(tmp_path / "saved"))
        builder.add_meta_graph_and_variables(session, ["serve"])
        builder.save()
    estimator = ifn.Estimator(line_model(), tmp_path / "run", warm_start_from=tmp_path / "saved")
    assert estimator.evaluate(line_data(1))["loss"] == 0


def test_a_warm_start_follows_a_changed_vocabulary_and_name(tmp_path):
    def table(name, values):
        def model_fn(features, mode):
            rows = v1.get_variable(name, initializer=values)
            step = v1.train.get_global_step().assign_add(1)
            return ifn.EstimatorSpec(mode, loss=tf.reduce_sum(rows), train_op=step)

        return model_fn

    (tmp_path / "old.txt").write_text("a\nb\n")
    (tmp_path / "new.txt").write_text("b\nc\na\n")
    old = ifn.Estimator(table("old", [[1.0], [2.0]]), tmp_path / "old").fit(x=np.ones(1), steps=1)
    vocabulary = ifn.VocabInfo(str(tmp_path / "new.txt"), 3, 0, str(tmp_path / "old.txt"))
    settings = ifn.WarmStartSettings(old.model_dir, ".*", {"new": vocabulary}, {"new": "old"})
    new = ifn.Estimator(table("new", [[9.0]] * 3), tmp_path / "new", warm_start_from=settings)
    assert new.fit(x=np.ones(1), steps=1).get_variable_value("new").tolist() == [[2], [0], [1]]


def test_the_stock_hooks_work(tmp_path):
    final = ifn.FinalOpsHook("w/Read/ReadVariableOp:0")
    logged = []
    hooks = [
        ifn.StopAtStepHook(last_step=4),
        ifn.LoggingTensorHook(["global_step"], 2, formatter=lambda values: logged.append(1)),
        ifn.CheckpointSaverHook(str(tmp_path), save_steps=3),
        ifn.StepCounterHook(every_n_steps=1, output_dir=str(tmp_path / "pace")),
        final,
    ]
    data = ifn.inputs.numpy_input_fn(
        {"x": np.float32([1, 2])}, np.float32([2, 4]), 2, num_epochs=None, shuffle=False
    )
    estimator = ifn.Estimator(line_model(), tmp_path).train(data, hooks)
    assert estimator.last_run.steps == 4
    assert len(logged) == 2
    assert saved_steps(tmp_path) == [0, 3, 4]
    assert final.final_ops_values == pytest.approx(weight_after(4))
    assert list((tmp_path / "pace").glob("events.*"))


def test_device_fn_places_the_model(tmp_path):
    placed = []
    config = ifn.RunConfig(device_fn=lambda op: placed.append(op.name) or "/cpu:0")
    ifn.Estimator(line_model(), tmp_path, config).train(line_data(1))
    assert "w" in placed


def test_an_input_error_keeps_its_type(tmp_path):
    def fail():
        raise failures.wrap(KeyError("lost"))

    def input_fn():
        return line_data()().filter(lambda *_: tf.numpy_function(fail, [], tf.bool))

    estimator = ifn.Estimator(line_model(), tmp_path)
    for call in (estimator.train, estimator.evaluate, lambda fn: next(estimator.predict(fn))):
        with pytest.raises(KeyError, match="lost"):
            call(input_fn)


def test_a_still_global_step_is_warned_of_and_its_training_saved(tmp_path):
    def model_fn(features, labels, mode):
        count = v1.get_variable("total", initializer=0.0)
        return ifn.EstimatorSpec(
            mode, loss=tf.constant(0.0), train_op=count.assign_add(features["x"][0])
        )

    with pytest.warns(UserWarning, match="global step has stayed at 0"):
        estimator = ifn.Estimator(model_fn, tmp_path).train(line_data(120))
    assert estimator.get_variable_value("total") == 120


def test_a_profiler_hook_can_be_made_in_eager_mode(tmp_path):
    hook = ifn.ProfilerHook(save_steps=2, output_dir=str(tmp_path / "profile"))
    ifn.Estimator(line_model(), tmp_path).train(line_data(4), hooks=[hook])
    v1.summary.FileWriterCache.clear()
    assert list(tmp_path.glob("profile/timeline-*.json"))


def test_a_call_leaves_no_thread_and_prints_no_bar(tmp_path, capsys):
    before = set(threading.enumerate())
    ifn.Estimator(line_model(), tmp_path).train(line_data(1)).evaluate(line_data(1))
    assert set(threading.enumerate()) <= before
    assert "Training" not in capsys.readouterr().err


def test_a_terminal_shows_the_bar(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    ifn.Estimator(line_model(), tmp_path).train(line_data(), steps=3)
    shown = capsys.readouterr().err
    assert "3/3" in shown and "loss=" in shown


@pytest.mark.slow
def test_tensorboard_is_not_needed(tmp_path, request):
    code = (
        "import sys; sys.modules['tensorboard'] = None\n"
        "from tests.estimator.models import *\n"
        "ifn.Estimator(line_model(), sys.argv[1]).train(line_data(1)).evaluate(line_data(1))"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True, cwd=request.config.rootpath)
    assert len(list(tmp_path.rglob("events.out.tfevents.*"))) == 2


def spec_of(**fields):
    return lambda features, labels, mode: ifn.EstimatorSpec(mode, **fields)


MISTAKES = {
    "not both": lambda e: e.train(line_data(), steps=1, max_steps=1),
    "at least 1": lambda e: e.evaluate(line_data(), steps=0),
    "whole number": lambda e: e.train(line_data(), steps="2"),
    "x, y and batch_size": lambda e: e.fit(input_fn=line_data(), batch_size=2),
    "by name": lambda e: e.fit(line_data()),
    "must be a function": lambda e: e.train(line_data()()),
    "SessionRunHook": lambda e: e.train(line_data(), hooks=[print]),
    "3 parts": lambda e: e.train(lambda: (1, 2, 3)),
    "no batch": lambda e: e.evaluate(line_data(0)),
    "no checkpoint at": lambda e: e.evaluate(line_data(), checkpoint_path=e.model_dir + "/x"),
    "Did you mean 'global_step'": lambda e: e.get_variable_value("globalstep"),
    "no prediction 'z'": lambda e: next(e.predict(line_data(), predict_keys=["y", "z"])),
    "argument 'rate'": lambda e: ifn.Estimator(lambda features, labels, rate: None),
    "named 'params'": lambda e: ifn.Estimator(line_model(), params={"a": 1}),
    "the config's is": lambda e: ifn.Estimator(line_model(), "a", ifn.RunConfig("b")),
    "named 'labels'": lambda e: ifn.Estimator(lambda features: 0, e.model_dir).train(line_data()),
    "needs loss": lambda e: ifn.Estimator(spec_of(), e.model_dir).train(line_data()),
    "must be a scalar": lambda e: ifn.EstimatorSpec("eval", loss=tf.zeros(2)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(trained, message):
    with pytest.raises(ifn.InputError, match=message):
        MISTAKES[message](trained)


@pytest.mark.parametrize("form", ["ragged", "sparse"])
def test_predictions_of_lists_have_no_filler(tmp_path, form):
    def model_fn(features, mode):
        return ifn.EstimatorSpec(mode, predictions={"x": features["x"]})

    lists = [[1], [], [2, 3], [4, 5, 6], [7]]
    fn = ifn.arrow_input_fn(pa.table({"x": lists}), batch_size=4, remainder="pad", ragged=form)
    found = []
    for batch in ifn.Estimator(model_fn, str(tmp_path)).predict(fn, yield_single_examples=False):
        if form == "sparse":
            found += tf.RaggedTensor.from_sparse(tf.SparseTensor(*batch["x"])).to_list()
        else:
            found += batch["x"].to_list()
    assert found == lists
