"""The private APIs by which eager code is watched still do what we rely on."""

import inspect

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from controller.compat import eager_private, tf_private


def test_a_watch_sees_each_variable_before_it_is_written():
    read, added, traced, updated = (tf.Variable([1.0]) for _ in range(4))
    double = tf.function(lambda: traced.assign(traced * 2)).get_concrete_function()
    watch = eager_private.VariableWatch()
    with watch.watching():
        tf.nn.relu(read)
        added.assign_add([1.0])
        double()
        tf.raw_ops.ResourceApplyGradientDescent(var=updated.handle, alpha=1.0, delta=[1.0])
    uses = list(watch.uses.values())
    assert [id(use.variable()) for use in uses] == list(map(id, [read, added, traced, updated]))
    assert [use.is_written for use in uses] == [False, True, True, True]
    assert [use.before.numpy().tolist() for use in uses] == [[1.0]] * 4
    assert "_handle" not in dir(type(read))


def test_a_watch_leaves_out_the_building_of_a_layer():
    for library in (keras, tf_keras):

        class Assigning(library.layers.Layer):
            def build(self, shape):
                self.add_weight(shape=(), name="weight").assign(2.0)

            def call(self, features):
                return features

        watch = eager_private.VariableWatch()
        with watch.watching():
            Assigning()(tf.ones([1, 1]))
        assert not watch.uses


def test_the_log_links_ops_by_their_tensors():
    values = tf.ones([2, 3])
    with eager_private.logging_ops():
        total = tf.reduce_sum(values[:, 0])
        sliced, *_, summed = eager_private.logged_ops()[-2:]
    assert summed.output_ids == [eager_private.tensor_id(total)]
    assert summed.input_ids[0] == sliced.output_ids[0]
    assert sliced.get_attr("shrink_axis_mask") == 2


def test_without_autograph_the_code_runs_as_it_was_written():
    def file_name():
        return inspect.stack(0)[0].filename

    with eager_private.without_autograph():
        assert tf_private.with_autograph(file_name)() == __file__


def test_keras_draws_from_the_generator_that_is_put_in():
    generator = keras.random.SeedGenerator(1)
    with eager_private.with_global_seed_generator(generator):
        keras.random.normal([])
    assert np.asarray(generator.state)[1] != 0
    assert eager_private.global_seed_generator() is not generator


def test_optimizers_show_their_slots_and_nadam_its_count():
    for library in (keras.optimizers, tf_keras.optimizers, tf_keras.optimizers.legacy):
        optimizer = library.Nadam()
        assert not eager_private.is_built(optimizer)
        optimizer.apply_gradients([(tf.ones([1]), tf.Variable([1.0]))])
        assert eager_private.is_built(optimizer)
        count = vars(optimizer).get("_u_product_counter")
        eager_private.align_nadam(optimizer)
        assert vars(optimizer).get("_u_product_counter") == count
        assert count == (2 if library is tf_keras.optimizers else None)


def test_the_compiled_losses_are_found():
    for library in (keras, tf_keras):
        model = library.Sequential()
        model.compile(loss="mse", loss_weights=[2.0])
        assert eager_private.compiled_losses(model) == ("mse", [2.0])


def test_the_compiled_metrics_are_found():
    for library in (keras, tf_keras):
        model = library.Sequential()
        model.compile(metrics=["mae"], weighted_metrics=["mse"])
        assert eager_private.compiled_metrics(model) == (["mae"], ["mse"])


def test_a_stock_loss_shows_the_function_that_it_wraps():
    for library in (keras, tf_keras):
        function, arguments = eager_private.wrapped_function(library.losses.Huber(delta=2.0))
        assert (function.__name__, arguments) == ("huber", {"delta": 2.0})


def test_a_functional_model_shows_its_wiring():
    for library in (keras, tf_keras):
        features = library.Input((1,))
        layer = library.layers.Dense(1)
        *_, (operation, _), outputs = eager_private.wiring(library.Model(features, layer(features)))
        assert operation is layer
        assert outputs == [(1, 0)]
