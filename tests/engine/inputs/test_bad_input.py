"""A bad batch gets a few lines that name the cause and the example."""

import logging
from pathlib import Path

import gin
import pandas as pd
import pytest
import tensorflow as tf

import controller
from controller.engine.evaluation import eval_progress
from tests import toy


@gin.configurable
class Spoilt(toy.Toy):
    def __init__(self, fault, split, **options):
        super().__init__(**options)
        self.fault, self.split = fault, split

    def build_model(self):
        k, size = self.library, 8 if self.fault == "short" else None
        by_row = [k.layers.Lambda(lambda x: x + tf.range(8.0)[:, None])] * bool(size)
        return k.Sequential([k.Input((4,), batch_size=size), *by_row, k.layers.Dense(2)])

    def build_inputs(self, split, context):
        x, y = toy.examples(40, 0)
        if split == self.split:
            y[29] = 2 if self.fault == "label" else 0
            x, y = {"width": (x[:, :3], y), "short": (x[:37], y[:37]), "label": (x, y)}[self.fault]
        if self.feed == "source":
            return controller.data.from_arrays(x, y)
        dataset = tf.data.Dataset.from_tensor_slices((x, y)).batch(context.batch_size)
        return dataset.cache(split) if self.feed == "cached" else dataset


@pytest.mark.parametrize(
    ("library", "fault", "split", "feed", "xla", "message"),
    [
        ("keras", "width", "train", "source", False, "does not take features of shape (8, 3)"),
        ("tf_keras", "width", "train", "source", False, "does not take features of shape (8, 3)"),
        ("keras", "width", "validation", "dataset", False, "(None, 3)"),
        ("tf_keras", "width", "validation", "dataset", False, "(None, 3)"),
        ("keras", "label", "train", "source", False, "The label 2 of example 29"),
        ("tf_keras", "label", "train", "source", True, "The label 2 of example 29"),
        (
            "tf_keras",
            "label",
            "train",
            "dataset",
            False,
            "The label 2 of row 5 of the training batch",
        ),
        ("keras", "label", "validation", "source", False, "The label 2 of example 29"),
        ("keras", "short", "train", "dataset", False, "batches of exactly 8 examples"),
        (
            "tf_keras",
            "short",
            "validation",
            "source",
            False,
            "batch 4 of the 'validation' split has 5",
        ),
    ],
)
def test_the_cause_is_named_in_a_few_lines(launch, library, fault, split, feed, xla, message):
    settings = {"library": library, "fault": fault, "split": split, "feed": feed}
    bindings = [f"Spoilt.{name} = {value!r}" for name, value in settings.items()]
    result = launch(
        "Experiment.task = @Spoilt()", f"Experiment.jit_compile = {xla}", *bindings, expect=2
    )
    assert message in result.err and len(result.err.splitlines()) <= 4


def spoilt_label(feed, split="validation"):
    settings = {"fault": "label", "split": split, "feed": feed}
    return "Experiment.task = @Spoilt()", *(f"Spoilt.{k} = {v!r}" for k, v in settings.items())


@pytest.mark.parametrize(
    ("feed", "name"), [("source", "example 29"), ("cached", "row 0 of batch 29")]
)
def test_a_bad_label_is_named_among_batches_that_are_scored_in_one_call(launch, feed, name):
    message = launch(*spoilt_label(feed), "Experiment.eval_batch_size = 1", expect=2).err
    assert f"The label 2 of {name}" in message


@pytest.mark.parametrize("split", ["train", "validation"])
def test_the_lock_that_a_killed_launch_left_on_a_cache_file_is_named(launch, split):
    Path(f"{split}_0.lockfile").touch()
    message = launch(*spoilt_label("cached", None), expect=1).err
    assert f"delete {split}_0.lockfile" in message and "Traceback" not in message


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([1, 2, "n/a"], "column 'age' mixes types: row 2 is 'n/a', among numbers"),
        (["a", None, "c"], "column 'age' mixes types: row 1 is .*fillna"),
        (pd.to_datetime(["2020-01-01"] * 3), "column 'age' holds dates"),
    ],
)
def test_a_column_that_is_not_of_one_type_is_named(cells, message):
    with pytest.raises(controller.ConfigError, match=message):
        controller.data.from_arrays(pd.DataFrame({"height": [1.0, 2, 3], "age": cells}))


def test_a_long_evaluation_shows_progress_and_one_far_longer_than_the_last_warns(caplog):
    now = [0.0]
    progress = eval_progress.EvalProgress("test", clock=lambda: now[0])

    def messages(batches, secs_each, total=None):
        caplog.clear()
        progress.start(total)
        with caplog.at_level(logging.INFO, "epicycle"):
            for done in range(1, batches + 1):
                now[0] += secs_each
                progress.reach(done)
        progress.finish()
        return caplog.messages

    assert messages(25, 1, total=25) == [f"Evaluating test: batch {n} of 25." for n in (5, 20)]
    assert messages(4, 1) == messages(40, 0) == []
    (warning,) = messages(401, 0)
    assert "401 batches, and may never end" in warning
