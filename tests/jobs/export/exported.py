"""Small runs of `fit` to export, and the notes of their exports."""

import json
from pathlib import Path

import numpy as np

import controller
from controller.jobs.export import export_note


def note_of(path):
    note = export_note.path_in(path) if Path(path).is_dir() else export_note.path_beside(path)
    return json.loads(Path(note).read_text())


def examples(*shape, count=22, seed=0):
    """Returns features and one of three classes, which follows from them."""
    x = np.random.default_rng(seed).normal(size=(count, *shape)).astype("float32")
    return x, x.reshape(count, -1)[:, :3].argmax(axis=1)


def fitted(k, model, data, validation="same", **options):
    """Compiles a classifier, trains it for an epoch, and returns the run."""
    loss = k.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, metrics=["accuracy"], jit_compile=False)
    validation = data if validation == "same" else validation
    options = {"batch_size": 8, "model_dir": "run", "verbose": 0} | options
    return controller.fit(model, *data, validation_data=validation, **options).run


def mlp(k, *more):
    return k.Sequential([k.Input((4,)), k.layers.Dense(5, "tanh"), *more, k.layers.Dense(3)])
