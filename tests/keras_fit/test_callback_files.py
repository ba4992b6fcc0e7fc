"""The files of a call's ModelCheckpoints."""

import keras
import pytest
import tf_keras

from controller.keras_fit import callback_files

pytestmark = pytest.mark.launches


@pytest.mark.parametrize("library", [keras, tf_keras])
@pytest.mark.parametrize("path", ["best.keras", "best.h5"])
def test_weights_are_known_to_be_those_of_a_file(library, path):
    def may_be_loaded():
        return callback_files.may_have_been_loaded(callbacks, model.weights)

    model = library.Sequential([library.Input((40,)), library.layers.Dense(30)])
    callbacks = [library.callbacks.ModelCheckpoint(path)]
    assert not may_be_loaded()
    model.save(path)
    assert may_be_loaded()
    model.set_weights([weight * 2 for weight in model.get_weights()])
    assert not may_be_loaded()
