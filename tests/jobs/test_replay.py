"""Any past step, rebuilt: against runs that saved it, and against its recorded scores."""

import json
import shutil
from pathlib import Path

import gin
import numpy as np
import pytest
import tensorflow as tf

import controller
from tests import toy
from tests.helpers import (
    AS_BY_DEFAULT,
    ROOT,
    assert_close,
    assert_identical,
    contents,
    history,
    rows,
    saved,
    served,
    steps,
    tensors,
    wait_until,
)

EVERYTHING = ("model/", "optimizer/", "task/", "other/", "step", "ema/", "averages/")
ONLY_THE_LAST = ("CheckpointHook.max_to_keep = 1", "CheckpointHook.keep_best = 0")
PROVEN = "It is proven exact"
NO_XLA = "Experiment.jit_compile = False"


def replayed(step, run="run"):
    return tensors(f"{run}/replays/{step}", step, EVERYTHING)


@pytest.fixture
def replay(launch):
    def run(step, *bindings, **flags):
        return launch(*bindings, mode="replay", checkpoint=step, **{"gin_file": None} | flags)

    return run


@gin.configurable
class Overfitting(toy.Toy):
    def build_inputs(self, split, context):
        features, labels = toy.examples(40 if context.training else 200, seed=len(split))
        return controller.data.from_arrays(features, labels ^ (np.arange(len(labels)) % 5 == 0))


@gin.configurable
class Cools(controller.Hook):
    """Changes the rate in each way that a hook can, and leaves a trace of its calls."""

    def __init__(self, assigns=False, **cadence):
        super().__init__(**cadence)
        self._assigns = assigns

    def __call__(self, state):
        Path("called").touch()
        state.set_rate_multiplier(1 / (1 + state.step / 20))

    def on_evaluation(self, state):
        if self._assigns:
            state.optimizer.learning_rate.assign(state.optimizer.learning_rate * 0.9)


def test_the_deleted_best_step_is_rebuilt_and_exported_with_its_score(launch, replay):
    task = ("Experiment.task = @Overfitting()", "Overfitting.width = 64", *ONLY_THE_LAST)
    launch(*task, "Experiment.train_steps = 600", "EvalHook.every_steps = 10")
    step, scores = min(history("validation"), key=lambda row: row[1]["loss"])
    assert saved() == [600] and scores["loss"] < history("validation")[-1][1]["loss"] - 0.05
    gone = launch(mode="export", checkpoint=step, gin_file=None, expect=2).err
    assert f"--mode=replay --checkpoint={step}" in gone

    before = contents()
    assert PROVEN in replay("best").out
    assert {path.parts[1] for path in contents().keys() - before.keys()} == {"replays"}
    assert before.items() <= contents().items()
    assert controller.Run("run").evaluate(step)["validation/loss"] == scores["loss"]
    launch(mode="export", checkpoint=step, gin_file=None)
    features, labels = toy.examples(200, seed=len("validation"))
    labels ^= np.arange(200) % 5 == 0
    outputs = served(f"run/export/{step}", tf.constant(features))
    loss = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, outputs).numpy().mean()
    assert loss == pytest.approx(scores["loss"], abs=1e-6)
    launch(mode="predict", split="validation", checkpoint=step, gin_file=None)
    warm = launch(*task, f"WarmStart.checkpoint = 'run/ckpt-{step}'", model_dir="warm")
    assert f"replays/{step}/ckpt-{step}" in warm.out and not warm.err
    assert f"ckpt-{step}" in launch(mode="status").out


@gin.configurable
class WithOwnRate(toy.Toy):
    def build_optimizer(self, model):
        return self.library.optimizers.Adam(0.01)


# For each launch of a run, the step at which it is stopped and the settings that it adds.
LAUNCHES = {
    "a schedule": [
        (11, ["Solver.learning_policy = 'cosine'"]),
        (23, ["Experiment.seed = 1", "Experiment.batch_size = 4", "Solver.ema_decay = 0.9"]),
        (
            None,
            [
                "Solver.accumulation_steps = 2",
                "Solver.weight_decay = 0.01",
                "Experiment.train_steps = 70",
            ],
        ),
    ],
    "a rate of its own": [
        (
            17,
            [
                "Experiment.task = @WithOwnRate()",
                "Cools.assigns = True",
                "Toy.library = 'tf_keras'",
                "Toy.feed = 'dataset'",
                *toy.NO_RATE,
            ],
        ),
        (None, ["Experiment.num_virtual_cpus = 2"]),
    ],
    "XLA": [(None, [AS_BY_DEFAULT, *toy.BARE])],
}


