"""Times what exact resuming costs a tf.data pipeline, alone and under `fit` beside Keras's own."""

import argparse
import os
import statistics
import tempfile
import time

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
import tensorflow as tf

import controller
from controller.exact import stages

AUTOTUNE = tf.data.AUTOTUNE
SIZE, BATCH_SIZE, EPOCHS = 9_600, 48, 4
IMAGES = np.random.default_rng(0).integers(256, size=(SIZE, 32, 32, 3), dtype=np.uint8)
LABELS = np.arange(SIZE) % 10


def augment(image, label):
    image = tf.image.random_crop(tf.cast(image, tf.float32) / 255, [28, 28, 3])
    image = tf.image.random_flip_left_right(image)
    return tf.image.random_brightness(image, 0.2), label


def augmented():
    rows = tf.data.Dataset.from_tensor_slices((IMAGES, LABELS)).shuffle(SIZE)
    return rows.map(augment, AUTOTUNE).batch(BATCH_SIZE).prefetch(AUTOTUNE)


def unordered(folder):
    """Reads JPEG files from eight shards, as TFDS does with `shuffle_files=True`."""
    paths = [f"{folder}/{number}.tfrecord" for number in range(8)]
    for path, images in zip(paths, np.array_split(IMAGES, len(paths)), strict=True):
        with tf.io.TFRecordWriter(path) as writer:
            for image in images:
                writer.write(tf.io.encode_jpeg(image).numpy())
    records = tf.data.Dataset.from_tensor_slices(paths).interleave(
        tf.data.TFRecordDataset, 8, num_parallel_calls=AUTOTUNE, deterministic=False
    )
    return records.map(tf.io.decode_jpeg, AUTOTUNE, deterministic=False).batch(BATCH_SIZE)


def seconds_to_read(dataset):
    began = time.monotonic()
    dataset.repeat(EPOCHS).reduce(0, lambda count, _: count + 1)
    return time.monotonic() - began


def seconds_an_epoch(is_ours):
    """Returns the mean of the epochs after the first, which includes tracing."""
    layers = [keras.layers.Conv2D(16, 3, 2, activation="relu"), keras.layers.Flatten()]
    model = keras.Sequential([keras.Input((28, 28, 3)), *layers, keras.layers.Dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    ends = []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.monotonic()))
    options = {"epochs": EPOCHS, "verbose": 0, "callbacks": [clock]}
    with tempfile.TemporaryDirectory() as folder:
        if is_ours:
            controller.fit(model, augmented(), model_dir=folder, **options)
        else:
            model.fit(augmented(), **options)
    return (ends[-1] - ends[0]) / (EPOCHS - 1)


def report(title, pairs):
    ratios = [theirs / ours for ours, theirs in pairs]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"{title}: {statistics.median(ratios):.2f} times the speed ({spread})", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = range(parser.parse_args().rounds)
    pairs = [(seconds_an_epoch(True), seconds_an_epoch(False)) for _ in rounds]
    report("Training on the augmented pipeline, beside Model.fit", pairs)
    with tempfile.TemporaryDirectory() as folder:
        for title, dataset in {"Augmented": augmented(), "Unordered": unordered(folder)}.items():
            exact = stages.made_exact(dataset, seed=0)
            pairs = [(seconds_to_read(exact), seconds_to_read(dataset)) for _ in rounds]
            report(f"{title} pipeline alone, exact beside as written", pairs)


if __name__ == "__main__":
    main()
