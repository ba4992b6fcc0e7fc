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
from tests.helpers import assert_identical, history, rows, served, tensors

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


def expected_of(export, kind="sum", size=23):
    features, labels = toy.examples(size, seed=len("validation"))
    outputs = served(export, tf.constant(features)).numpy().astype(float)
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


def assert_scored_rightly(launch, **options):
    launch(mode="export", gin_file=None)
    expected, scores = expected_of("run/export/30", **options), rows("validation")[-1]["metrics"]
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("replicas", [1, 2, 3, 4])
def test_23_examples_count_as_23(launch, replicas):
    sizes = "Experiment.batch_size = 12", "Experiment.eval_batch_size = 5"
    launched = launch(*ranked(), *sizes, f"Experiment.num_virtual_cpus = {replicas}")
    assert ALONE not in launched.out and not launched.err
    assert_scored_rightly(launch)


@pytest.mark.parametrize("feed", ["dataset", "generator"])
def test_a_pipeline_is_spread_too(launch, feed):
    launched = launch(*ranked("tf_keras", feed=feed, eval_size=203), FOUR)
    assert ALONE not in launched.out and "From now on" not in launched.err
    assert_scored_rightly(launch, size=203)


@pytest.mark.parametrize("library", toy.LIBRARIES)
@pytest.mark.parametrize("kind", ["largest", "smoothed"])
def test_a_metric_that_is_no_sum_is_left_to_one_device(launch, library, kind):
    out = launch(*ranked(library, kind=kind), FOUR).out
    assert ALONE in out and "value' is not just a sum" in out
    assert_scored_rightly(launch, kind=kind)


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
    assert ALONE not in launch(f"Experiment.task = @{task}()", FOUR).out
    scores = rows("validation")[-1]["metrics"]
    assert scores["read"] == scores["accuracy"] > 0.5


def test_scores_repeat_to_the_bit_whatever_the_cadence_and_the_restarts(launch):
    same = (*ranked(eval_size=203), FOUR, "Solver.ema_decay = 0.9")
    launch(*same, model_dir="straight")
    launch(*same, "EvalHook.every_steps = 4", *toy.stop_at(13), expect=143)
    launch(*same)
    assert_identical(tensors(), tensors("straight"))
    assert history("validation")[-1] == history("validation", "straight")[-1]


def test_eval_steps_are_the_first_batches(launch):
    launch(*ranked(eval_size=203), FOUR, "EvalHook.eval_steps = 5")
    assert rows("validation")[-1]["metrics"]["examples"] == 40


def test_the_modes_that_read_checkpoints_use_every_device(launch):
    launch(*ranked(eval_size=203), "CheckpointHook.every_steps = 15", mode="train")
    for mode in ("eval", "continuous_eval"):
        launched = launch(FOUR, gin_file=None, mode=mode)
        assert "Using CPU:0, CPU:1, CPU:2, CPU:3." in launched.out
        assert "One device" not in launched.out and "From now on" not in launched.err
    assert_scored_rightly(launch, size=203)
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
