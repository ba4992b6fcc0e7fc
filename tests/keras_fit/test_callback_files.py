"""The files of a call's ModelCheckpoints."""

import os
from pathlib import Path

import keras
import pytest
import tf_keras

import controller
from controller.keras_fit.callbacks import callback_files
from tests.fitting import by_us, forget_this_process, loss_of, network, table
from tests.helpers import contents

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
    files_of("best.keras").keep(6, saved_files=None)
    for path in ("renamed.keras", "best.h5"):
        files_of(path).put_back(6, has_unfinished_call=False)
    assert Path("renamed.keras").read_text() == "a model" and not Path("best.h5").exists()


def saving(path, **options):
    return keras.callbacks.ModelCheckpoint(path, **options)


def test_a_file_goes_back_to_its_own_callback_and_a_new_one_is_named():
    last, best = saving("last.keras"), saving("best.keras", save_best_only=True)
    Path("last.keras").write_text("last")
    Path("best.keras").write_text("best")
    callback_files.CallbackFiles("run", [last, best, saving("w{epoch}.keras")]).keep(
        6, saved_files=None
    )
    Path("best.keras").write_text("another run's")
    callback_files.CallbackFiles("run", [best]).put_back(6, has_unfinished_call=False)
    assert Path("best.keras").read_text() == "best"
    callbacks = [best, saving("moved/w{epoch}.keras"), saving("v{epoch}.keras"), saving("new.h5")]
    unwritten = callback_files.CallbackFiles("run", callbacks).unwritten(6)
    assert unwritten == ["v{epoch}.keras", "new.h5"]


class SaveFirst(keras.callbacks.Callback):
    folder = "saved"

    def on_epoch_end(self, epoch, logs=None):
        if epoch == 0:
            assert Path("patients.h5").read_text()
            self.model.save_weights(os.path.join(self.folder, "own.weights.h5"))


def test_each_fold_finds_its_own_files_when_the_script_is_run_again():
    def script(*more):
        forget_this_process()
        losses = []
        for fold in range(2):
            model, data = network(), table(seed=fold)
            series = saving("w{epoch}.weights.h5", save_weights_only=True)
            by_us(model, *data, epochs=2, callbacks=[SaveFirst(), series, *more])
            for path in ("saved/own.weights.h5", "w1.weights.h5", "w2.weights.h5"):
                model.load_weights(path)
                losses.append(loss_of(model, *data))
        return losses

    Path("saved").mkdir()
    Path("patients.h5").write_text("the rows of patients")
    first = script()
    assert not any(b"rows of patients" in content for content in contents().values())
    assert len(set(first)) == 4 and script() == first
    with pytest.raises(controller.ConfigError, match=r"never wrote added\.keras"):
        script(saving("added.keras"))
