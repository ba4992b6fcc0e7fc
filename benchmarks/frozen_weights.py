"""Measures the space and time of a LoRA run's checkpoints, against saving each one whole.

It fine-tunes distilgpt2, so it needs KerasHub and downloads the model from Hugging Face. Each step
is saved both ways, in turns. A save has two parts. The snapshot checks that the weights are finite
and runs the model once for the probe, which is the same both ways. The write ends with the commit,
and includes the fsyncs.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import keras_hub
import numpy as np
import tensorflow as tf

import controller
from controller.checkpoints.store import CheckpointStore

SAVES = 6
RANK = 4
TOKENS = 16


class Lora(controller.Task):
    """Trains LoRA adapters on random tokens, since only the weights' sizes matter here."""

    eval_splits = ()

    def build_model(self):
        model = keras_hub.models.GPT2CausalLM.from_preset(
            "hf://distilbert/distilgpt2", preprocessor=None
        )
        model.backbone.enable_lora(RANK)
        return model

    def build_inputs(self, split, context):
        tokens = np.random.RandomState(0).randint(50_000, size=(64, TOKENS + 1), dtype=np.int32)
        features = {"token_ids": tokens[:, :-1], "padding_mask": np.ones((64, TOKENS), np.int32)}
        return controller.data.from_arrays(features, tokens[:, 1:])

    def build_losses(self, labels, outputs):
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, outputs)
        return tf.reduce_mean(losses, axis=-1)


class Timing(NamedTuple):
    """The seconds that the parts of a save took."""

    snapshot: float
    write: float


def time_save(trainer, store, *, is_whole):
    """Saves the trainer's step, and returns its Timing."""
    began = time.perf_counter()
    snapshot = trainer.snapshot()
    taken = time.perf_counter()
    # The store shares nothing for a writer that it sees only as a function.
    write = (lambda prefix: snapshot.write(prefix)) if is_whole else snapshot.write
    store.save(int(trainer.step), write, snapshot.state)
    return Timing(snapshot=taken - began, write=time.perf_counter() - taken)


def bytes_on_disk(folder):
    """Returns the size of a folder's files, in which hard links count once."""
    sizes = {path.stat().st_ino: path.stat().st_size for path in Path(folder).iterdir()}
    return sum(sizes.values())


def measure_run(trainer, parent):
    """Prints the space that one run takes, and returns each save's Timing, shared and whole."""
    pairs = []
    with (
        tempfile.TemporaryDirectory(dir=parent) as whole,
        tempfile.TemporaryDirectory(dir=parent) as shared,
    ):
        stores = {True: CheckpointStore(whole), False: CheckpointStore(shared)}
        for number in range(SAVES):
            trainer.train(tf.constant(1))
            order = (True, False) if number % 2 else (False, True)
            timings = {each: time_save(trainer, stores[each], is_whole=each) for each in order}
            pairs.append((timings[False], timings[True]))
        one = bytes_on_disk(whole) / SAVES
        space = bytes_on_disk(shared)
    print(f"{SAVES} checkpoints take {space / 1e6:.0f} MB: {space / one:.2f} x {one / 1e6:.0f} MB")
    return pairs


def report(title, pairs):
    """Prints the median seconds of these saves, and the median and range of their ratios."""
    print(title)
    for part, secs_of in (("write", lambda timing: timing.write), ("snapshot and write", sum)):
        shared_secs = statistics.median(secs_of(shared) for shared, _ in pairs)
        whole_secs = statistics.median(secs_of(whole) for _, whole in pairs)
        ratios = [secs_of(shared) / secs_of(whole) for shared, whole in pairs]
        print(
            f"  {part}: {shared_secs:.2f} s against {whole_secs:.2f} s, a ratio of "
            f"{statistics.median(ratios):.2f} (from {min(ratios):.2f} to {max(ratios):.2f})"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="Where to save. By default, the temporary directory.")
    arguments = parser.parse_args()

    solver = controller.Solver(learning_policy="constant", base_learning_rate=1e-4)
    experiment = controller.Experiment(
        task=Lora(), solver=solver, train_steps=10**6, batch_size=2, jit_compile=False
    )
    with tempfile.TemporaryDirectory() as unused:
        trainer = experiment.build_trainer(unused)
    trainer.train(tf.constant(1))
    trainer.snapshot()  # The first one also traces the probe.

    runs = [measure_run(trainer, arguments.folder) for _ in range(arguments.rounds)]
    report("The first two saves", [pair for pairs in runs for pair in pairs[:2]])
    report("Later saves", [pair for pairs in runs for pair in pairs[2:]])


if __name__ == "__main__":
    main()
