"""The forms of tf.contrib.learn."""

import functools

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import inputfns as ifn
from tests.estimator.models import Recorder, line_data, line_model, v1, weight_after

X, Y = np.float32([1, 2]), np.float32([2, 4])
ERROR = 2 - weight_after(3)


def line(x, y):
    """Builds its loss in every mode, and returns a tuple."""
    x, y = (each["v"] if isinstance(each, dict) else each for each in (x, y))
    guess = v1.get_variable("w", initializer=0.0) * x
    loss = tf.reduce_mean((guess - y) ** 2)
    optimizer = v1.train.GradientDescentOptimizer(0.05)
    return guess, loss, optimizer.minimize(loss, v1.train.get_global_step())


def line_ops(features, targets, mode):
    guess, loss, train_op = line(features, targets)
    metrics = {"mean": v1.metrics.mean(guess)}
    return ifn.ModelFnOps(mode, {"y": guess, "twice": 2 * guess}, loss, train_op, metrics)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return ifn.Estimator(line_ops, tmp_path_factory.mktemp("run")).fit({"v": X}, Y, steps=3)


FORMS = {
    "arrays": (X, Y),
    "dict": ({"v": X}, Y),
    "frame and series": (pd.DataFrame({"v": X, "s": ["a", "b"]}), pd.Series(Y)),
    "frame and array": (pd.DataFrame({"v": X, "s": ["a", "b"]}), Y),
    "columns by name": (dict(pd.DataFrame({"v": X})), Y),
    "series and frame": (pd.Series(X), pd.DataFrame({"v": Y})),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_data_in_place_of_an_input_fn(form, tmp_path):
    x, y = FORMS[form]
    estimator = ifn.Estimator(line, tmp_path).fit(x, y, steps=3)
    assert estimator.evaluate(x=x, y=y)["loss"] == pytest.approx(2.5 * ERROR**2)
    assert list(estimator.predict(x=x, batch_size=1)) == pytest.approx(weight_after(3) * X)


@pytest.mark.slow
def test_frames_of_numbers_become_a_matrix_and_a_vector(tmp_path):
    def model_fn(x, y):
        assert (x.shape[1:], x.dtype, y.shape.rank) == ([2], tf.float32, 1)
        return x, *line(x[:, 0], y)[1:]

    x, y = pd.DataFrame({"v": X, "flag": [True, False]}), pd.DataFrame({"y": Y})
    model = ifn.SKCompat(ifn.Estimator(model_fn, tmp_path)).fit(x, y, batch_size=2, steps=3)
    assert model.score(x, y)["loss"] == pytest.approx(2.5 * ERROR**2)
    assert model.predict(x).tolist() == [[1, 1], [2, 0]]


@pytest.mark.slow
def test_labels_shown_once_let_a_new_estimator_predict_and_export(trained, tmp_path):
    estimator = ifn.Estimator(line, trained.model_dir)
    receiver = ifn.export.build_raw_serving_input_receiver_fn({"v": tf.TensorSpec([None])})
    with pytest.raises(ifn.InputError, match=r"predict\(x=, y=\).*exports"):
        estimator.export_saved_model(tmp_path, receiver)
    assert ifn.SKCompat(estimator).predict(X, y=Y) == pytest.approx(weight_after(3) * X)
    loaded = tf.saved_model.load(estimator.export_saved_model(tmp_path, receiver).decode())
    [served] = loaded.signatures["serving_default"](v=tf.constant(X)).values()
    assert served.numpy() == pytest.approx(weight_after(3) * X)


def test_evaluate_reads_x_in_order(trained):
    results = trained.evaluate(x=X, y=Y, batch_size=1, steps=1)
    assert results == pytest.approx({"loss": ERROR**2, "mean": weight_after(3), "global_step": 3})


def test_a_new_estimator_has_no_labels_to_predict_with_unless_given(trained):
    estimator = ifn.Estimator(line, trained.model_dir)
    with pytest.raises(ifn.InputError, match="build the loss only"):
        estimator.predict(x=X)
    assert estimator.predict(x=X, y=Y, as_iterable=False) == pytest.approx(weight_after(3) * X)


def test_an_estimator_spec_predicts_with_no_labels(tmp_path):
    seen = []

    def model_fn(features, labels, mode):
        seen.append(labels is None)
        return line_ops(features, Y, mode).estimator_spec()

    ifn.Estimator(model_fn, tmp_path).fit(X, Y).predict(x=X)
    assert seen == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_fn",
    [
        lambda a, b, /, mode: line(a, b),
        lambda labels, features: line(features, labels),
        lambda a, b=None, other=1: line(a, b),
        lambda a, b, model_dir: line(a, b) if tf.io.gfile.isdir(model_dir) else None,
        functools.partial(lambda scale, a, b: line(a * scale, b), 1.0),
    ],
)
def test_signatures(trained, model_fn):
    results = ifn.Estimator(model_fn, trained.model_dir).evaluate(x=X, y=Y)
    assert results["loss"] == pytest.approx(2.5 * ERROR**2)


