"""Early stopping, and evaluation in memory."""

import os
from pathlib import Path

import pytest
import tensorflow as tf

import inputfns as ifn
from inputfns.estimator.event_files import event_files, read_history
from tests.estimator.loops.evaluated_runs import (
    estimator_in,
    evaluated,
    held_out,
    needs_oracle,
    run,
)
from tests.estimator.models import line_data, line_model, saved_steps, weight_after

EACH_STEP = {"run_every_secs": None, "run_every_steps": 1}


STOPS = [
    ("stop_if_no_decrease_hook", weight_after(4), 2, {}, 7),
    ("stop_if_no_increase_hook", 2.0, 2, {}, 5),
    ("stop_if_lower_hook", 2.0, 0.7, {}, 5),
    ("stop_if_higher_hook", 0.0, 0.5, {"min_steps": 4}, 5),
    ("stop_if_higher_hook", 0.0, 5.0, {}, 8),
]


@pytest.mark.slow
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
