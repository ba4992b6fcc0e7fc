"""Trains four kinds of model, exports each in every format, and prints what the notes say.

Name some of the models to run only those. The CNN needs Debian's dataset-fashion-mnist.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras

import controller
from controller.jobs.export import export_note, formats
from tasks.datasets.digits import load_digits

GIN = Path(__file__).parents[1] / "gin"


def shipped(name, *bindings):
    def train(directory):
        experiment = controller.load_experiment(str(GIN / name), list(bindings))
        return controller.train(experiment, directory)

    return train


def lstm(directory):
    """Reads each digit row by row."""
    images, labels = load_digits()
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((8, 8)), keras.layers.LSTM(64), keras.layers.Dense(10)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.01), loss, metrics=["accuracy"])
    options = {"epochs": 20, "validation_split": 0.2, "verbose": 0}
    return controller.fit(model, images[..., 0], labels, model_dir=directory, **options).run


MODELS = {
    "mlp": shipped("digits.gin"),
    "cnn": shipped("fashion_mnist.gin", "Experiment.train_steps = 3000"),
    "lstm": lstm,
    "transformer": shipped("language_model.gin", "Experiment.train_steps = 200"),
}


def describe(run, name):
    began = time.perf_counter()
    try:
        path = run.export(format=name)
    except controller.ConfigError as error:
        return f"refused: {error.message}"
    secs = time.perf_counter() - began
    note_path = export_note.path_in(path) if os.path.isdir(path) else export_note.path_beside(path)
    note = json.loads(Path(note_path).read_text())
    scores = "  ".join(
        f"{metric} {value:.4f} ({note['checkpoint_scores'][metric]:.4f})"
        for metric, value in note["scores"].items()
    )
    return f"{scores}  {note['bytes']:,} bytes  {note['latency_ms']:.3f} ms  took {secs:.0f} s"


def main():
    lines = ["The checkpoint's score is in brackets."]
    for model in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as directory:
            run = MODELS[model](directory)
            lines += [f"{model:12}{name:16}{describe(run, name)}" for name in formats.FORMATS]
    print("\n".join(lines))


if __name__ == "__main__":
    main()
