"""Computes checksums of exact values, at about the speed of reading them."""

import itertools
from collections.abc import Iterable

import google_crc32c
import tensorflow as tf

from controller.cluster.devices import is_host
from controller.compat import tf_private

_MAX_SMALL_ELEMENTS = 1 << 16


class Checksum:
    """Returns a checksum of the same variables' current values each time that it is called."""

    def __init__(self, variables: Iterable[tf.Variable]) -> None:
        small: list[tf.Variable] = []
        self._others: list[tf.Variable] = []  # Reading these with the rest might copy them.
        for variable in variables:
            is_small = (variable.shape.num_elements() or 0) <= _MAX_SMALL_ELEMENTS
            if is_small and is_host(variable.device):
                small.append(variable)
            else:
                self._others.append(variable)
        self._read_small = tf_private.reader_of(small)

    def __call__(self) -> str:
        others = map(tf_private.read_to_host, self._others)
        checksum = of_tensors(itertools.chain(self._read_small(), others))
        return f"{checksum:08x}"


def of_tensors(tensors: Iterable[tf.Tensor]) -> int:
    """Returns one checksum of all the tensors, which must be on the host."""
    checksum = 0
    for tensor in tensors:
        content = tf.io.serialize_tensor(tensor).numpy() if tensor.dtype == tf.string else tensor
        checksum = google_crc32c.extend(checksum, content)
    return checksum
