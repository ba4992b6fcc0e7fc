"""KerasHub's own models, for `make test-hub`. It downloads DistilBERT from Hugging Face."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import grain
import keras
import keras_hub
import numpy as np
import pytest
import tensorflow as tf

import controller
from tests.fitting import assert_as_in_keras, assert_resumes, by_us, forget_this_process
from tests.keras_fit.test_overrides import outputs_in

FINE_TUNING = """
import hashlib, json, os, signal, sys, time
import keras, keras_hub, numpy as np
import controller
from controller.checkpoints import manifest

class Kill(controller.Hook):
    def __call__(self, state):
        if "kill" in sys.argv:
            while 4 not in manifest.committed_steps("run"):  # Another thread is writing it.
                time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGKILL)

keras.utils.set_random_seed(0)
model = keras_hub.models.TextClassifier.from_preset(
    "hf://distilbert/distilbert-base-uncased", num_classes=2
)
model.preprocessor.sequence_length = 12
texts = [f"What a {word} film about okapi {n}!" for n, word in enumerate(["fine", "dull"] * 7)]
labels = np.array([1, 0] * 7)
history = controller.fit(
    model, texts[:10], labels[:10], batch_size=4, epochs=2,
    validation_data=(texts[10:], labels[10:]), model_dir=sys.argv[1],
    hooks=[controller.CheckpointHook(every_steps=4), Kill(at_steps=[5])],
)
bits = hashlib.sha256(b"".join(weight.tobytes() for weight in model.get_weights())).hexdigest()
with open(f"{sys.argv[1]}.json", "w") as file:
    json.dump([bits, history.history], file)

if "use" in sys.argv:
    np.save("expected.npy", model.predict(["A fine one.", "Dull, dull, dull", ""]))
    np.save("predicted.npy", history.run.predict(["A fine one.", "Dull, dull, dull", ""]))
    np.save("validation.npy", model.predict(texts[10:]))
    history.run.predict("validation", output="rows.jsonl")
    history.run.export(output="exported")
"""
SERVING = """
import sys
import numpy as np, tensorflow as tf, tensorflow_text

