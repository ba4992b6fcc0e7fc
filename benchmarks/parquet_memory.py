"""Compares the peak memory of training on a Parquet file with that on one ten times its size.

Each launch is a fresh process that takes shuffled batches. The first makes the cached copy, and
the second finds it. For scale, a third loads the file with pandas and trains on the arrays.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SIZES = (1_000_000, 10_000_000)
COLUMNS = 32
ROWS_PER_GROUP = 1_000_000  # This is about what pandas writes.
BATCH_SIZE = 256
STEPS = 2000
MAX_RATIO = 1.3


def write(path, size):
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    generator = np.random.default_rng(0)
    fields = [(f"x{number}", pa.float32()) for number in range(COLUMNS)]
    schema = pa.schema([*fields, ("label", pa.int64())])
    with pq.ParquetWriter(path, schema) as writer:
        for _ in range(int(size) // ROWS_PER_GROUP):
            features = generator.standard_normal((COLUMNS, ROWS_PER_GROUP), np.float32)
            labels = (features[0] > 0).astype(np.int64)
            writer.write_table(pa.table([*features, labels], schema=schema))


def train(path, reader):
    import keras
    import pandas as pd
    import tensorflow as tf

    import controller

    measured = {}

    class Clock(controller.Hook):
        def on_start(self, state):
            measured["began"] = time.perf_counter()

        def on_end(self, state):
            measured["rate"] = STEPS * BATCH_SIZE / (time.perf_counter() - measured["began"])

    class Classify(controller.Task):
        eval_splits = ()

        def build_model(self):
            return keras.Sequential([keras.layers.Dense(64, "relu"), keras.layers.Dense(2)])

        def build_inputs(self, split, context):
            began = time.perf_counter()
            if reader == "parquet":
                source = controller.data.from_parquet(path, label="label")
            else:
                frame = pd.read_parquet(path)
                source = controller.data.from_arrays(frame.drop(columns="label"), frame["label"])
            measured.setdefault("opening", time.perf_counter() - began)
            return source

        def build_losses(self, labels, outputs):
            return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, outputs)

    experiment = controller.Experiment(
        task=Classify(), train_steps=STEPS, batch_size=BATCH_SIZE, hooks=[Clock()]
    )
    with tempfile.TemporaryDirectory() as model_dir:
        controller.train(experiment, model_dir=model_dir)
    peak_kib = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    print(json.dumps(measured | {"peak": int(peak_kib) / 1024}))


def in_a_process(folder, *arguments):
    command = [sys.executable, __file__, *map(str, arguments)]
    environment = os.environ | {"XDG_CACHE_HOME": folder}
    return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout


def compare():
    launches = {"first launch": "parquet", "later launch": "parquet", "pandas": "arrays"}
    peaks = {name: [] for name in launches}
    for size in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "data.parquet")
            in_a_process(folder, "write", path, size)
            print(f"{size:,} rows, {os.path.getsize(path) / 2**20:,.0f} MiB:")
            for name, reader in launches.items():
                found = json.loads(in_a_process(folder, "train", path, reader).splitlines()[-1])
                peaks[name].append(found["peak"])
                print(
                    f"  {name}: {found['peak']:,.0f} MiB at the peak, {found['opening']:.1f} s to "
                    f"open, {found['rate']:,.0f} examples a second"
                )
    ratios = {name: large / small for name, (small, large) in peaks.items()}
    for name, ratio in ratios.items():
        print(f"{name}: ten times the rows take {ratio:.2f} times the memory.")
    return max(ratios["first launch"], ratios["later launch"]) <= MAX_RATIO


if __name__ == "__main__":
    if len(sys.argv) > 1:
        {"write": write, "train": train}[sys.argv[1]](*sys.argv[2:])
    else:
        sys.exit(0 if compare() else 1)
