"""The workload on stock Orbit. As a program, it trains until it is done or killed."""

import os
import signal
import sys
import threading

import orbit
import tensorflow as tf

from benchmarks.speed import workload


class Runner(orbit.StandardTrainer, orbit.StandardEvaluator):
    def __init__(self, model, library, jit_compile):
        self.model = workload.build_model(model, library)
        self.optimizer = workload.build_optimizer(library)
        self.step = tf.Variable(0, dtype=tf.int64)
        self._loss = workload.LIBRARIES[library].metrics.Mean()
        self._accuracy = workload.accuracy(library)
        self._update = tf.function(self._update, jit_compile=True) if jit_compile else self._update
        if library == "keras":
            self.optimizer.build(self.model.trainable_variables)
        train, validation = workload.datasets()
        orbit.StandardTrainer.__init__(self, train)
        orbit.StandardEvaluator.__init__(self, validation)

    def train_step(self, iterator):
        self._update(*next(iterator))

    def eval_step(self, iterator):
        images, labels = next(iterator)
        self._measure(labels, self.model(images, training=False))

    def train_loop_end(self):
        results = {"loss": self._loss.result(), "accuracy": self._accuracy.result()}
        self._loss.reset_state()
        self._accuracy.reset_state()
        return results

    def eval_end(self, *_):
        return self.train_loop_end()

    def _update(self, images, labels):
        with tf.GradientTape() as tape:
            loss = self._measure(labels, self.model(images, training=True))
        variables = self.model.trainable_variables
        self.optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        self.step.assign_add(1)

    def _measure(self, labels, logits):
        loss = tf.reduce_mean(workload.losses(labels, logits))
        self._loss.update_state(loss)
        self._accuracy.update_state(labels, logits)
        return loss


def build(model, library, jit_compile, folder, save_every=workload.CADENCE):
    """Returns the controller, and a function that trains up to a step."""
    runner = Runner(model, library, jit_compile)
    checkpoint = tf.train.Checkpoint(
        model=runner.model, optimizer=runner.optimizer, step=runner.step
    )
    stock = orbit.Controller(
        trainer=runner,
        evaluator=runner,
        global_step=runner.step,
        steps_per_loop=save_every,
        checkpoint_manager=tf.train.CheckpointManager(
            checkpoint, folder, 5, step_counter=runner.step, checkpoint_interval=save_every
        ),
        summary_interval=workload.CADENCE,
        summary_dir=f"{folder}/train",
        eval_summary_dir=f"{folder}/validation",
    )
    batches = workload.VALIDATION_SIZE // workload.EVAL_BATCH
    return stock, lambda step: stock.train_and_evaluate(step, batches, workload.CADENCE)


def die_noting_unsaved_steps(stock, folder, wakeup):
    """Dies at once on SIGTERM, as stock Orbit does. The note is only for the report."""
    os.read(wakeup, 1)
    saved = int((stock.checkpoint_manager.latest_checkpoint or "-0").rpartition("-")[2])
    with open(f"{folder}/unsaved", "a") as notes:
        print(int(stock.global_step) - saved, file=notes)
    os._exit(128 + signal.SIGTERM)


if __name__ == "__main__":
    directory, steps, save_every = sys.argv[1:]
    # With XLA, which is its quicker setting for this model.
    controller, train_to = build("mlp", "keras", True, directory, int(save_every))
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    signal.signal(signal.SIGTERM, lambda *_: None)
    threading.Thread(
        target=die_noting_unsaved_steps, args=(controller, directory, reader), daemon=True
    ).start()
    train_to(int(steps))