@pytest.mark.parametrize("launches", LAUNCHES.values(), ids=LAUNCHES)
def test_a_replay_from_the_seed_equals_what_the_run_saved(launch, replay, launches):
    settings = [
        "Experiment.train_steps = 60",
        "Experiment.hooks = [@Cools(), @Signal()]",
        "PlateauHook.patience = 1",
        "SummaryHook.every_steps = 9",
        "EvalHook.every_steps = 4",
        "Cools.every_steps = 7",
        "Controller.steps_per_loop = 3",
        "CheckpointHook.at_steps = [37]",
        "CheckpointHook.keep_every_steps = 37",
        *ONLY_THE_LAST,
    ]
    for stop, changes in launches:
        settings += changes
        launch(*settings, f"Signal.at_steps = {[stop] if stop else []}", expect=143 if stop else 0)
    Path("called").unlink()
    out = replay(37).out
    assert "from the seed" in out and PROVEN in out and not Path("called").exists()
    assert_identical(replayed(37), tensors("run", 37, EVERYTHING))


def test_it_is_safe_beside_a_trainer_that_prunes(spawn, replay):
    busy = "CheckpointHook.every_steps = 20", "SummaryHook.every_steps = 10", *ONLY_THE_LAST
    trainer = spawn(*toy.BARE, "Experiment.train_steps = 1e9", *busy)
    wait_until(lambda: len(steps()) > 5, trainer)
    assert PROVEN in replay(steps()[-2] + 3).out and trainer.poll() is None


@pytest.mark.launches
def test_a_task_that_was_made_in_python():
    def experiment(train_steps, rate):
        hooks = [controller.CheckpointHook(max_to_keep=1, keep_best=0, at_steps=[25])]
        solver = controller.Solver(
            optimizer="sgd", base_learning_rate=rate, learning_policy="cosine"
        )
        settings = {"solver": solver, "hooks": hooks, "jit_compile": False}
        return controller.Experiment(
            task=toy.Toy(stochastic=False), train_steps=train_steps, **settings
        )

    controller.train(experiment(20, 0.01), "run")
    rebuilt = controller.train(experiment(40, 0.1), "run").replay(30)
    assert (rebuilt.step, rebuilt.is_proven, saved()) == (30, True, [40])
    with pytest.raises(controller.ConfigError, match="made in Python"):
        controller.Run("run").replay(30)


TASK = """
import gin
from tests import toy

@gin.configurable
class Rewritten(toy.Toy):
    def build_losses(self, labels, outputs):
        return super().build_losses(labels, outputs) * float(open("factor").read())
"""


def test_changed_code_is_named_by_its_first_step_and_nothing_is_written(launch, replay):
    Path("rewritten.py").write_text(TASK)
    Path("factor").write_text("1")
    launch(
        *toy.BARE,
        "import rewritten",
        "Experiment.task = @Rewritten()",
        "SummaryHook.every_steps = 10",
    )
    Path("factor").write_text("1.01")
    before = contents()
    error = replay(5, expect=1).err
    assert "differs from the run at step 10" in error and "The code, the data" in error
    assert contents() == before and not Path("run/replays/5").exists()


def test_a_hook_that_changed_the_weights_is_noticed_even_just_after_their_digest(launch, replay):
    hook = "Experiment.hooks = [@Meddle()]", "Meddle.predict = False", "Meddle.at_steps = [10]"
    launch(*toy.BARE, *hook, "SummaryHook.every_steps = 5")
    error = replay(10, expect=1).err
    assert "differs from the run at step 15: the weights are not those on record." in error
    assert "It agreed at step 10" in error
    assert PROVEN in replay(9).out


def test_another_moving_average_is_not_the_original(launch, replay):
    launch(*toy.BARE, "Solver.ema_decay = 0.99")
    assert "differs from the run" in replay(10, "Solver.ema_decay = 0.5", expect=1).err


@gin.configurable
class FromAFile(toy.Toy):
    def __init__(self, path):
        super().__init__()
        self._features = np.load(path)

    def build_inputs(self, split, context):
        return controller.data.from_arrays(self._features, toy.examples(50, 0)[1])


def test_moved_data_and_a_warm_start_whose_source_has_trained_on(launch, replay):
    np.save("old.npy", toy.examples(50, 0)[0])
    launch(*toy.BARE, "Experiment.best_metric = None", mode="train", model_dir="first")
    task = "Experiment.task = @FromAFile()", "WarmStart.checkpoint = 'first'"
    launch(*toy.BARE, *task, "FromAFile.path = 'old.npy'")
    Path("old.npy").rename("new.npy")
    launch(*toy.BARE, *task, "FromAFile.path = 'new.npy'", "Experiment.train_steps = 40")
    launch("Experiment.train_steps = 40", mode="train", model_dir="first", gin_file=None)
    assert PROVEN in replay(10, "FromAFile.path = 'new.npy'").out


