"""Runs programs for `tf.estimator`, or for TensorFlow 1, unedited. It acts only when called.

These modules put the old names back:

    installing.py         `install`, which `__main__.py` calls before it runs a program
    estimator_wheel.py    attaches Google's last wheel as `tf.estimator`
    tensorflow_1.py       gives the user's `import tensorflow` TensorFlow 1's names
    moved_names.py        private names of TensorFlow, and NumPy's old aliases
    contrib.py            makes the modules of `tf.contrib`, from the table in `contrib_names.py`
    orca.py               makes the modules of `zoo.orca` and `bigdl.orca`
    absent.py             the error for a name that cannot be restored

The others supply what no installed package has. They keep most of the original arguments, even some
that have no effect here, so that old calls still work.

    contrib.learn         learn, canned, datasets, experiment, exports, monitors, text
    contrib.layers        layers, columns
    the rest of contrib   data, extenders, factorization, hparams, lookup, predictor
    Orca                  orca_context, orca_data, orca_estimator
"""

from inputfns.compat.installing import install

__all__ = ["install"]
