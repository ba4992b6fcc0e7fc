"""Image folders, TFRecords and Meta-Dataset's layout."""

import gzip
import io
import json
import logging
import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import controller
from controller.data import pipelines
from tests.helpers import ROOT, flags_for, flip_a_byte, rows, saved


def picture(shade, mode="RGB", size=(8, 8), kind="PNG"):
    content = io.BytesIO()
    Image.new("L", size, shade).convert(mode).save(content, kind)
    return content.getvalue()


def write_classes(folder, classes, each=4):
    for number, name in enumerate(classes):
        Path(folder, name).mkdir(parents=True)
        for index in range(each):
            Path(folder, name, f"{index}.png").write_bytes(picture(20 * number + index))


def write_records(path, contents, label=0):
    with tf.io.TFRecordWriter(str(path)) as writer:
        for content in contents:
            example = tf.train.Example()
            example.features.feature["image"].bytes_list.value.append(content)
            example.features.feature["label"].int64_list.value.append(label)
            writer.write(example.SerializeToString())


def write_meta_dataset(counts, each=4):
    Path("data").mkdir()
    contents = [picture(shade) for shade in range(each)]
    for label in range(sum(counts)):
        write_records(f"data/{label}.tfrecords", contents, label)
    spec = {
        "classes_per_split": dict(zip(("TRAIN", "VALID", "TEST"), counts, strict=True)),
        "images_per_class": {str(label): each for label in range(sum(counts))},
        "file_pattern": "{}.tfrecords",
        "path": "/somewhere/else",
    }
    Path("data/dataset_spec.json").write_text(json.dumps(spec))


def everything(source):
    return list(pipelines.one_pass(source, 3).unbatch().as_numpy_iterator())


@pytest.fixture
def classify(launch):
    settings = ("DATA_DIR = 'data'", "Experiment.train_steps = 20", "Experiment.batch_size = 1")
    settings += ("Experiment.jit_compile = False",)
    return lambda *more, **flags: launch(*settings, *more, gin_file="digits.gin", **flags)


@pytest.mark.parametrize("channels", [1, 3])
def test_an_ordinary_folder(channels, caplog):
    contents = {
        "b [1]/a.JPG": picture(50, "L", (30, 9), "JPEG"),
        "b [1]/b é.jpeg": picture(100, "CMYK", kind="JPEG"),
        "b [1]/deeper/c.bmp": picture(150, kind="BMP"),
        "cafe\u0301/a.png": picture(200, "RGBA", (3, 3)),
        "cafe\u0301/b.gif": picture(250, "P", kind="GIF"),
        **dict.fromkeys([".DS_Store", "b [1]/Thumbs.db", "b [1]/._a.JPG", "__MACOSX/x"], b"junk"),
        "b [1]/notes.txt": b"mine",
    }
    for name, content in contents.items():
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).write_bytes(content)
    source = controller.data.from_image_folder("data", (6, 4), channels)
    images, labels = zip(*everything(source), strict=True)
    assert (source.class_names, labels) == (["b [1]", "café"], (0, 0, 0, 1, 1))
    assert np.shape(images) == (5, 6, 4, channels)
    assert np.mean(images, axis=(1, 2, 3)) * 255 == pytest.approx([50, 100, 150, 200, 250], abs=3)
    assert "Left out" in caplog.text and "notes.txt.\n" in caplog.text


def test_a_folders_own_splits_share_class_ids(classify):
    write_classes("data/train", ["ant", "bee"])
    write_classes("data/val", ["unused", "bee"])
    assert "unused is not among the 2 known classes" in classify(expect=2).err
    Path("data/val/unused").rename("data/val/.hidden")
    classify("Experiment.train_steps = 300", "Experiment.batch_size = 8")
    assert rows("validation")[-1]["metrics"]["accuracy"] == 1


@pytest.mark.parametrize("split", ["train", "val"])
def test_an_undecodable_image_is_named_in_training_and_evaluation_alike(classify, split):
    write_classes("data/train", ["ant", "bee"])
    write_classes("data/val", ["ant", "bee"])
    Path(f"data/{split}/bee/3.png").write_bytes(picture(0)[:30])
    assert f"{split}/bee/3.png: " in classify("Experiment.eval_batch_size = 1", expect=2).err


def test_an_empty_class_folder(classify):
    write_classes("data", ["ant"])
    Path("data/bee").mkdir()
    assert "data/bee has no images" in classify(expect=2).err


@pytest.mark.launches
def test_the_index_is_cached_outside_the_data_and_rebuilt_when_it_changes(caplog):
    Path("data").mkdir()
    write_records("data/a.tfrecord", [b"x", b""], label=7)
    write_records("data/b.tfrecord", [b"\0\0"], label=3)
    caplog.set_level(logging.INFO, "epicycle")

    def read():
        source = controller.data.from_tfrecords("data", label_key="label")
        paths = sorted(map(str, Path("data").iterdir()))
        assert everything(source) == list(tf.data.TFRecordDataset(paths).as_numpy_iterator())
        return source.labels.tolist(), caplog.text.count("Indexing")

    assert read() == read() == ([7, 7, 3], 1)
    write_records("data/b.tfrecord", [b"longer", b"y"], label=4)
    assert read() == ([7, 7, 4, 4], 2)
    (cached,) = Path(os.environ["XDG_CACHE_HOME"]).rglob("*.npz")
    cached.write_bytes(b"torn")
    assert read() == ([7, 7, 4, 4], 3)


