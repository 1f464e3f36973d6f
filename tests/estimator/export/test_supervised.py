import pytest
import tensorflow as tf

import inputfns as ifn
from tests.estimator.models import line_data, line_model, v1, weight_after

ROW = tf.TensorSpec([None])
RAW = ifn.export.build_raw_serving_input_receiver_fn({"x": ROW})
LABELLED = ifn.experimental.build_raw_supervised_input_receiver_fn({"x": ROW}, ROW)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return ifn.Estimator(line_model(), tmp_path_factory.mktemp("run")).train(line_data(3))


def test_one_export_trains_evaluates_and_serves(trained, tmp_path):
    receivers = {"infer": RAW, "eval": LABELLED, "train": LABELLED}
    folder = trained.experimental_export_all_saved_models(tmp_path, receivers).decode()
    x, y = tf.constant([1.0, 2.0]), tf.constant([2.0, 4.0])
    served = tf.saved_model.load(folder, ["serve"]).signatures["serving_default"](x=x)
    assert served["y"].numpy() == pytest.approx([weight_after(3), 2 * weight_after(3)])
    judged = tf.saved_model.load(folder, ["eval"]).signatures["eval"](x=x, label=y)
    expected = trained.evaluate(line_data(1))
    assert judged["loss"].numpy() == expected["loss"]
    assert judged["metrics/mae/update_op"].numpy() == expected["mae"]
    with v1.Session(graph=tf.Graph()) as session:
        inputs = v1.saved_model.load(session, ["train"], folder).signature_def["train"].inputs
        feed = {inputs["x"].name: [1, 2], inputs["label"].name: [2, 4]}
        session.run(v1.get_collection("saved_model_train_op"), feed)
        assert session.run(v1.trainable_variables()) == pytest.approx([weight_after(4)])


def test_a_mode_with_labels_needs_a_supervised_receiver(trained, tmp_path):
    with pytest.raises(ifn.InputError, match=r"\nUse .*build_raw_supervised_input_receiver_fn"):
        trained.export_saved_model(tmp_path, RAW, experimental_mode="eval")
    folder = trained.export_saved_model(tmp_path, LABELLED, experimental_mode="eval")
    assert list(tf.saved_model.load(folder, ["eval"]).signatures) == ["eval"]


def test_modes_with_variables_of_their_own_are_exported_alone(trained, tmp_path):
    def model_fn(features, labels, mode):
        if mode == "eval":
            return ifn.EstimatorSpec(mode, loss=tf.reduce_mean(labels))
        return line_model()(features, labels, mode)

    estimator, receivers = ifn.Estimator(model_fn, trained.model_dir), {"eval": LABELLED}
    with pytest.raises(ifn.InputError, match=r"'infer' has variables .*'w'.\nExport each mode"):
        estimator.experimental_export_all_saved_models(tmp_path, receivers | {"infer": RAW})
    assert not list(tmp_path.iterdir())
    assert tf.saved_model.load(estimator.export_saved_model(tmp_path, RAW)).signatures


def test_features_and_labels_need_different_names():
    build = ifn.experimental.build_raw_supervised_input_receiver_fn
    with pytest.raises(ifn.InputError, match=r"both have 'x'.\nRename one"):
        build({"x": ROW}, {"x": ROW})
    with tf.Graph().as_default():
        receiver = build(ROW, {"y": ROW}, 3)()
    assert receiver.receiver_tensors == {"feature": receiver.features, **receiver.labels}
    assert receiver.features.shape == [3]
