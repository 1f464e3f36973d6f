import json
import os
import shutil

import numpy as np
import pytest
import tensorflow as tf

import inputfns as ifn
from tests.estimator.models import line_data, line_model, weight_after
from tests.helpers import run_python

v1 = tf.compat.v1
RAW = ifn.export.build_raw_serving_input_receiver_fn({"x": tf.TensorSpec([2])})
PARSING = ifn.export.build_parsing_serving_input_receiver_fn(
    {"x": tf.io.FixedLenFeature([], tf.float32)}
)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return ifn.Estimator(line_model(), tmp_path_factory.mktemp("run")).train(line_data(3))


def serving(trained, fields):
    """An estimator on the trained weight, whose spec has `fields(w * x)`."""

    def model_fn(features, mode):
        x = features["x"] if isinstance(features, dict) else features
        y = v1.get_variable("w", initializer=0.0) * x
        return ifn.EstimatorSpec(mode, **{"predictions": y, **fields(y)})

    return ifn.Estimator(model_fn, trained.model_dir)


def call(folder, signature="serving_default", **inputs):
    model = tf.saved_model.load(folder)
    outputs = model.signatures[signature](**{k: tf.constant(v) for k, v in inputs.items()})
    return {name: value.numpy().tolist() for name, value in outputs.items()}


def example(x):
    record = tf.train.Example()
    record.features.feature["x"].float_list.value.append(x)
    return record.SerializeToString()


def test_each_export_gets_a_later_folder_and_any_batch_size(trained, tmp_path):
    (tmp_path / "note").write_text("hello")
    extra = {"a/b.txt": tmp_path / "note"}
    first = trained.export_saved_model(tmp_path / "out", RAW)
    second = trained.export_saved_model(tmp_path / "out", RAW, extra, as_text=True)
    old, new = sorted((tmp_path / "out").iterdir())
    assert (first, second) == (os.fsencode(old), os.fsencode(new))
    assert (new / "assets.extra/a/b.txt").read_text() == "hello"
    assert (new / "saved_model.pbtxt").exists()
    for folder in first, second:
        assert call(folder, x=[1.0] * 3)["y"] == pytest.approx([weight_after(3)] * 3)


def test_an_older_checkpoint_and_a_warm_start(trained, tmp_path):
    start = os.path.join(trained.model_dir, "model.ckpt-0")
    assert call(trained.export_saved_model(tmp_path, RAW, checkpoint_path=start), x=[1.0])["y"] == [
        0
    ]
    warm = ifn.Estimator(line_model(), tmp_path / "new", warm_start_from=trained.model_dir)
    exported = warm.export_saved_model(tmp_path, RAW)
    assert call(exported, x=[1.0])["y"] == [weight_after(3)]
    again = ifn.Estimator(line_model(), tmp_path / "again", warm_start_from=exported)
    assert call(again.export_saved_model(tmp_path, RAW), x=[1.0])["y"] == [weight_after(3)]


def heads(y, export=ifn.export):
    outputs = {
        "serving_default": export.PredictOutput(y),
        "regress": export.RegressionOutput(y),
        "classify": export.ClassificationOutput(y, tf.strings.as_string(y > 0)),
    }
    return {"export_outputs": outputs}


def test_export_outputs_on_parsed_examples(trained, tmp_path):
    folder = serving(trained, heads).export_saved_model(tmp_path, PARSING)
    y, examples = [2 * weight_after(3)], [example(2)]
    assert call(folder, examples=examples) == {"output": y}
    assert call(folder, "regress", inputs=examples) == {"outputs": y}
    assert call(folder, "classify", inputs=examples) == {"scores": y, "classes": [b"true"]}


def test_signatures_that_need_examples_are_left_out_with_a_warning(trained, tmp_path):
    with pytest.warns(UserWarning, match="'regress' cannot be exported"):
        folder = serving(trained, heads).export_saved_model(tmp_path, RAW)
    assert list(tf.saved_model.load(folder).signatures) == ["serving_default"]


def test_a_signature_that_needs_examples_says_which_receiver_to_use(trained, tmp_path):
    regress = serving(trained, lambda y: {"export_outputs": {"y": ifn.export.RegressionOutput(y)}})
    with pytest.raises(ifn.InputError, match="'y' cannot be exported") as caught:
        regress.export_saved_model(tmp_path, RAW)
    assert caught.value.remedy.startswith("Use build_parsing_serving_input_receiver_fn")
    folder = regress.export_saved_model(tmp_path, PARSING)
    assert call(folder, inputs=[example(1)]) == {"outputs": [weight_after(3)]}


def test_a_lone_tensor_and_alternative_inputs(trained, tmp_path):
    def receiver_fn():
        text = v1.placeholder(tf.string, [None])
        x = tf.strings.to_number(text)
        return ifn.export.TensorServingInputReceiver(x, text, {"number": x})

    estimator = serving(trained, lambda y: {"export_outputs": {"y": ifn.export.PredictOutput(y)}})
    folder = estimator.export_saved_model(tmp_path, receiver_fn)
    expected = {"output": [weight_after(3)]}
    assert call(folder, input=["1"]) == call(folder, "number:y", input=[1.0]) == expected


