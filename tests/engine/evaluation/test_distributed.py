"""Evaluation and prediction on several devices, against scikit-learn and against one device."""

import functools
from pathlib import Path

import gin
import numpy as np
import pytest
import sklearn.metrics
import tensorflow as tf

from controller.engine.evaluation.device_pool import DevicePool
from tests import toy
from tests.helpers import history, rows, tensors
from tests.trainers import (
    assert_resumes_exactly,
    toy_logits,
    train,
)

FOUR = "Experiment.num_virtual_cpus = 4"
ALONE = "One device evaluates"


def own_metric(library, kind):
    class Own(library.metrics.Metric):
        def __init__(self):
            super().__init__(name="own")
            self.value = self.add_weight(name="value", shape=(), initializer="zeros")

        def update_state(self, labels, outputs, sample_weight=None):
            if kind == "sum":
                self.value.assign_add(tf.reduce_sum(outputs))
            elif kind == "largest":
                self.value.assign(tf.maximum(self.value, tf.reduce_max(outputs)))
            else:  # A sum, but of amounts that depend on it.
                self.value.assign_add(0.5 * (tf.reduce_mean(outputs) - self.value))

        def result(self):
            return self.value

    return Own()


@gin.configurable
class Ranked(toy.Toy):
    """Has a metric of its own, and a score that needs every example at once and in order."""

    def __init__(self, kind="sum", **options):
        super().__init__(**options)
        self._kind = kind

    def build_metrics(self, training):
        own = [] if training else [own_metric(self.library, self._kind)]
        return [*super().build_metrics(training), *own]

    def aggregate_logs(self, state, step_logs):
        margins = np.diff(step_logs["outputs"].numpy())[:, 0]
        return [*(state or []), *zip(step_logs["labels"].numpy(), margins, strict=True)]

    def reduce_aggregated_logs(self, aggregated_logs, global_step=None):
        labels, margins = np.transpose(aggregated_logs)
        return {
            "ap": sklearn.metrics.average_precision_score(labels, margins),
            "order": float(np.arange(len(labels)) @ labels),
            "examples": len(labels),
        }


def ranked(library="keras", **options):
    options |= {"library": library}
    return ("Experiment.task = @Ranked()", *(f"Ranked.{k} = {v!r}" for k, v in options.items()))


def expected_of(weights, kind="sum", size=23):
    features, labels = toy.examples(size, seed=len("validation"))
    outputs = toy_logits(weights, features)
    smoothed = 0.0
    for start in range(0, size, 8):
        smoothed += 0.5 * (outputs[start : start + 8].mean() - smoothed)
    return {
        "loss": sklearn.metrics.log_loss(labels, tf.nn.softmax(outputs).numpy()),
        "accuracy": np.mean(outputs.argmax(1) == labels),
        "own": {"sum": outputs.sum(), "largest": outputs.max(), "smoothed": smoothed}[kind],
        "ap": sklearn.metrics.average_precision_score(labels, np.diff(outputs)[:, 0]),
        "order": np.arange(size) @ labels,
        "examples": size,
    }


def assert_scored_rightly(scores, weights, **options):
    expected = expected_of(weights, **options)
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-5)


def scored_on(replicas, task, **settings):
    """Returns the outcome of scoring a model as it was initialised."""
    return train(task, 0, {"optimizer": "sgd"}, num_virtual_cpus=replicas, **settings)


@pytest.mark.launches
@pytest.mark.parametrize("replicas", [1, 2, 3, 4])
def test_23_examples_count_as_23(replicas):
    outcome = scored_on(replicas, Ranked(stochastic=False), batch_size=12, eval_batch_size=5)
    assert ALONE not in outcome.out and not outcome.err
    assert_scored_rightly(outcome.scores, outcome.final)


@pytest.mark.launches
@pytest.mark.parametrize("feed", ["dataset", "generator"])
def test_a_pipeline_is_distributed_too(feed):
    outcome = scored_on(4, Ranked(library="tf_keras", feed=feed, eval_size=203, stochastic=False))
    assert ALONE not in outcome.out and "From now on" not in outcome.err
    assert_scored_rightly(outcome.scores, outcome.final, size=203)


