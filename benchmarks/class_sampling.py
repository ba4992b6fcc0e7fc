"""Compares class-balanced input with a `sample_from_datasets` pipeline, and two policies."""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import launch, rows

CLASSES, BATCH, SIDE = 1000, 64, 32
WARM_UP_BATCHES, TIMED_BATCHES = 100, 1000
SIZES = np.geomspace(500, 5, CLASSES).astype(int)


def write_data(folder):
    """Fashion-MNIST's images as PNGs, in classes of 500 down to 5, laid out as in Meta-Dataset."""
    import tensorflow as tf

    from tasks.datasets import FashionMnist

    images, _ = FashionMnist().load("t10k")
    encoded = [tf.io.encode_png(image[..., None]).numpy() for image in images[:2000]]
    for label, size in enumerate(SIZES):
        with tf.io.TFRecordWriter(f"{folder}/{label}.tfrecords") as writer:
            for number in range(size):
                example = tf.train.Example()
                example.features.feature["image"].bytes_list.value.append(
                    encoded[(label * 7 + number) % 2000]
                )
                example.features.feature["label"].int64_list.value.append(label)
                writer.write(example.SerializeToString())
    spec = {"classes_per_split": {"TRAIN": CLASSES, "VALID": 0, "TEST": 0}}
    Path(folder, "dataset_spec.json").write_text(json.dumps(spec))


def ours(folder):
    import controller
    from controller.data.pipelines import Stream
    from controller.data.sampling import Sampler

    source = controller.data.from_meta_dataset(folder, "train", SIDE)
    return Stream(source, Sampler("uniform").order(source), BATCH, seed=0).batches(0)


def theirs(folder):
    """The same decoding, with the small read buffers that are best for this many files."""
    import tensorflow as tf

    from controller.data.readers import images

    decode = images.Decoder(SIDE, 3)
    features = {
        "image": tf.io.FixedLenFeature([], tf.string),
        "label": tf.io.FixedLenFeature([], tf.int64),
    }

    def parse(record):
        parsed = tf.io.parse_single_example(record, features)
        return decode(parsed["image"]), parsed["label"]

    classes = [
        tf.data.TFRecordDataset(f"{folder}/{label}.tfrecords", buffer_size=8192)
        .shuffle(size)
        .repeat()
        for label, size in enumerate(SIZES)
    ]
    mixed = tf.data.Dataset.sample_from_datasets(classes, seed=0)
    return mixed.map(parse, tf.data.AUTOTUNE).batch(BATCH).prefetch(2)


def measure(pipeline, folder):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    batches = iter({"ours": ours, "sample_from_datasets": theirs}[pipeline](folder))
    for count in (WARM_UP_BATCHES, TIMED_BATCHES):
        began = time.perf_counter()
        for _ in range(count):
            next(batches)
    rate = TIMED_BATCHES * BATCH / (time.perf_counter() - began)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps([rate, peak, len(os.listdir("/proc/self/fd"))]))


def compare_pipelines():
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "XDG_CACHE_HOME": folder, "TF_CPP_MIN_LOG_LEVEL": "3"}

        def in_a_fresh_process(part):
            command = [sys.executable, __file__, part, f"--folder={folder}"]
            return subprocess.run(
                command, env=environment, check=True, stdout=subprocess.PIPE
            ).stdout

        in_a_fresh_process("write")
        results = {"ours": [], "sample_from_datasets": []}
        for _ in range(3):
            for pipeline, found in results.items():
                found.append(json.loads(in_a_fresh_process(pipeline)))
    for pipeline, found in results.items():
        rates, peaks, files = zip(*found, strict=True)
        print(
            f"{pipeline}: {statistics.median(rates):,.0f} examples/s ({min(rates):,.0f} to "
            f"{max(rates):,.0f}), peak {statistics.median(peaks):,.0f} MiB, {max(files)} open files"
        )


def compare_policies():
    results = {"epoch": [], "proportional": [], "uniform": []}
    for seed in range(3):
        for policy, found in results.items():
            with tempfile.TemporaryDirectory() as folder:
                bindings = (f"Sampler.policy = {policy!r}", f"Experiment.seed = {seed}")
                launch(Path(__file__).with_name("imbalanced.gin"), folder, *bindings)
                rate = rows(folder, "train")[-1]["metrics"]["steps_per_second"]
                found.append((rows(folder, "test")[-1]["metrics"]["accuracy"], rate))
    for policy, found in results.items():
        accuracies, rates = zip(*found, strict=True)
        print(
            f"{policy}: test accuracy {statistics.mean(accuracies):.3f} ± "
            f"{statistics.stdev(accuracies):.3f}, {statistics.mean(rates):,.0f} ± "
            f"{statistics.stdev(rates):,.0f} steps/s"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", help="pipelines or policies")
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.folder is None:
        {"pipelines": compare_pipelines, "policies": compare_policies}[options.part]()
    elif options.part == "write":
        write_data(options.folder)
    else:
        measure(options.part, options.folder)
