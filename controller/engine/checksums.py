"""Checksums of exact values, at about the speed of reading them."""

import itertools
from collections.abc import Iterable

import google_crc32c
import tensorflow as tf

from controller.cluster.devices import is_host
from controller.compat import tf_private

_MAX_SMALL_ELEMENTS = 1 << 16


class Checksum:
    """Of the same variables, again and again."""

    def __init__(self, variables: Iterable[tf.Variable]) -> None:
        small: list[tf.Variable] = []
        self._others: list[tf.Variable] = []  # Reading these with the rest might copy them.
        for each in variables:
            is_small = (each.shape.num_elements() or 0) <= _MAX_SMALL_ELEMENTS
            (small if is_small and is_host(each.device) else self._others).append(each)
        self._read_small = tf_private.reader_of(small)

    def __call__(self) -> str:
        others = map(tf_private.read_to_host, self._others)
        return f"{of_tensors(itertools.chain(self._read_small(), others)):08x}"


def of_tensors(tensors: Iterable[tf.Tensor]) -> int:
    """They must be on the host."""
    checksum = 0
    for each in tensors:
        content = tf.io.serialize_tensor(each).numpy() if each.dtype == tf.string else each
        checksum = google_crc32c.extend(checksum, content)
    return checksum
