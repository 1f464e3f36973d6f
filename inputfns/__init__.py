"""Fast, exact input for TensorFlow, with an Estimator and WALS matrix factorization.

Names load on first use, so that importing this package loads neither TensorFlow, Numba nor Dask.
"""

import lazy_loader as _lazy_loader

from inputfns.support import keras_weights as _keras_weights

__version__ = "0.2.0.dev0"

__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)

_keras_weights.note_weights_from_now_on()
