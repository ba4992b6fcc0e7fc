"""What holds for every kind of model in the table. Keras's own `fit` is the reference."""

import shutil
from pathlib import Path

import gin
import keras
import numpy as np
import pytest
import tensorflow as tf

import controller
from controller.compat import keras_compat
from tests import kinds
from tests.fitting import assert_as_in_keras
from tests.helpers import AS_BY_DEFAULT, assert_identical, history, rows, tensors
from tests.toy import NO_RATE

STEPS = kinds.SIZE // kinds.BATCH


@gin.configurable
class KeepModel(controller.Hook):
    model = None

    def on_end(self, state):
        KeepModel.model = state.model


def fitted(kind, library):
    """Returns the training and validation logs."""
    if kind.loss is not None:
        kind.model.compile(kinds.sgd(library), kind.loss)
    kind.model.run_eagerly = True  # These few steps are not worth tracing.
    data = kinds.batches(kind.data)
    logs = kind.model.fit(data, shuffle=False, verbose=0).history
    weights = [np.array(each) for each in kind.model.trainable_weights + float_state(kind.model)]
    reset_states(kind.model)
    scores = kind.model.evaluate(data, verbose=0, return_dict=True)
    reset_states(kind.model)
    return weights, {name: values[0] for name, values in logs.items()}, scores


def float_state(model):
    return [
        each
        for each in model.non_trainable_weights
        if "kernel" in getattr(each, "name", "") or "moving" in getattr(each, "name", "")
    ]


def reset_states(model):
    for layer in model.layers:
        if getattr(layer, "stateful", False):
            layer.reset_states()


@pytest.mark.parametrize("name", kinds.AS_A_TASK)
def test_as_a_task_it_matches_fit_restarts_scores_and_exports(launch, name):
    function, library, has_randomness = kinds.KINDS[name]
    keras_compat.seed_everything(0)
    kind = function(library, False)
    kind.initialize()
    weights, logs, scores = fitted(kind, library)

    def run(random, **flags):
        solver = ["Solver.optimizer = 'sgd'", "Solver.base_learning_rate = 0.05"]
        return launch(
            f"Experiment.task = @Of{'' if kind.loss else 'Delegating'}Kind()",
            *[AS_BY_DEFAULT] * (library is keras),  # So that half are tried with XLA.
            f"OfKind.name = {name!r}",
            f"OfKind.random = {random}",
            f"Experiment.train_steps = {STEPS}",
            f"Experiment.batch_size = {kinds.BATCH}",
            "Experiment.hooks = [@KeepModel()]",
            "CheckpointHook.at_steps = [2]",
            "EvalHook.at_steps = [2]",
            *(solver if kind.loss else NO_RATE),
            **flags,
        )

    result = run(False)
    assert "warning" not in result.err and "will not check" not in result.out
    ours = KeepModel.model.trainable_weights + float_state(KeepModel.model)
    for found, expected in zip(ours, weights, strict=True):
        np.testing.assert_allclose(found.numpy(), expected, atol=1e-5, err_msg=found.name)
    if not kind.is_weighted:  # Keras averages the batches' means, and not the tokens.
        for row, expected in ((rows()[-1], logs), (rows("validation")[-1], scores)):
            for metric in {*row["metrics"], "loss"} & {*expected}:
                assert row["metrics"][metric] == pytest.approx(expected[metric], abs=1e-5), metric

    assert "warning" not in run(False, mode="export", checkpoint="latest").err
    features = next(iter(kinds.batches(kind.data)))[0]
    exported = tf.saved_model.load(f"run/export/{STEPS}")
    outputs = tf.nest.flatten([exported.serve(features), kind.model(features)])
    np.testing.assert_allclose(
        np.hstack(outputs[: len(outputs) // 2]), np.hstack(outputs[len(outputs) // 2 :]), atol=1e-5
    )

    if has_randomness:
        shutil.rmtree("run")
        assert "warning" not in run(True).err
    assert "warning" not in run(has_randomness, mode="eval", checkpoint=2).err
    assert history("validation", "run/evaluations/1") == history("validation")[:1]

    shutil.copytree("run", "straight")
    for path in [*Path("run").glob(f"ckpt-{STEPS}.*"), Path("run/best.json")]:
        path.unlink()
    result = run(has_randomness)
    assert "warning" not in result.err and "ckpt-2." in result.out
    assert_identical(tensors(), tensors("straight"))
    for split in ("train", "validation"):
        assert history(split) == history(split, "straight")


@pytest.mark.launches
@pytest.mark.parametrize("name", kinds.BY_FIT)
def test_controller_fit_gives_what_keras_does(name, capsys):
    function, k, _ = kinds.KINDS[name]

    def program(fit):
        keras_compat.seed_everything(3)
        kind = function(k, k is keras)  # Only Keras 3 draws the same here as in its own fit.
        kind.initialize()
        if kind.loss is not None:
            kind.model.compile(kinds.sgd(k), kind.loss)
        # Keras 3 takes text only as tensors.
        as_given = lambda x: tf.constant(x) if getattr(x.dtype, "kind", "") == "U" else x  # noqa: E731
        kind.data = tf.nest.map_structure(as_given, kind.data)
        size = kinds.BATCH if "stateful" in name else 7  # The last batch is short.
        data = dict(zip(("x", "y", "sample_weight"), kind.data, strict=False))
        options = {"validation_data": kind.data, "batch_size": size, "shuffle": False}
        return kind.model, fit(kind.model, **data, epochs=2, **options)

    assert_as_in_keras(program)
    assert "warning" not in capsys.readouterr().err
