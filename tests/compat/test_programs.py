"""Old programs, each run unedited in a process of its own."""

import importlib.metadata
import importlib.util
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, quiet_env

HERE = Path(__file__).parent
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("tf_slim"), reason="needs tf-estimator"),
]


@pytest.fixture
def run(tmp_path):
    def run(*words):
        words = [str(HERE / "programs" / each) if each.endswith(".py") else each for each in words]
        done = subprocess.run(
            [sys.executable, "-m", "inputfns.compat", *words],
            capture_output=True,
            text=True,
            cwd=tmp_path,
            env=quiet_env(PYTHONPATH=str(ROOT)),
        )
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        assert "Use tf.keras instead" not in done.stderr or "2.15" in tf_version()
        return done

    return run


def tf_version():
    return importlib.metadata.version("tensorflow")


@pytest.mark.parametrize(
    "names", ["linear,dnn,wide and deep", "version 1,head,ours", "keras,tpu"], ids=str
)
def test_models_train_resume_evaluate_predict_and_export(run, names):
    names = names.split(",")
    assert run("canned.py", *names).stdout.splitlines() == [f"checked {each}" for each in names]


def test_a_model_dir_of_tensorflow_2_15_goes_on_with_the_same_loss(run, tmp_path):
    shutil.copytree(HERE / "tf-2.15", tmp_path / "run")
    expected = json.loads((HERE / "tf-2.15" / "expected.json").read_text())
    assert expected[1] < expected[0]
    assert json.loads(run("continued.py").stdout) == pytest.approx(expected, rel=1e-5)


def test_a_mirrored_strategy_sees_each_row_once(run):
    assert run("mirrored.py").stdout == "slope 3.0\n"


def test_exports_and_added_metrics_are_those_of_tf_estimator(run):
    assert run("exports.py").stdout == "3 graphs\n"


def test_a_session_with_placeholders_layers_and_flags(run):
    assert run("--v1", "session.py", "--steps=60").stdout == "EmbedSequence/embeddings [0 0 1 1]\n"


def test_a_reference_variable_counts_under_sk_compat(run):
    logged = re.findall(r"(?:added|total)\S* = (\d+)\.0", run("--v1", "counter.py").stderr)
    assert logged == [str(123 * step) for step in range(1, 8)]


def test_contribs_estimator_with_optimize_loss_and_a_py_func(run, tmp_path):
    assert run("--v1", "py_func_input.py").stdout == "predicted [3, 2]\n"
    assert (tmp_path / "run" / "model.ckpt-190.index").exists()


def test_contribs_factorization(run):
    assert run("--v1", "factorization.py").stdout == "factorized\n"


def test_bare_keras_private_modules_and_either_config(run):
    assert run("--v1", "mixed_names.py").stdout == "8 0.5\n"


@pytest.mark.parametrize("name", ["counter.py", "py_func_input.py"])
def test_a_program_of_tensorflow_1_is_told_of_the_flag(run, name):
    with pytest.raises(AssertionError, match="Put --v1 before the program"):
        run(name)


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("contrib_canned.py", "canned"),
        ("contrib_experiments.py", "experiments"),
        ("contrib_moved.py", "[1, 0] (5, 2, 3)"),
    ],
)
def test_more_of_contrib(run, name, output):
    assert run("--v1", name).stdout == f"{output}\n"


@pytest.mark.parametrize("nodes", ["1", "2"])
def test_an_orca_program(run, nodes):
    assert run("--v1", "orca_ratings.py", nodes).stdout == "recommended\n"
