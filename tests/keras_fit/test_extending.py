"""A call of `controller.fit` that is made again with other epochs, settings or weights."""

import keras
import pytest
import tensorflow as tf

import controller
from tests.fitting import Crash, CrashAfter, by_keras, by_us, forget_this_process, network, table

pytestmark = pytest.mark.launches
IN_ORDER = {"batch_size": 8, "shuffle": False}


def fit(epochs, batch_size=8, rate=0.05, momentum=0.0, **compiled):
    forget_this_process()
    model = network(optimizer=keras.optimizers.SGD(rate, momentum), **compiled)
    callbacks = [keras.callbacks.ReduceLROnPlateau(patience=9)]
    options = {"validation_data": table(11, seed=1), "callbacks": callbacks, "verbose": 0}
    return by_us(model, *table(), epochs=epochs, batch_size=batch_size, **options).history


def test_finished_epochs_keep_their_logs_and_the_edit_is_told(capsys):
    first = fit(2, metrics=[])
    longer = fit(3, batch_size=4, rate=0.001, metrics=["accuracy"])
    assert {name: longer[name][:2] for name in first} == first
    assert [len(longer[name]) for name in ("loss", "val_loss", "accuracy")] == [3, 3, 1]
    assert "batch_size was 8" in capsys.readouterr().err
    anew = fit(4, momentum=0.9)["loss"]  # The optimizer's state does not fit.
    assert len(anew) == 4 and anew[1] != first["loss"][1]


def cut_short():
    """Returns a model whose call raised in its third epoch, as it does after Ctrl-C."""
    model = network(optimizer="sgd", metrics=[])
    with pytest.raises(Crash):
        by_us(model, *table(), epochs=4, hooks=[CrashAfter(at_steps=8)], **IN_ORDER)
    return model


def losses(fit, model):
    return fit(model, *table(), epochs=2, **IN_ORDER).history["loss"]


def test_a_call_that_went_on_from_an_abandoned_try_is_not_a_new_models():
    losses(by_us, cut_short())
    forget_this_process()
    found, expected = (losses(by, network(optimizer="sgd", metrics=[])) for by in (by_us, by_keras))
    assert found == pytest.approx(expected, abs=1e-5)


def test_weights_that_are_set_after_an_interruption_are_trained_from():
    model = cut_short()
    results = []
    for by in (by_us, by_keras):
        model.set_weights([weight * 0 + 0.1 for weight in model.get_weights()])
        results.append(by(model, *table(), epochs=4, **IN_ORDER).history["loss"])
    assert results[0] == pytest.approx(results[1], abs=1e-5)


def test_a_try_in_another_directory_does_not_pass_for_a_new_models():
    by_us(cut_short(), *table(), model_dir="other", **IN_ORDER)
    forget_this_process()
    with pytest.raises(controller.ConfigError, match="begins with other weights"):
        by_us(network(optimizer="sgd", metrics=[]), *table(), model_dir="other", **IN_ORDER)


def test_more_patience_that_was_never_needed_is_no_edit_and_another_order_is_one():
    def script(rows=slice(None), **options):
        forget_this_process()
        model, (x, y) = network(), table()
        data = tf.data.Dataset.from_tensor_slices((x[rows], y[rows])).batch(8)
        stop = keras.callbacks.EarlyStopping("loss", **options)
        return by_us(model, data, epochs=2, callbacks=[stop]).history

    assert script(patience=3) == script(patience=5) == script(patience=3, mode="min")
    with pytest.raises(controller.ConfigError, match="in another order"):
        script(slice(None, None, -1), patience=3)


def test_thawing_a_layer_without_compiling_is_refused():
    model = network(activation="tanh")
    model.layers[0].trainable = False
    model.optimizer.build(model.trainable_variables)
    model.layers[0].trainable = True
    with pytest.raises(controller.ConfigError, match="compile the model again"):
        by_us(model, *table())


def test_a_finished_call_has_the_scores_that_validation_freq_now_asks_for():
    def history(fit, frequency):
        forget_this_process()
        x, y = table()
        options = {"validation_data": (x, y), "validation_freq": frequency, "shuffle": False}
        return fit(network(), x, y, epochs=4, **options).history["val_loss"]

    history(by_us, 2)
    assert history(by_us, 4) == pytest.approx(history(by_keras, 4), abs=1e-5)
    with pytest.raises(controller.ConfigError, match="now asks for epoch 1, which the call did"):
        history(by_us, 1)


def test_a_call_that_was_extended_with_more_validation_can_be_made_again():
    def history(epochs, frequency):
        forget_this_process()
        x, y = table()
        options = {"validation_data": (x, y), "validation_freq": frequency, "shuffle": False}
        return by_us(network(), x, y, epochs=epochs, **options).history

    history(epochs=2, frequency=2)
    extended = history(epochs=4, frequency=1)
    assert history(epochs=4, frequency=1) == extended
