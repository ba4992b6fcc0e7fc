"""Reads sources as training and evaluation do, to compare them."""

import numpy as np
import tensorflow as tf

from controller.data import pipelines
from controller.data import source as sources
from controller.fingerprints import inputs


def stream(source, batch_size=4, seed=1):
    return pipelines.Stream(source, sources.each_once_an_epoch(source), batch_size, seed)


def whole(source):
    """Returns all the examples as one batch of arrays."""
    return tf.nest.map_structure(np.array, pipelines.read_batch_of_pass(source, len(source), 0))


def assert_same_batches(source, reference):
    assert len(source) == len(reference)
    found = next(iter(stream(source).batches(3))), whole(source)
    expected = stream(reference).read(3, 1), whole(reference)
    tf.nest.assert_same_structure(found, expected)
    for one, other in zip(tf.nest.flatten(found), tf.nest.flatten(expected), strict=True):
        np.testing.assert_array_equal(np.array(one), np.array(other), strict=True)


def fingerprint(source):
    return inputs.of_source(source).fingerprint.examples
