"""Our export of all modes, and our `add_metrics`, give what tf.estimator's give."""

import tempfile

import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import inputfns as ifn
from tests.estimator.models import line_data, line_model


def outcome(api):
    model = api.Estimator(line_model(api=api), tempfile.mkdtemp(dir=".")).train(line_data(3))
    with tf.Graph().as_default():
        like = tf.compat.v1.placeholder(tf.float32, [None])
        labelled = api.experimental.build_raw_supervised_input_receiver_fn({"x": like}, like)
        raw = api.export.build_raw_serving_input_receiver_fn({"x": like})
    receivers = {"infer": raw, "eval": labelled, "train": labelled}
    folder = model.experimental_export_all_saved_models(tempfile.mkdtemp(dir="."), receivers)
    with open(folder + b"/saved_model.pb", "rb") as file:
        graphs = SavedModel.FromString(file.read()).meta_graphs
    more = api.add_metrics(model, lambda labels: {"y": tf.compat.v1.metrics.mean(labels)})
    return more.evaluate(line_data(1)), [
        (
            list(graph.meta_info_def.tags),
            "saved_model_train_op" in graph.collection_def,
            {
                name: (each.method_name, sorted(each.inputs), sorted(each.outputs))
                for name, each in graph.signature_def.items()
            },
        )
        for graph in graphs
    ]


ours, theirs = outcome(ifn), outcome(tf.estimator)
assert ours == theirs, f"\n{ours}\n{theirs}"
print(len(ours[1]), "graphs")
