"""The ways to train a job's model. Each validates and saves at the end of every epoch."""

import dataclasses
import types
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from benchmarks.jobs.models import Examples, Job


@dataclasses.dataclass(frozen=True)
class Training:
    """All that a contender is given."""

    job: Job
    model: Any
    optimizer: Any
    data: dict[str, Examples]
    epochs: int
    folder: str


def _compile(training: Training, *, jit_compile: bool) -> dict[str, Any]:
    """Compiles the model, and returns the arguments of `fit`."""
    loss = training.job.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    training.model.compile(training.optimizer, loss, metrics=["accuracy"], jit_compile=jit_compile)
    features, labels = training.data["train"]
    return {
        "x": features,
        "y": labels,
        "validation_data": training.data["validation"],
        "batch_size": training.job.batch_size,
        "epochs": training.epochs,
        "verbose": 0,
    }


def keras_fit(training: Training, *, jit_compile: bool = False) -> None:
    backup = training.job.keras.callbacks.BackupAndRestore(training.folder)
    training.model.fit(**_compile(training, jit_compile=jit_compile), callbacks=[backup])


def controller_fit(training: Training) -> None:
    import controller  # The import is a part of what is timed.

    controller.fit(
        training.model, **_compile(training, jit_compile=False), model_dir=training.folder
    )


def task(training: Training) -> None:
    import controller

    keras = training.job.keras

    class JobTask(controller.Task):
        def build_model(self) -> Any:
            return training.model

        def build_inputs(self, split: str, context: controller.InputContext) -> Any:
            return controller.data.from_arrays(*training.data[split])

        def build_losses(self, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
            return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, outputs)

        def build_metrics(self, training: bool) -> list[Any]:
            return [keras.metrics.SparseCategoricalAccuracy()]

        def build_optimizer(self, model: Any) -> Any:
            return training.optimizer

    steps = training.job.steps_per_epoch
    experiment = controller.Experiment(
        task=JobTask(),
        train_steps=training.epochs * steps,
        batch_size=training.job.batch_size,
        hooks=[
            controller.EvalHook(every_steps=steps),
            controller.CheckpointHook(every_steps=steps),
        ],
    )
    controller.train(experiment, training.folder)


def stock_orbit(training: Training) -> None:
    from benchmarks.speed import stock_orbit

    job = training.job

    def dataset(split: str) -> tf.data.Dataset:
        examples = tf.data.Dataset.from_tensor_slices(training.data[split])
        if split == "train":
            examples = examples.shuffle(examples.cardinality()).repeat()
        return examples.batch(job.batch_size, drop_remainder=True).prefetch(2)

    workload = types.SimpleNamespace(
        library=job.keras,
        model=lambda: training.model,
        new_optimizer=lambda: training.optimizer,
        accuracy=job.keras.metrics.SparseCategoricalAccuracy,
        dataset=dataset,
    )
    steps = job.steps_per_epoch
    orbit_controller = stock_orbit.build(workload, False, training.folder, save_every=steps)
    orbit_controller.train_and_evaluate(training.epochs * steps, -1, steps)


CONTENDERS: dict[str, Callable[[Training], None]] = {
    "Keras": keras_fit,
    "Keras, XLA": lambda training: keras_fit(training, jit_compile=True),
    "Orbit": stock_orbit,
    "fit": controller_fit,
    "Task": task,
}
