"""The workload as an Epicycle Task."""

import time

import gin

import controller
from benchmarks.speed import workload


@gin.configurable
class BenchTask(controller.Task):
    def __init__(self, model="mlp", library="keras"):
        self._model, self._library = model, library

    def build_model(self):
        return workload.build_model(self._model, self._library)

    def build_inputs(self, split, context):
        return controller.data.from_arrays(*workload.arrays()[split])

    def build_losses(self, labels, outputs):
        return workload.losses(labels, outputs)

    def build_metrics(self, training):
        return [workload.accuracy(self._library)]


class Stopwatch(controller.Hook):
    def on_start(self, state):
        self._began = time.perf_counter()

    def on_end(self, state):
        self.secs = time.perf_counter() - self._began


def bindings(model, library):
    return [
        "Experiment.task = @BenchTask()",
        f"BenchTask.model = {model!r}",
        f"BenchTask.library = {library!r}",
        f"Experiment.batch_size = {workload.BATCH}",
        f"Experiment.eval_batch_size = {workload.EVAL_BATCH}",
        "Solver.learning_policy = 'constant'",
        f"Solver.base_learning_rate = {workload.RATE}",
    ]
