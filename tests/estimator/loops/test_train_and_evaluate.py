import inspect
import operator
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import inputfns as ifn
from inputfns.estimator.event_files import event_files
from tests.estimator.loops.evaluated_runs import (
    estimator_in,
    evaluated,
    needs_oracle,
    run,
)
from tests.estimator.models import Recorder, line_data, weight_after

RAW = ifn.export.build_raw_serving_input_receiver_fn({"x": tf.TensorSpec([None])})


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


@pytest.mark.slow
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
    others = {"ExportOutput", "SupervisedInputReceiver"}  # Abstract, and not public there.
    names += [f"export.{name}" for name in ifn.export.__all__ if name not in others]
    names += [f"experimental.{name}" for name in ifn.experimental.__all__]
    for name in names:
        assert arguments(ifn, name) == arguments(tf.estimator, name), name


@pytest.mark.parametrize(
    ("options", "steps", "mean"),
    [({}, {}, 99.5), ({}, {"steps": 100}, 49.5), ({"num_epochs": None}, {}, 49.5)],
)
def test_by_default_an_input_of_known_length_is_evaluated_whole(tmp_path, options, steps, mean):
    def model_fn(features, mode):
        step = tf.compat.v1.train.get_global_step().assign_add(1)
        return ifn.EstimatorSpec(mode, loss=tf.reduce_mean(features), train_op=step)

    fn = ifn.numpy_input_fn(np.arange(200.0), batch_size=1, shuffle=False, **options)
    specs = ifn.TrainSpec(fn, 1), ifn.EvalSpec(fn, **steps)
    assert ifn.train_and_evaluate(ifn.Estimator(model_fn, tmp_path), *specs)[0]["loss"] == mean
