"""What `tf.contrib.framework` has beyond `tf_slim`."""

import tensorflow as tf

__all__ = [
    "argsort",
    "init_from_checkpoint",
    "is_tensor",
    "list_variables",
    "load_checkpoint",
    "load_variable",
    "nest",
    "sort",
]

argsort, is_tensor, nest, sort = tf.argsort, tf.is_tensor, tf.nest, tf.sort
init_from_checkpoint = tf.compat.v1.train.init_from_checkpoint
list_variables = tf.train.list_variables
load_checkpoint = tf.train.load_checkpoint
load_variable = tf.train.load_variable
