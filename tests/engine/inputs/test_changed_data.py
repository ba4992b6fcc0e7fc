"""Data, and machines, that change between launches."""

import json
import shutil
from pathlib import Path

import gin
import numpy as np
import pytest
from PIL import Image

import controller
from tests import toy
from tests.helpers import contents, saved
from tests.trainers import (
    PLAIN,
)


def write_image(name, number):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (4, 4), (number % 256, number // 256, 0)).save(name)


@pytest.fixture
def classify(launch, trained):
    """Leaves a run of two steps on a folder of images, and gives a way to launch it again."""
    for number in range(60):
        write_image(f"data/{('cat', 'dog', 'eel')[number % 3]}/{number}.png", number)

    def run(steps, start=launch, **flags):
        settings = "DATA_DIR = 'data'", "images_in.image_size = 4", "Experiment.jit_compile = False"
        return start(*settings, f"Experiment.train_steps = {steps}", gin_file="digits.gin", **flags)

    assert run(2, trained).err == ""
    return run


@pytest.mark.parametrize("mode", ["train_and_eval", "eval", "export"])
def test_a_rename_that_moves_class_ids_is_refused(classify, mode):
    Path("data/cat").rename("data/kitten")
    before = contents()
    message = classify(4, mode=mode, expect=2).err
    assert "'cat'" in message and "'kitten'" in message and "'dog' from 1 to 0" in message
    assert contents() == before


def test_a_rename_that_moves_no_id_only_warns_and_the_class_stays_in_validation(classify):
    before = controller.Run("run").evaluate(2)
    Path("data/cat").rename("data/Cats")
    assert "'cat' to 'Cats'" in classify(4).err
    write_image("data/dog/00.png", 99)
    assert controller.Run("run").evaluate(2) == before


def test_unchanged_data_in_another_place_gets_no_warning(classify):
    Path("data").rename("old")
    shutil.copytree("old", "data", copy_function=shutil.copyfile)
    assert classify(4).err == ""


def test_an_added_image_is_named_once_and_leaves_the_validation_images_as_they_were(classify):
    before = controller.Run("run").evaluate(2)
    write_image("data/cat/00.png", 99)
    assert controller.Run("run").evaluate(2) == before
    out = classify(4).out
    assert "'train' data has changed: it had 48 examples" in out and "'validation'" not in out
    assert "'train' data" not in classify(6).out


def test_other_arrays_are_named_and_their_scores_do_not_compete(launch):
    scripted = *toy.scripted([9, 1, 5]), "CheckpointHook.max_to_keep = 1"
    launch(*scripted, "Experiment.train_steps = 1")
    message = launch(*scripted, "Experiment.train_steps = 2", "Toy.eval_size = 9").out
    assert "'validation' data has changed" in message and "'train'" not in message
    assert controller.Run("run").best_step == 2 and saved() == [1, 2]


@gin.configurable
class HoldsOut(toy.Toy):
    """Each example's first feature is its name."""

    def __init__(self, names):
        super().__init__(stochastic=False)
        self._names = np.array(names)

    def build_inputs(self, split, context):
        source = controller.data.from_arrays(np.outer(self._names, [1.0, 0, 0, 0]), self._names % 2)
        mask = controller.data.held_out(
            source, np.random.RandomState(0).permutation(len(source))[:8]
        )
        mask = ~mask if context.training else mask
        Path(f"{split}.json").write_text(json.dumps(self._names[mask].tolist()))
        return source.subset(mask)


def test_no_example_moves_from_training_to_validation(launch):
    draws, names, trained_on = np.random.RandomState(0), list(range(40)), set()
    for steps in range(1, 4):
        settings = "Experiment.task = @HoldsOut()", f"HoldsOut.names = {names}"
        for mode in ("eval", "train_and_eval")[steps == 1 :]:
            launch(*settings, f"Experiment.train_steps = {steps}", mode=mode)
            held = set(json.loads(Path("validation.json").read_text()))
            assert held and not held & trained_on
        trained_on |= set(json.loads(Path("train.json").read_text()))
        assert not held & trained_on and held | trained_on >= set(names)
        names = draws.permutation([*names, 100 + steps, 200 + steps]).tolist()[1:]


def test_another_thread_count_is_named_at_every_later_launch(launch, monkeypatch):
    for steps, (threads, is_other) in enumerate([(3, 0), (5, 1), (5, 1), (3, 0)], 1):
        monkeypatch.setenv("TF_NUM_INTRAOP_THREADS", str(threads))
        message = launch(*PLAIN, f"Experiment.train_steps = {steps}").err
        assert "TF_NUM_INTRAOP_THREADS=3" in message if is_other else message == ""


def test_equal_rows_are_not_all_held_out(launch):
    for steps, names in enumerate([[0, 1] * 20, [0, 1] * 20 + [2]], 1):
        launch(
            "Experiment.task = @HoldsOut()",
            f"HoldsOut.names = {names}",
            f"Experiment.train_steps = {steps}",
        )
        assert len(json.loads(Path("validation.json").read_text())) == 8


def test_training_on_is_refused_if_no_example_can_be_recognised(launch):
    task, names = "Experiment.task = @HoldsOut()", list(range(40))
    launch(task, f"HoldsOut.names = {names}", "Experiment.train_steps = 1")
    shifted = f"HoldsOut.names = {[name + 100 for name in [-1, *names]]}"
    assert "cannot be found" in launch(task, shifted, expect=2).err
    launch(task, shifted, mode="eval")
    launch(task, f"HoldsOut.names = {[name + 100 for name in names]}")
