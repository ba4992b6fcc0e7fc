import functools

import gin
import keras
import numpy as np
import pytest
import tensorflow as tf

from tests import toy
from tests.helpers import AS_BY_DEFAULT, assert_close, events
from tests.trainers import (
    PLAIN,
    UNSCORED,
    assert_resumes_exactly,
    train,
)

pytestmark = pytest.mark.launches


@gin.configurable
class WithOp(toy.Toy):
    def __init__(self, op):
        super().__init__(stochastic=False, eval_splits=())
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


class Convolving(toy.Toy):
    def __init__(self):
        super().__init__(eval_splits=())

    def build_model(self):
        layers = keras.layers
        return keras.Sequential([layers.Reshape((4, 1)), layers.Conv1D(2, 4), layers.Flatten()])


def plain_toy(**options):
    return toy.Toy(stochastic=False, eval_splits=(), **options)


@pytest.fixture
def launch(launch):
    return functools.partial(launch, AS_BY_DEFAULT, UNSCORED)


# test_multi_step.py does this for other models and feeds.
def test_compiled_and_plain_runs_agree():
    compiled = train(plain_toy(library="tf_keras", feed="dataset"), jit_compile="auto")
    plain = train(plain_toy(library="tf_keras", feed="dataset"))
    assert "XLA is on" in compiled.out and "XLA" not in plain.out
    assert_close(compiled.final, plain.final)


@pytest.mark.parametrize("setting", ["'auto'", "False"])
def test_loops_longer_and_shorter_than_a_block_give_the_same_weights(launch, setting):
    same = ("Experiment.train_steps = 600", f"Experiment.jit_compile = {setting}")
    assert_resumes_exactly(launch, *same, step=300, then=["Controller.steps_per_loop = 7"])


@pytest.mark.parametrize(
    ("task", "replicas", "reason"),
    [
        (lambda: WithOp("python"), None, "it has no PyFunc"),
        (lambda: WithOp("assert"), None, "the step has Assert"),
        (lambda: WithOp("mask"), None, "a shape in the step depends"),
        (Convolving, None, "the step has Conv"),
        (lambda: plain_toy(width=200_000), None, "the step is large"),
        (plain_toy, 2, "across replicas it is chosen unasked only on GPUs"),
    ],
)
def test_auto_says_why_it_is_off(task, replicas, reason):
    outcome = train(task(), 1, jit_compile="auto", num_virtual_cpus=replicas)
    assert f"XLA is off: {reason}" in outcome.out


def test_accumulation_compiles():
    task = toy.Toy(eval_splits=())
    assert "XLA is on" in train(task, solver={"accumulation_steps": 2}, jit_compile="auto").out


def test_true_compiles_convolutions_too():
    assert "XLA is on" in train(Convolving(), 2, jit_compile=True).out


def test_true_falls_back_rather_than_lose_summaries(launch):
    own = ("Experiment.task = @WithOp()", "WithOp.op = 'summary'")
    assert "writes summaries" in launch(*own, "Experiment.jit_compile = True").err
    assert events("own") == [30]


def test_a_resumed_run_keeps_its_choice(launch):
    without = *PLAIN, "Experiment.jit_compile = False"
    _, resumed = assert_resumes_exactly(launch, *without, then=[AS_BY_DEFAULT])
    assert "the run began without it" in resumed.out


def test_auto_is_off_once_a_run_has_moved_to_replicas(launch):
    assert "XLA is on" in launch(*PLAIN, *toy.stop_at(13), expect=143).out
    assert "XLA is off" in launch(*PLAIN, "Experiment.num_virtual_cpus = 2").out


def test_a_bad_setting(launch):
    assert "'auto', True or False" in launch("Experiment.jit_compile = 'on'", expect=2).err
