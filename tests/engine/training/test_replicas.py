"""Several replicas in one process."""

import gin
import numpy as np
import pytest
import tensorflow as tf

from tests import toy
from tests.helpers import assert_close, events, rows, served, tensors
from tests.trainers import (
    STATE,
    assert_resumes_exactly,
    train,
)

both_libraries = pytest.mark.parametrize("library", toy.LIBRARIES)
TWO = "Experiment.num_virtual_cpus = 2"


@gin.configurable
class Normalized(toy.Toy):
    def __init__(self, writes_summary=True, **options):
        super().__init__(eval_splits=(), **options)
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
    rules = {"optimizer": "sgd", "weight_decay": 0.1, "backbone_learning_rate_multiplier": 0.5}
    rules |= {"use_gradient_clipping": True, "clip_gradient_norm": 0.5}
    one = train(Normalized(False, library=library), solver=rules)
    if library == "keras":  # This shows that the comparison would notice.
        solver = rules | {"use_sync_batchnorm": False}
        apart = train(Normalized(False), solver=solver, num_virtual_cpus=2)
        with pytest.raises(AssertionError):
            assert_close(apart.final, one.final, 1e-3)

    same = ["Experiment.task = @Normalized()", f"Normalized.library = {library!r}"]
    same += [f"Solver.{name} = {value!r}" for name, value in rules.items()]
    assert not launch(*same, "Experiment.strategy = @two_cpus()").err
    assert_close(tensors(under=STATE), one.final)
    assert events("own") == [30]


@pytest.mark.launches
def test_a_short_last_batch_may_leave_replicas_without_examples():
    def on(replicas):
        task = toy.Toy(feed="dataset", stochastic=False, eval_splits=())
        return train(task, solver={"optimizer": "sgd"}, num_virtual_cpus=replicas)

    one, four = on(None), on(4)
    assert_close(four.final, one.final)
    assert four.logs == pytest.approx(one.logs)


@pytest.mark.parametrize(
    ("library", "precision", "accumulation_steps"),
    [("keras", "float16", 1), ("tf_keras", "bfloat16", 2)],
)
def test_masks_differ_and_resume_exactly(launch, library, precision, accumulation_steps):
    same = ("Experiment.task = @Masks()", f"Masks.library = {library!r}", TWO)
    same += (f"Solver.accumulation_steps = {accumulation_steps}",)
    same += (f"Experiment.precision = {precision!r}",)
    first, _ = assert_resumes_exactly(launch, *same, then=["EvalHook.every_steps = 4"])
    assert not first.err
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
