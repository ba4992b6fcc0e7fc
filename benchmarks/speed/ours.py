"""A workload as an Epicycle Task."""

import time

import gin

import controller
from benchmarks.speed import workloads
from controller.data.readers import image_folder


@gin.configurable
class BenchTask(controller.Task):
    def __init__(self, workload):
        self._workload = workloads.WORKLOADS[workload]

    def build_model(self):
        return self._workload.model()

    def build_inputs(self, split, context):
        workload = self._workload
        if workload.feed == "tf.data":
            return workload.dataset(split)
        if workload.feed == "uncached files":
            image_folder._MAX_BYTES_KEPT = 0  # It is then read as a large folder is.
        if workload.feed.endswith("files"):
            folder = f"{workloads.jpeg_folder().name}/{split}"
            source = controller.data.from_image_folder(folder, workloads.SIDE)
        else:
            source = controller.data.from_arrays(*workload.data()[split])
        return source.map(workload.augment) if workload.augment else source

    def build_losses(self, labels, outputs):
        return workloads.losses(labels, outputs)

    def build_metrics(self, training):
        return [self._workload.accuracy()]

    def build_optimizer(self, model):
        is_default = self._workload.optimizer == "Adam"
        return super().build_optimizer(model) if is_default else self._workload.new_optimizer()


class Stopwatch(controller.Hook):
    """From before a launch's first step to its last summary, which comes before its last save."""

    def on_start(self, state):
        self._began = time.perf_counter()

    def on_summary(self, state):
        self.secs = time.perf_counter() - self._began


def bindings(name):
    workload = workloads.WORKLOADS[name]
    rate = ["Solver.learning_policy = 'constant'", f"Solver.base_learning_rate = {workloads.RATE}"]
    return [
        "Experiment.task = @BenchTask()",
        f"BenchTask.workload = {name!r}",
        f"Experiment.batch_size = {workload.batch_size}",
        *(rate if workload.optimizer == "Adam" else []),
    ]
