"""Several replicas in one process."""

import gin
import numpy as np
import pytest
import tensorflow as tf

from tests import toy
from tests.helpers import assert_close, assert_identical, events, rows, served, tensors

both_libraries = pytest.mark.parametrize("library", toy.LIBRARIES)
TWO = "Experiment.num_virtual_cpus = 2"


@gin.configurable
class Normalized(toy.Toy):
    def __init__(self, writes_summary=True, **options):
        super().__init__(**options)
        self._writes_summary = writes_summary

    def build_model(self):
        layers = self.library.layers
        hidden = [layers.Dense(6, "tanh"), self.solver.batch_norm(self.library)]
        return self.library.Sequential([*hidden, layers.Dense(2)])

    def backbone_variables(self, model):
        return model.layers[0].variables

    def build_losses(self, labels, outputs):
        if self._writes_summary:
            tf.summary.scalar("own", outputs[0, 0])
        return super().build_losses(labels, outputs)


@gin.configurable
class Masks(toy.Toy):
    """Logs how far the replicas' dropout masks are apart."""

    def train_step(self, inputs, model, optimizer):
        logs = super().train_step(inputs, model, optimizer)
        mask = model.blocks[2](tf.ones([1, 6]), training=True)
        mean = tf.distribute.get_replica_context().all_reduce("MEAN", mask)
        return {**logs, "apart": tf.reduce_mean(tf.abs(mask - mean))}


@gin.configurable
def two_cpus():
    return tf.distribute.MirroredStrategy(["cpu:0", "cpu:1"], tf.distribute.ReductionToOneDevice())


@both_libraries
def test_every_rule_and_synchronised_batch_norm_match_one_device(launch, library):
    same = ("Experiment.task = @Normalized()", f"Normalized.library = {library!r}")
    same += ("Solver.optimizer = 'sgd'", "Solver.weight_decay = 0.1")
    same += ("Solver.use_gradient_clipping = True", "Solver.clip_gradient_norm = 0.5")
    same += ("Solver.backbone_learning_rate_multiplier = 0.5",)
    launch(*same, model_dir="one")
    assert not launch(*same, "Experiment.strategy = @two_cpus()").err
    assert_close(tensors(), tensors("one"))
    assert events("own") == [30]
    launch(*same, TWO, "Solver.use_sync_batchnorm = False", model_dir="apart")
    with pytest.raises(AssertionError):
        assert_close(tensors("apart"), tensors("one"), 1e-3)


def test_a_short_last_batch_may_leave_replicas_without_examples(launch):
    same = ("Toy.feed = 'dataset'", "Toy.stochastic = False", "Solver.optimizer = 'sgd'")
    launch(*same, model_dir="one")
    launch(*same, "Experiment.num_virtual_cpus = 4")
    assert_close(tensors(), tensors("one"))
    for name in ("loss", "accuracy"):
        assert rows()[0]["metrics"][name] == pytest.approx(rows(run="one")[0]["metrics"][name])


@both_libraries
def test_masks_differ_and_resume_exactly(launch, library):
    same = ("Experiment.task = @Masks()", f"Masks.library = {library!r}", TWO)
    same += ("Solver.accumulation_steps = 2", "Experiment.precision = 'float16'")
    assert not launch(*same, model_dir="straight").err
    launch(*same, "EvalHook.every_steps = 4", *toy.stop_at(13), expect=143)
    launch(*same)
    assert_identical(tensors(), tensors("straight"))
    assert rows()[0]["metrics"]["apart"] > 0.2
    launch(mode="export", gin_file=None)
    assert np.isfinite(served("run/export/30", tf.ones([3, 4]))).all()


def test_a_custom_step_needs_no_change(launch):
    launch("Experiment.task = @Gan()", TWO)
    assert tensors()["optimizer/critic/iterations"] == 30


@pytest.mark.parametrize(
    ("bindings", "tf_config", "words"),
    [
        ([TWO, "Experiment.batch_size = 7"], None, "does not divide among 2 replicas"),
        (["Experiment.strategy = 'mirror'"], None, "Did you mean mirrored"),
        ([TWO, "Experiment.strategy = 'default'"], None, "needs the strategy 'mirrored'"),
        (["Experiment.num_virtual_cpus = 9"], None, "already started"),
        (["Experiment.strategy = 'multi_worker'"], None, "TF_CONFIG must list"),
        (["Experiment.strategy = 'slurm'"], None, "Launch with srun"),
        (["Experiment.deterministic = 'yes'"], None, "True or False"),
        (
            [],
            '{"cluster": {"worker": ["a", "b"]}, "task": {"type": "worker", "index": 0}}',
            "a:2222",
        ),
        ([], "{cluster}", "TF_CONFIG must list"),
        ([], '{"cluster": {"ps": ["127.0.0.1:1"]}, "task": {"type": "ps", "index": 0}}', "'ps'"),
    ],
)
def test_bad_settings(launch, monkeypatch, bindings, tf_config, words):
    tf.zeros(1)
    if tf_config:
        monkeypatch.setenv("TF_CONFIG", tf_config)
    assert words in launch(*bindings, expect=2).err
