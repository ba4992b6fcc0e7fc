"""Full and read-only disks, paths that lead nowhere, and I/O errors that pass."""

import builtins
import errno
import io
import itertools
import os
import re
import resource
import signal
import subprocess
import sys
from pathlib import Path

import gin
import keras
import pytest
import tensorflow as tf

from controller.support import files
from tests import toy
from tests.data.test_file_sources import write_classes
from tests.helpers import contents, rows, saved, served, wait_until

NO_XLA = "Experiment.jit_compile = False"
MODES = ["train_and_eval", "train", "eval", "export", "continuous_eval"]


def fill_the_disk():
    log = subprocess.Popen(["cat"], stdin=subprocess.PIPE)  # Which the limit then spares.
    sys.stdout = sys.stderr = io.TextIOWrapper(log.stdin, line_buffering=True)
    sys.dont_write_bytecode = True  # Python would cache half a module, and then fail to import it.
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (600, 600))


@pytest.mark.parametrize("mode", ["train_and_eval", "eval", "export"])
def test_a_full_disk_at_launch(trained, spawn, mode):
    trained(*toy.BARE)
    before = {path: each for path, each in contents().items() if path.name.startswith("ckpt-")}
    process = spawn(*toy.BARE, "Experiment.train_steps = 40", mode=mode, before=fill_the_disk)
    assert process.wait(120) == 1, process.output()
    wait_until(lambda: re.search(r"(?m)^error: .*\n", process.output()))
    assert process.output().splitlines()[-1].startswith("error: Cannot write to")
    assert before.items() <= contents().items() and not list(Path("run").rglob("*.draft"))


@pytest.fixture
def read_only(trained, monkeypatch):
    """Permissions would not stop the root user."""
    trained(*toy.BARE)
    run = os.path.abspath("run")

    def refusing(function, writes):
        def call(path, *rest, **options):
            is_inside = isinstance(path, str) and os.path.abspath(path).startswith(run)
            if is_inside and writes(*rest):
                raise OSError(errno.EROFS, os.strerror(errno.EROFS), path)
            return function(path, *rest, **options)

        return call

    monkeypatch.setattr(builtins, "open", refusing(open, lambda mode="r", *_: "r" not in mode))
    monkeypatch.setattr(os, "open", refusing(os.open, lambda flags, *_: flags & os.O_ACCMODE))
    monkeypatch.setattr(os, "mkdir", refusing(os.mkdir, lambda *_: True))


@pytest.mark.parametrize("mode", MODES)
def test_a_read_only_run_is_named(launch, read_only, mode):
    message = launch(*toy.BARE, mode=mode, expect=2).err
    assert "Read-only file system" in message
    assert ("--output" in message) == (mode in ("eval", "export"))


def test_output_works_on_a_read_only_run(launch, read_only):
    before = contents()
    launch(*toy.BARE, mode="eval", output="scores")
    launch(*toy.BARE, mode="export", output="served")
    assert rows("validation", "scores")[0]["metrics"] == rows("validation")[-1]["metrics"]
    assert served("served", tf.ones([3, 4])).shape == (3, 2)
    assert contents() == before


def test_output_names_a_keras_file(launch):
    launch("Experiment.train_steps = 1", NO_XLA, gin_file="digits.gin")
    launch(mode="export", output="my model.keras", export_format="keras", gin_file=None)
    assert keras.models.load_model("my model.keras")(tf.ones([3, 8, 8, 1])).shape == (3, 10)


@pytest.mark.parametrize("mode", ["eval", "export"])
def test_output_replaces_nothing_of_the_users(launch, trained, mode):
    trained(*toy.BARE)
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("mine")
    assert "new or empty" in launch(*toy.BARE, mode=mode, output="mine", expect=2).err
    assert os.listdir("mine") == ["notes.txt"]


@pytest.mark.parametrize("mode", [*MODES, "status", "plan"])
def test_a_path_that_leads_nowhere(launch, mode):
    flags = {"mode": mode, "expect": 2} | ({"gin_file": None} if mode == "status" else {})
    assert "no file system for odd://" in launch(model_dir="odd://bucket/run", **flags).err
    Path("link").symlink_to("unmounted")
    assert "is a link to unmounted" in launch(model_dir="link", **flags).err


