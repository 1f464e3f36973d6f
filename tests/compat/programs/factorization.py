"""Both classes of `tf.contrib.factorization`."""

import numpy as np
import tensorflow as tf
from tensorflow.contrib.factorization.python.ops import factorization_ops

MATRIX = np.float32([[1, 0, 2], [0, 3, 0], [2, 0, 4], [0, 1, 1]])
WALS = tf.contrib.factorization.WALSMatrixFactorization


def sparse(matrix):
    return tf.SparseTensor(np.argwhere(matrix), matrix[matrix != 0], matrix.shape)


def input_fn():
    return {WALS.INPUT_ROWS: sparse(MATRIX), WALS.INPUT_COLS: sparse(MATRIX.T)}, None


estimator = WALS(4, 3, 3, regularization_coeff=1e-4, model_dir="run")
estimator.fit(input_fn=input_fn, steps=20)
product = estimator.get_row_factors()[0] @ estimator.get_col_factors()[0].T
np.testing.assert_allclose(product, MATRIX, atol=0.05)

model = factorization_ops.WALSModel(4, 3, 3, regularization=1e-4)
rows, cols = model.update_row_factors(sparse(MATRIX)), model.update_col_factors(sparse(MATRIX))
with tf.Session() as session:
    session.run(model.initialize_op)
    session.run(model.worker_init)
    for _ in range(10):
        for op in (model.row_update_prep_gramian_op, model.initialize_row_update_op, rows[1]):
            session.run(op)
        for op in (model.col_update_prep_gramian_op, model.initialize_col_update_op, cols[1]):
            session.run(op)
    product = model.row_factors[0].eval() @ model.col_factors[0].eval().T
np.testing.assert_allclose(product, MATRIX, atol=0.05)
print("factorized")