exported = tf.saved_model.load("exported")
np.save("served.npy", exported.serve(tf.constant(["A fine one.", "Dull, dull, dull", ""])))
assert not {"controller", "keras_hub"} & set(sys.modules)
"""


def python(*arguments, expect=0, **variables):
    command = [sys.executable, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert result.returncode == expect, result.stdout + result.stderr
    return result.stdout + result.stderr


def test_distilbert_is_killed_and_ends_on_the_unbroken_runs_bits():
    Path("tune.py").write_text(FINE_TUNING)
    path = os.pathsep.join([str(Path(controller.__file__).parents[1]), os.environ["PYTHONPATH"]])
    python("tune.py", "unbroken", PYTHONPATH=path)
    shutil.rmtree("unbroken")  # Each checkpoint takes 800 MB.
    python("tune.py", "run", "kill", expect=-signal.SIGKILL, PYTHONPATH=path)
    assert "ckpt-4" in python("tune.py", "run", "use", PYTHONPATH=path)
    assert Path("run.json").read_text() == Path("unbroken.json").read_text()

    python("-c", SERVING, PYTHONPATH="")
    expected = np.load("expected.npy")
    np.testing.assert_array_equal(np.load("predicted.npy"), expected)
    np.testing.assert_allclose(np.load("served.npy"), expected, atol=1e-5)
    np.testing.assert_allclose(outputs_in("rows.jsonl"), np.load("validation.npy"), atol=1e-5)
    for folder in ("run", "exported"):
        files = [path for path in Path(folder).rglob("*") if path.is_file()]
        assert not [path for path in files if b"okapi" in path.read_bytes()]
        shutil.rmtree(folder)


def image_classifier():
    keras.utils.set_random_seed(0)
    backbone = keras_hub.models.ResNetBackbone(
        input_conv_filters=[64],
        input_conv_kernel_sizes=[3],
        stackwise_num_filters=[64],
        stackwise_num_blocks=[1],
        stackwise_num_strides=[1],
        block_type="basic_block",
    )
    converter = keras_hub.layers.ResNetImageConverter(image_size=(8, 8), scale=1 / 255)
    preprocessor = keras_hub.models.ResNetImageClassifierPreprocessor(converter)
    model = keras_hub.models.ResNetImageClassifier(backbone, 3, preprocessor=preprocessor)
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def images(count, size):
    """Returns floats, since KerasHub rounds resized integers under Grain but not under tf.data."""
    return np.random.default_rng(0).uniform(0, 255, (count, size, size, 3)).astype("float32")


def test_an_image_classifier_trains_as_in_keras_and_serves_images_of_any_size():
    returned = []

    def program(fit):
        model = image_classifier()
        options = {"batch_size": 4, "epochs": 2, "validation_split": 0.25}
        history = fit(model, images(14, 12), np.arange(14) % 3, **options)
        returned[:] = model, history
        return model, history

    assert_resumes(program, 5, unbroken=assert_as_in_keras(program))
    model, history = returned
    larger = images(3, 20)
    expected = model.predict(larger, verbose=0)
    np.testing.assert_array_equal(history.run.predict(larger), expected)
    exported = tf.saved_model.load(history.run.export())
    np.testing.assert_allclose(exported.serve(larger), expected, atol=1e-5)
    loaded = keras.models.load_model(history.run.export(format="keras"))
    np.testing.assert_allclose(loaded.predict(larger, verbose=0), expected, atol=1e-5)
    assert history.run.evaluate()["validation/loss"] == history.history["val_loss"][-1]


def test_a_masked_language_model_resumes_with_the_same_masks():
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "quick", "lazy", "fox"]

    def program(fit):
        keras.utils.set_random_seed(0)
        preprocessor = keras_hub.models.DistilBertMaskedLMPreprocessor(
            keras_hub.models.DistilBertTokenizer(vocabulary),
            sequence_length=8,
            mask_selection_rate=0.5,
        )
        backbone = keras_hub.models.DistilBertBackbone(len(vocabulary), 1, 1, 4, 4)
        model = keras_hub.models.DistilBertMaskedLM(backbone, preprocessor)
        texts = ["the quick lazy fox", "the fox", "lazy fox the quick fox"] * 3
        return model, fit(model, texts, batch_size=2, epochs=2)

    assert_resumes(program, 7)


def test_a_tokenizers_cache_is_in_no_export_and_is_no_change_of_the_data():
    merges = ["o k", "a p", "ap i"]
    vocabulary = ["<|endoftext|>", "Ġ", *"okapi", "ok", "ap", "api"]

    def program(fit):
        keras.utils.set_random_seed(0)
        ids = {token: number for number, token in enumerate(vocabulary)}
        tokenizer = keras_hub.models.GPT2Tokenizer(ids, merges)
        preprocessor = keras_hub.models.GPT2CausalLMPreprocessor(tokenizer, sequence_length=8)
        model = keras_hub.models.GPT2CausalLM(
            keras_hub.models.GPT2Backbone(len(ids), 1, 1, 4, 4), preprocessor
        )
        fit(model, ["okapi", "ok", "api okapi"], batch_size=1)
        return model, fit(model, ["okapi ok", "pa", "kop"], batch_size=1)

    assert_resumes(program, 5)
    forget_this_process()
    model, history = program(by_us)  # Both calls are only loaded, so the cache stays emptier.
    texts = ["okapi<|endoftext|>ok"]
    expected = model.predict(texts, verbose=0)
    exported = tf.saved_model.load(history.run.export())
    np.testing.assert_allclose(exported.serve(tf.constant(texts)), expected, atol=1e-5)
    files = [path for path in Path("run").rglob("*") if path.is_file()]
    assert not [path for path in files if b"ok api" in path.read_bytes()]


def test_a_grain_dataset_of_the_scripts_is_refused_with_the_remedy():
    dataset = grain.MapDataset.source([(image, 0) for image in images(4, 8)]).batch(2)
    with pytest.raises(controller.ConfigError, match=r"Grain dataset.*tf\.data\.Dataset"):
        by_us(image_classifier(), dataset)
