"""What programs for `tf.contrib.learn` need."""
