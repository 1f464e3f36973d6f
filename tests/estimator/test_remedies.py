"""Each case makes a mistake, and then does what the error's remedy says."""

import functools
import re

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import inputfns as ifn
from tests.estimator.loops.evaluated_runs import evaluated
from tests.estimator.models import line_data, line_model, v1, weight_after
from tests.helpers import refused

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*has no checkpoint")]

X, Y = np.float32([1, 2]), np.float32([2, 4])
FRAME = pd.DataFrame({"x": X, "name": ["a", "b"]})
REVERSED, SHIFTED = pd.Series(Y)[::-1], pd.Series(Y, index=[5, 6])
LINE, ENDLESS = line_model(), line_data(None)
EVERY_STEP = ifn.RunConfig(save_checkpoints_steps=1)
NEVER = ifn.RunConfig(save_checkpoints_secs=None)


def follow(remedy, mistake, corrected):
    """Return the result of the corrected call, once the mistake has given this remedy."""
    with refused(remedy) as caught:
        mistake()
    assert remedy not in caught.value.problem
    return corrected()


def rows():
    yield from ({"x": x, "y": y} for x, y in zip(X, Y, strict=True))


def with_rate(features, labels, mode, rate):
    return line_model(rate)(features, labels, mode)


def with_params(features, labels, mode, params):
    return line_model(params["rate"])(features, labels, mode)


def with_loss(reduce):
    def model_fn(features, labels, mode):
        spec = LINE(features, labels, mode)
        return ifn.EstimatorSpec(mode, None, reduce(labels), spec.train_op)

    return model_fn


def with_cast(features, labels, mode):
    return LINE({"x": tf.cast(features["x"], tf.float32)}, labels, mode)


def with_extra_variable(*modes):
    def model_fn(features, labels, mode):
        if mode in modes:
            v1.get_variable("extra", initializer=0.0)
        return LINE(features, labels, mode)

    return model_fn


def with_optimizer(pass_step):
    def model_fn(features, labels, mode):
        loss = tf.reduce_mean((v1.get_variable("w", initializer=0.0) * features["x"] - labels) ** 2)
        step = v1.train.get_global_step() if pass_step else None
        train_op = v1.train.GradientDescentOptimizer(0.05).minimize(loss, global_step=step)
        return ifn.EstimatorSpec(mode, None, loss, train_op)

    return model_fn


def train(folder, model_fn=LINE, input_fn=ENDLESS, listeners=None, **settings):
    estimator = ifn.Estimator(model_fn, folder, **settings)
    return estimator.train(input_fn, steps=1, saving_listeners=listeners)


def fit(folder, x, y, model_fn=LINE):
    return ifn.Estimator(model_fn, folder).fit(x, y)


def train_with_own_saver(folder, to_hook):
    listeners = [ifn.CheckpointSaverListener()]
    hook = ifn.CheckpointSaverHook(folder, save_steps=1, listeners=listeners if to_hook else None)
    estimator = ifn.Estimator(LINE, folder)
    return estimator.train(line_data(1), [hook], saving_listeners=None if to_hook else listeners)


def train_and_evaluate(folder, config=None, model_fn=LINE, hooks=lambda estimator: []):
    estimator = ifn.Estimator(model_fn, folder, config)
    specs = ifn.TrainSpec(line_data(1), hooks=hooks(estimator)), ifn.EvalSpec(line_data(1))
    ifn.train_and_evaluate(estimator, *specs)
    return estimator


def in_memory(estimator):
    return [ifn.experimental.InMemoryEvaluatorHook(estimator, line_data(1))]


def stopping(**period):
    return lambda each: [ifn.experimental.make_early_stopping_hook(each, lambda: False, **period)]


OWN_SAVER = line_model(extras=lambda: {"scaffold": v1.train.Scaffold(saver=v1.train.Saver())})
LISTENING = functools.partial(train, listeners=[ifn.CheckpointSaverListener()])