def test_a_change_of_library_is_given_as_the_cause(trained, replay):
    trained(*toy.BARE)
    timeline = Path("run/timeline.jsonl")
    timeline.write_text(timeline.read_text().replace(tf.__version__, "2.1.0"))
    error = replay(9, "Toy.train_size = 40", expect=1).err
    assert f"TensorFlow was 2.1.0, and is {tf.__version__}" in error


def test_the_training_command_with_another_mode_replays_each_launch_as_it_was(launch, replay):
    launch(*toy.BARE, "Solver.learning_policy = 'cosine'", *ONLY_THE_LAST)
    longer = "Solver.learning_policy = 'cosine'", "Experiment.train_steps = 60", *ONLY_THE_LAST
    launch(*toy.BARE, *longer)
    assert PROVEN in launch(*toy.BARE, *longer, mode="replay", checkpoint=40).out


def test_a_pipeline_that_may_be_inexact_says_so_and_replays_each_launch(launch, replay):
    same = (
        "Toy.feed = 'generator'",
        "CheckpointHook.every_steps = 5",
        "Sampler.deterministic = False",
    )
    launch(*toy.BARE, *same, *toy.stop_at(13), expect=143)
    launch(*toy.BARE, *same)
    result = replay(22)
    assert "may not be replayable" in result.err and "unordered" in result.err
    assert PROVEN in result.out


def test_a_step_after_the_last_digest_is_not_proven_and_can_go_stale(launch, replay):
    crash = "Experiment.hooks = [@Crash()]", "Crash.at_steps = [18]"
    with pytest.raises(ZeroDivisionError):
        launch(*toy.BARE, *crash, "SummaryHook.every_steps = 10", "CheckpointHook.every_steps = 10")
    assert "not proven exact" in replay(15).out
    assert "not proven exact" in launch(mode="eval", checkpoint=15, gin_file=None).err
    launch(*toy.BARE, "Solver.base_learning_rate = 0.1")
    assert "--mode=replay" in launch(mode="eval", checkpoint=15, gin_file=None, expect=2).err
    assert PROVEN in replay(15).out


@pytest.mark.parametrize("library", toy.LIBRARIES)
def test_format_1_is_checked_against_its_losses(replay, library):
    shutil.copytree(ROOT / "tests/fixtures/format_1" / library, "run")
    assert "Its losses agree up to step 8" in replay(10).out
    under = ("model/blocks/0", "model/heads")
    assert_close(tensors("run/replays/10", 10, under), tensors(step=10, under=under), 1e-3)


def test_format_1_shows_other_data_and_is_proven_once_it_has_trained_on(launch, replay):
    shutil.copytree(ROOT / "tests/fixtures/format_1/tf_keras", "run")
    assert "at step 4: the loss is" in replay(9, "Toy.train_size = 40", expect=1).err
    launch("Signal.at_steps = []", "Solver.base_learning_rate = 0.1", NO_XLA, gin_file=None)
    assert PROVEN in replay(20).out


def test_steps_whose_config_is_not_known_are_refused(launch, replay):
    for length, rate in ((10, 0.01), (20, 0.01), (30, 0.02)):
        launch(
            *toy.BARE, f"Experiment.train_steps = {length}", f"Solver.base_learning_rate = {rate}"
        )
    Path("run/timeline.jsonl").unlink()
    assert PROVEN in replay(15).out
    Path("run/configs/2.gin").unlink()
    assert "which config it had from step 10" in replay(16, expect=2).err
    assert PROVEN in replay(25).out


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"checkpoint": 31}, "only reached step 30"),
        ({"checkpoint": "latest"}, "best or a step"),
        ({"checkpoint": -1}, "best or a step"),
        ({}, "needs --checkpoint"),
        ({"checkpoint": 3, "model_dir": "nowhere"}, "There is no run"),
    ],
)
def test_bad_requests(launch, trained, flags, words):
    trained(*toy.BARE)
    assert words in launch(mode="replay", gin_file=None, expect=2, **flags).err


def test_digests_follow_the_weights_and_not_the_cadences(launch):
    launch(*toy.BARE, "SummaryHook.every_steps = 10")
    launch(*toy.BARE, "SummaryHook.every_steps = 15", "EvalHook.every_steps = 4", model_dir="other")
    digests = [row["digest"] for row in rows()]
    assert len(set(digests)) == 3 and rows(run="other")[-1]["digest"] == digests[-1]


