"""The patches by which a thread takes over its random draws."""

import os
import random
import threading
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from controller.compat import draws_private


def test_only_this_threads_ops_are_handled_and_only_in_the_block():
    seen = []

    def note(usual, *args, **kwargs):
        seen.append(draws_private.by_name("RandomUniform", *args, **kwargs)["dtype"])
        return usual(*args, **kwargs)

    with draws_private.handled_by({"RandomUniform": note}):
        tf.random.uniform([])
        with draws_private.handled_by({"RandomUniform": note}):
            tf.raw_ops.RandomUniform(shape=[1], dtype=tf.float64)
        other = threading.Thread(target=tf.random.uniform, args=([],))
        other.start()
        other.join()
    tf.random.uniform([])
    assert seen == [tf.float32, tf.float64, tf.float64]


def test_a_forked_process_has_no_handlers():
    with draws_private.handled_by({"numpy_entropy": lambda usual, count: 5}):
        assert np.random.SeedSequence().entropy == 5
        if not (child := os.fork()):
            os._exit(np.random.SeedSequence().entropy == 5)
    assert os.waitpid(child, 0)[1] == 0


def test_a_function_is_traced_once_for_each_purpose():
    traced_for = []
    function = tf.function(lambda: traced_for.append(purpose), autograph=False)
    for purpose in ("export", "training", "export", "training"):
        with draws_private.handled_by(draws_private.keeping_traces_apart(purpose)):
            function()
    with draws_private.with_traces_of_its_own():
        function()
    function()
    assert traced_for == ["export", "training", "training", "training"]


def test_a_copy_is_called_in_place_of_a_loaded_function():
    module = tf.Module()
    module.double = tf.function(lambda x: {"y": 2 * x}, [tf.TensorSpec([])], autograph=False)
    tf.saved_model.save(module, "saved")
    (loaded,) = tf.saved_model.load("saved").double.concrete_functions
    copy = tf.function(lambda x: [3 * x], autograph=False).get_concrete_function(tf.TensorSpec([]))
    assert draws_private.is_loaded(loaded) and not draws_private.is_loaded(copy)
    assert draws_private.call_in_place_of(loaded, copy, [tf.constant(1.0)]) == {"y": 3}


def test_the_generators_behind_a_layer_and_behind_tensorflow_are_known():
    layer = tf_keras.layers.RandomFlip()
    generator = draws_private.generator_within(layer._random_generator)
    assert isinstance(generator, tf.random.Generator)
    assert draws_private.generator_within(keras.layers.RandomFlip()) is None
    assert draws_private.is_global_generator(tf.random.get_global_generator())
    assert not draws_private.is_global_generator(generator)


def test_a_generator_of_numpys_shows_whether_it_was_given_a_seed():
    assert draws_private.may_have_a_seed(np.random.default_rng(7).bit_generator)
    assert not draws_private.may_have_a_seed(np.random.default_rng().bit_generator)


@pytest.mark.parametrize("kind", [np.random.PCG64, np.random.RandomState, random.Random])
def test_the_weak_key_of_a_generator_lives_as_long_as_it_does(kind):
    generator = kind(0)
    key = weakref.ref(draws_private.weak_key_for(generator))
    assert key() is draws_private.weak_key_for(generator)
    assert key() is not draws_private.weak_key_for(kind(0))
    del generator
    assert key() is None