# A part of the remedy, a call that trains for one step, and its wrong and its right arguments.
TRAINING = [
    (
        "functools.partial",
        train,
        {"model_fn": with_rate},
        {"model_fn": functools.partial(with_rate, rate=0.05)},
    ),
    ("Add it", train, {"params": {"rate": 1}}, {"model_fn": with_params, "params": {"rate": 0.05}}),
    ("Add it", train, {"model_fn": lambda features: None}, {}),
    ("the function itself", train, {"input_fn": ({"x": X}, Y)}, {"input_fn": line_data()}),
    ("Return a Dataset", train, {"input_fn": lambda: None}, {"input_fn": lambda: ({"x": X}, Y)}),
    (
        "dict of features",
        train,
        {"input_fn": lambda: (X, X, Y)},
        {"input_fn": lambda: ({"x": X, "other": X}, Y)},
    ),
    (
        "label=",
        train,
        {"input_fn": ifn.pandas_input_fn(FRAME.assign(y=Y), batch_size=2, shuffle=False)},
        {"input_fn": ifn.pandas_input_fn(FRAME.assign(y=Y), label="y", shuffle=False)},
    ),
    (
        "tf.reduce_mean",
        train,
        {"model_fn": with_loss(lambda labels: labels)},
        {"model_fn": with_loss(tf.reduce_mean)},
    ),
    (
        "global_step=",
        train,
        {"model_fn": with_optimizer(False)},
        {"model_fn": with_optimizer(True)},
    ),
    ("Give one", train, {"config": ifn.RunConfig("elsewhere")}, {"config": ifn.RunConfig()}),
    ("save_checkpoints_steps", LISTENING, {"config": NEVER}, {"config": EVERY_STEP}),
    ("listeners=", train_with_own_saver, {"to_hook": False}, {"to_hook": True}),
    ("y.loc[x.index]", fit, {"x": FRAME, "y": REVERSED}, {"x": FRAME, "y": REVERSED.loc[[0, 1]]}),
    ("y.to_numpy()", fit, {"x": FRAME, "y": SHIFTED}, {"x": FRAME, "y": SHIFTED.to_numpy()}),
    ("x=dict(frame)", fit, {"x": FRAME[["x"]], "y": Y}, {"x": dict(FRAME[["x"]]), "y": Y}),
    ("np.float32(data)", fit, {"x": {"x": np.float64(X)}, "y": Y}, {"x": {"x": X}, "y": Y}),
    (
        "tf.cast",
        functools.partial(fit, x={"x": np.float64(X)}, y=Y),
        {},
        {"model_fn": with_cast},
    ),
    ("save_checkpoints_steps", train_and_evaluate, {"config": NEVER}, {"config": EVERY_STEP}),
    (
        "run_every_secs=None",
        train_and_evaluate,
        {"hooks": stopping(run_every_steps=1)},
        {"hooks": stopping(run_every_steps=1, run_every_secs=None)},
    ),
    (
        "Use train_and_evaluate",
        functools.partial(train_and_evaluate, model_fn=OWN_SAVER),
        {"hooks": in_memory},
        {},
    ),
    (
        "both modes",
        functools.partial(train_and_evaluate, hooks=in_memory),
        {"model_fn": with_extra_variable("eval")},
        {"model_fn": with_extra_variable("eval", "train")},
    ),
]


@pytest.mark.filterwarnings("ignore:The global step has stayed")
@pytest.mark.parametrize(
    ("remedy", "call", "wrong", "right"), TRAINING, ids=[case[0] for case in TRAINING]
)
def test_the_remedy_lets_training_run(tmp_path, remedy, call, wrong, right):
    first, second = str(tmp_path / "wrong"), str(tmp_path / "right")
    estimator = follow(remedy, lambda: call(first, **wrong), lambda: call(second, **right))
    assert estimator.get_variable_value("w") == pytest.approx(weight_after(1))


def test_a_stream_goes_through_generator_input_fn(tmp_path):
    estimator = ifn.Estimator(LINE, tmp_path)
    follow(
        "generator_input_fn",
        lambda: estimator.fit(rows()),
        lambda: estimator.fit(
            input_fn=ifn.generator_input_fn(rows, "y", batch_size=2, shuffle=False)
        ),
    )
    assert estimator.get_variable_value("w") == pytest.approx(weight_after(1))


@pytest.mark.parametrize("way", ["Put it back", "name another checkpoint", "delete that file"])
def test_each_way_past_a_lost_checkpoint(tmp_path, way):
    estimator = train(tmp_path)
    index, state = tmp_path / "model.ckpt-1.index", tmp_path / "checkpoint"
    moved = index.rename(tmp_path / "moved")
    repair, expected = {
        "Put it back": (lambda: moved.rename(index), 2),
        "name another checkpoint": (
            lambda: state.write_text('model_checkpoint_path: "model.ckpt-0"'),
            1,
        ),
        "delete that file": (state.unlink, 1),
    }[way]
    follow(way, lambda: estimator.train(line_data(1)), repair)
    assert estimator.train(line_data(1)).get_variable_value("global_step") == expected


def test_a_list_of_patterns_warm_starts_a_variable_that_is_not_trainable(tmp_path):
    def warm_start(patterns):
        settings = ifn.WarmStartSettings(tmp_path / "old", patterns)
        return train(tmp_path / "new", warm_start_from=settings)

    train(tmp_path / "old")
    estimator = follow(
        "A list of patterns", lambda: warm_start("global_step"), lambda: warm_start(["global_step"])
    )
    assert estimator.get_variable_value("global_step") == 2


