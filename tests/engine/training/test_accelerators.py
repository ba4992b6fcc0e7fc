"""What is decided for a GPU or a TPU, with virtual CPUs standing in. No such device is used."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import gin
import pytest
import tensorflow as tf

from controller.cluster import devices
from controller.compat import tf_private
from controller.engine.model import training_state
from tests import toy
from tests.helpers import (
    AS_BY_DEFAULT,
    ROOT,
    assert_close,
    assert_identical,
    history,
    saved,
    steps,
    tensors,
)

TWO = "Experiment.num_virtual_cpus = 2"
DETERMINISTIC = "Experiment.deterministic = True"


@pytest.fixture
def on_gpu(launch, monkeypatch):
    def run(*bindings, **flags):
        with monkeypatch.context() as patch:
            patch.setattr(devices, "kind_of", lambda _: "GPU")
            return launch(*bindings, **flags)

    return run


@pytest.fixture(autouse=True)
def determinism_is_left_off():
    yield
    tf_private.disable_determinism()


@pytest.mark.parametrize(
    "bindings",
    [
        ["Toy.feed = 'source'"],
        ["Toy.feed = 'dataset'", "Toy.library = 'tf_keras'"],
        ["Toy.feed = 'dataset'", "Experiment.num_virtual_cpus = 4", "Toy.stochastic = False"],
        [TWO, "Solver.accumulation_steps = 2", "Solver.ema_decay = 0.9"],
        [TWO, "Solver.freeze = ['blocks']", "Solver.unfreeze_at = 11"],
    ],
)
def test_the_loop_for_gpus_trains_as_the_cpus_does_and_resumes_exactly(launch, on_gpu, bindings):
    same = (*bindings, "SummaryHook.every_steps = 10")
    launch(*same, model_dir="cpu")
    on_gpu(*same, model_dir="straight")
    assert_close(tensors("straight"), tensors("cpu"))
    for (_, ours), (_, theirs) in zip(history(run="straight"), history(run="cpu"), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-5)
    on_gpu(*same, "Controller.steps_per_loop = 4", *toy.stop_at(13), expect=143)
    on_gpu(*same)
    assert_identical(tensors(), tensors("straight"))


def test_steps_that_are_queued_still_name_the_first_bad_one(launch, on_gpu):
    wild = ("Solver.optimizer = 'sgd'", "Solver.base_learning_rate = 1e38", "Toy.feed = 'dataset'")
    expected = launch(*wild, model_dir="cpu", expect=1).err.partition("error: ")[2]
    assert "at step" in expected
    assert on_gpu(*wild, expect=1).err.partition("error: ")[2] == expected.replace("cpu", "run")
    assert not saved()


@gin.configurable
class WithABadLabel(toy.Toy):
    def build_inputs(self, split, context):
        features, labels = toy.examples(400, 0)
        labels[164] = 7 if context.training else 0
        return tf.data.Dataset.from_tensor_slices((features, labels)).batch(8, drop_remainder=True)


@pytest.mark.parametrize("setting", ["'auto'", "False"])
def test_a_bad_label_is_named_though_later_batches_have_been_read(on_gpu, setting):
    task = "Experiment.task = @WithABadLabel()", f"Experiment.jit_compile = {setting}"
    assert "The label 7 of row 4" in on_gpu(*task, expect=2).err


def test_xla_is_on_for_a_gpu_even_with_convolutions(on_gpu):
    cnn = ("ClassificationTask.model = @cnn", "Experiment.train_steps = 2")
    assert "XLA is on: it compiles the training step" in on_gpu(*cnn, gin_file="digits.gin").out


@pytest.mark.parametrize("library", toy.LIBRARIES)
def test_with_replicas_xla_compiles_each_ones_gradients(launch, on_gpu, library):
    same = (TWO, "Experiment.task = @Normalized()", f"Normalized.library = {library!r}")
    same += ("Solver.use_sync_batchnorm = False", "Normalized.writes_summary = False")
    same += ("Solver.optimizer = 'sgd'", "Solver.weight_decay = 0.1", "Normalized.feed = 'dataset'")
    launch(*same, model_dir="plain")
    compiled = functools.partial(on_gpu, *same, AS_BY_DEFAULT)
    assert "each replica's forward pass and gradients" in compiled(model_dir="straight").out
    assert_close(tensors("straight"), tensors("plain"))
    assert history(run="straight")[0][1] == pytest.approx(history(run="plain")[0][1], abs=1e-5)
    compiled(*toy.stop_at(13), expect=143)
    assert "XLA is on" in compiled().out
    assert_identical(tensors(), tensors("straight"))


@pytest.mark.parametrize("library", toy.LIBRARIES)
def test_compiled_replicas_draw_their_own_masks_and_resume_exactly(on_gpu, library):
    compiled = functools.partial(on_gpu, TWO, AS_BY_DEFAULT, f"Toy.library = {library!r}")
    assert "XLA is on" in compiled(model_dir="straight").out
    compiled(*toy.stop_at(13), expect=143)
    compiled()
    assert_identical(tensors(), tensors("straight"))


@pytest.mark.parametrize(
    ("bindings", "reason"),
    [
        ([DETERMINISTIC], "no deterministic form"),
        (["Experiment.task = @WithOp()", "WithOp.op = 'assert'"], "skip the step's Assert"),
        ([TWO, "Experiment.task = @Gan()"], "a train_step of your own"),
        ([TWO, "Experiment.task = @Normalized()"], "synchronised batch norm"),
        (
            [TWO, "Experiment.task = @Normalized()", "Normalized.library = 'tf_keras'"],
            "synchronised batch norm",
        ),
    ],
)
def test_xla_says_why_it_is_off_for_a_gpu(on_gpu, bindings, reason):
    out = on_gpu(AS_BY_DEFAULT, *bindings).out
    assert "XLA is off" in out and reason in out and steps() == [30]


def test_a_run_keeps_its_choice_of_xla_when_it_moves_to_a_gpu(launch, on_gpu):
    launch(TWO, AS_BY_DEFAULT, *toy.stop_at(13), expect=143)
    assert "the run began without it" in on_gpu(TWO, AS_BY_DEFAULT).out


def test_a_gpu_is_said_to_vary_unless_its_kernels_are_deterministic(launch, on_gpu):
    assert "Experiment.deterministic = True makes them repeat" in on_gpu().err
    assert not on_gpu(DETERMINISTIC, model_dir="exact").err
    assert tf_private.is_deterministic()
    assert not launch(model_dir="cpu").err and not tf_private.is_deterministic()


@pytest.mark.parametrize(
    ("vendor", "kind", "visible", "warns"),
    [
        ("0x10de", "0x030200", None, True),
        ("0x10de", "0x030000", "0", True),
        ("0x10de", "0x030200", "-1", False),
        ("0x10de", "0x040300", None, False),  # Its sound card.
        ("0x8086", "0x030000", None, False),
    ],
)
def test_a_card_that_tensorflow_cannot_use(launch, monkeypatch, vendor, kind, visible, warns):
    (card := Path("pci/0000:01:00.0")).mkdir(parents=True)
    (card / "vendor").write_text(f"{vendor}\n")
    (card / "class").write_text(f"{kind}\n")
    monkeypatch.setattr(devices, "PCI_DEVICES", card.parent)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    launched = launch("Experiment.train_steps = 1")
    assert "Using CPU:0." in launched.out and ("`gpu` extra" in launched.err) == warns


@pytest.mark.parametrize(("given", "expected"), [(None, "true"), ("false", "false")])
def test_memory_grows_unless_the_user_says_otherwise(given, expected):
    name = "TF_FORCE_GPU_ALLOW_GROWTH"
    environment = {k: v for k, v in (os.environ | {name: given}).items() if v}
    program = f"import controller, os; print(os.environ[{name!r}])"
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, cwd=ROOT)
    assert output.decode().strip() == expected


@gin.configurable
def another_device():
    return tf.distribute.MirroredStrategy(["cpu:2", "cpu:3"], tf.distribute.ReductionToOneDevice())


def test_a_snapshot_of_another_device_is_taken_to_the_host(launch, monkeypatch):
    places, write = set(), training_state.write_tensors

    def noting(prefix, values):
        places.update(v.backing_device[-5:] for k, v in values.items() if k.startswith("model/"))
        write(prefix, values)

    monkeypatch.setattr(training_state, "write_tensors", noting)
    launch("Experiment.strategy = @another_device()", "CheckpointHook.every_steps = 10")
    assert places == {"CPU:0"}
    launch(TWO, "Experiment.train_steps = 20", model_dir="host")
    assert_identical(tensors(step=20), tensors("host"))


class TPUStrategy(tf.distribute.MirroredStrategy):
    """tf_keras knows a TPU by this name."""


@gin.configurable
def stand_in_for_a_tpu():
    return TPUStrategy(["cpu:0", "cpu:1"], tf.distribute.ReductionToOneDevice())


@gin.configurable
class WithText(toy.Toy):
    def build_inputs(self, split, context):
        return tf.data.Dataset.from_tensors(([["a"]] * 8, [0] * 8)).repeat(3)

    def build_model(self):
        layers = self.library.layers
        hashed = [layers.Input([1], dtype="string"), layers.Hashing(4, output_mode="one_hot")]
        return self.library.Sequential([*hashed, layers.Dense(2)])


TPU = "Experiment.strategy = @stand_in_for_a_tpu()"


def test_on_a_tpu_metrics_are_made_in_the_strategys_scope(launch):
    launch("Toy.library = 'tf_keras'", TWO, model_dir="mirrored")
    launch("Toy.library = 'tf_keras'", TPU)
    for split in ("train", "validation"):
        assert history(split)[0][1] == pytest.approx(history(split, "mirrored")[0][1], abs=1e-6)


@pytest.mark.parametrize(
    ("bindings", "words"),
    [
        (["Experiment.task = @WithOp()", "WithOp.op = 'python'"], "uses tf.numpy_function"),
        (["Experiment.task = @WithText()"], "hold strings"),
    ],
)
def test_what_a_tpu_cannot_run_is_refused_by_name(launch, bindings, words):
    assert words in launch(TPU, *bindings, expect=2).err and not Path("run").exists()
