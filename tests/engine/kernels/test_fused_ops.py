"""The fused ops give what Keras's own layers and optimizers give, to rounding."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from controller.compat import graphs
from controller.engine.kernels import batch_norm, updates
from tests.helpers import assert_close

BatchNorm = keras.layers.BatchNormalization


class OwnMoments(BatchNorm):
    def _moments(self, inputs, mask):
        mean, variance = super()._moments(inputs, mask)
        return mean, variance + 1


def with_momentum_in_a_variable():
    layer = BatchNorm()
    layer.momentum = tf.Variable(0.5, trainable=False)
    return layer


def normalized(make_layer, shape, patch, *, training=True, is_sized=False):
    """Returns the ops of a step through the layer, and its results and state after three."""
    layer, draws = make_layer(), np.random.default_rng(0)
    layer.build(shape)
    for weight in layer.weights:
        weight.assign(draws.uniform(0.5, 2, weight.shape))

    def step(inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = layer(inputs, training=training)
            loss = tf.reduce_mean(tf.sin(tf.cast(outputs, tf.float32)))
        return [outputs, *tape.gradient(loss, [inputs, *layer.trainable_weights])]

    with patch:
        spec = tf.TensorSpec([shape[0] if is_sized else None, *shape[1:]])
        traced = tf.function(step, autograph=False).get_concrete_function(spec)
    for _ in range(3):
        results = traced(tf.constant(draws.normal(3, 2, shape), tf.float32))
    values = [np.asarray(each, np.float32) for each in (*results, *layer.weights)]
    return graphs.ops_in(traced), dict(enumerate(values))


@pytest.mark.parametrize(
    ("make_layer", "shape", "options", "is_fused"),
    [
        (BatchNorm, (4, 3, 3, 5), {}, True),
        (BatchNorm, (4, 3, 3, 5), {"is_sized": True}, True),
        (BatchNorm, (4, 3, 3, 5), {"training": False}, True),
        (BatchNorm, (1, 2, 5), {}, True),
        (lambda: BatchNorm(axis=3, momentum=0.0), (2, 2, 1, 5), {}, True),
        (lambda: BatchNorm(momentum=1.0), (2, 2, 1, 5), {}, True),
        (lambda: BatchNorm(momentum=0.5, scale=False, center=False), (2, 4, 5), {}, True),
        (lambda: BatchNorm(trainable=False), (2, 4, 5), {}, True),
        (BatchNorm, (1, 1, 1, 5), {}, False),
        (BatchNorm, (4, 5), {}, False),
        (lambda: BatchNorm(axis=1), (4, 3, 3, 5), {}, False),
        (lambda: BatchNorm(epsilon=1e-7), (4, 3, 5), {}, False),
        (lambda: BatchNorm(synchronized=True), (4, 3, 5), {}, False),
        (lambda: BatchNorm(dtype="float64"), (4, 3, 5), {}, False),
        (OwnMoments, (4, 3, 5), {}, False),
        (with_momentum_in_a_variable, (4, 3, 5), {}, False),
    ],
)
def test_batch_norm_follows_keras(make_layer, shape, options, is_fused):
    ops, found = normalized(make_layer, shape, batch_norm.fusing(), **options)
    stock_ops, expected = normalized(make_layer, shape, contextlib.nullcontext(), **options)
    assert ("FusedBatchNormV3" in ops, "FusedBatchNormV3" in stock_ops) == (is_fused, False)
    assert_close(found, expected)


def test_batch_norm_computes_in_full_precision_and_returns_half():
    def make_layer():
        return BatchNorm(dtype="mixed_float16")

    ops, found = normalized(make_layer, (4, 3, 5), batch_norm.fusing())
    _, expected = normalized(make_layer, (4, 3, 5), contextlib.nullcontext())
    assert "FusedBatchNormV3" in ops
    assert_close(found, expected, tolerance=4e-3)


def test_batch_norm_leaves_out_what_a_mask_hides():
    layer = BatchNorm(momentum=0.0)
    layer.build((1, 3, 1))
    inputs = tf.constant([[[1.0], [3.0], [99.0]]])
    mask = tf.constant([[True, True, False]])
    with batch_norm.fusing():
        tf.function(lambda x: layer(x, training=True, mask=mask))(inputs)
    assert layer.moving_mean.numpy() == pytest.approx([2.0])


def test_a_gradient_penalty_goes_through_the_fused_batch_norm():
    layer = BatchNorm()
    layer.build((4, 3, 2))
    inputs = tf.constant(np.random.default_rng(0).normal(size=(4, 3, 2)), tf.float32)

    def gradient_of_penalty():
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                given = tf.identity(inputs)
                inner.watch(given)
                score = tf.reduce_sum(tf.sin(layer(given, training=True)))
            penalty = tf.reduce_sum(inner.gradient(score, given) ** 2)
        return outer.gradient(penalty, layer.trainable_weights)

    with batch_norm.fusing():
        found = tf.function(gradient_of_penalty, autograph=False)()
    np.testing.assert_allclose(found, gradient_of_penalty(), rtol=1e-4)


def updated(make_optimizer, library, *, is_fused, is_sparse):
    """Returns the ops of an update, and the weights and the optimizer's state after twenty."""
    make_variable = keras.Variable if library is keras else tf.Variable
    weights = [make_variable(np.full([4, 3], start, "float32")) for start in (1, -2)]
    optimizer, draws = make_optimizer(library.optimizers), np.random.default_rng(0)
    optimizer.build(weights)

    def update(gradients):
        first, second = tf.unstack(gradients)
        if is_sparse:  # One row is looked up twice, and two not at all.
            first = tf.IndexedSlices(first[:3], tf.constant([2, 0, 2]), tf.constant([4, 3]))
        optimizer.apply_gradients(zip([first, second], weights, strict=True))

    with updates.fusing([optimizer] if is_fused else []):
        traced = tf.function(update, autograph=False).get_concrete_function(tf.zeros([2, 4, 3]))
    for _ in range(20):
        traced(tf.constant(draws.normal(size=[2, 4, 3]), tf.float32))
    values = [each.numpy() for each in (*weights, *optimizer.variables)]
    return graphs.ops_in(traced), dict(enumerate(values))