def test_the_remedies_of_evaluate(tmp_path):
    def evaluate(key="error", input_fn=None, **arguments):
        metrics = {key: ifn.MetricSpec(v1.metrics.mean_absolute_error)}
        return estimator.evaluate(input_fn or line_data(1), metrics=metrics, **arguments)["error"]

    def model_fn(features, labels, mode):
        return ifn.EstimatorSpec(mode, features["x"], LINE(features, labels, mode).loss)

    estimator = ifn.Estimator(model_fn, train(tmp_path).model_dir)
    assert follow("another name", lambda: evaluate("loss"), evaluate) == 1.5
    assert follow("Use a name", lambda: evaluate(("error", "y")), evaluate) == 1.5
    assert follow("its data", lambda: evaluate(input_fn=line_data(0)), evaluate) == 1.5
    assert (
        follow(
            "a prefix such as",
            lambda: evaluate(checkpoint_path=tmp_path / "model.ckpt-1.index"),
            lambda: evaluate(checkpoint_path=tmp_path / "model.ckpt-1"),
        )
        == 1.5
    )
    results = follow(
        "as x= and y=",
        lambda: estimator.evaluate({"x": X}),
        lambda: estimator.evaluate(x={"x": X}, y=Y),
    )
    assert results["global_step"] == 1


def test_the_remedies_of_predict(tmp_path):
    def model_fn(features, mode):
        return ifn.EstimatorSpec(mode, {"x": features, "total": tf.reduce_sum(features)})

    def predict(**arguments):
        return lambda: list(estimator.predict(**arguments))

    estimator, examples = ifn.Estimator(model_fn, tmp_path), [{"x": 1}, {"x": 2}]
    by_batch, chosen = predict(x=X, yield_single_examples=False), predict(x=X, outputs=["x"])
    assert follow("yield_single_examples=False", predict(x=X), by_batch)[0]["total"] == 3
    assert follow("Name a prediction", predict(x=X, predict_keys=[]), chosen) == examples
    assert follow("Give one", predict(x=X, predict_keys=["x"], outputs=["x"]), chosen) == examples
    given = {"input_fn": ifn.numpy_input_fn(X, shuffle=False), "outputs": ["x"]}
    assert follow("iterate", predict(**given, as_iterable=False), predict(**given)) == examples
    whole = functools.partial(estimator.predict, x=X, as_iterable=False)
    assert follow("other outputs", whole, lambda: whole(outputs=["x"]))["x"].tolist() == [1, 2]


def test_a_keras_metric_is_updated_once(tmp_path):
    def evaluate(*updates):
        def model_fn(features, labels, mode):
            metric = tf.keras.metrics.Mean()
            for values in updates:
                metric.update_state(tf.concat(values, 0))
            return ifn.EstimatorSpec(mode, None, tf.reduce_sum(labels), None, {"mean": metric})

        return ifn.Estimator(model_fn, tmp_path).evaluate(line_data(1))["mean"]

    assert follow("Call its update_state in", evaluate, lambda: evaluate([X])) == 1.5
    if not tf.__version__.startswith("2.15."):  # Keras 2 adds to a total, which a graph keeps.
        assert follow("tf.concat", lambda: evaluate([X], [Y]), lambda: evaluate([X, Y])) == 2.25


def test_the_remedies_of_settings():
    config = follow("pass None", lambda: ifn.RunConfig(""), lambda: ifn.RunConfig(None))
    assert follow("Leave it out", lambda: config.replace(protocol="grpc"), config.replace)
    serving = ifn.export.build_raw_serving_input_receiver_fn({"x": tf.TensorSpec([None])})

    def spec(*names):
        return ifn.EvalSpec(line_data(), exporters=[ifn.FinalExporter(n, serving) for n in names])

    assert len(follow("Rename", lambda: spec("a", "a"), lambda: spec("a", "b")).exporters) == 2
    outputs = {"serving_default": ifn.export.PredictOutput(tf.ones(1))}
    made = follow(
        "export_outputs",
        lambda: ifn.ModelFnOps("infer", tf.ones(1), output_alternatives={}),
        lambda: ifn.EstimatorSpec("infer", tf.ones(1), export_outputs=outputs),
    )
    assert made.export_outputs == outputs