@pytest.mark.parametrize(
    ("binding", "words"),
    [
        ("Toy.eval_splits = ['run.json']", "already uses the name"),
        ("Toy.eval_splits = ['ckpt-30.index']", "already uses the name"),
        ("Experiment.batch_size = 1e12", "less than 2^31"),
        ("Experiment.batch_size = 2e9", "Lower Experiment.batch_size"),
        ("Experiment.batch_size = 8,", "Remove the comma"),
    ],
)
def test_bad_settings(launch, monkeypatch, binding, words):
    monkeypatch.setattr(os, "sysconf", lambda name: 1 << 17)  # 17 GB of memory.
    assert words in launch(binding, expect=2).err and not Path("run").exists()


def test_a_huge_evaluation_batch_is_the_whole_split(launch):
    launch(*toy.BARE, "Experiment.eval_batch_size = 1e12")
    launch(*toy.BARE, "Experiment.eval_batch_size = 23", model_dir="whole")
    assert rows("validation")[0]["metrics"] == rows("validation", "whole")[0]["metrics"]


def fail_once(at):
    calls = itertools.count()

    def maybe_fail():
        if next(calls) == at:
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    return maybe_fail


@pytest.mark.parametrize("at", [0, 60])
def test_a_passing_error_in_a_sources_files_exits_1(launch, monkeypatch, at):
    write_classes("data", ["ant", "bee"], each=60)
    maybe_fail, open_file = fail_once(at), files.open_for_reading
    monkeypatch.setattr(files, "open_for_reading", lambda path: maybe_fail() or open_file(path))
    settings = "DATA_DIR = 'data'", "Experiment.train_steps = 40", "Experiment.batch_size = 4"
    settings += (NO_XLA,)
    assert "Input/output error" in launch(*settings, gin_file="digits.gin", expect=1).err
    launch(*settings, gin_file="digits.gin")
    assert saved()[-1] == 40


@gin.configurable
class Flaky(toy.Toy):
    def __init__(self, kind, split, at):
        super().__init__()
        self._kind, self._split, self._maybe_fail = kind, split, fail_once(at)

    def build_inputs(self, split, context):
        if split != self._split:
            return super().build_inputs(split, context)
        batch, maybe_fail = toy.examples(8, 0), self._maybe_fail

        class Batches(keras.utils.PyDataset):
            num_batches = 20

            def __getitem__(self, index):
                return maybe_fail() or batch

        if self._kind == "py_dataset":
            return Batches()
        specs = tf.TensorSpec([None, 4]), tf.TensorSpec([None], tf.int64)
        return tf.data.Dataset.from_generator(
            lambda: (maybe_fail() or batch for _ in range(20)), output_signature=specs
        )


@pytest.mark.parametrize(
    ("kind", "split", "at"),
    [
        ("py_dataset", "train", 0),
        ("py_dataset", "train", 12),
        ("py_dataset", "validation", 12),
        ("generator", "train", 12),
        ("generator", "validation", 0),
    ],
)
def test_a_passing_error_in_a_users_reader_exits_1(launch, kind, split, at):
    settings = f"Flaky.kind = {kind!r}", f"Flaky.split = {split!r}", f"Flaky.at = {at}"
    last = launch(*toy.BARE, "Experiment.task = @Flaky()", *settings, expect=1).err.splitlines()[-1]
    assert last.startswith("error:") and "Input/output error" in last


def test_output_may_be_a_folder_that_cannot_be_replaced(launch, trained, monkeypatch):
    trained(*toy.BARE)
    Path("mounted").mkdir()
    monkeypatch.setattr(os.path, "ismount", lambda path: path.endswith("mounted"))
    inode = os.stat("mounted").st_ino
    for _ in range(2):
        launch(*toy.BARE, mode="export", output="mounted")
    assert os.stat("mounted").st_ino == inode and not list(Path("mounted").glob(".*"))
    assert served("mounted", tf.ones([3, 4])).shape == (3, 2)
