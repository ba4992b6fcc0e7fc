"""The private attributes of either Keras that an export sets for a while."""

import keras
import pytest
import tensorflow as tf
import tf_keras

from controller.compat import export_private, keras_private

BOTH = pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras", "tf_keras"])


@BOTH
def test_a_mixed_layer_computes_in_float32_for_a_while(k):
    layer = k.layers.Dense(2, dtype=k.mixed_precision.Policy("mixed_float16"))
    x = tf.ones([1, 2])
    assert export_private.is_mixed(layer) and layer(x).dtype == tf.float16
    with export_private.computing_in_float32([layer]):
        assert layer(x).dtype == tf.float32
    assert layer(x).dtype == tf.float16


@BOTH
def test_another_call_stands_in_for_a_while(k):
    model = k.Sequential([k.Input((2,)), k.layers.Rescaling(2)])
    with export_private.calling_instead(model, lambda x, **_: -x):
        assert model(tf.ones([1, 2]))[0, 0] == -1
    assert model(tf.ones([1, 2]))[0, 0] == 2


@BOTH
def test_a_normalization_has_unrounded_statistics_for_a_while(k):
    policy = k.mixed_precision.Policy("mixed_bfloat16")
    layer = k.layers.Normalization(mean=0.123, variance=1.0, dtype=policy)
    layer.build((None, 2))
    with export_private.computing_in_float32([layer]):
        assert layer(tf.zeros([1, 2]))[0].numpy() == pytest.approx([-0.123, -0.123])


@BOTH
def test_a_loss_does_not_clip_probabilities_that_stand_in_for_a_softmax(k):
    @tf.function
    def loss(logits):
        original = k.activations.softmax(logits)
        given = tf.identity(original)
        export_private.give_logits_like(original, given)
        return k.losses.sparse_categorical_crossentropy(tf.constant([0]), given)

    assert loss(tf.constant([[0.0, 40.0]])).numpy() == pytest.approx([40])


def test_a_recurrent_layer_goes_without_cudnn_for_a_while():
    layer = keras.layers.GRU(2, use_cudnn=True)
    with export_private.without_cudnn(layer):
        assert layer(tf.ones([1, 3, 2])).shape == (1, 2)
    with pytest.raises(ValueError, match="cuDNN"):
        layer(tf.ones([1, 3, 2]))


@BOTH
def test_an_attribute_is_set_for_a_while_without_being_tracked(k):
    layer = k.layers.Dense(2)
    with keras_private.with_attributes(layer, {"units": 3, "extra": tf.Variable(1.0)}):
        assert layer.units == 3 and not layer.variables
    assert layer.units == 2 and not hasattr(layer, "extra")