def test_scaffold_saver_and_local_init_op(trained, tmp_path):
    def model_fn(features, mode):
        renamed = v1.get_variable("renamed", initializer=0.0)
        local = v1.get_variable("local", initializer=0.0, collections=["local_variables"])
        scaffold = v1.train.Scaffold(
            saver=v1.train.Saver({"w": renamed}), local_init_op=local.assign(10.0)
        )
        return ifn.EstimatorSpec(mode, renamed * features["x"] + local, scaffold=scaffold)

    folder = ifn.Estimator(model_fn, trained.model_dir).export_saved_model(tmp_path, RAW)
    assert call(folder, x=[1.0]) == {"output": [weight_after(3) + 10]}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (lambda y: {"predictions": tf.py_function(abs, [y], tf.float32)}, "holds no Python"),
        (lambda y: {"predictions": y * v1.placeholder(tf.float32, [], "rate")}, "'rate'"),
        (lambda y: {"export_outputs": {"y": y}}, "ExportOutput"),
        (lambda y: {"export_outputs": {"y": ifn.export.RegressionOutput(y)}}, "serialized"),
        (lambda y: {"export_outputs": dict.fromkeys("ab", ifn.export.PredictOutput(y))}, "default"),
        (lambda y: {"export_outputs": {"y": ifn.export.ClassificationOutput(y, y)}}, "strings"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused(trained, tmp_path, fields, message):
    with pytest.raises(ifn.InputError, match=message):
        serving(trained, fields).export_saved_model(tmp_path, RAW)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"experimental_mode": "train"}, "needs labels in the mode 'train'"),
        ({"assets_extra": {"a": "no-such-file"}}, "must be a file"),
        ({"assets_extra": {"../a": __file__}}, "not inside"),
        ({"serving_input_receiver_fn": lambda: {}}, "must return a ServingInputReceiver"),
    ],
)
def test_bad_arguments(trained, tmp_path, arguments, message):
    with pytest.raises(ifn.InputError, match=message):
        trained.export_saved_model(tmp_path, **{"serving_input_receiver_fn": RAW, **arguments})


def test_a_failure_while_writing_leaves_nothing(trained, tmp_path):
    with pytest.raises(tf.errors.OpError):
        trained.export_saved_model(tmp_path, RAW, {"a": __file__, "a/b": __file__})
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:.*untrained")
def test_an_untrained_model_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        ifn.Estimator(line_model(), tmp_path).export_saved_model(tmp_path, RAW)


LOAD = """
    import json, sys
    sys.modules["inputfns"] = None
    import tensorflow as tf
    raw, parsing = map(tf.saved_model.load, sys.argv[1:])
    examples = [tf.train.Example(), tf.train.Example()]
    for example, word in zip(examples, [b"b", b"z"]):
        example.features.feature["word"].bytes_list.value.append(word)
    serialized = tf.constant([example.SerializeToString() for example in examples])
    results = [
        raw.signatures["serving_default"](word=tf.constant(["b", "z"])),
        parsing.signatures["serving_default"](examples=serialized),
    ]
    print(json.dumps([result["output"].numpy().tolist() for result in results]))
"""


@pytest.mark.slow
def test_tables_and_keras_layers_load_without_inputfns(tmp_path):
    vocabulary = tmp_path / "words.txt"
    vocabulary.write_text("a\nb\nc\n")

    def model_fn(features, mode):
        lines = tf.lookup.TextFileInitializer(str(vocabulary), tf.string, -2, tf.int64, -1)
        ids = tf.lookup.StaticHashTable(lines, 3).lookup(features["word"])
        layers, training = tf.keras.layers, mode == ifn.ModeKeys.TRAIN
        hidden = layers.BatchNormalization()(tf.one_hot(ids, 4), training=training)
        y = layers.Dense(1)(layers.Dropout(0.1)(hidden, training=training))[:, 0]
        loss = tf.reduce_mean((y - 1) ** 2)
        step = v1.train.GradientDescentOptimizer(0.1).minimize(loss, v1.train.get_global_step())
        return ifn.EstimatorSpec(mode, y, loss, step)

    def words():
        return tf.data.Dataset.from_tensors({"word": ["b", "z"]})

    estimator = ifn.Estimator(model_fn, tmp_path / "run").train(words)
    expected = list(estimator.predict(words))
    raw = ifn.export.build_raw_serving_input_receiver_fn({"word": tf.constant(["a"])})
    parsing = ifn.export.build_parsing_serving_input_receiver_fn(
        {"word": tf.io.FixedLenFeature([], tf.string)}
    )
    folders = [estimator.export_saved_model(tmp_path / "out", fn).decode() for fn in (raw, parsing)]
    vocabulary.unlink()
    shutil.rmtree(tmp_path / "run")
    result = run_python(LOAD, *folders)
    assert result.returncode == 0, result.stderr
    assert expected[0] != expected[1]
    np.testing.assert_allclose(json.loads(result.stdout), [expected] * 2, rtol=1e-5)


@pytest.mark.skipif(not hasattr(tf, "estimator"), reason="needs tf.estimator")
def test_signatures_equal_those_of_tf_estimator(trained, tmp_path):
    def exported(api):
        def model_fn(features, mode):
            y = v1.get_variable("w", initializer=0.0) * features["x"]
            return api.EstimatorSpec(mode, y, **heads(y, api.export))

        spec = {"x": tf.io.FixedLenFeature([], tf.float32)}
        receiver_fn = api.export.build_parsing_serving_input_receiver_fn(spec)
        estimator = api.Estimator(model_fn, trained.model_dir)
        folder = estimator.export_saved_model(str(tmp_path / api.__name__), receiver_fn)
        with v1.Session(graph=tf.Graph()) as session:
            return dict(v1.saved_model.load(session, ["serve"], folder).signature_def)

    assert exported(ifn) == exported(tf.estimator)
