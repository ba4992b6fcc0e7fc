"""The fine-tuning experiments on their default models, for `make test-hub`. It downloads those."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tests.helpers import ROOT, assert_identical, flags_for, history, tensors
from tests.tasks.test_finetune import write_photos, write_reviews

KILL = """
import os, signal, time
import gin
import controller
from controller.checkpoints import manifest

@gin.configurable
class KillOnRequest(controller.Hook):
    def __call__(self, state):
        if "KILL" in os.environ:
            while 4 not in manifest.committed_steps("run"):  # Another thread is writing it.
                time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGKILL)
"""
SERVING = """
import sys
import numpy as np, tensorflow as tf, tensorflow_text

exported = tf.saved_model.load("exported")
np.save("served.npy", tf.nn.softmax(exported.serve(tf.constant(np.load("inputs.npy")))))
assert not {"controller", "keras_hub"} & set(sys.modules)
"""
SHORT_RUN = """
import kill_on_request

Experiment.hooks = [@KillOnRequest()]
KillOnRequest.at_steps = [5]
Experiment.train_steps = 8
Experiment.batch_size = 4
EvalHook.every_steps = 8
CheckpointHook.every_steps = 4
"""
TEXTS = ["A fine one.", "Dull, dull, dull", "Déjà vu, 映画"]


def python(*arguments, expect=0, **variables):
    command = [sys.executable, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert result.returncode == expect, result.stdout + result.stderr
    return result.stdout


def launch(*bindings, expect=0, variables=None, **flags):
    arguments = flags_for(bindings, {"gin_file": None} | flags)
    return python(ROOT / "launch.py", *arguments, expect=expect, **(variables or {}))


@pytest.fixture(autouse=True)
def without_checkpoints_left():
    """Each of DistilBERT's takes up to 800 MB."""
    yield
    for folder in ("run", "unbroken", "exported"):
        shutil.rmtree(folder, ignore_errors=True)


def assert_resumes_after_a_kill(experiment, *bindings):
    Path("kill_on_request.py").write_text(KILL)
    Path("short.gin").write_text(f"include '{experiment}'\n{SHORT_RUN}")
    launch(*bindings, gin_file="short.gin", model_dir="unbroken")
    launch(*bindings, gin_file="short.gin", expect=-signal.SIGKILL, variables={"KILL": "1"})
    assert "ckpt-4" in launch(*bindings, gin_file="short.gin")
    assert_identical(tensors("run"), tensors("unbroken"))
    assert history("test", "run") == history("test", "unbroken") != []


def assert_serves_what_it_predicts(split, inputs):
    launch(mode="predict", split=split, output="scored.csv")
    launch(mode="export", output="exported")
    np.save("inputs.npy", inputs)
    python("-c", SERVING, PYTHONPATH="")
    predicted = pd.read_csv("scored.csv").filter(like="probabilities")
    np.testing.assert_allclose(np.load("served.npy"), predicted, atol=1e-5)


@pytest.mark.parametrize("rank", [None, 4])
def test_distilbert(rank):
    write_reviews()
    bindings = ("DATA_FILE = 'reviews.csv'", "FinetuneText.sequence_length = 12")
    assert_resumes_after_a_kill("finetune_text.gin", *bindings, f"LORA_RANK = {rank}")
    pd.DataFrame({"text": TEXTS}).to_csv("new.csv", index=False)
    assert_serves_what_it_predicts("new.csv", TEXTS)
    for folder in ("run", "exported"):
        files = [path for path in Path(folder).rglob("*") if path.is_file()]
        assert not [path for path in files if b"okapi" in path.read_bytes()]


def test_resnet_by_its_plain_name():
    write_photos()
    bindings = ("DATA_DIR = 'photos'", "FinetuneImages.image_size = 32")
    assert_resumes_after_a_kill("finetune_images.gin", *bindings, "MODEL = 'timm/resnet18.a1_in1k'")
    pixels = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    Path("new").mkdir()
    Image.fromarray(pixels).save("new/noise.png")
    assert_serves_what_it_predicts("new", pixels[None].astype(np.float32))
