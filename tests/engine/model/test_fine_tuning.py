"""Freezing and unfreezing, test splits, and all of everyday training in one run."""

import functools
import json
import random
import shutil
import time
from pathlib import Path

import gin
import keras
import numpy as np
import pytest
import tensorflow as tf

import controller
from controller.checkpoints import warm_start
from controller.engine.parts import ModelParts
from tests import toy
from tests.helpers import (
    AS_BY_DEFAULT,
    assert_close,
    assert_identical,
    history,
    rows,
    steps,
    tensors,
    wait_until,
)
from tests.trainers import (
    UNSCORED,
    experiment_of,
    train,
)

KEPT = "CheckpointHook.at_steps = [0, 10, 11]", "CheckpointHook.max_to_keep = None"
TWO_PHASES = "Solver.freeze = ['blocks']", "Solver.unfreeze_at = 10"


def differing(before, after):
    """Returns the names of the model's weights and statistics that differ."""
    keys = [key for key in before if key.startswith("model/") and before[key].dtype.kind == "f"]
    return {key.removeprefix("model/") for key in keys if (before[key] != after[key]).any()}


def changed(first, last):
    return differing(tensors(step=first), tensors(step=last))


@gin.configurable
class FrozenByHand(toy.Toy):
    def build_model(self):
        model = super().build_model()
        for block in model.blocks:
            block.trainable = False
        return model


@pytest.mark.parametrize(
    ("library", "how"),
    [
        ("keras", [AS_BY_DEFAULT]),
        ("tf_keras", ["Experiment.num_virtual_cpus = 2", "Solver.accumulation_steps = 2"]),
    ],
)
def test_two_phases_are_two_launches_with_keras_freezing(launch, library, how):
    same = f"Toy.library = {library!r}", *how, UNSCORED, "Solver.weight_decay = 0.1", *KEPT
    assert launch(*same, *TWO_PHASES).err == ""
    assert changed(0, 10) == {"heads/class/kernel", "heads/class/bias"}
    assert {"blocks/0/kernel", "blocks/1/moving_mean"} < changed(10, 11)
    launch(
        *same, "Experiment.task = @FrozenByHand()", "Experiment.train_steps = 10", model_dir="hand"
    )
    launch(*same, model_dir="hand")
    assert_close(tensors(under="model/"), tensors("hand", under="model/"))


@pytest.mark.launches
@pytest.mark.parametrize("library", toy.LIBRARIES)
def test_single_variables_stay_frozen_for_good(library):
    outcome = train(toy.Toy(library, eval_splits=()), solver={"freeze": "*/kernel"})
    found = differing(outcome.initial, outcome.final)
    assert not any("kernel" in key for key in found) and len(found) == 6


@pytest.mark.launches
def test_a_frozen_part_costs_no_gradients_and_no_slots():
    def products(**options):
        trainer = experiment_of(toy.Toy(stochastic=False), 5, options).build_trainer("run")
        slots = [key for key in trainer.state.variables if "/of/model/blocks" in key]
        graph = trainer.built.step.while_frozen.graph
        needed = [op.name for op in graph.control_outputs]
        ops = tf.compat.v1.graph_util.extract_sub_graph(graph.as_graph_def(), needed).node
        return any(each.op == "TanhGrad" for each in ops), bool(slots)

    assert products() == (True, True)
    assert products(freeze=["blocks"], unfreeze_at=3) == (False, True)
    assert products(freeze=["blocks"]) == (False, False)


@pytest.mark.parametrize("pattern", ["encoder", "named_encoder", "model/enc*"])
def test_a_pattern_covers_the_variables_of_a_layer_that_are_keyed_by_position(pattern):
    class Encoder(keras.layers.Layer):
        def build(self, shape):
            self._self_attention = keras.layers.Dense(2)  # As KerasHub's TransformerEncoder has it.
            self.feedforward = keras.layers.Dense(2)

        def call(self, inputs):
            return self.feedforward(self._self_attention(inputs))

    class Classifier(keras.Model):
        def build(self, shape):
            self.encoder = Encoder(name="named_encoder")
            self.head = keras.layers.Dense(2)

        def call(self, inputs):
            return self.head(self.encoder(inputs))

    model = Classifier()
    model(np.ones((1, 2)))
    parts = ModelParts(model, controller.Task())
    names = {path: layer.name for path, layer in parts.layers.items()}
    keys = parts.with_layer_names(parts.model_weights(), names)
    matched = warm_start.require_matches("Solver.freeze", [pattern], keys)
    assert "model/unnamed/0" in matched
    assert keys.keys() - matched == {"model/head/kernel", "model/head/bias"}


def test_one_of_two_optimizers_parts_can_wait(launch):
    launch(
        "Experiment.task = @Gan()",
        "Solver.freeze = ['generator']",
        "Solver.unfreeze_at = 10",
        *KEPT,
    )
    assert changed(0, 10) == {"critic/kernel", "critic/bias"} and len(changed(10, 11)) == 4


