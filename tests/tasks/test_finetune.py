"""The fine-tuning experiments, on tiny models with random weights.

The tests that load a model need KerasHub, so `make test-finetune` runs this file under its overlay.
"""

import importlib.util
import json
import shutil
import sys
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from PIL import Image

import controller
from controller.data.holdout import Holdouts
from tasks.finetune import Augmentation, FinetuneImages, Pretrained, scaling
from tasks.finetune.image_splits import ImageSplits
from tasks.tabular import Table
from tests.helpers import assert_identical, contents, rows, served, tensors

needs_hub = pytest.mark.skipif(
    importlib.util.find_spec("keras_hub") is None, reason="`make test-finetune` runs it"
)

SPLITS = ("train", "validation", "test")
COLOURS = {"blue": (0, 0, 200), "red": (200, 0, 0)}
SCALE = [0.01, 0.02, 0.03]
OFFSET = [-1.0, -2.0, -3.0]
SHORT_RUN = (
    "Experiment.train_steps = 6",
    "Experiment.batch_size = 4",
    "Experiment.jit_compile = False",
    "EvalHook.every_steps = 6",
    "CheckpointHook.every_steps = 2",
    "CheckpointHook.max_to_keep = None",
)


def write_reviews(path="reviews.csv", count=40):
    moods = [("fine", "happy"), ("dull", "sad")] * (count // 2)
    table = [(n, f"A {word} okapi, film {n}", label) for n, (word, label) in enumerate(moods)]
    pd.DataFrame(table, columns=["id", "text", "label"]).to_csv(path, index=False)


def write_photos(folder="photos", count=10, first=0):
    for name, colour in COLOURS.items():
        Path(folder, name).mkdir(parents=True, exist_ok=True)
        for number in range(first, first + count):
            noise = np.random.default_rng(number).integers(50, size=(8, 8, 3))
            Image.fromarray((noise + colour).astype(np.uint8)).save(f"{folder}/{name}/{number}.png")


def examples_of(source):
    return {controller.data.source.describe(source, index) for index in range(len(source))}


def assert_resumes(launch, step):
    """Takes the finished run in `run` back to a step, and expects the same end again."""
    launch(gin_file=None, model_dir="again", fork_from="run", checkpoint=step)
    assert_identical(tensors("again"), tensors("run"))


@pytest.fixture(scope="session")
def presets(tmp_path_factory):
    """A folder with a tiny DistilBERT, RoBERTa and ResNet, each as KerasHub saves them."""
    from keras_hub import layers, models

    folder = tmp_path_factory.mktemp("presets")
    keras.utils.set_random_seed(1)
    sizes = {"num_layers": 1, "num_heads": 2, "hidden_dim": 8, "intermediate_dim": 8}

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "fine", "dull", "film"]
    models.DistilBertTokenizer(words, lowercase=True).save_to_preset(f"{folder}/distilbert")
    backbone = models.DistilBertBackbone(len(words), max_sequence_length=16, **sizes)
    backbone.save_to_preset(f"{folder}/distilbert")

    pieces = ["<s>", "<pad>", "</s>", "<mask>", "Ġ", *"Aadefiklmnopu,0123456789", "ok", "ap", "api"]
    ids = {piece: number for number, piece in enumerate(pieces)}
    models.RobertaTokenizer(ids, ["o k", "a p", "ap i"]).save_to_preset(f"{folder}/roberta")
    backbone = models.RobertaBackbone(len(ids), max_sequence_length=16, **sizes)
    backbone.save_to_preset(f"{folder}/roberta")

    backbone = models.ResNetBackbone(
        input_conv_filters=[64],
        input_conv_kernel_sizes=[3],
        stackwise_num_filters=[64],
        stackwise_num_blocks=[1],
        stackwise_num_strides=[1],
        block_type="basic_block",
    )
    converter = layers.ResNetImageConverter(image_size=(8, 8), scale=SCALE, offset=OFFSET)
    preprocessor = models.ResNetImageClassifierPreprocessor(converter)
    # Its own head has other classes, and gives probabilities.
    classifier = models.ResNetImageClassifier(backbone, 5, preprocessor, activation="softmax")
    classifier.save_to_preset(f"{folder}/resnet")
    return folder


