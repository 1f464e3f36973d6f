"""Kind (a): a Session, placeholders and layers."""

import numpy as np
import tensorflow as tf
import tensorflow.contrib.slim as slim
from tensorflow.contrib.layers import xavier_initializer
from tensorflow.train import AdamOptimizer

tf.flags.DEFINE_integer("steps", 1, "")


def main(_):
    words, topics = tf.placeholder(tf.int32, [None, 3]), tf.placeholder(tf.int64, [None])
    vectors = tf.contrib.layers.embed_sequence(words, vocab_size=6, embed_dim=4)
    assert vectors.shape[2].value == 4
    hidden = slim.fully_connected(slim.flatten(vectors), 8, normalizer_fn=slim.batch_norm)
    hidden = tf.nn.dropout(hidden, keep_prob=1.0)
    logits = tf.layers.dense(hidden, 2, kernel_initializer=xavier_initializer())
    step = AdamOptimizer(0.1).minimize(tf.losses.sparse_softmax_cross_entropy(topics, logits))
    feed = {words: np.array([[0, 1, 2], [2, 1, 1], [3, 4, 5], [5, 5, 3]]), topics: [0, 0, 1, 1]}
    with tf.Session() as session:
        tf.global_variables_initializer().run()
        for _ in range(tf.flags.FLAGS.steps):
            session.run(step, feed)
        print(tf.global_variables()[0].op.name, tf.argmax(logits, 1).eval(feed))


if __name__ == "__main__":
    tf.app.run()
