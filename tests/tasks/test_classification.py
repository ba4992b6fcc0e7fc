import gzip
import struct
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from controller import ConfigError
from tasks.datasets import images_in
from tests.helpers import steps


def write_idx(path, array):
    header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
    content = header + array.astype(np.uint8).tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


@pytest.fixture
def fashion(launch, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("idx").mkdir()
    for part, suffix in (("train", ".gz"), ("t10k", "")):
        write_idx(Path(f"idx/{part}-images-idx3-ubyte{suffix}"), np.ones((40, 28, 28)))
        write_idx(Path(f"idx/{part}-labels-idx1-ubyte{suffix}"), np.arange(40) % 10)
    settings = ("DATA_DIR = '~/idx'", "Experiment.train_steps = 2")
    return lambda **flags: launch(*settings, gin_file="fashion_mnist.gin", **flags)


def test_the_cnn_trains_on_idx_files(fashion):
    assert fashion().err == ""
    assert steps("validation") == steps("test") == [2]


def test_missing_files_say_how_to_get_them(fashion):
    Path("idx/t10k-labels-idx1-ubyte").unlink()
    message = fashion(expect=2).err
    assert (
        "t10k-labels-idx1-ubyte" in message and "apt-get install dataset-fashion-mnist" in message
    )
    assert not Path("run").exists()


@pytest.mark.parametrize("name", ["train-images-idx3-ubyte.gz", "t10k-images-idx3-ubyte"])
def test_a_truncated_file_is_named(fashion, name):
    path = Path("idx", name)
    path.write_bytes(path.read_bytes()[:-20])
    assert name in fashion(expect=2).err


def write_images(folder, shades):
    Path(folder).mkdir(parents=True)
    for number, shade in enumerate(shades):
        Image.new("L", (4, 4), shade).save(f"{folder}/{number}.png")


def test_a_test_folder_of_loose_images_is_predicted_and_not_scored(launch):
    write_images("data/train/dark", range(5))
    write_images("data/train/light", range(250, 255))
    write_images("data/test", [255, 0, 240])
    settings = ("DATA_DIR = 'data'", "images_in.image_size = 4", "Experiment.train_steps = 60")
    settings += ("Experiment.batch_size = 8", "Experiment.jit_compile = False")
    assert launch(*settings, gin_file="digits.gin").err == ""
    assert steps("validation") and not steps("test")
    launch(*settings, gin_file="digits.gin", mode="predict", split="test", output="out.jsonl")
    found = pd.read_json("out.jsonl", lines=True)
    assert list(found) == ["index", "source", "outputs"]
    assert [Path(path).name for path in found["source"]] == ["0.png", "1.png", "2.png"]
    assert np.argmax(found["outputs"].tolist(), axis=1).tolist() == [1, 0, 1]


def test_only_the_test_images_may_be_unlabelled():
    write_images("data/train/dark", [0])
    write_images("data/test/images", [1, 2])
    write_images("data/val", [3])
    dataset = images_in("data")
    assert dataset.eval_splits(by_class=False) == ("validation",)
    assert len(dataset.by_example("test")) == 2 and dataset.by_example("test").labels is None
    with pytest.raises(ConfigError, match="val has no class folders"):
        dataset.by_example("validation")
