import importlib.util
import json
import shutil

import pytest
import tensorflow as tf

import inputfns as ifn
from tests.estimator import networks
from tests.estimator.networks import check_save_and_restore, data, model_of, outcome
from tests.helpers import ROOT, run_python

BUILT_IN_LAYERS = tf.__version__.startswith("2.15.")
needs_tf_keras = pytest.mark.skipif(BUILT_IN_LAYERS, reason="TensorFlow 2.15 has the layers")
REMEDY = r"(?s)tf-keras.*TF_USE_LEGACY_KERAS=1"


def run_legacy(folder, first=""):
    code = f"""
        import sys
        {first}
        from tests.estimator.networks import check_save_and_restore, legacy_layers
        check_save_and_restore(legacy_layers, sys.argv[1])
    """
    return run_python(code, folder, TF_USE_LEGACY_KERAS="1", PYTHONPATH=str(ROOT))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["variables", "input_layer", "linear_model", "keras_layers"])
def test_a_network_trains_through_save_and_restore(name, tmp_path):
    check_save_and_restore(getattr(networks, name), tmp_path)


@needs_tf_keras
@pytest.mark.slow
def test_legacy_layers_train_through_save_and_restore(tmp_path):
    assert importlib.util.find_spec("tf_keras"), "install the extra legacy-layers"
    result = run_legacy(tmp_path)
    assert result.returncode == 0, result.stderr


@needs_tf_keras
def test_legacy_layers_without_the_variable_name_the_remedy(tmp_path):
    with pytest.raises(ifn.InputError, match=REMEDY):
        ifn.Estimator(model_of(networks.legacy_layers), tmp_path).train(data(1))


@needs_tf_keras
@pytest.mark.slow
def test_legacy_layers_without_the_package_name_the_remedy(tmp_path):
    result = run_legacy(tmp_path, "sys.modules['tf_keras'] = None")
    assert "InputError" in result.stderr
    assert "pip install tf-keras" in result.stderr.splitlines()[-1]


@needs_tf_keras
@pytest.mark.slow
@pytest.mark.parametrize("name", ["sequential", "lstm"])
def test_a_checkpoint_of_keras_2_layers_opens_as_the_error_says(name, tmp_path):
    def train_with_keras_2():
        code = f"""
            import sys
            import inputfns as ifn
            from tests.estimator.networks import data, model_of, {name}
            estimator = ifn.Estimator(model_of({name}), sys.argv[1]).train(data(1))
            print(estimator.get_variable_value("global_step"))
        """
        result = run_python(code, tmp_path, TF_USE_LEGACY_KERAS="1", PYTHONPATH=str(ROOT))
        assert result.returncode == 0, result.stderr
        return int(result.stdout)

    assert train_with_keras_2() == 2
    with pytest.raises(tf.errors.NotFoundError, match="TF_USE_LEGACY_KERAS=1"):
        ifn.Estimator(model_of(getattr(networks, name)), tmp_path).train(data(1))
    assert train_with_keras_2() == 4


def test_a_model_dir_of_tf_estimator_goes_on_as_it_would_have_there(tmp_path):
    folder = shutil.copytree(ROOT / "tests/estimator/tf-2.15", tmp_path / "run")
    expected = json.loads((folder / "expected.json").read_text())
    estimator = ifn.Estimator(model_of(networks.mixed), folder)
    assert outcome(estimator) == pytest.approx(expected["stored"], abs=1e-5)
    assert outcome(estimator.train(data(3))) == pytest.approx(expected["continued"], abs=1e-4)
