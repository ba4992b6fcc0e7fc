"""The files of a call's ModelCheckpoints."""

from pathlib import Path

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


def test_a_file_is_put_back_under_another_name_but_not_as_another_format():
    def files_of(path):
        return callback_files.CallbackFiles("run", [keras.callbacks.ModelCheckpoint(path)])

    Path("best.keras").write_text("a model")
    files_of("best.keras").keep(6)
    for path in ("renamed.keras", "best.h5"):
        files_of(path).put_back(6, has_unfinished_call=False)
    assert Path("renamed.keras").read_text() == "a model" and not Path("best.h5").exists()