@pytest.mark.parametrize(
    ("binding", "words"),
    [
        ("Solver.freeze = ['backbone']", "'backbone' in Solver.freeze matches none"),
        ("Solver.freeze = ['*']", "leaves nothing to train"),
        ("Solver.unfreeze_at = 3", "which is nothing"),
        ("Solver.ema_decay = 1", "less than 1"),
        ("PlateauHook.factor = 2", "less than 1"),
    ],
)
def test_bad_settings(launch, binding, words):
    assert words in launch(binding, expect=2).err and not Path("run").exists()


EVERYTHING = (
    "Experiment.train_steps = '60 epochs'",
    "EvalHook.every_steps = '1 epoch'",
    "SummaryHook.every_steps = '0.5 epoch'",
    "CheckpointHook.every_steps = '2.3 epochs'",
    "Solver.base_learning_rate = 0.2",
    "Solver.ema_decay = 0.9",
    "Solver.freeze = ['blocks']",
    "Solver.unfreeze_at = '20 epochs'",
    "Solver.log_gradient_norm = True",
    "PlateauHook.patience = 3",
    "Experiment.hooks = [@Sleep()]",
    "Sleep.every_steps = 2",
)


def has_reached(process, step):
    return "Training" in process.output() and max(steps(), default=0) >= step


def test_a_run_with_everything_killed_at_random_ends_on_the_same_bits(launch, spawn):
    assert "for the plateaus of" in launch(*EVERYTHING, "Sleep.secs = 0", model_dir="straight").out
    draws = random.Random(0)
    # One kill comes before the thaw, which is at step 125, and one after it.
    for step in (draws.randrange(start, start + 40) for start in (40, 170)):
        process = spawn(*EVERYTHING, "Sleep.secs = 0.02")
        wait_until(functools.partial(has_reached, process, step), process)
        time.sleep(draws.uniform(0, 0.05))
        process.kill()
        assert process.wait(60) == -9
    launch(*EVERYTHING, "Sleep.secs = 0")
    under = ("model/", "optimizer/", "ema/")
    assert_identical(tensors(under=under), tensors("straight", under=under))
    for split in ("train", "validation"):
        assert history(split) == history(split, "straight")


@gin.configurable
class WithATest(toy.Scripted):
    test_splits = ("test",)


@gin.configurable
class KeepsTheLastWeights(controller.Hook):
    def on_end(self, state):
        np.save("last", state.model.heads["class"].bias.numpy())
        Path("metrics.json").write_text(json.dumps(state.metrics))


TESTED = (
    *toy.scripted([9, 5, 1, 4, 3, 0]),
    "Experiment.task = @WithATest()",
    "Experiment.train_steps = 4",
    "EvalHook.every_steps = 1",
    "CheckpointHook.every_steps = 1",
    "Solver.ema_decay = 0.9",
)


def test_test_splits_are_scored_once_on_the_best(launch):
    launch(*TESTED, *toy.stop_at(3), expect=143)
    assert rows("test") == []
    out = launch(*TESTED, "Experiment.hooks = [@KeepsTheLastWeights()]").out
    run, (row,) = controller.Run("run"), rows("test")
    assert row["step"] == 2 and run.test_scores == run.evaluate(2, split="test")
    assert json.loads(Path("metrics.json").read_text()).items() >= run.test_scores.items()
    assert (np.load("last.npy") == tensors()["model/heads/class/bias"]).all()
    for text in (out, launch(mode="status", gin_file=None).out):
        assert f"test/loss {row['metrics']['loss']:.4g}" in text
    launch(*TESTED)
    assert rows("test") == [row]
    launch(*TESTED, "Experiment.train_steps = 6")
    assert list(run.history("test").index) == [2, 5]
    assert run.test_scores == run.evaluate("best", split="test")


def test_a_separate_evaluator_scores_the_test_splits(launch):
    launch(*TESTED, model_dir="alone")
    launch(*TESTED, mode="train")
    assert rows("test") == []
    launch(mode="continuous_eval", gin_file=None)
    assert controller.Run("run").test_scores == controller.Run("alone").test_scores != {}


@gin.configurable
class WithABadTest(toy.Toy):
    test_splits = ("test",)

    def build_inputs(self, split, context):
        empty = tf.data.Dataset.from_tensor_slices(toy.examples(0, 0)).batch(2)
        return empty if split == "test" else super().build_inputs(split, context)


def test_a_bad_test_split_shows_before_training_and_none_may_choose(launch):
    assert "'test' data set is empty" in launch("Experiment.task = @WithABadTest()", expect=2).err
    assert "best_metric" in launch(*TESTED, "Experiment.best_metric = 'test/loss'", expect=2).err
    assert not Path("run").exists()


def test_a_warm_start_that_was_trained_again_is_an_edit_and_one_that_is_gone_is_none(launch):
    short = (*toy.BARE, UNSCORED, "Experiment.train_steps = 2")
    tuning = (*short, "WarmStart.checkpoint = 'base'")
    launch(*short, model_dir="base")
    launch(*tuning)
    shutil.rmtree("base")
    assert not launch(*tuning).err
    launch(*short, "Solver.base_learning_rate = 0.5", model_dir="base")
    assert "checkpoint that WarmStart loads has changed" in launch(*tuning, expect=2).err
