"""Checksums of exact values, at about the speed of reading them."""

from collections.abc import Iterable

import google_crc32c
import tensorflow as tf

from controller.compat import tf_private


def of_variables(variables: Iterable[tf.Variable]) -> int:
    return of_tensors(map(tf_private.read_to_host, variables))


def of_tensors(tensors: Iterable[tf.Tensor]) -> int:
    """They must be on the host."""
    checksum = 0
    for each in tensors:
        content = tf.io.serialize_tensor(each).numpy() if each.dtype == tf.string else each
        checksum = google_crc32c.extend(checksum, content)
    return checksum
