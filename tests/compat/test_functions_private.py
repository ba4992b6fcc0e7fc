"""The private API by which a traced function is run with other kernels and optimisations."""

import gc

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

from controller.compat import functions_private

needs_onednn = pytest.mark.skipif(
    not functions_private.has_onednn_kernel("Conv2D") or functions_private.is_onednn_on(),
    reason="TensorFlow has no oneDNN here, or uses it by itself",
)
IMAGES = tf.constant(np.random.default_rng(0).normal(size=(2, 5, 5, 3)), tf.float32)


def traced(function, *arguments):
    return tf.function(function, autograph=False).get_concrete_function(*arguments)


def ops_run(function, *arguments):
    """Returns the types of op that the runtime ran for a call, and the call's result."""
    context.enable_run_metadata()
    result = function(*arguments)
    graphs_run = context.export_run_metadata().function_graphs
    context.disable_run_metadata()
    return {node.op for each in graphs_run for node in each.post_optimization_graph.node}, result


def convolve(images, padding="SAME"):
    return tf.nn.conv2d(images, tf.ones([3, 3, 3, 3], images.dtype) / 9, 1, padding)


@pytest.mark.parametrize(
    ("passes", "is_optimised"),
    [(None, True), ((), False), (["arithmetic", "dependency"], True), (["loop"], False)],
)
def test_grappler_makes_the_passes_that_it_is_given(passes, is_optimised):
    one = tf.constant(1.0)
    function = functions_private.variant(traced(lambda x: tf.negative(-x), one), passes=passes)
    ops, result = ops_run(function, one)
    assert ("Neg" not in ops, float(result)) == (is_optimised, 1.0)


@needs_onednn
def test_onednn_runs_the_ops_within_calls_loops_and_conditions():
    def nested(images):
        called = tf.function(convolve, autograph=False)
        branch = tf.cond(images[0, 0, 0, 0] > 0, lambda: called(images), lambda: convolve(images))
        return tf.while_loop(lambda n, _: n < 2, lambda n, x: (n + 1, convolve(x)), (0, branch))[1]

    function = traced(nested, IMAGES)
    ops, found = ops_run(functions_private.variant(function, onednn_ops={"Conv2D"}), IMAGES)
    usual_ops, expected = ops_run(function, IMAGES)
    assert {op for op in ops if "Conv" in op} == {"_MklNativeConv2D"}
    assert {op for op in usual_ops if "Conv" in op} == {"Conv2D"}
    np.testing.assert_allclose(found, expected, atol=1e-5)


@needs_onednn
@pytest.mark.parametrize(
    "unsuited",
    [
        lambda images: convolve(tf.cast(images, tf.float64)),
        lambda images: convolve(images, [[0, 0], [1, 2], [0, 1], [0, 0]]),
        tf.function(convolve, jit_compile=True, autograph=False),
        lambda images: convolve(images[images[:, 0, 0, 0] > 9], "VALID"),
    ],
)
def test_onednn_is_kept_from_what_does_not_suit_it(unsuited):
    function = traced(lambda images: unsuited(images), IMAGES)
    ops, found = ops_run(functions_private.variant(function, onednn_ops={"Conv2D"}), IMAGES)
    assert "_MklNativeConv2D" not in ops
    np.testing.assert_array_equal(found, function(IMAGES))


@needs_onednn
def test_a_variant_names_the_line_that_failed_and_leaves_the_runtime_when_freed():
    def checked(images):
        return tf.debugging.check_numerics(convolve(images), "the marked line")

    function = functions_private.variant(traced(checked, IMAGES), onednn_ops={"Conv2D"})
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"line \d+, in checked"):
        function(IMAGES * np.inf)
    name = function._inference_function.name
    assert context.context().has_function(name)
    del function
    gc.collect()
    assert not context.context().has_function(name)


@needs_onednn
def test_onednn_is_kept_from_an_empty_batch():
    function = traced(lambda images: convolve(images, "VALID"), tf.TensorSpec([None, 5, 5, 3]))
    function = functions_private.variant(function, onednn_ops={"Conv2D"})
    assert function(IMAGES[:0]).shape == (0, 3, 3, 3)


@pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="This build has no GPU kernels.")
def test_a_gpu_has_kernels_for_some_dtypes_only():
    with tf.Graph().as_default():
        single, double = (
            tf.raw_ops.Bincount(arr=[0], size=1, weights=tf.ones([1], dtype)).op
            for dtype in (tf.float32, tf.float64)
        )
    assert functions_private.has_gpu_kernel(single)
    assert not functions_private.has_gpu_kernel(double)
