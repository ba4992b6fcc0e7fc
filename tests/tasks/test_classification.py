import gzip
import struct
from pathlib import Path

import numpy as np
import pytest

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
