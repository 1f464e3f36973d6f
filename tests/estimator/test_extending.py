"""`add_metrics`, and what subclasses of tf.estimator's Estimator relied on."""

import pytest
import tensorflow as tf

import inputfns as ifn
from tests.estimator.models import line_data, line_model, saved_steps, v1


def test_added_metrics_join_and_replace_the_models_own(tmp_path):
    def model_fn(features, labels, mode, params):
        return line_model(params["rate"])({"x": features.pop("x")}, labels, mode)

    def metric_fn(features, labels, config):
        assert config.model_dir == str(tmp_path)
        mean = tf.keras.metrics.Mean()
        mean.update_state(labels)
        return {"x": v1.metrics.mean(features["x"]), "mae": mean}

    plain = ifn.Estimator(model_fn, tmp_path, params={"rate": 0.05})
    more = ifn.add_metrics(plain, metric_fn).train(line_data(2))
    assert more.params == plain.params
    assert more.evaluate(line_data(2)) == plain.evaluate(line_data(2)) | {"x": 1.5, "mae": 3.0}
    assert list(more.predict(line_data(1))) == list(plain.predict(line_data(1)))
    with pytest.raises(ifn.InputError, match="metric_fn needs an argument 'logits'"):
        ifn.add_metrics(plain, lambda logits: {})
    with pytest.raises(TypeError, match="must return a dict, not NoneType"):
        ifn.add_metrics(plain, lambda predictions: None).evaluate(line_data(1))


def test_a_subclass_reads_and_sets_the_private_attributes(tmp_path):
    class Tuned(ifn.Estimator):
        def tune(self):
            original = self._model_fn
            self._model_fn = lambda features, labels, mode, params: original(
                features, labels * params["scale"], mode
            )
            self._params["scale"] = 0
            self._config = self._config.replace(save_checkpoints_steps=2)
            return self

    estimator = Tuned(line_model(), tmp_path).tune().train(line_data(4))
    assert estimator.get_variable_value("w") == 0
    assert saved_steps(tmp_path) == [0, 2, 4]


def test_a_subclass_keeps_its_own_attributes_of_those_names(tmp_path):
    class Own(ifn.Estimator):
        def __init__(self):
            self._params = "mine"
            super().__init__(line_model(), tmp_path)
            self._config = {"also": "mine"}

    estimator = Own().train(line_data(1))
    assert (estimator._params, estimator._config) == ("mine", {"also": "mine"})
    assert estimator.params == {}
