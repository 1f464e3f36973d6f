"""A recommender as Orca's users wrote them. Its argument is the number of nodes."""

import sys

import bigdl.orca.data.pandas
import numpy as np
import pytest
import tensorflow as tf
from zoo.orca import OrcaContext, init_orca_context, stop_orca_context
from zoo.orca.data import SharedValue, XShards
from zoo.orca.data.pandas import read_csv
from zoo.orca.learn.tf.estimator import Estimator
from zoo.orca.learn.trigger import EveryEpoch

with pytest.raises(ValueError, match=r"distributed\.Client"):
    init_orca_context(cluster_mode="yarn-client")
OrcaContext.log_output = True
init_orca_context(cluster_mode="local", cores=1, memory="1g", num_nodes=int(sys.argv[1]))
with open("ratings.dat", "w") as file:
    file.writelines(f"{u}:{i}:{1 + (u + i) % 2}:99\n" for u in range(10) for i in range(12))
names, types = ["user", "item", "label"], {0: np.int32, 1: np.int32, 2: np.int32}
data = read_csv("ratings.dat", sep=":", header=None, names=names, usecols=[0, 1, 2], dtype=types)
assert isinstance(data, XShards) and bigdl.orca.data.pandas.read_csv is read_csv
data = data.transform_shard(lambda t, low: t.assign(label=t["label"] - low.value), SharedValue(1))
data = data.repartition(2)


def new_estimator(**options):
    user, item, label = (tf.placeholder(tf.int32, [None]) for _ in range(3))
    embed = tf.contrib.layers.embed_sequence
    logits = tf.layers.dense(embed(user, 10, 4) * embed(item, 12, 4), 2)
    loss, optimizer = (
        tf.losses.sparse_softmax_cross_entropy(label, logits),
        tf.train.AdamOptimizer(0.05),
    )
    optimizer.minimize(loss)
    graph = {"inputs": [user, item], "labels": [label], "outputs": [tf.argmax(logits, 1)]}
    estimator = Estimator.from_graph(**graph, loss=loss, optimizer=optimizer, model_dir=".")
    return estimator, lambda session: session.run(loss, {user: [3], item: [4], label: [1]})


columns = {"feature_cols": ["user", "item"], "label_cols": ["label"]}
first, loss_in = new_estimator()
assert loss_in(first.sess) > 0.3
first.fit(data, epochs=6, batch_size=12, checkpoint_trigger=EveryEpoch(), **columns)
trained = first.evaluate(data, **columns)["loss"]
assert trained < 0.1 and loss_in(first.sess) < 0.1
first.save_tf_checkpoint("saved/model")
first.sess.close()
pairs = XShards.partition({"x": (np.array([3, 4]), np.array([4, 4]))}, 2)
assert [each["prediction"].item() for each in first.predict(pairs).collect()] == [1, 0]

for restore in "load_orca_checkpoint", "a saver":
    tf.reset_default_graph()
    later, loss_in = new_estimator()
    assert loss_in(later.sess) > 0.3
    if restore == "a saver":
        tf.train.Saver().restore(later.sess, "saved/model")
    else:
        with pytest.raises(ValueError, match="It has"):
            later.load_orca_checkpoint(".", 99)
        later.load_orca_checkpoint(".", 20)
        assert later.evaluate(data, **columns)["loss"] > trained
        later.load_orca_checkpoint(".")
    assert later.evaluate(data, **columns)["loss"] == pytest.approx(trained)
    later.shutdown()
stop_orca_context()
print("recommended")