@pytest.mark.launches
@pytest.mark.parametrize("library", toy.LIBRARIES)
@pytest.mark.parametrize("kind", ["largest", "smoothed"])
def test_a_metric_that_is_no_sum_is_left_to_one_device(library, kind):
    outcome = scored_on(2, Ranked(kind, library=library, stochastic=False))
    assert ALONE in outcome.out and "value' is not just a sum" in outcome.out
    assert_scored_rightly(outcome.scores, outcome.final, kind=kind)


@gin.configurable
class ReadsItsMetric(toy.Toy):
    def build_metrics(self, training):
        metrics = super().build_metrics(training)
        if not training:
            (self.accuracy,) = metrics
        return metrics

    def aggregate_logs(self, state, step_logs):
        return float(self.accuracy.result())

    def reduce_aggregated_logs(self, aggregated_logs, global_step=None):
        return {"read": aggregated_logs}


@gin.configurable
class UpdatesItsMetric(ReadsItsMetric):
    def __init__(self):
        super().__init__()
        self.accuracy = self.library.metrics.SparseCategoricalAccuracy()

    def build_metrics(self, training):
        return toy.Toy.build_metrics(self, training)

    def validation_step(self, inputs, model):
        logs = super().validation_step(inputs, model)
        self.accuracy.update_state(logs["labels"], logs["outputs"])
        return logs

    def reduce_aggregated_logs(self, aggregated_logs, global_step=None):
        self.accuracy.reset_state()
        return {"read": aggregated_logs}


@pytest.mark.parametrize("task", ["ReadsItsMetric", "UpdatesItsMetric"])
def test_aggregate_logs_may_read_a_metric(launch, task):
    settings = "Experiment.num_virtual_cpus = 2", "Toy.stochastic = False"
    assert ALONE not in launch(f"Experiment.task = @{task}()", *settings).out
    scores = rows("validation")[-1]["metrics"]
    assert scores["read"] == scores["accuracy"] > 0.5


def test_scores_repeat_to_the_bit_whatever_the_cadence_and_the_restarts(launch):
    same = (*ranked(eval_size=203), FOUR, "Solver.ema_decay = 0.9", "Solver.optimizer = 'sgd'")
    assert_resumes_exactly(launch, *same, then=["EvalHook.every_steps = 4"])
    assert history("validation")[-1] == history("validation", "straight")[-1]
    averages = {key.removeprefix("ema/"): each for key, each in tensors(under="ema/").items()}
    assert_scored_rightly(history("validation")[-1][1], averages, size=203)


UNSCORED_RUN = *ranked(eval_size=203), "CheckpointHook.every_steps = 15"


def test_eval_steps_are_the_first_batches(launch, trained):
    trained(*UNSCORED_RUN, mode="train")
    launch(FOUR, "EvalHook.eval_steps = 5", gin_file=None, mode="eval")
    assert_scored_rightly(history("validation", "run/evaluations/1")[0][1], tensors(), size=40)


def test_the_modes_that_read_checkpoints_use_every_device(launch, trained):
    trained(*UNSCORED_RUN, mode="train")
    for mode in ("eval", "continuous_eval"):
        launched = launch(FOUR, gin_file=None, mode=mode)
        assert "Using CPU:0, CPU:1, CPU:2, CPU:3." in launched.out
        assert "One device" not in launched.out and "From now on" not in launched.err
    assert_scored_rightly(history("validation")[-1][1], tensors(), size=203)
    predict = functools.partial(launch, gin_file=None, mode="predict", split="validation")
    out = predict(FOUR, output="four.jsonl").out
    assert "CPU:3" in out and "One device" not in out
    predict(output="one.jsonl")
    assert Path("four.jsonl").read_text() == Path("one.jsonl").read_text()


def test_each_member_of_a_pool_runs_on_its_own_device():
    weight, total = tf.Variable(2.0), tf.Variable(0.0)

    @tf.function(autograph=False)
    def score(batch):
        total.assign_add(product := batch * weight)
        return product

    devices = ["/cpu:0", "/cpu:1", "/cpu:2"]
    pool = DevicePool(score.get_concrete_function(tf.TensorSpec([])), devices, lambda each: each)
    weight.assign(3.0)
    pool.start()
    results = [future.result() for _, future in pool.map(map(tf.constant, map(float, range(7))))]
    assert [each.backing_device[-1] for each in results] == list("0120120")
    assert list(map(float, results)) == [3 * n for n in range(7)]
    assert float(total) == 0 and float(pool.sums()[0]) == 63