@pytest.fixture
def launch_text(launch, presets):
    write_reviews()

    def run(*bindings, model="distilbert", **flags):
        given = ("DATA_FILE = 'reviews.csv'", f"MODEL = '{presets / model}'")
        short = (*SHORT_RUN, "FinetuneText.sequence_length = 12")
        return launch(*given, *short, *bindings, gin_file="finetune_text.gin", **flags)

    return run


@pytest.fixture
def launch_images(launch, presets):
    write_photos()

    def run(*bindings, model="resnet", **flags):
        given = ("DATA_DIR = 'photos'", f"MODEL = '{presets / model}'")
        return launch(*given, *SHORT_RUN, *bindings, gin_file="finetune_images.gin", **flags)

    return run


@pytest.mark.parametrize("kind", ["text", "images"])
def test_without_the_extra_it_says_how_to_install_it(launch, monkeypatch, kind):
    monkeypatch.setitem(sys.modules, "keras_hub", None)
    data = "DATA_FILE = 'reviews.csv'" if kind == "text" else "DATA_DIR = 'photos'"
    assert "pip install '.[hub]'" in launch(data, gin_file=f"finetune_{kind}.gin", expect=2).err
    assert not Path("run").exists()


def test_texts_stay_as_they_are_written_and_copies_share_a_split():
    texts = [f"{start} {n}" for n in range(30) for start in ("Said", "SAID", "said ")]
    texts += ["007", "1,200", "NA", 'Two\nlines; "quoted"', "# no comment"]
    labels = [["yes", "no"][n // 3 % 2] for n in range(len(texts))]
    frame = pd.DataFrame({"Text": texts, "other": "x", "label": labels})
    frame.to_csv("table.csv", sep=";")
    table = Table("table.csv", "label", text_column="text")
    assert {name: list(cells) for name, cells in table.features.items()} == {"text": texts}
    assert table.source("validation").class_names == ["no", "yes"]
    for split in SPLITS:
        copies = table.rows(split)[:90].reshape(-1, 3)
        assert copies.any()
        assert (copies == copies[:, :1]).all()


@pytest.mark.parametrize(
    "texts",
    [
        ["a fine okapi, film 0", "7", "Dull; dull | dull"],
        ["One; two", "three; four", "five; six"],
        ["It's 'fine'", "#1 film", 'He said "no"'],
    ],
)
def test_a_file_to_predict_for_may_have_only_the_text(texts):
    write_reviews()
    pd.DataFrame({"text": texts}).to_csv("new.csv", index=False)
    source = Table("reviews.csv", "label", text_column="text").source("new.csv")
    batch = controller.data.source.gather(source, tf.range(len(source)))
    assert [text.decode() for text in batch["text"].numpy()] == texts


@pytest.mark.parametrize(
    "texts",
    [
        ["Fine, really", "Dull, sadly", "Long, long"],
        ["Fine", "Dull, sadly, so", '"Fine", they say', "Long"],
    ],
)
def test_a_file_of_only_texts_needs_no_quotes_around_commas(texts):
    write_reviews()
    Path("new.csv").write_text("\n".join(["text", *texts]))
    source = Table("reviews.csv", "label", text_column="text").source("new.csv")
    batch = controller.data.source.gather(source, tf.range(len(source)))
    assert [text.decode() for text in batch["text"].numpy()] == texts


def test_a_wrong_text_column_lists_the_others():
    write_reviews()
    with pytest.raises(controller.ConfigError, match=r"TEXT_COLUMN.*one of 'id', 'text'\."):
        Table("reviews.csv", "label", text_column="review").source("train")


@pytest.mark.parametrize(
    ("folders", "sizes"),
    [
        ([""], [28, 6, 6]),
        (["train", "val"], [34, 40, 6]),
        (["train", "test"], [34, 6, 40]),
        (["train", "validation", "test"], [40, 40, 40]),
    ],
)
def test_a_split_with_no_folder_is_held_out_of_training(folders, sizes):
    for folder in folders:
        write_photos(f"photos/{folder}", count=20)
    splits = ImageSplits("photos", image_size=8)
    sources = [splits.source(split) for split in SPLITS]
    assert list(map(len, sources)) == sizes
    assert len(set.union(*map(examples_of, sources))) == sum(sizes)
    assert all(list(source.class_names) == list(COLOURS) for source in sources)


def test_the_copies_of_an_image_share_a_split():
    def pictures_of_each_split():
        splits = ImageSplits("photos", image_size=8)
        paths = [examples_of(splits.source(split)) for split in SPLITS]
        return [{Path(path).read_bytes() for path in part} for part in paths]

    def copy_all(ending):
        for path in list(Path("photos").glob("*/*.png")):
            shutil.copy(path, path.with_stem(path.stem + ending))

    write_photos(count=20)
    copy_all(" (1)")
    with Holdouts().in_force():
        at_first = pictures_of_each_split()
        assert list(map(len, at_first)) == [28, 6, 6]
        assert len(set.union(*at_first)) == 40
        copy_all(" - Copy")
        assert pictures_of_each_split() == at_first


def test_folders_that_cannot_be_split_are_refused():
    write_photos(count=2)
    with pytest.raises(controller.ConfigError, match="too few images"):
        ImageSplits("photos", image_size=8).source("train")
    with pytest.raises(controller.ConfigError, match="path of a folder of images, not 'tset'"):
        ImageSplits("photos", image_size=8).source("tset")
    shutil.rmtree("photos/red")
    with pytest.raises(controller.ConfigError, match="only the class 'blue'"):
        ImageSplits("photos", image_size=8).source("train")


def test_any_image_or_folder_of_them_can_be_predicted_for():
    write_photos()
    splits = ImageSplits("photos", image_size=8)
    one = splits.source("photos/red/1.png")
    assert examples_of(one) == {str(Path("photos/red/1.png").resolve())}

    shutil.copytree("photos/red", "new/red")
    assert list(splits.source("new").labels) == [1] * 10
    shutil.copy("photos/blue/1.png", "new")
    with_a_loose_image = splits.source("new")
    assert (len(with_a_loose_image), with_a_loose_image.labels) == (11, None)

    shutil.copytree("photos", "albums/2024")
    by_year = splits.source("albums")
    assert (len(by_year), by_year.labels) == (20, None)


def test_augmentation_crops_inside_the_image_and_flips_some():
    ramp = tf.tile(tf.linspace(1.0, 2.0, 8)[None, :, None], [8, 1, 3])
    seeds = tf.constant([[n, 0] for n in range(20)], tf.int64)
    images = np.array([Augmentation()(ramp, 0, seed)[0] for seed in seeds])
    assert images.min() >= 1  # What lies outside the image would be 0.
    slopes = images[:, 0, -1, 0] - images[:, 0, 0, 0]
    assert slopes.min() < 0 < slopes.max()
    assert 0.6 < np.abs(slopes).min() < 0.9
    np.testing.assert_array_equal(Augmentation(1, flip=False)(ramp, 0, seeds[0])[0], ramp)


@needs_hub
def test_a_model_with_no_converter_is_scaled_as_transformers_would(monkeypatch):
    config = {"size": {"height": 32, "width": 32}, "image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    Path("preprocessor_config.json").write_text(json.dumps(config))
    monkeypatch.setattr(Pretrained, "image_converter", lambda self: None)
    assert scaling.scaling_of(Pretrained(".")) == scaling.Scaling(32, [4 / 255] * 3, [-2.0] * 3)


@needs_hub
def test_images_train_in_two_phases_and_resume_predict_and_export(launch_images, launch, presets):
    import keras_hub

    launch_images()
    assert 0 <= rows("test")[-1]["metrics"]["accuracy"] <= 1
    assert_resumes(launch, step=4)

    base = keras_hub.models.Backbone.from_preset(str(presets / "resnet"))
    run = controller.Run("run")
    for step, expected in ((2, set()), (6, {"kernel"})):
        tuned = run.load_model(checkpoint=step).layers[-1].backbone
        pairs = zip(base.weights, tuned.weights, strict=True)
        assert {old.name for old, new in pairs if not np.array_equal(old, new)} == expected

    shutil.copytree("photos/red", "new")
    launch(gin_file=None, mode="predict", split="new", output="new.csv")
    table = pd.read_csv("new.csv")
    pixels = np.array([Image.open(path) for path in table["source"]], np.float32)
    logits = served(run.export(), pixels)
    probabilities = table.filter(like="probabilities")
    np.testing.assert_allclose(probabilities, tf.nn.softmax(logits), atol=1e-5)
    assert list(table["outputs/prediction"]) == [list(COLOURS)[n] for n in np.argmax(logits, 1)]

    model = keras.models.load_model(run.export(format="keras"))
    scaled = pixels * np.float32(SCALE) + np.float32(OFFSET)
    np.testing.assert_allclose(model.layers[-1](scaled), logits, atol=1e-5)
    assert not np.allclose(np.sum(logits, axis=1), 1)


@needs_hub
def test_from_random_weights_batch_norm_learns_its_statistics(presets):
    write_photos()

    def backbone(**options):
        pretrained = Pretrained(str(presets / "resnet"), **options)
        task = FinetuneImages("photos", pretrained)
        return task.backbone_of(task.build_model())

    loaded = backbone()
    fresh = backbone(load_weights=False)
    assert not np.array_equal(loaded.weights[0], fresh.weights[0])
    assert {weight.name for weight in loaded.trainable_weights} == {"kernel"}
    assert {weight.name for weight in fresh.trainable_weights} == {"kernel", "gamma", "beta"}


@needs_hub
@pytest.mark.parametrize(("model", "rank"), [("distilbert", None), ("roberta", 2)])
def test_texts_train_and_resume_predict_and_export(launch_text, launch, presets, model, rank):
    import keras_hub

    launch_text(f"LORA_RANK = {rank}", model=model)
    assert 0 <= rows("test")[-1]["metrics"]["accuracy"] <= 1
    assert_resumes(launch, step=4)

    run = controller.Run("run")
    base = keras_hub.models.Backbone.from_preset(str(presets / model))
    tuned = run.load_model().backbone
    keeps_embeddings = np.array_equal(
        base.token_embedding.weights[0], tuned.token_embedding.weights[0]
    )
    assert keeps_embeddings == bool(rank)
    assert any(np.any(each) for each in tuned.weights if each.name == "lora_kernel_b") == bool(rank)

    texts = ["A fine film", "dull, dull okapi" * 9]
    pd.DataFrame({"text": texts}).to_csv("new.csv", index=False)
    result = launch(gin_file=None, mode="predict", split="new.csv", output="scored.csv")
    assert "of the 2 texts of new.csv are cut" in result.out
    table = pd.read_csv("scored.csv")
    logits = served(run.export(), tf.constant(texts))
    probabilities = table.filter(like="probabilities")
    np.testing.assert_allclose(probabilities, tf.nn.softmax(logits), atol=1e-6)
    assert list(table["outputs/prediction"]) == [["happy", "sad"][n] for n in np.argmax(logits, 1)]

    run.export(format="keras")
    for path, content in contents().items():
        assert b"okapi" not in content and b"ok api" not in content, path


@needs_hub
@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("DATA_FILE = None", "Set DATA_FILE"),
        ("TARGET = 'mood'", "TARGET must be"),
        ("MODEL = './absent'", "There is no folder './absent'"),
        ("MODEL = '.'", "has no config.json"),
        ("FinetuneText.sequence_length = 17", "at most 16 tokens"),
    ],
)
def test_mistakes_with_texts_are_explained(launch_text, binding, message):
    assert message in launch_text(binding, expect=2).err
    assert not Path("run").exists()


@needs_hub
@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("DATA_DIR = None", "Set DATA_DIR"),
        ("DATA_DIR = 'absent'", "There is no folder 'absent'"),
        ("DATA_DIR = 'photos/red'", "has no class folders"),
        ("LORA_RANK = 4", "LoRA adapts"),
    ],
)
def test_mistakes_with_images_are_explained(launch_images, binding, message):
    assert message in launch_images(binding, expect=2).err
    assert not Path("run").exists()


@needs_hub
def test_a_model_of_the_other_kind_is_refused(launch_text, launch_images):
    assert "as its TextClassifier" in launch_text(model="resnet", expect=2).err
    assert "as its ImageClassifier" in launch_images(model="distilbert", expect=2).err