@pytest.mark.parametrize(("feed", "step"), [("source", 20), ("dataset", 13)])
def test_an_unchanged_fork_equals_its_parent(launch, replay, feed, step):
    cadences = [f"{name}Hook.every_steps = 10" for name in ("Summary", "Checkpoint")]
    cooling = "Experiment.hooks = [@Cools()]", "Cools.every_steps = 7", "PlateauHook.patience = 1"
    launch(*toy.BARE, f"Toy.feed = {feed!r}", *cadences, *cooling, "EvalHook.every_steps = 4")
    fork = {"fork_from": "run", "checkpoint": step, "model_dir": "fork", "gin_file": None}
    if step not in saved():
        assert "--mode=replay" in launch(**fork, expect=2).err and not Path("fork").exists()
        replay(step)
    before = contents()
    assert not launch(**fork).err and contents() == before
    assert_identical(tensors("fork", under=EVERYTHING), tensors(under=EVERYTHING))
    for split in ("train", "validation"):
        assert history(split, "fork") == history(split)
    assert f"run at step {step}." in launch(mode="status", model_dir="fork").out
    assert PROVEN in replay(5, model_dir="fork").out


def test_a_fork_from_a_replay_is_refused_if_a_hook_steers_by_its_state(launch, replay):
    @gin.configurable
    class Counts(toy.Diary):
        def __call__(self, state):
            super().__call__(state)
            state.set_rate_multiplier(1 / len(self._kept["calls"]))

    hook = "Experiment.hooks = [@Counts()]", "Counts.every_steps = 2", "Experiment.train_steps = 6"
    launch(*toy.BARE, *hook)
    replay(3)
    error = launch(*toy.BARE, *hook, fork_from="run", checkpoint=3, model_dir="fork", expect=2).err
    assert "(Counts) would start afresh" in error and not Path("fork").exists()


def test_a_fork_from_the_last_step_has_the_multiplier_that_was_set_there(launch):
    launch(*toy.BARE, "Experiment.hooks = [@Cools()]", "Cools.every_steps = 10")
    for flags in ({"fork_from": "run", "checkpoint": "latest", "model_dir": "fork"}, {}):
        launch("Experiment.train_steps = 40", gin_file=None, **flags)
    assert_identical(tensors("fork"), tensors())


def test_a_cooldown_forked_from_a_longer_run_is_the_shorter_run(launch):
    wsd = "Solver.learning_policy = 'wsd'", "Solver.decay_steps = 10"
    launch(*toy.BARE, *wsd, "Experiment.train_steps = 60", "CheckpointHook.every_steps = 20")
    fork = {"fork_from": "run", "checkpoint": 20, "model_dir": "fork", "gin_file": None}
    launch("Experiment.train_steps = 30", *toy.stop_at(24), expect=143, **fork)
    shutil.rmtree("run")
    assert "ckpt-24" in launch("Experiment.train_steps = 30", **fork).out
    launch(*toy.BARE, *wsd, model_dir="short")
    assert_identical(tensors("fork"), tensors("short"))


def test_a_fork_of_format_1_and_one_from_python(launch):
    shutil.copytree(ROOT / "tests/fixtures/format_1/keras", "run")
    launch(
        "Signal.at_steps = []",
        NO_XLA,
        fork_from="run",
        checkpoint=10,
        model_dir="fork",
        gin_file=None,
    )
    assert json.loads(Path("fork/diary.json").read_text())["calls"] == [5, 10, 15, 20, 25, 30]
    experiment = controller.load_experiment("fork/config.gin")
    again = controller.train(experiment, "again", fork_from=controller.Run("run"), checkpoint=10)
    assert again.step == 30
    assert_identical(tensors("again"), tensors("fork"))


@pytest.mark.parametrize(
    ("bindings", "flags", "words"),
    [
        ([], {"model_dir": "run"}, "of its own"),
        ([], {"model_dir": "other"}, "holds another run"),
        ([], {"model_dir": None, "gin_file": "digits.gin"}, "needs --model_dir"),
        ([], {"fork_from": "nowhere"}, "Check --fork_from"),
        ([], {"fork_from": ""}, "is empty"),
        ([], {"checkpoint": "best:2"}, "best, latest or a step"),
        ([], {"mode": "eval"}, "goes with --mode=train"),
        (["Solver.base_learning_rat = 1"], {}, "Did you mean"),
        (["Toy.width = 7"], {}, "shape"),
        (["Experiment.seed = 7"], {}, "has finished"),
    ],
)
def test_bad_forks_write_nothing(launch, trained, bindings, flags, words):
    trained(*toy.BARE)
    shutil.copytree("run", "other")
    flags = {"fork_from": "run", "model_dir": "fork", "gin_file": None} | flags
    assert words in launch(*bindings, expect=2, **flags).err and not Path("fork").exists()
