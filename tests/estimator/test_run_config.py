import dataclasses
import subprocess
import sys

import pytest

import inputfns as ifn
from inputfns.estimator.run_config import RunSettings


def periods(config):
    return config.save_checkpoints_steps, config.save_checkpoints_secs


def test_one_checkpoint_period_clears_the_other():
    assert periods(ifn.RunConfig()) == (None, 600)
    assert periods(ifn.RunConfig(save_checkpoints_secs=None)) == (None, None)
    by_steps = ifn.RunConfig().replace(save_checkpoints_steps=3)
    assert periods(by_steps) == periods(by_steps.replace(model_dir="a")) == (3, None)
    assert periods(by_steps.replace(save_checkpoints_secs=9)) == (None, 9)


@pytest.mark.parametrize(
    "settings",
    [
        {"save_checkpoints_steps": 1, "save_checkpoints_secs": 1},
        {"log_step_count_steps": 0},
        {"keep_checkpoint_max": -1},
        {"tf_random_seed": "1"},
        {"model_dir": ""},
        {"session_config": {}},
        {"train_distribute": object()},
        {"is_chief": False},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(ifn.InputError, match=next(iter(settings))):
        ifn.RunConfig().replace(**settings)


def test_editors_are_offered_every_supported_setting_for_replace():
    fields = dataclasses.fields(ifn.RunConfig)
    supported = [field.name for field in fields if field.init and field.type != "None"]
    assert list(RunSettings.__annotations__) == supported


def test_config_and_bar_need_no_tensorflow(monkeypatch):
    task = '"task": {"type": "chief", "index": 0}'
    monkeypatch.setenv("TF_CONFIG", f'{{"cluster": {{"chief": ["127.0.0.1:1"]}}, {task}}}')
    code = (
        "import sys, inputfns, inputfns.support.progress; inputfns.RunConfig(); "
        "assert 'tensorflow' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
