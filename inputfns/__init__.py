"""Fast, exact input for TensorFlow, with an Estimator and WALS matrix factorization.

Names load on first use, so that importing this package loads neither TensorFlow, Numba nor Dask.
`__init__.pyi` lists them, with the module that each comes from. The public calls are at this level:

    factories.py           `parquet_input_fn` and the other factories, and `mix`
    input_fn.py            `InputFn`, which they return
    vocabulary.py          `Vocabulary` and `vocabularies`
    statistics.py          `column_stats` and `standardize`
    fitting.py             `fit`
    predicting.py          `predict`
    public_estimator.py    `Estimator` and `add_metrics`
    errors.py              the exceptions
    command_line.py        the command `inputfns`

`experimental.py`, `export.py` and `inputs.py` offer names under the paths that `tf.estimator` had.
The work is done in the subpackages, of which docs/contributing.md has a map.
"""

import lazy_loader as _lazy_loader

from inputfns.support import keras_weights as _keras_weights

__version__ = "0.2.0.dev0"

__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)

# `Estimator.from_graph` must know which Keras weight each variable of a graph belongs to. That
# graph is built before any call of ours, so the noting begins at import.
_keras_weights.note_weights_from_now_on()