def test_an_unwritable_cache_only_warns(monkeypatch, caplog):
    write_records("a.tfrecord", [b"x"])
    monkeypatch.setenv("XDG_CACHE_HOME", "a.tfrecord")
    assert len(controller.data.from_tfrecords(["a.tfrecord"])) == 1
    assert "Cannot cache the index" in caplog.text


def test_tfrecords_on_a_file_system_of_tensorflows(tmp_path):
    write_records(f"ram://{tmp_path.name}/a.tfrecord", [b"x", b"yy"])
    assert len(everything(controller.data.from_tfrecords(f"ram://{tmp_path.name}/a.tfrecord"))) == 2


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (Path.unlink, "There is no file"),
        (lambda path: path.write_bytes(b""), "has 0 records"),
        (lambda path: write_records(path, [picture(0)]), "has 1 records, but"),
        (lambda path: path.write_bytes(path.read_bytes()[:-3]), "record 3 of"),
        (lambda path: path.write_bytes(gzip.compress(path.read_bytes())[:-9]), "decompress"),
        (lambda path: path.write_bytes(b"some other kind of file"), "is not a TFRecord"),
        (lambda path: write_records(path, [picture(0)] * 3 + [b"no image"]), "record 3 of"),
        (
            lambda path: (write_records(path, [picture(0)] * 3 + [bytes(999)]), flip_a_byte(path)),
            "CRC",
        ),
    ],
)
def test_a_bad_class_file_is_named(classify, harm, words):
    write_meta_dataset((3, 1, 1))
    harm(Path("data/1.tfrecords"))
    message = classify(expect=2).err
    assert words in message and "data/1.tfrecords" in message


@pytest.mark.parametrize(
    ("experiment", "layout"),
    [("few_shot_baseline.gin", "meta_dataset"), ("few_shot_prototypical.gin", "folder")],
)
def test_few_shot_on_files(launch, experiment, layout):
    if layout == "folder":
        write_classes("data", "abcdef")
    else:
        write_meta_dataset((3, 3, 3))
    small = (
        "images_in.image_size = 8",
        "FewShotSetup.eval_episodes = 4",
        "FewShotSetup.ways = (2, 3)",
    )
    settings = (
        "DATA_DIR = 'data'",
        "Experiment.train_steps = 2",
        "FewShotSetup.queries = 2",
        "Experiment.jit_compile = False",
        *small,
    )
    refusal = launch(*settings, gin_file=experiment, expect=2).err
    assert "has only 4 examples" in refusal and "/data/" in refusal
    assert launch(*settings, "FewShotSetup.shots = (1, 2)", gin_file=experiment).err == ""
    assert bool(rows("test")) == (layout == "meta_dataset")
    assert 0 <= rows("validation")[-1]["metrics"]["finetuned_accuracy"] <= 1


SEEN_TASK = """
import gin, keras, tensorflow as tf, controller

@gin.configurable
class Seen(controller.Task):
    eval_splits = ()

    def build_model(self):
        self.seen = tf.Variable(tf.zeros([5000, 2]), trainable=False)
        return keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(1)])

    def build_inputs(self, split, context):
        return controller.data.from_meta_dataset("data", split, 2)

    def build_losses(self, labels, outputs):
        return outputs ** 2

    def train_step(self, inputs, model, optimizer):
        shades = tf.cast(tf.round(inputs[0][:, 0, 0, 0] * 255), tf.int64)
        self.seen.scatter_nd_add(tf.stack([inputs[1], shades], 1), tf.ones([100]))
        return super().train_step(inputs, model, optimizer)
"""


@pytest.mark.launches
def test_5000_classes_under_a_low_open_file_limit():
    write_meta_dataset((5000, 0, 0), each=2)
    Path("seen.py").write_text(SEEN_TASK)
    sizes = "Experiment.batch_size = 100", "Experiment.train_steps = 100"
    flags = flags_for(["import seen", "Experiment.task = @Seen()", *sizes], {})
    process = subprocess.run(  # Not forked, as TensorFlow reads its log level when it is imported.
        [sys.executable, ROOT / "launch.py", *flags],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128)),
        env={**os.environ, "TF_CPP_MIN_LOG_LEVEL": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    output = process.stdout
    assert process.returncode == 0 and saved() == [100], output
    assert (tf.train.load_variable("run", "task/seen") == 1).all()
    assert " W " not in output.partition("Indexing")[2] and "warning" not in output


def leaves(names):
    return [{"wn_id": "root", "children_ids": list(names)}] + [
        {"wn_id": name, "children_ids": []} for name in names
    ]


@pytest.mark.parametrize(
    "spec",
    [
        {
            "superclasses_per_split": {"TRAIN": 2, "VALID": 1, "TEST": 1},
            "classes_per_superclass": {"0": 1, "1": 2, "2": 1, "3": 2},
        },
        {
            "split_subgraphs": {"TRAIN": leaves("abc"), "VALID": leaves("d"), "TEST": leaves("ef")},
            "images_per_class": {"TRAIN": {"root": 12, "a": 4}, "VALID": {"d": 4}, "TEST": {}},
        },
    ],
)
def test_omniglots_and_imagenets_kinds_of_spec(spec):
    write_meta_dataset((3, 1, 2))
    names = {"class_names": dict(zip("012345", "abcdef", strict=True))}
    Path("data/dataset_spec.json").write_text(json.dumps(spec | names))
    splits = ("train", "validation", "test")
    found = [controller.data.from_meta_dataset("data", split, 4).class_names for split in splits]
    assert found == [["a", "b", "c"], ["d"], ["e", "f"]]
