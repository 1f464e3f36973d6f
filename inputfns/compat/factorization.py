"""`tf.contrib.factorization`, whose two WALS classes are this package's own."""

from inputfns.wals.estimator import WALSMatrixFactorization
from inputfns.wals.graph.model import WALSModel

__all__ = ["WALSMatrixFactorization", "WALSModel"]