def test_metrics_are_added_to_the_models(trained):
    metrics = {
        ("bias", "y"): lambda guess, truth: v1.metrics.mean(guess - truth),
        "weighted": ifn.MetricSpec(v1.metrics.mean_absolute_error, "y", weight_key="weight"),
    }
    x = {"v": X, "weight": np.float32([0, 1])}
    results = trained.evaluate(x=x, y=Y, batch_size=1, metrics=metrics)
    assert results["bias"] == pytest.approx(-1.5 * ERROR)
    assert results["weighted"] == pytest.approx(2 * ERROR)
    assert results["mean"] == pytest.approx(1.5 * weight_after(3))


def test_sk_compat(tmp_path):
    hook, model = Recorder(), ifn.SKCompat(ifn.Estimator(line_ops, tmp_path))
    assert model.fit(X, Y, batch_size=2, steps=3, monitors=[hook]) is model
    assert hook.calls.count("run") == 3
    assert model.score(X, Y)["loss"] == pytest.approx(2.5 * ERROR**2)
    many = np.arange(300, dtype=np.float32)
    predictions = model.predict(many, outputs=["twice"])
    assert list(predictions) == ["twice"]
    assert predictions["twice"] == pytest.approx(2 * weight_after(3) * many)


def test_a_subclass_with_partial_fit(tmp_path):
    class Line(ifn.Estimator):
        def __init__(self, folder):
            super().__init__(model_fn=self._model_fn, model_dir=folder)
            self.calls = 0

        def _model_fn(self, features, labels):
            return line(features, labels)

        def train(self, input_fn, **options):
            self.calls += 1
            return super().train(input_fn, **options)

    estimator = Line(tmp_path).partial_fit(X, Y).partial_fit(X, Y)
    assert estimator.calls == 2
    assert estimator.get_variable_value("w") == pytest.approx(weight_after(2))


def scored(estimator, metrics):
    return estimator.evaluate(x={"v": X}, y=Y, metrics=metrics)


MISTAKES = {
    "as x= and y=": lambda e: e.evaluate(X, Y),
    "or data as x=": lambda e: e.predict(),
    "generator_input_fn": lambda e: e.fit(iter(X), Y),
    "mismatched": lambda e: e.fit(X, Y[:1]),
    "indexes of x and y": lambda e: e.fit(pd.DataFrame({"v": X}), pd.Series(Y)[::-1]),
    "features hold float64.*Cast": lambda e: e.predict(x=[1.0, 2.0]),
    "labels hold float64.*Cast": lambda e: e.evaluate(x=X, y=np.float64(Y)),
    "x=dict.frame": lambda e: ifn.Estimator(line_model(), e.model_dir).fit(
        pd.DataFrame({"x": X}), Y
    ),
    "not both": lambda e: e.predict(line_data(), batch_size=2),
    "Give one of them": lambda e: e.predict(x=X, outputs=["y"], predict_keys=["y"]),
    "may never end": lambda e: e.predict(line_data(), as_iterable=False),
    "output_alternatives": lambda e: ifn.ModelFnOps("infer", tf.ones(1), output_alternatives={}),
    "or .predictions, loss": lambda e: ifn.Estimator(lambda x, y: (x, y), e.model_dir).fit(X, Y),
    "prediction_key=": lambda e: scored(e, {"a": v1.metrics.accuracy}),
    "Did you mean 'twice'": lambda e: scored(e, {("a", "twise"): v1.metrics.accuracy}),
    "named 'weights'": lambda e: scored(e, {"a": ifn.MetricSpec(lambda p: p, "y", None, "v")}),
    "update_op": lambda e: scored(e, {("a", "y"): lambda p, y: p - y}),
    "SKCompat wraps": lambda e: ifn.SKCompat(line),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(trained, message):
    with pytest.raises(ifn.InputError, match=message):
        MISTAKES[message](trained)
