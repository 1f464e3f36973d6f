"""Each kind of `tf.estimator` model trains, resumes, evaluates, predicts and exports."""

import os
import sys

import numpy as np
import pandas as pd
import tensorflow as tf
from tensorflow import estimator

import inputfns as ifn

random = np.random.default_rng(0)
frame = pd.DataFrame({"size": random.normal(size=640).astype("f"), "id": np.arange(640)})
frame["kind"] = random.choice(["a", "b"], 640)
frame["good"] = (frame["size"] + (frame["kind"] == "a") > 0.5).astype(int)
frame.to_parquet("data.parquet")
DATA = ifn.parquet_input_fn("data.parquet", label="good", batch_size=32)

columns = tf.feature_column
size = columns.numeric_column("size")
kind = columns.categorical_column_with_vocabulary_list("kind", ["a", "b"])
deep = [size, columns.embedding_column(kind, 2)]
v1, legacy = tf.compat.v1, tf.keras.optimizers.legacy


def logits_of(features):
    inputs = v1.feature_column.input_layer(features, [size, columns.indicator_column(kind)])
    return v1.layers.dense(inputs, 1)


def with_head(features, labels, mode):
    logits, optimizer = logits_of(features), legacy.SGD(1.0)
    optimizer.iterations = v1.train.get_global_step()
    return estimator.BinaryClassHead().create_estimator_spec(
        features, mode, logits, labels, optimizer, v1.trainable_variables()
    )


def for_tpu(features, labels, mode, params):
    logits = logits_of(features)[:, 0]
    if mode == estimator.ModeKeys.PREDICT:
        return v1.estimator.tpu.TPUEstimatorSpec(mode, predictions={"logits": logits})
    loss = v1.losses.sigmoid_cross_entropy(labels, logits)
    step = v1.train.GradientDescentOptimizer(1.0).minimize(loss, v1.train.get_global_step())
    return v1.estimator.tpu.TPUEstimatorSpec(mode, loss=loss, train_op=step)


def from_keras(folder):
    inputs = {"size": tf.keras.Input((), name="size"), "id": tf.keras.Input((), name="id")}
    inputs["kind"] = tf.keras.Input((), dtype="string", name="kind")
    both = tf.stack([inputs["size"], tf.cast(tf.equal(inputs["kind"], "a"), tf.float32)], 1)
    model = tf.keras.Model(inputs, tf.keras.layers.Dense(1, "sigmoid")(both))
    model.compile(legacy.SGD(1.0), "binary_crossentropy")
    return tf.keras.estimator.model_to_estimator(model, model_dir=folder)


def dnn(folder, **more):
    return estimator.DNNClassifier([8], deep, folder, optimizer=lambda: legacy.Adam(0.05), **more)


MODELS = {
    "linear": lambda folder: estimator.LinearClassifier([size, kind], folder),
    "dnn": dnn,
    "wide and deep": lambda folder: estimator.DNNLinearCombinedClassifier(
        folder, [size, kind], lambda: legacy.Ftrl(0.5), deep, dnn_hidden_units=[4]
    ),
    "version 1": lambda folder: v1.estimator.DNNClassifier([8], deep, folder),
    "head": lambda folder: estimator.Estimator(with_head, folder),
    "keras": from_keras,
    "tpu": lambda folder: v1.estimator.tpu.TPUEstimator(
        for_tpu,
        config=v1.estimator.tpu.RunConfig(model_dir=folder),
        use_tpu=False,
        export_to_tpu=False,
        train_batch_size=32,
        eval_batch_size=32,
        predict_batch_size=32,
    ),
    "ours": lambda folder: ifn.Estimator(dnn(folder).model_fn, folder),
}


def check(name):
    seen = []

    def noted(fn):
        def note(ids):
            seen.extend(ids.tolist())
            return ids

        def input_fn(mode, config, params):
            features, labels = v1.data.make_one_shot_iterator(fn(None, mode, config)).get_next()
            ids = tf.ensure_shape(tf.numpy_function(note, [features["id"]], tf.int64), [None])
            with tf.control_dependencies([ids]):
                return features, tf.identity(labels)

        return input_fn

    train = DATA.replace(shuffle=True, resume=True, num_epochs=4)
    MODELS[name](name).train(noted(train), steps=7)
    model = MODELS[name](name).train(noted(train), steps=13)
    assert sorted(seen) == list(range(640)), name
    before = model.evaluate(DATA, steps=20)
    after = model.train(train, max_steps=80).evaluate(DATA, steps=20)
    assert after["global_step"] == 80
    per_row = 32 if name == "version 1" else 1
    assert after["loss"] < min(before["loss"], 0.4 * per_row), (name, before, after)
    predictions = list(model.predict(DATA))
    assert len(predictions) == 640
    first = {key: tf.constant(frame[key][:1].tolist()) for key in ("size", "kind")}
    first["id"] = tf.zeros(1)

    def receiver():
        inputs = {key: v1.placeholder(each.dtype, [None]) for key, each in first.items()}
        return estimator.export.ServingInputReceiver(inputs, inputs)

    loaded = tf.saved_model.load(os.fsdecode(model.export_saved_model("exports", receiver)))
    served = loaded.signatures.get("predict", loaded.signatures.get("serving_default"))(**first)
    key = "logits" if "logits" in served else next(iter(served))
    np.testing.assert_allclose(served[key][0], predictions[0][key], rtol=1e-5)
    print("checked", name)


if __name__ == "__main__":
    for each in sys.argv[1:]:
        check(each)
