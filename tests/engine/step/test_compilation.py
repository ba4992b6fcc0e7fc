import functools

import gin
import numpy as np
import pytest
import tensorflow as tf

from tests import toy
from tests.helpers import AS_BY_DEFAULT, assert_close, assert_identical, events, tensors


@gin.configurable
class WithOp(toy.Toy):
    def __init__(self, op):
        super().__init__()
        self._op = op

    def build_losses(self, labels, outputs):
        losses = super().build_losses(labels, outputs)
        if self._op == "summary":
            tf.summary.scalar("own", losses[0])
        if self._op == "python":
            losses += tf.numpy_function(np.zeros_like, [losses], tf.float32)
        if self._op == "mask":
            losses += tf.reduce_mean(
                tf.sequence_mask(labels + 1, dtype=tf.float32) * losses[:, None]
            )
        if self._op == "assert":
            tf.debugging.assert_non_negative(losses)
        return losses


@pytest.fixture
def launch(launch):
    return functools.partial(launch, AS_BY_DEFAULT)


@pytest.mark.parametrize("library", toy.LIBRARIES)
@pytest.mark.parametrize("feed", ["source", "dataset"])
def test_compiled_and_plain_runs_agree(launch, library, feed):
    same = (f"Toy.library = {library!r}", f"Toy.feed = {feed!r}", "Toy.stochastic = False")
    assert "XLA is on" in launch(*same).out
    assert "XLA" not in launch(*same, "Experiment.jit_compile = False", model_dir="plain").out
    assert_close(tensors(), tensors("plain"))


@pytest.mark.parametrize("setting", ["'auto'", "False"])
def test_loops_longer_and_shorter_than_a_block_give_the_same_weights(launch, setting):
    same = ("Experiment.train_steps = 600", f"Experiment.jit_compile = {setting}")
    launch(*same, model_dir="long")
    launch(*same, "Controller.steps_per_loop = 7", *toy.stop_at(300), expect=143)
    launch(*same)
    assert_identical(tensors(), tensors("long"))


@pytest.mark.parametrize(
    ("bindings", "reason"),
    [
        (["Experiment.task = @WithOp()", "WithOp.op = 'python'"], "it has no PyFunc"),
        (["Experiment.task = @WithOp()", "WithOp.op = 'assert'"], "the step has Assert"),
        (["Experiment.task = @WithOp()", "WithOp.op = 'mask'"], "a shape in the step depends"),
        (["Toy.width = 200_000"], "the step is large"),
        (["Experiment.num_virtual_cpus = 2"], "across replicas it is chosen unasked only on GPUs"),
    ],
)
def test_auto_says_why_it_is_off(launch, bindings, reason):
    assert f"XLA is off: {reason}" in launch("Experiment.train_steps = 1", *bindings).out


def test_accumulation_compiles(launch):
    assert "XLA is on" in launch("Solver.accumulation_steps = 2").out


def test_auto_leaves_convolutions_alone_and_true_does_not(launch):
    cnn = ("ClassificationTask.model = @cnn", "Experiment.train_steps = 2")
    assert "XLA is off: the step has Conv" in launch(*cnn, gin_file="digits.gin").out
    forced = launch(
        *cnn, "Experiment.jit_compile = True", gin_file="digits.gin", model_dir="forced"
    )
    assert "XLA is on" in forced.out


def test_true_falls_back_rather_than_lose_summaries(launch):
    own = ("Experiment.task = @WithOp()", "WithOp.op = 'summary'")
    assert "writes summaries" in launch(*own, "Experiment.jit_compile = True").err
    assert events("own") == [30]


def test_a_resumed_run_keeps_its_choice(launch):
    launch("Experiment.jit_compile = False", model_dir="straight")
    launch("Experiment.jit_compile = False", *toy.stop_at(13), expect=143)
    assert "the run began without it" in launch().out
    assert_identical(tensors(), tensors("straight"))


def test_auto_is_off_once_a_run_has_moved_to_replicas(launch):
    assert "XLA is on" in launch(*toy.stop_at(13), expect=143).out
    assert "XLA is off" in launch("Experiment.num_virtual_cpus = 2").out


def test_a_bad_setting(launch):
    assert "'auto', True or False" in launch("Experiment.jit_compile = 'on'", expect=2).err
