"""An op that calls functions can be given one more output. test_lookups.py has each kind of op."""

import numpy as np
import tensorflow as tf

from controller.compat import calls_private


def test_a_call_gains_an_output_and_its_function_does_not():
    double = tf.function(lambda x: 2 * x).get_concrete_function(tf.TensorSpec([]))

    @tf.function(autograph=False)
    def call(x):
        op = double(x).op
        assert len(calls_private.callees_of(op)) == 1
        return calls_private.add_output(op, lambda outputs, one: outputs[0] + one, np.float32(1))

    assert call(tf.constant(3.0)) == 7
    assert len(double.function_def.signature.output_arg) == 1


def test_a_function_that_tensorflow_may_swap_is_left_alone():
    double = tf.function(lambda x: 2 * x, experimental_attributes={"api_implements": "double"})
    graph = tf.function(lambda x: double(x)).get_concrete_function(tf.TensorSpec([])).graph
    (op,) = (each for each in graph.get_operations() if each.type == "PartitionedCall")
    assert not calls_private.callees_of(op)