def test_the_name_that_is_offered_is_known(tmp_path):
    def evaluate(key):
        metrics = {("error", key): v1.metrics.mean_absolute_error}
        return ifn.Estimator(predicting, tmp_path).evaluate(line_data(1), metrics=metrics)["error"]

    def predicting(features, labels, mode):
        return ifn.EstimatorSpec(mode, dict(features), LINE(features, labels, mode).loss)

    def predict(key):
        return next(estimator.predict(line_data(1), predict_keys=[key]))

    def stop_at(name):
        each_step = {"run_every_secs": None, "run_every_steps": 1}
        watched = ifn.Estimator(LINE, tmp_path / name, EVERY_STEP)
        hook = ifn.experimental.stop_if_lower_hook(watched, name, 99, **each_step)
        specs = ifn.TrainSpec(line_data(9), hooks=[hook]), ifn.EvalSpec(line_data(1))
        return ifn.train_and_evaluate(watched, *specs)[0]["global_step"] < 9

    estimator = train(tmp_path)
    for call, wrong, right, expected in [
        (estimator.get_variable_value, "globalstep", "global_step", 1),
        (evaluate, "X", "x", 1.5),
        (predict, "Y", "y", {"y": 0.5}),
        (
            lambda name: ifn.RunConfig().replace(**{name: 7}).tf_random_seed,
            "random_seed",
            "tf_random_seed",
            7,
        ),
        (stop_at, "los", "loss", True),
    ]:
        calls = (functools.partial(call, name) for name in (wrong, right))
        assert follow(f"Did you mean {right!r}", *calls) == expected


@pytest.mark.filterwarnings("error::inputfns.InputWarning")
def test_training_ends_the_warning_of_an_untrained_model(tmp_path):
    estimator = ifn.Estimator(LINE, tmp_path)
    with pytest.warns(UserWarning, match="Train it first"):
        assert next(estimator.predict(line_data(1)))["y"] == 0
    assert next(estimator.train(line_data(1)).predict(line_data(1)))["y"] == weight_after(1)


def test_a_model_fn_predicts_once_it_builds_the_loss_only_for_other_modes(tmp_path):
    def always_a_loss(features, labels, mode):
        return ifn.EstimatorSpec(mode, features, tf.subtract(features["x"], labels)[0])

    def predict(model_fn):
        return lambda: next(ifn.Estimator(model_fn, tmp_path).predict(line_data(1)))["x"]

    assert follow("build the loss only when", predict(always_a_loss), predict(LINE)) == 1


@pytest.mark.filterwarnings("error:input_fn returns constants")
@pytest.mark.parametrize(
    ("remedy", "input_fn"),
    [
        ("inputfns.reader_input_fn(reader)", ifn.reader_input_fn(lambda: ({"x": X}, Y))),
        (
            "tf.data.Dataset.from_tensors(batch).repeat()",
            lambda: tf.data.Dataset.from_tensors(({"x": X}, Y)).repeat(),
        ),
    ],
)
def test_each_way_past_the_warning_of_constants(tmp_path, remedy, input_fn):
    with pytest.warns(UserWarning, match=re.escape(remedy)):
        ifn.Estimator(LINE, tmp_path / "wrong").train(lambda: ({"x": X}, Y), steps=50)
    estimator = ifn.Estimator(LINE, tmp_path / "right").train(input_fn, steps=50)
    assert estimator.get_variable_value("w") == pytest.approx(weight_after(50))


@pytest.mark.filterwarnings("error:start_delay_secs")
def test_throttle_secs_and_the_config_set_the_pace_of_evaluations(tmp_path):
    def evaluations(folder, **pace):
        estimator = ifn.Estimator(LINE, tmp_path / folder, ifn.RunConfig(save_checkpoints_steps=2))
        ifn.train_and_evaluate(
            estimator, ifn.TrainSpec(line_data(6)), ifn.EvalSpec(line_data(1), **pace)
        )
        return evaluated(estimator)

    with pytest.warns(UserWarning, match="Set the pace with throttle_secs and the RunConfig"):
        evaluations("wrong", start_delay_secs=5)
    assert evaluations("often", throttle_secs=0) == [2, 4, 6]
    assert evaluations("seldom", throttle_secs=600) == [2, 6]


@pytest.mark.skipif(tf.__version__.startswith("2.15."), reason="needs Keras 3")
def test_a_keras_layer_gets_its_starting_weights_from_an_initializer(tmp_path):
    def fitted(folder, initializer, weights=None):
        def model_fn(features, labels, mode):
            layer = tf.keras.layers.Dense(
                1, use_bias=False, kernel_initializer=initializer, name="line"
            )
            loss = tf.reduce_mean((layer(features["x"][:, None])[:, 0] - labels) ** 2)
            if weights:
                layer.set_weights(weights)
            optimizer = v1.train.GradientDescentOptimizer(0.05)
            return ifn.EstimatorSpec(
                mode, None, loss, optimizer.minimize(loss, v1.train.get_global_step())
            )

        return train(tmp_path / folder, model_fn).get_variable_value("line/kernel").item()

    kernel = follow(
        "through an initializer",
        lambda: fitted("wrong", "zeros", [np.ones((1, 1))]),
        lambda: fitted("right", "ones"),
    )
    assert kernel == pytest.approx(1.25)
