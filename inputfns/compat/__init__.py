"""Runs programs for `tf.estimator`, or for TensorFlow 1, unedited. It acts only when called."""

from inputfns.compat.installing import install

__all__ = ["install"]
