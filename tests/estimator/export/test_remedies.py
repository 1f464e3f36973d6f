"""Each case makes a mistake, follows the error's remedy, and then calls the exported model."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import inputfns as ifn
from inputfns import export
from tests.estimator.models import line_data, line_model, v1, weight_after
from tests.helpers import refused

pytestmark = pytest.mark.slow

RAW = export.build_raw_serving_input_receiver_fn({"x": tf.TensorSpec([None])})
PARSING = export.build_parsing_serving_input_receiver_fn({"x": tf.io.FixedLenFeature([], "float")})
EXAMPLE = tf.train.Example()
EXAMPLE.features.feature["x"].float_list.value.append(4)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Its weight is 0.5."""
    return ifn.Estimator(line_model(), tmp_path_factory.mktemp("run")).train(line_data(1))


def served(folder, **inputs):
    """Return the one value that the default signature gives, by default for x = 4."""
    model = tf.saved_model.load(folder.decode())
    signature = model.signatures["serving_default"]
    if "inputs" in signature.structured_input_signature[1]:
        inputs = {"inputs": [EXAMPLE.SerializeToString()]}
    given = {name: tf.constant(value) for name, value in (inputs or {"x": [4.0]}).items()}
    [output] = signature(**given).values()
    return float(output.numpy()[0])


def exported(trained, folder, outputs=lambda y: None, receiver=RAW, **arguments):
    """Export y = w * x, with `outputs(y)` as the export_outputs."""

    def model_fn(features, mode):
        y = v1.get_variable("w", initializer=0.0) * features["x"] * features.get("scale", 1)
        return ifn.EstimatorSpec(mode, y, export_outputs=outputs(y))

    estimator = ifn.Estimator(model_fn, trained.model_dir)
    return estimator.export_saved_model(folder, receiver, **arguments)


def outputs(make, receiver=RAW):
    return {"outputs": lambda y: {"y": make(y)}, "receiver": receiver}


def named(*names):
    return {"outputs": lambda y: dict.fromkeys(names, export.PredictOutput(y))}


def receiving(make):
    return {"receiver": lambda: make({"x": v1.placeholder(tf.float32, [None])})}


def whole(y):
    return tf.cast(y, tf.int32)


# A part of the remedy, and the wrong and the right arguments of `exported`.
CASES = {
    "Wrap it in inputfns.export.PredictOutput": (
        outputs(lambda y: y),
        outputs(export.PredictOutput),
    ),
    "or a PredictOutput": (outputs(export.RegressionOutput), outputs(export.PredictOutput)),
    "Name one 'serving_default'": (named("a", "b"), named("a", "serving_default")),
    "Use tf.strings.as_string": (
        outputs(lambda y: export.ClassificationOutput(classes=whole(y)), PARSING),
        outputs(lambda y: export.ClassificationOutput(None, tf.strings.as_string(y)), PARSING),
    ),
    "Use tf.cast": (
        outputs(lambda y: export.RegressionOutput(whole(y)), PARSING),
        outputs(lambda y: export.RegressionOutput(tf.cast(whole(y), tf.float32)), PARSING),
    ),
    "with TensorFlow ops": (
        outputs(lambda y: export.PredictOutput(tf.numpy_function(np.abs, [y], tf.float32))),
        outputs(lambda y: export.PredictOutput(tf.abs(y))),
    ),
    "For a dict, use ServingInputReceiver": (
        receiving(lambda inputs: export.TensorServingInputReceiver(inputs, inputs)),
        receiving(lambda inputs: export.ServingInputReceiver(inputs, inputs)),
    ),
    "at least one tensor": (
        receiving(lambda inputs: export.ServingInputReceiver(inputs, {})),
        receiving(lambda inputs: export.ServingInputReceiver(inputs, inputs)),
    ),
    "Take them from ModeKeys": (
        {"experimental_mode": "predict"},
        {"experimental_mode": ifn.ModeKeys.PREDICT},
    ),
}


@pytest.mark.parametrize("remedy", CASES)
def test_the_remedy_gives_a_model_that_serves(trained, tmp_path, remedy):
    wrong, right = CASES[remedy]
    with refused(remedy):
        exported(trained, tmp_path, **wrong)
    assert served(exported(trained, tmp_path, **right)) == 2


@pytest.mark.filterwarnings("error:.*cannot be exported")
def test_a_signature_that_was_left_out_comes_with_a_parsing_receiver(trained, tmp_path):
    def heads(y):
        return {"serving_default": export.RegressionOutput(y), "raw": export.PredictOutput(y)}

    with pytest.warns(UserWarning, match="Use build_parsing_serving_input_receiver_fn"):
        exported(trained, tmp_path, heads)
    assert served(exported(trained, tmp_path, heads, PARSING)) == 2


def test_a_forgotten_placeholder_is_added_to_the_receiver(trained, tmp_path):
    def receiver(*names):
        features = {name: v1.placeholder(tf.float32, [None]) for name in ("x", "scale")}
        return export.ServingInputReceiver(features, {name: features[name] for name in names})

    with refused("Add it to receiver_tensors"):
        exported(trained, tmp_path, receiver=lambda: receiver("x"))
    folder = exported(trained, tmp_path, receiver=lambda: receiver("x", "scale"))
    assert served(folder, x=[4.0], scale=[3.0]) == 6


def test_a_ragged_feature_needs_a_receiver_of_its_own(trained, tmp_path):
    def receiver():
        inputs = {"x": v1.placeholder(tf.float32, [None]), "sizes": v1.placeholder("int64", [None])}
        ragged = tf.RaggedTensor.from_row_lengths(inputs["x"], inputs["sizes"])
        return export.ServingInputReceiver({"x": ragged}, inputs)

    with refused("write a serving_input_receiver_fn"):
        export.build_raw_serving_input_receiver_fn({"x": tf.RaggedTensorSpec([None, None])})
    sums = outputs(lambda y: export.PredictOutput(tf.reduce_sum(y, axis=1)), receiver)
    assert served(exported(trained, tmp_path, **sums), x=[1.0, 3.0], sizes=np.int64([2])) == 2


def test_an_extra_file_gets_a_relative_name(trained, tmp_path):
    with refused("such as 'notes.txt'"):
        exported(trained, tmp_path, assets_extra={"../notes.txt": __file__})
    folder = Path(exported(trained, tmp_path, assets_extra={"notes.txt": __file__}).decode())
    assert (folder / "assets.extra" / "notes.txt").read_bytes() == Path(__file__).read_bytes()


def test_a_model_is_trained_before_it_is_exported(tmp_path):
    estimator = ifn.Estimator(line_model(), tmp_path / "run")
    with refused("Train first"):
        exported(estimator, tmp_path)
    assert served(exported(estimator.train(line_data(2)), tmp_path)) == 4 * weight_after(2)


def test_a_compare_fn_chooses_by_another_metric(trained, tmp_path):
    def is_better(best_eval_result, current_eval_result):
        return current_eval_result["auc"] > best_eval_result["auc"]

    def exports(folder, **arguments):
        exporter, checkpoint = (
            ifn.BestExporter("best", RAW, **arguments),
            trained.latest_checkpoint(),
        )
        return [
            bool(exporter.export(trained, str(tmp_path / folder), checkpoint, {"auc": auc}, False))
            for auc in (0.7, 0.6, 0.8)
        ]

    with refused("Pass a compare_fn"):
        exports("wrong")
    assert exports("right", compare_fn=is_better) == [True, False, True]