def decaying(optimizers):
    return optimizers.schedules.ExponentialDecay(0.1, 5, 0.5)


@pytest.mark.parametrize("library", [keras, tf_keras])
@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize(
    ("make_optimizer", "op"),
    [
        (lambda module: module.Adam(0.1, clipvalue=1.0), "ResourceApplyAdam"),
        (lambda module: module.Adam(0.1, beta_1=0.0, use_ema=True), "ResourceApplyAdam"),
        (lambda module: module.AdamW(decaying(module), weight_decay=0.1), "ResourceApplyAdam"),
        (lambda module: module.SGD(decaying(module), momentum=0.9), "ResourceApplyKerasMomentum"),
        (lambda module: module.SGD(0.1, 0.5, nesterov=True), "ResourceApplyKerasMomentum"),
        (lambda module: module.Adam(0.1, amsgrad=True), None),
        (lambda module: type("Own", (module.Adam,), {})(0.1), None),
    ],
)
def test_updates_follow_keras(make_optimizer, op, library, is_sparse):
    ops, found = updated(make_optimizer, library, is_fused=True, is_sparse=is_sparse)
    _, expected = updated(make_optimizer, library, is_fused=False, is_sparse=is_sparse)
    assert {each for each in ops if each.startswith("ResourceApply")} == {op} - {None}
    assert_close(found, expected, tolerance=3e-5)


def test_an_optimizer_that_accumulates_is_fused_and_then_left_as_it_was():
    def make_optimizer(module):
        made.append(module.Adam(0.1, gradient_accumulation_steps=3))
        return made[-1]

    made = []
    ops, found = updated(make_optimizer, keras, is_fused=True, is_sparse=False)
    _, expected = updated(make_optimizer, keras, is_fused=False, is_sparse=False)
    assert "ResourceApplyAdam" in ops
    assert_close(found, expected, tolerance=3e-5)
    assert vars(made[0]).keys() == vars(made[1]).keys()
