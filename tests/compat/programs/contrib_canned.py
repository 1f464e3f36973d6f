"""contrib's canned models, columns, monitors and exports, beside figures recorded on 1.15."""

import numpy as np
import tensorflow as tf

layers, learn = tf.contrib.layers, tf.contrib.learn
x = np.random.RandomState(0).rand(20, 4)
rows = [f"{','.join(map(str, each))},{int(each[0] > 0.5)}" for each in x]
with open("with.csv", "w") as file:
    file.write("\n".join(["20,4,no,yes", *rows]))
with open("without.csv", "w") as file:
    file.write("\n".join(rows))
table = learn.datasets.base.load_csv_with_header("with.csv", np.int, np.float)
np.testing.assert_equal(
    learn.datasets.base.load_csv_without_header("without.csv", int, float), table
)
np.testing.assert_equal(table.data, x)
matrix = [layers.real_valued_column("", dimension=4)]

linear = learn.LinearRegressor(matrix, config=learn.RunConfig(master="")).fit(x, x[:, 0], steps=5)
np.testing.assert_allclose(linear.evaluate(x, x[:, 0])["loss"], 0.046290897, rtol=1e-4)
assert linear.predict(x, as_iterable=False).shape == (20,)
three = learn.LinearClassifier(matrix, n_classes=3).fit(x, np.arange(20) % 3, steps=3)
np.testing.assert_allclose(three.evaluate(x, np.arange(20) % 3)["loss"], 1.0839512, rtol=1e-4)

recall = learn.MetricSpec(tf.contrib.metrics.streaming_recall, learn.PredictionKey.CLASSES)
monitor = learn.monitors.ValidationMonitor(
    x, 1 - table.target, every_n_steps=20, metrics={"r": recall}, early_stopping_rounds=40
)
config = learn.RunConfig(save_checkpoints_steps=20, tf_random_seed=0)
deep = learn.DNNClassifier([8], matrix, config=config, gradient_clip_norm=5.0)
deep.fit(x, table.target, steps=2000, monitors=[monitor])
assert monitor.early_stopped and "r" in monitor.best_metrics
assert deep.get_variable_value("global_step") < 500
assert len(list(deep.predict(input_fn=lambda: x[:2]))) == 2
chances = np.array(list(deep.predict_proba(x)))
assert list(deep.predict(x)) == list(chances.argmax(1))

colour = layers.sparse_column_with_keys("colour", ["red", "blue"])
shop = layers.sparse_column_with_hash_bucket("shop", 20)
size = layers.real_valued_column("size")
crossed = layers.crossed_column([colour, shop, layers.bucketized_column(size, [1.5])], int(1e3))
columns = {
    "linear_feature_columns": [
        colour,
        crossed,
        layers.sparse_column_with_integerized_feature("n", 4),
    ],
    "dnn_feature_columns": [size, layers.embedding_column(shop, 2), layers.one_hot_column(colour)],
    "dnn_hidden_units": [4],
}


def constants():
    colours = tf.SparseTensor([[n, 0] for n in range(4)], ["red", "blue"] * 2, [4, 1])
    features = {"colour": colours, "shop": tf.constant(list("aabb")), "size": tf.ones([4])}
    return features | {"n": tf.zeros([4, 1], tf.int64)}, tf.constant([0, 1, 1, 0])


both = learn.DNNLinearCombinedClassifier(**columns).fit(input_fn=constants, steps=100)
assert both.evaluate(input_fn=constants, steps=1)["accuracy/threshold_0.500000_mean"] == 1
assert list(both.predict(input_fn=constants)) == [0, 1, 1, 0]
for model in learn.DNNLinearCombinedRegressor(**columns), learn.DNNRegressor([4], [size]):
    model.fit(input_fn=constants, steps=100)
    assert abs(model.predict_scores(input_fn=constants, as_iterable=False).mean() - 0.5) < 0.1

serving = learn.utils.input_fn_utils.build_default_serving_input_fn({"size": tf.ones([1])})
served = tf.contrib.predictor.from_saved_model(
    model.export_savedmodel("export", serving), "predict"
)
assert abs(served({"size": [1.0]})["predictions"][0, 0] - 0.5) < 0.1
served = tf.contrib.predictor.from_contrib_estimator(model, serving)
assert served({"size": [1.0]})["scores"].shape == (1,)
served = tf.contrib.predictor.from_contrib_estimator(
    three,
    lambda: learn.InputFnOps(rows := tf.placeholder(tf.float32, [None, 4]), None, {"x": rows}),
)
assert served({"x": x})["probabilities"].shape == (20, 3)
print("canned")
