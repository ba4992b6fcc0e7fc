"""A finished call of `controller.fit` that is given more epochs, and an edit."""

import keras
import pytest

from tests.fitting import by_us, forget_this_process, network, table

pytestmark = pytest.mark.launches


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
    assert len(fit(4, momentum=0.9)["accuracy"]) == 4  # It cannot go on, so it is trained anew.
