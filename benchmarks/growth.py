"""Measures the memory that large arrays take, and the bytes that loading a checkpoint reads."""

import argparse
import multiprocessing
import tempfile
import threading
import time
from pathlib import Path

import keras
import numpy as np
import psutil

import controller

WIDTH = 1024


class Rows(controller.Task):
    eval_splits = ()

    def __init__(self, features, depth=0):
        self._features, self._depth = features, depth

    def build_model(self):
        hidden = [keras.layers.Dense(45, "relu") for _ in range(self._depth)]
        return keras.Sequential([*hidden, keras.layers.Dense(1)])

    def build_inputs(self, split, context):
        labels = np.zeros((len(self._features), 1), np.float32)
        return controller.data.from_arrays(self._features, labels)

    def build_losses(self, labels, outputs):
        return (outputs - labels) ** 2


def train(task, folder, steps):
    experiment = controller.Experiment(task=task, train_steps=steps, batch_size=64)
    return controller.train(experiment, folder)


def own_bytes():
    """Leaves out the pages of mapped files, which the system takes back when it needs them."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def peak_during(work):
    peak, done = own_bytes(), threading.Event()

    def sample():
        nonlocal peak
        while not done.is_set():
            peak = max(peak, own_bytes())
            time.sleep(0.002)

    threading.Thread(target=sample).start()
    try:
        work()
    finally:
        done.set()
    return peak


def in_memory(folder, dtype):
    train(Rows(np.ones((64, WIDTH), dtype)), f"{folder}/small", 10)
    before, features = own_bytes(), np.ones((250_000, WIDTH), dtype)
    peak = peak_during(lambda: train(Rows(features), f"{folder}/run", 2000))
    ratio = (peak - before) / features.nbytes
    return f"{features.nbytes / 1e9:.1f} GB of {dtype} peaks at {ratio:.2f} times its size"


def mapped(folder, gigabytes):
    shape = gigabytes * 10**9 // (4 * WIDTH), WIDTH
    features = np.memmap(f"{folder}/sparse", np.float32, "w+", shape=shape)
    peak = peak_during(lambda: train(Rows(features), f"{folder}/run", 300))
    return f"A memmap of {gigabytes} GB trains in {peak / 1e9:.2f} GB of the process's own memory"


def loading(folder):
    run = train(Rows(np.ones((64, 45), np.float32), depth=100), f"{folder}/run", 1)
    run.load_model()  # Which does the imports.
    size = sum(path.stat().st_size for path in Path(folder, "run").glob("ckpt-*"))
    before = psutil.Process().io_counters().read_chars
    run.load_model()
    read = psutil.Process().io_counters().read_chars - before
    return f"Loading a checkpoint of {size / 1e6:.1f} MB reads {read / size:.2f} times its size"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mapped_gigabytes", type=int, default=40)
    gigabytes = parser.parse_args().mapped_gigabytes
    cases = [(in_memory, "float32"), (in_memory, "float64"), (mapped, gigabytes), (loading,)]
    results = []
    for measure, *arguments in cases:
        with (
            tempfile.TemporaryDirectory() as folder,
            multiprocessing.get_context("spawn").Pool(1) as fresh,
        ):
            results.append(fresh.apply(measure, (folder, *arguments)))
    print(*results, sep="\n")


if __name__ == "__main__":
    main()
