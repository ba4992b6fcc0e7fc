import os
import signal
from pathlib import Path

import gin
import orbit
import pytest
import tensorflow as tf
from orbit import controller_test

import controller
from tests import toy
from tests.helpers import events, rows

pytestmark = pytest.mark.launches


class TestOrbitsOwnSuite(controller_test.ControllerTest):
    """Every test of `orbit.Controller`, with no exception."""

    @pytest.fixture(autouse=True)
    def against_ours(self, monkeypatch):
        monkeypatch.setattr(orbit.controller, "Controller", controller.OrbitController)


def build(interval=10, **arguments):
    runner = controller_test.TestRunner()
    checkpoint = tf.train.Checkpoint(model=runner.model, optimizer=runner.optimizer)
    manager = tf.train.CheckpointManager(
        checkpoint, "run", None, step_counter=runner.global_step, checkpoint_interval=interval
    )
    return controller.OrbitController(
        trainer=runner,
        evaluator=runner,
        global_step=runner.global_step,
        checkpoint_manager=manager,
        steps_per_loop=7,
        eval_summary_dir="run/validation",
        **arguments,
    )


def saved():
    return sorted(int(path.stem[5:]) for path in Path("run").glob("ckpt-*.index"))


class Log(controller.Hook):
    def __init__(self, **cadence):
        super().__init__(**cadence)
        self.calls, self.saves, self.ends = [], [], []

    def __call__(self, state):
        assert state.step == 0 or state.metrics["loss"] >= 0
        self.calls.append(state.step)

    def on_checkpoint(self, state):
        self.saves.append(os.path.basename(state.checkpoint))

    def on_end(self, state):
        self.ends.append(state.status)


def test_cadences_are_exact_across_a_signal():
    log = Log(every_steps=6)
    with pytest.raises(SystemExit) as stop:
        build(hooks=[log, toy.Signal(at_steps=[13])], summary_interval=4).train_and_evaluate(
            25, 1, 8
        )
    assert (stop.value.code, saved()) == (128 + signal.SIGTERM, [10, 13])
    build(hooks=[log]).train_and_evaluate(25, 1, 8)
    assert saved() == [10, 13, 20, 25] and log.saves == [f"ckpt-{step}" for step in saved()]
    assert events("eval_loss", "validation") == [8, 16, 24, 25]
    assert (log.calls, log.ends) == ([6, 12, 18, 24], ["interrupted", "complete"])


def test_a_hook_can_stop_it_and_that_saves_even_with_no_interval():
    build(interval=None, hooks=[toy.Stop(at_steps=[9])]).train(25)
    assert saved() == [9]


def test_built_in_hooks_are_refused():
    with pytest.raises(controller.ConfigError, match="built-in"):
        build(hooks=[controller.CheckpointHook()])


@gin.configurable
def export_the_best(state, metric="score"):
    files = orbit.actions.ExportFileManager(f"{state.model_dir}/best", max_to_keep=9)
    inputs = tf.TensorSpec([None, state.model.weights[0].shape[0]])
    serve = tf.function(lambda x: state.model(x), input_signature=[inputs])
    return orbit.actions.ConditionalAction(
        orbit.actions.NewBestMetric(metric, higher_is_better=False),
        orbit.actions.ExportSavedModel(state.model, files, signatures=serve),
    )


def test_orbits_actions_work_in_it():
    seen = []
    improved = orbit.actions.NewBestMetric("eval_loss", higher_is_better=False)
    wrapped = controller.ActionHook(build_action=lambda state: export_the_best(state, "eval_loss"))
    action = orbit.actions.ConditionalAction(improved, seen.append)
    build(eval_actions=[action], hooks=[wrapped]).train_and_evaluate(4, 1, 2)
    assert len(seen) == len(list(Path("run").glob("best-*"))) == 2


def test_orbits_actions_work_as_hooks(launch):
    hooks = ("Experiment.hooks = [@ActionHook()]", "ActionHook.build_action = @export_the_best")
    launch(
        *toy.scripted([9, 3, 5, 2]),
        *hooks,
        "Experiment.train_steps = 3",
        "EvalHook.every_steps = 1",
    )
    assert len(list(Path("run").glob("best-*/saved_model.pb"))) == 2


def test_a_training_action_follows_its_cadence(launch):
    seen = []
    gin.external_configurable(lambda metrics: seen.append(metrics["loss"]), "note_loss")
    hooks = ("Experiment.hooks = [@ActionHook()]", "ActionHook.action = @note_loss")
    launch(
        *hooks,
        "Toy.stochastic = False",
        "Toy.eval_splits = ()",
        "ActionHook.split = 'train'",
        "ActionHook.every_steps = 10",
        "SummaryHook.every_steps = 10",
    )
    assert seen == [row["metrics"]["loss"] for row in rows()]


def test_a_programs_own_loop_and_signal_handler():
    class Enough(Log):
        def on_evaluation(self, state):
            if state.step == 10:
                state.request_stop("enough")

    hook, handled = Enough(at_steps=[0, 7]), []
    previous = signal.signal(signal.SIGUSR1, lambda *_: handled.append(True))
    try:
        program = build(hooks=[hook, toy.Signal(signal.SIGUSR1, at_steps=[3])])
        for step in (5, 10, 15):
            program.train(step, checkpoint_at_completion=False)
            program.evaluate(1)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert (hook.calls, handled, program.stop_reason) == ([0, 7], [True], "enough")
    assert program.global_step == 10 and saved() == [10]
