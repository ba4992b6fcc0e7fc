"""Times `controller.fit` beside `Model.fit` on a GPU, with and without deterministic kernels.

It exits 1 if there is no GPU, or if Epicycle is more than a tenth slower than Keras. With
GPU_CHECKS_ON_CPU=1 it runs on the CPU, which tries this script and says nothing of a GPU.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
MIN_SPEED = 0.9
BATCH_SIZE = 128
TIMED_EPOCHS = 3  # They follow one that pays for tracing and compiling.


def mlp(layers):
    return [layers.Flatten(), layers.Dense(256, "relu"), layers.Dropout(0.2)]


def cnn(layers):
    blocks = []
    for width in (32, 64, 128):
        blocks += [layers.Conv2D(width, 3), layers.BatchNormalization(), layers.ReLU()]
        blocks += [layers.MaxPooling2D()]
    return [*blocks, layers.Flatten()]


def lstm(layers):
    return [layers.Reshape((32, 96)), layers.LSTM(128)]


def count_gpus():
    import tensorflow as tf

    return len(tf.config.list_physical_devices("GPU"))


def steps_per_second(body, steps, is_deterministic, is_ours):
    """Trains on one device, and returns the speed of the median epoch."""
    import keras
    import numpy as np
    import tensorflow as tf

    import controller

    tf.config.set_visible_devices(tf.config.list_physical_devices("GPU")[:1], "GPU")
    keras.utils.set_random_seed(0)
    if is_deterministic:
        tf.config.experimental.enable_op_determinism()
    layers = [keras.Input((32, 32, 3)), *body(keras.layers), keras.layers.Dense(10, "softmax")]
    model = keras.Sequential(layers)
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    images = np.random.default_rng(0).random((steps * BATCH_SIZE, 32, 32, 3), np.float32)
    labels = np.arange(len(images)) % 10
    ends = []

    class Clock(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            ends.append(time.monotonic())

    options = {"batch_size": BATCH_SIZE, "epochs": 1 + TIMED_EPOCHS, "verbose": 0}
    with tempfile.TemporaryDirectory() as folder:
        if is_ours:
            controller.fit(model, images, labels, callbacks=[Clock()], model_dir=folder, **options)
        else:
            model.fit(images, labels, callbacks=[Clock()], **options)
    return steps / statistics.median(np.diff(ends))


def compare(pool, body, steps):
    """Prints a model's four speeds, and returns the lower of its two ratios to Keras."""
    ours = {}
    ratios = []
    for is_deterministic in (False, True):
        ours[is_deterministic] = pool.apply(steps_per_second, (body, steps, is_deterministic, True))
        theirs = pool.apply(steps_per_second, (body, steps, is_deterministic, False))
        ratios.append(ours[is_deterministic] / theirs)
        kernels = "deterministic" if is_deterministic else "default"
        print(
            f"{body.__name__}, {kernels} kernels: {ours[is_deterministic]:.1f} steps a second, "
            f"{ratios[-1]:.2f} times Model.fit's {theirs:.1f}",
            flush=True,
        )
    print(f"{body.__name__}: determinism leaves {ours[True] / ours[False]:.2f} of the speed")
    return min(ratios)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400, help="in an epoch")
    options = parser.parse_args()
    # Each task has a new process, so that none inherits a GPU's memory or tuned kernels.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        if os.environ.get("GPU_CHECKS_ON_CPU") != "1" and not pool.apply(count_gpus):
            sys.exit("This benchmark needs a GPU, and TensorFlow sees none.")
        ratios = {body.__name__: compare(pool, body, options.steps) for body in (mlp, cnn, lstm)}
    if slow := [name for name, ratio in ratios.items() if ratio < MIN_SPEED]:
        sys.exit(f"Below {MIN_SPEED} of Model.fit's speed: {', '.join(slow)}.")


if __name__ == "__main__":
    main()
