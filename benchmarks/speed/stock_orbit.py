"""The workload on stock Orbit. As a program, it trains until it is done or killed."""

import os
import signal
import sys
import threading

import orbit
import tensorflow as tf

from benchmarks.speed import workloads

CADENCE = 1000  # Epicycle's default, for loops, checkpoints, summaries and evaluation.


class Runner(orbit.StandardTrainer, orbit.StandardEvaluator):
    def __init__(self, workload, jit_compile):
        self.model, self.optimizer = workload.model(), workload.new_optimizer()
        self.step = tf.Variable(0, dtype=tf.int64)
        self._loss, self._accuracy = workload.library.metrics.Mean(), workload.accuracy()
        self._update = tf.function(self._update, jit_compile=True) if jit_compile else self._update
        if hasattr(self.optimizer, "build"):
            self.optimizer.build(self.model.trainable_variables)
        orbit.StandardTrainer.__init__(self, workload.dataset("train"))
        orbit.StandardEvaluator.__init__(self, workload.dataset("validation"))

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
        loss = tf.reduce_mean(workloads.losses(labels, logits))
        self._loss.update_state(loss)
        self._accuracy.update_state(labels, logits)
        return loss


def build(workload, jit_compile, folder, save_every=None):
    runner = Runner(workload, jit_compile)
    checkpoint = tf.train.Checkpoint(
        model=runner.model, optimizer=runner.optimizer, step=runner.step
    )
    steps_per_loop = save_every or CADENCE
    return orbit.Controller(
        trainer=runner,
        evaluator=runner,
        global_step=runner.step,
        steps_per_loop=steps_per_loop,
        checkpoint_manager=tf.train.CheckpointManager(
            checkpoint, folder, 5, step_counter=runner.step, checkpoint_interval=save_every
        ),
        summary_interval=CADENCE // steps_per_loop * steps_per_loop,
        summary_dir=f"{folder}/train",
        eval_summary_dir=f"{folder}/validation",
    )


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
    controller = build(workloads.WORKLOADS["fashion-mlp"], True, directory, int(save_every))
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    signal.signal(signal.SIGTERM, lambda *_: None)
    threading.Thread(
        target=die_noting_unsaved_steps, args=(controller, directory, reader), daemon=True
    ).start()
    controller.train_and_evaluate(int(steps), -1, CADENCE)
