import inspect
import operator
import os
from pathlib import Path

import pytest
import tensorflow as tf

import inputfns as ifn
from inputfns.estimator.event_files import event_files, read_history
from tests.estimator.models import Recorder, line_data, line_model, saved_steps, weight_after

RAW = ifn.export.build_raw_serving_input_receiver_fn({"x": tf.TensorSpec([None])})
EACH_STEP = {"run_every_secs": None, "run_every_steps": 1}
needs_oracle = pytest.mark.skipif(not hasattr(tf, "estimator"), reason="needs tf.estimator")


def estimator_in(folder, api=ifn):
    config = api.RunConfig(save_checkpoints_steps=2)
    return api.Estimator(line_model(api=api), str(folder), config)


def held_out(slope):
    """Data on which the loss is least when the weight passes `slope`."""
    return lambda: tf.data.Dataset.from_tensors(({"x": [1.0]}, [slope]))


def run(estimator, max_steps, hooks=(), batches=20, slope=2.0, api=ifn, **evaluation):
    train = api.TrainSpec(line_data(batches), max_steps, hooks)
    spec = api.EvalSpec(held_out(slope), **{"throttle_secs": 0, **evaluation})
    return api.train_and_evaluate(estimator, train, spec)


def evaluated(estimator, name=None):
    return list(read_history(event_files(estimator.eval_dir(name))))


def exported(folder, name):
    exports = sorted((folder / "export" / name).iterdir())
    readers = [tf.train.load_checkpoint(str(each / "variables/variables")) for each in exports]
    return [reader.get_tensor("global_step") for reader in readers]


def test_one_session_with_every_exporter(tmp_path):
    estimator, recorder = estimator_in(tmp_path), Recorder()
    exporters = [
        ifn.LatestExporter("latest", RAW, exports_to_keep=2),
        ifn.BestExporter("best", RAW),
        ifn.FinalExporter("final", RAW),
    ]
    metrics, exports = run(estimator, 7, [recorder], slope=weight_after(4), exporters=exporters)
    assert recorder.calls == ["begin", *["run"] * 7, "end"]
    assert evaluated(estimator) == [2, 4, 6, 7]
    assert metrics["mae"] == pytest.approx(weight_after(7) - weight_after(4))
    assert [exported(tmp_path, each.name) for each in exporters] == [[6, 7], [2, 4], [7]]
    assert [each and Path(each.decode()).parent.name for each in exports] == [
        "latest",
        None,
        "final",
    ]


def test_throttling_spares_the_first_and_the_last(tmp_path):
    estimator = estimator_in(tmp_path)
    run(estimator, 8, throttle_secs=3600, name="held")
    assert evaluated(estimator, "held") == [2, 8]


def test_data_that_ends_on_a_checkpoint_is_evaluated_and_exported_once(tmp_path):
    exporters = [ifn.LatestExporter("latest", RAW), ifn.FinalExporter("final", RAW)]
    estimator = estimator_in(tmp_path)
    _, exports = run(estimator, None, batches=2, exporters=exporters)
    assert all(exports) and len(event_files(estimator.eval_dir())) == 1
    assert exported(tmp_path, "latest") == exported(tmp_path, "final") == [2]


def test_a_finished_run_still_returns_its_metrics(tmp_path):
    estimator = estimator_in(tmp_path).train(line_data(3))
    assert run(estimator, 3)[0]["global_step"] == 3


@pytest.mark.parametrize(
    ("name", "keep_record", "options", "expected"),
    [
        ("held", True, {}, [2]),
        (None, False, {}, [2]),
        (None, True, {"event_file_pattern": None}, [2, 4]),
    ],
)
def test_the_best_is_remembered_across_restarts(tmp_path, name, keep_record, options, expected):
    for max_steps in 2, 4:
        exporter = ifn.BestExporter("best", RAW, **options)
        run(estimator_in(tmp_path), max_steps, slope=0.9, exporters=exporter, name=name)
        if not keep_record:
            for record in tmp_path.glob("export/best/*/assets.extra/*.json"):
                record.unlink()
    assert exported(tmp_path, "best") == expected


def test_compare_fn_can_prefer_a_later_model_after_a_restart(tmp_path):
    def higher(best_eval_result, current_eval_result):
        return current_eval_result["mae"] > best_eval_result["mae"]

    for max_steps in 2, 4:
        exporter = ifn.BestExporter("best", RAW, compare_fn=higher)
        run(estimator_in(tmp_path), max_steps, slope=0.9, exporters=exporter)
    assert exported(tmp_path, "best") == [2, 4]


STOPS = [
    ("stop_if_no_decrease_hook", weight_after(4), 2, {}, 7),
    ("stop_if_no_increase_hook", 2.0, 2, {}, 5),
    ("stop_if_lower_hook", 2.0, 0.7, {}, 5),
    ("stop_if_higher_hook", 0.0, 0.5, {"min_steps": 4}, 5),
    ("stop_if_higher_hook", 0.0, 5.0, {}, 8),
]


