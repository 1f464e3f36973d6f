"""`tf.contrib.factorization`."""

from inputfns.wals.estimator import WALSMatrixFactorization
from inputfns.wals.graph.model import WALSModel

__all__ = ["WALSMatrixFactorization", "WALSModel"]
