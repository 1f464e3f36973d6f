"""What programs for `tf.contrib.learn` need.

- `arrays.py` turns the arguments `x=` and `y=` into an input_fn.
- `model_fn_ops.py` has `ModelFnOps` and `MetricSpec`.
- `sk_compat.py` has `SKCompat`, which takes and returns arrays.
"""
