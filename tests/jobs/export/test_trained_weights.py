"""The export of only what training has changed, and its loading onto the base model."""

from pathlib import Path

import gin
import keras
import numpy as np
import pytest
import tf_keras

import controller
from controller.errors import ConfigError
from tests import kinds
from tests.fitting import forget_this_process
from tests.jobs.export.exported import examples, fitted, note_of

pytestmark = pytest.mark.launches


def pretrained(k, seed=0):
    """Returns a base that is the same each time, under a head that is not."""
    start = k.initializers.GlorotUniform(seed)
    layers = [
        k.layers.Normalization(),
        k.layers.Dense(64, "tanh", kernel_initializer=start, name="base"),
        k.layers.BatchNormalization(),
        k.layers.Dense(3, name="head"),
    ]
    return kinds.stack(k, (4,), *layers)


def with_lora(seed=0):
    model = pretrained(keras, seed)
    model.get_layer("base").enable_lora(2)
    return model


@gin.configurable
class WithLora(controller.Task):
    def build_model(self):
        return with_lora()

    def initialize(self, model):
        model.layers[0].adapt(examples(4)[0] * 3 + 1)

    def build_inputs(self, split, context):
        return controller.data.from_arrays(*examples(4))

    def build_losses(self, labels, outputs):
        return kinds.cross_entropy(labels, outputs)


@pytest.fixture
def lora_file(launch, trained):
    trained("Experiment.task = @WithLora()")
    # A restart must not take the weights that it loads for the base.
    launch("Experiment.task = @WithLora()", "Experiment.train_steps = 40")
    return controller.Run("run").export("latest", format="trained_weights")


def test_it_holds_what_changed_and_gives_the_trained_model(lora_file):
    shapes = sorted(array.shape for key, array in np.load(lora_file).items() if "model/" in key)
    assert (4, 64) not in shapes and (4, 2) in shapes
    assert shapes.count((64,)) == 5  # They are the base's bias, and all of the batch norm.
    assert note_of(lora_file)["scores"] == pytest.approx(note_of(lora_file)["checkpoint_scores"])

    model = with_lora()
    controller.load_trained_weights(model, Path(lora_file))
    x, _ = examples(4)
    np.testing.assert_array_equal(model(x), controller.Run("run").load_model("latest")(x))


def test_another_base_or_file_is_refused_and_nothing_is_loaded(lora_file):
    Path("cut.npz").write_bytes(Path(lora_file).read_bytes()[:-100])
    np.savez("other.npz", x=np.ones(2))
    for model, path, message in [
        (with_lora(seed=1), lora_file, "trained on another base: .*1 variable .*kernel"),
        (pretrained(keras), lora_file, "lacks 2 variables .*lora_kernel_a"),
        (with_lora(), "cut.npz", "damaged"),
        (with_lora(), "other.npz", "not an export"),
    ]:
        before = model.get_weights()
        with pytest.raises(ConfigError, match=message):
            controller.load_trained_weights(model, path)
        np.testing.assert_equal(model.get_weights(), before)


@pytest.mark.parametrize("k", [keras, tf_keras])
def test_the_base_of_several_calls_of_fit_is_the_first_ones_model(k):
    x, y = examples(4)
    for _ in range(2):  # The second time, the script passes through the finished calls.
        k.utils.set_random_seed(0)
        model = pretrained(k)
        model.get_layer("base").trainable = False
        fitted(k, model, (x, y))
        model.get_layer("head").trainable = False
        path = fitted(k, model, (x, y)).export(format="trained_weights")

        assert (4, 64) not in [array.shape for array in np.load(path).values()]
        fresh = pretrained(k)
        controller.load_trained_weights(fresh, path)
        np.testing.assert_array_equal(fresh(x), model(x))
        forget_this_process()
