"""What is decided for a GPU or a TPU, with virtual CPUs standing in. No such device is used."""

import functools
import logging
import os
import subprocess
import sys
from pathlib import Path

import gin
import pytest
import tensorflow as tf

from controller.cluster import devices, strategies
from controller.compat import tf_private
from controller.engine.model import training_state
from tests import toy
from tests.engine.step.test_compilation import Convolving, WithOp, plain_toy
from tests.engine.training.test_replicas import Normalized
from tests.helpers import (
    AS_BY_DEFAULT,
    ROOT,
    assert_close,
    assert_identical,
    history,
    saved,
    tensors,
)
from tests.trainers import (
    PLAIN,
    STATE,
    UNSCORED,
    assert_resumes_exactly,
    train,
)

TWO = "Experiment.num_virtual_cpus = 2"
ON_TWO = {"num_virtual_cpus": 2}


def as_if_on_a_gpu(function):
    def call(*arguments, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(devices, "kind_of", lambda _: "GPU")
            patch.setattr(devices, "is_on_cpu", lambda: False)
            return function(*arguments, **options)

    return call


train_on_gpu = as_if_on_a_gpu(train)


@pytest.fixture
def on_gpu(launch):
    return as_if_on_a_gpu(launch)


@pytest.fixture(autouse=True)
def determinism_is_left_off():
    yield
    tf_private.disable_determinism()


@pytest.mark.parametrize(
    "bindings",
    [
        ["Toy.feed = 'dataset'", "Toy.library = 'tf_keras'"],
        [
            *(TWO, "Toy.stochastic = False", "Solver.accumulation_steps = 2"),
            *("Solver.ema_decay = 0.9", "Solver.freeze = ['blocks']", "Solver.unfreeze_at = 15"),
        ],
    ],
)
def test_the_loop_for_gpus_trains_as_the_cpus_does_and_resumes_exactly(launch, on_gpu, bindings):
    same = (*bindings, UNSCORED, "SummaryHook.every_steps = 10")
    launch(*same, model_dir="cpu")
    assert_resumes_exactly(on_gpu, *same, then=["Controller.steps_per_loop = 4"])
    assert_close(tensors("straight"), tensors("cpu"))
    for (_, ours), (_, theirs) in zip(history(run="straight"), history(run="cpu"), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-5)


@pytest.mark.launches
@pytest.mark.parametrize(("feed", "replicas"), [("source", None), ("dataset", 4)])
def test_the_loop_for_gpus_takes_arrays_and_batches_too_short_for_every_replica(feed, replicas):
    ours = train_on_gpu(plain_toy(feed=feed), num_virtual_cpus=replicas)
    theirs = train(plain_toy(feed=feed))
    assert_close(ours.final, theirs.final)
    assert ours.logs == pytest.approx(theirs.logs, abs=1e-5)


def test_steps_that_are_queued_still_name_the_first_bad_one(launch, on_gpu):
    wild = ("Solver.optimizer = 'sgd'", "Solver.base_learning_rate = 1e38", "Toy.feed = 'dataset'")
    wild += (UNSCORED,)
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
    assert "The label 7 of row 4" in on_gpu(*task, *PLAIN, expect=2).err


@pytest.mark.launches
def test_xla_is_on_for_a_gpu_even_with_convolutions():
    out = train_on_gpu(Convolving(), 2, jit_compile="auto").out
    assert "XLA is on: it compiles the training step" in out


@pytest.mark.launches
@pytest.mark.parametrize("library", toy.LIBRARIES)
def test_with_replicas_xla_compiles_each_ones_gradients(library):
    task = functools.partial(Normalized, writes_summary=False, library=library, feed="dataset")
    solver = {"optimizer": "sgd", "weight_decay": 0.1, "use_sync_batchnorm": False}
    plain = train(task(), solver=solver, num_virtual_cpus=2)
    compiled = train_on_gpu(task(), solver=solver, num_virtual_cpus=2, jit_compile="auto")
    assert "each replica's forward pass and gradients" in compiled.out
    assert_close(compiled.final, plain.final)
    assert compiled.logs == pytest.approx(plain.logs, abs=1e-5)


@gin.configurable
class Dropping(toy.Toy):
    def build_model(self):
        return self.library.Sequential(
            [self.library.layers.Dropout(0.3), self.library.layers.Dense(2)]
        )

    def build_metrics(self, training):
        return []


@pytest.mark.parametrize("library", toy.LIBRARIES)
def test_compiled_replicas_draw_their_own_masks_and_resume_exactly(on_gpu, library):
    task = "Experiment.task = @Dropping()", f"Toy.library = {library!r}", UNSCORED
    for result in assert_resumes_exactly(on_gpu, *task, TWO, AS_BY_DEFAULT):
        assert "XLA is on" in result.out


def with_an_unmirrored_scale():
    scale = tf.Variable(2.0, trainable=False, name="scale")

    class Scaled(toy.Toy):
        def build_losses(self, labels, outputs):
            return scale * super().build_losses(labels, outputs)

    return Scaled(stochastic=False, eval_splits=())


class OwnStep(toy.Toy):
    def train_step(self, inputs, model, optimizer):
        return super().train_step(inputs, model, optimizer)


@pytest.mark.launches
@pytest.mark.parametrize(
    ("task", "settings", "reason"),
    [
        (plain_toy, {"deterministic": True}, "no deterministic form"),
        (lambda: WithOp("assert"), {}, "skip the step's Assert"),
        (lambda: OwnStep(stochastic=False, eval_splits=()), ON_TWO, "a train_step of your own"),
        (with_an_unmirrored_scale, ON_TWO, "'scale' is not mirrored"),
        (Normalized, ON_TWO, "synchronised batch norm"),
        (lambda: Normalized(library="tf_keras"), ON_TWO, "synchronised batch norm"),
    ],
)
def test_xla_says_why_it_is_off_for_a_gpu(task, settings, reason):
    outcome = train_on_gpu(task(), 2, {"optimizer": "sgd"}, jit_compile="auto", **settings)
    assert "XLA is off" in outcome.out and reason in outcome.out
    assert outcome.final["optimizer/iterations"] == 2


def test_a_run_keeps_its_choice_of_xla_when_it_moves_to_a_gpu(launch, on_gpu):
    launch(*PLAIN, TWO, AS_BY_DEFAULT, *toy.stop_at(13), expect=143)
    assert "the run began without it" in on_gpu(*PLAIN, TWO, AS_BY_DEFAULT).out


@pytest.mark.launches
def test_a_gpu_is_said_to_vary_unless_its_kernels_are_deterministic():
    assert "Experiment.deterministic = True makes them repeat" in train_on_gpu(plain_toy(), 0).err
    assert not train_on_gpu(plain_toy(), 0, deterministic=True).err
    assert tf_private.is_deterministic()
    assert not train(plain_toy(), 0).err and not tf_private.is_deterministic()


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
def test_a_card_that_tensorflow_cannot_use(caplog, monkeypatch, vendor, kind, visible, warns):
    (card := Path("pci/0000:01:00.0")).mkdir(parents=True)
    (card / "vendor").write_text(f"{vendor}\n")
    (card / "class").write_text(f"{kind}\n")
    monkeypatch.setattr(devices, "PCI_DEVICES", card.parent)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with caplog.at_level(logging.INFO, "epicycle"):
        devices.announce(["/cpu:0"])
    assert "Using CPU:0." in caplog.text and ("`gpu` extra" in caplog.text) == warns


@pytest.mark.parametrize(
    ("cards", "logical", "kind"), [(0, 0, "AUTO"), (2, 2, "NCCL"), (1, 2, "AUTO")]
)
def test_workers_use_nccl_if_they_have_whole_gpus(monkeypatch, cards, logical, kind):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: ["a card"] * cards)
    monkeypatch.setattr(devices, "gpus", lambda: ["a device"] * logical)
    assert strategies.communication_options().implementation.name == kind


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
    elsewhere = "Experiment.strategy = @another_device()", "CheckpointHook.every_steps = 10"
    launch(*elsewhere, *PLAIN)
    assert places == {"CPU:0"}
    assert_identical(tensors(step=20, under=STATE), train(plain_toy(), 20, **ON_TWO).final)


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
    mirrored = train(toy.Toy("tf_keras", stochastic=False), **ON_TWO)
    launch("Toy.library = 'tf_keras'", "Toy.stochastic = False", TPU)
    assert history()[0][1] == pytest.approx(mirrored.logs, abs=1e-6)
    assert history("validation")[0][1] == pytest.approx(mirrored.scores, abs=1e-6)


@pytest.mark.parametrize(
    ("bindings", "words"),
    [
        (["Experiment.task = @WithOp()", "WithOp.op = 'python'"], "uses tf.numpy_function"),
        (["Experiment.task = @WithText()"], "hold strings"),
    ],
)
def test_what_a_tpu_cannot_run_is_refused_by_name(launch, bindings, words):
    assert words in launch(TPU, *bindings, expect=2).err and not Path("run").exists()