@pytest.mark.parametrize("oracle", [False, pytest.param(True, marks=needs_oracle)])
@pytest.mark.parametrize(("hook", "slope", "limit", "options", "last"), STOPS)
def test_early_stopping(tmp_path, oracle, hook, slope, limit, options, last):
    api = tf.estimator if oracle else ifn
    estimator = estimator_in(tmp_path, api)
    stop = getattr(api.experimental, hook)(estimator, "mae", limit, **options, **EACH_STEP)
    metrics, _ = run(estimator, 8, [stop], slope=slope, api=api)
    # tf.estimator saves and evaluates before it calls the hook, which may stop a step sooner.
    assert metrics["global_step"] in ([last - 1, last] if oracle and last < 8 else [last])


def test_a_hook_that_watches_another_evaluation_is_named(tmp_path, recwarn):
    estimator, make = estimator_in(tmp_path), ifn.experimental.stop_if_lower_hook
    with pytest.warns(UserWarning, match=r"eval_dir=estimator.eval_dir\('v'\)"):
        run(estimator, 1, [make(estimator, "mae", 9, **EACH_STEP)], name="v")
    stop = make(estimator, "mae", 9, Path(estimator.eval_dir("v")), **EACH_STEP)
    assert run(estimator, 8, [stop], name="v")[0]["global_step"] == 2
    assert not [each for each in recwarn if "early stopping" in str(each.message)]


def test_a_misspelt_metric_is_named(tmp_path):
    estimator = estimator_in(tmp_path)
    stop = ifn.experimental.stop_if_lower_hook(estimator, "los", 0, **EACH_STEP)
    with pytest.raises(ifn.InputError, match="Did you mean 'loss'"):
        run(estimator, 8, [stop])


def test_own_rule_and_last_step(tmp_path):
    estimator, answers = estimator_in(tmp_path), iter([False, False, True])
    stop = ifn.experimental.make_early_stopping_hook(estimator, lambda: next(answers), None, 3)
    assert estimator.train(line_data(), [stop]).get_variable_value("global_step") == 7
    stop = ifn.experimental.make_stop_at_checkpoint_step_hook(estimator, 10)
    assert estimator.train(line_data(), [stop]).get_variable_value("global_step") == 10


def test_evaluation_in_memory(tmp_path):
    estimator = ifn.Estimator(line_model(), tmp_path, ifn.RunConfig(save_checkpoints_secs=None))
    hook = ifn.experimental.InMemoryEvaluatorHook(estimator, held_out(0.0), every_n_iter=2)
    estimator.train(line_data(3), [hook])
    files = sorted(event_files(estimator.eval_dir()))
    errors = {step: metrics["mae"] for step, metrics in read_history(files).items()}
    assert errors == {step: weight_after(step) for step in (0, 2, 3)}
    assert saved_steps(tmp_path) == []
    os.truncate(files[-1], os.path.getsize(files[-1]) - 5)
    assert evaluated(estimator) == [0, 2]  # A half-written event is passed over.


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda e: ifn.TrainSpec(line_data(), 0), "max_steps"),
        (lambda e: ifn.EvalSpec(line_data(), throttle_secs=-1), "throttle_secs"),
        (lambda e: ifn.EvalSpec(line_data(), exporters=[RAW]), "Exporter"),
        (lambda e: ifn.EvalSpec(line_data(), exporters=[ifn.FinalExporter("a", RAW)] * 2), "Two"),
        (lambda e: ifn.LatestExporter("a", RAW, exports_to_keep=0), "exports_to_keep"),
        (lambda e: ifn.BestExporter(), "serving_input_receiver_fn"),
        (lambda e: ifn.BestExporter("a", RAW, compare_fn=lambda a, b: True), "best_eval_result"),
        (lambda e: ifn.experimental.stop_if_lower_hook(e, "a", 0, run_every_steps=1), "one of"),
        (lambda e: ifn.train_and_evaluate(e, line_data(), line_data()), "TrainSpec"),
    ],
)
def test_bad_arguments(tmp_path, make, message):
    with pytest.raises(ifn.InputError, match=message):
        make(estimator_in(tmp_path))


def test_a_start_delay_is_not_silently_ignored(tmp_path):
    with pytest.warns(UserWarning, match="start_delay_secs"):
        run(estimator_in(tmp_path), 1, start_delay_secs=5)


@needs_oracle
def test_arguments_equal_those_of_tf_estimator():
    def arguments(api, name):
        parameters = inspect.signature(operator.attrgetter(name)(api)).parameters.values()
        return [(each.name, callable(each.default) or each.default) for each in parameters]

    names = ["TrainSpec", "EvalSpec", "train_and_evaluate", "Exporter.export"]
    names += ["LatestExporter", "BestExporter", "FinalExporter"]
    names += [f"export.{name}" for name in ifn.export.__all__ if name != "ExportOutput"]
    names += [f"experimental.{name}" for name in ifn.experimental.__all__]
    for name in names:
        assert arguments(ifn, name) == arguments(tf.estimator, name), name
