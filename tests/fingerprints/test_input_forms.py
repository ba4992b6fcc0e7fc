"""The type and the form of an input count only where the graph computes with them as they are."""

import pytest
import tensorflow as tf

from controller.fingerprints import graphs

VECTOR = tf.TensorSpec([None], tf.int64)
COLUMN = tf.TensorSpec([None, 1], tf.int64)


def digest(reform, labels_spec):
    def errors(labels, outputs):
        return tf.cast(reform(labels), tf.float32) - outputs

    function = tf.function(errors, autograph=False)
    traced = function.get_concrete_function(labels_spec, tf.TensorSpec([None, 1]))
    return graphs.describe(traced, {}).whole


def test_the_first_value_of_a_vector_is_not_the_vector():
    assert digest(lambda labels: labels[..., 0], VECTOR) != digest(tf.identity, VECTOR)


def test_a_vector_and_a_column_differ_since_they_broadcast_differently():
    assert digest(tf.identity, VECTOR) != digest(tf.identity, COLUMN)


@pytest.mark.parametrize(
    ("reform", "given", "result"),
    [
        (lambda labels: tf.squeeze(labels, -1), COLUMN, VECTOR),
        (lambda labels: labels[:, 0], COLUMN, VECTOR),
        (lambda labels: tf.reshape(labels, [-1]), COLUMN, VECTOR),
        (lambda labels: tf.reshape(labels, [-1, 1]), VECTOR, COLUMN),
        (lambda labels: tf.expand_dims(labels, 1), VECTOR, COLUMN),
        (tf.identity, tf.TensorSpec([None], tf.uint8), VECTOR),
    ],
)
def test_an_input_counts_in_the_form_that_the_graph_gives_it(reform, given, result):
    assert digest(reform, given) == digest(tf.identity, result)


@pytest.mark.parametrize(
    "reform",
    [
        lambda labels: labels[0],
        lambda labels: labels[1:, 0],
        lambda labels: labels[::-1, 0],
        lambda labels: tf.cast(labels[:, 0], tf.int8),
    ],
)
def test_an_op_that_may_change_the_values_counts(reform):
    assert digest(reform, COLUMN) != digest(tf.identity, VECTOR)


def test_it_counts_that_a_column_is_reshaped_and_then_squeezed():
    def flattened(labels):
        return tf.squeeze(tf.reshape(labels + 1, [tf.shape(labels)[0], 1]), -1)

    assert digest(flattened, COLUMN) != digest(lambda labels: labels + 1, COLUMN)
