"""Times whole calls of `controller.fit` and of `Model.fit`, each in a new process."""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["controller.keras_fit.call", "sklearn.datasets"])


def mlp(k):
    return [k.layers.Flatten(), k.layers.Dense(128, "relu"), k.layers.Dropout(0.2)]


def cnn(k):
    return [k.layers.Conv2D(16, 3, activation="relu"), k.layers.MaxPooling2D(), k.layers.Flatten()]


def gru(k):
    return [k.layers.Reshape((8, 8)), k.layers.GRU(32)]


CASES = [
    (mlp, "keras", "arrays"),
    (mlp, "keras", "tf.data"),
    (mlp, "tf_keras", "arrays"),
    (cnn, "keras", "arrays"),
    (gru, "keras", "arrays"),
]
LENGTHS = [(1500, 1), (1500, 5), (1500, 30), (60_000, 1)]  # Examples, and epochs.


def time_fit(layers, library, kind, examples, epochs, is_ours):
    import numpy as np
    import tensorflow as tf
    from sklearn.datasets import load_digits

    import controller

    k, (x, y) = sys.modules[library], load_digits(return_X_y=True)
    x = x.reshape(-1, 8, 8, 1).astype("float32") / 16
    model = k.Sequential([k.Input((8, 8, 1)), *layers(k), k.layers.Dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    rows = np.arange(examples) % 1500
    data = {"x": x[rows], "y": y[rows]}
    if kind == "tf.data":
        data = {
            "x": tf.data.Dataset.from_tensor_slices(tuple(data.values())).shuffle(1500).batch(32)
        }
    data |= {"validation_data": (x[1500:], y[1500:]), "epochs": epochs}
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as nowhere:
        for descriptor in (1, 2):
            os.dup2(nowhere.fileno(), descriptor)
        began = time.monotonic()
        controller.fit(model, **data, model_dir=folder) if is_ours else model.fit(**data)
        return time.monotonic() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with FORKS.Pool(1, maxtasksperchild=1) as pool:
        for case in CASES:
            for length in LENGTHS:
                pairs = [
                    [pool.apply(time_fit, (*case, *length, is_ours)) for is_ours in (True, False)]
                    for _ in range(options.rounds)
                ]
                ours, theirs = map(statistics.median, zip(*pairs, strict=True))
                name = f"{case[0].__name__}, {case[1]}, {case[2]}, {length[0]:,} x {length[1]}"
                print(f"{name}: ours {ours:.1f} s, Model.fit {theirs:.1f} s", flush=True)


if __name__ == "__main__":
    main()
