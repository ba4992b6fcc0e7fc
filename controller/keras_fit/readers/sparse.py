"""Converts SciPy's sparse matrices, which Keras takes wherever it takes arrays."""

import numpy as np
import tensorflow as tf

from controller.types import Nest


def is_scipy_matrix(value: object) -> bool:
    return hasattr(value, "tocoo")


def converted(value: Nest) -> Nest:
    """Returns a SciPy matrix as a SparseTensor, and anything else as it is."""
    if not is_scipy_matrix(value):
        return value
    cells = value.tocoo()
    indices = np.stack([cells.row, cells.col], axis=1).astype(np.int64)
    return tf.sparse.reorder(tf.SparseTensor(indices, cells.data, cells.shape))
