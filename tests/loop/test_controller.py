"""The Controller on a hand-written Orbit trainer: no Task, no Keras, and a fake clock."""

import itertools
import logging
import os
import signal
import tempfile
from pathlib import Path

import hypothesis
import orbit
import pytest
import tensorflow as tf
from hypothesis import strategies as st

import controller
from tests.helpers import events, flip_a_byte, rows, saved, steps


class World(orbit.AbstractTrainer, orbit.AbstractEvaluator):
    """A step takes `step_secs` and adds 2 to the weight. The loss of a step is its number."""

    def __init__(self, step_secs=1.0, eval_secs=0.0):
        self.step, self.weight = tf.Variable(0, dtype=tf.int64), tf.Variable(0.0)
        self.now, self.step_secs, self.eval_secs = 0.0, step_secs, eval_secs
        self.loops = []

    def train(self, num_steps):
        first, count = int(self.step), int(num_steps)
        self.loops.append(count)
        self.now += count * self.step_secs
        self.step.assign_add(count)
        self.weight.assign_add(2.0 * count)
        return {"loss": first + (count + 1) / 2}

    def evaluate(self, num_steps):
        self.now += self.eval_secs
        return {"loss": -self.weight}

    def run(self, train_steps, *hooks, model_dir="run", **options):
        return controller.Controller(
            trainer=self,
            evaluators={"validation": self},
            global_step=self.step,
            checkpoint=tf.train.Checkpoint(step=self.step, weight=self.weight),
            model_dir=model_dir,
            hooks=hooks,
            clock=lambda: self.now,
            **options,
        ).run(train_steps)


class Calls(controller.Hook):
    def __init__(self, action=None, **cadence):
        super().__init__(**cadence)
        self.steps, self._action = [], action

    def __call__(self, state):
        self.steps.append(state.step)
        if self._action:
            self._action(state)


def terminate(state):
    os.kill(os.getpid(), signal.SIGTERM)


def test_loops_are_cut_at_each_due_step():
    world = World()
    result = world.run(
        25,
        controller.CheckpointHook(every_steps=10),
        controller.SummaryHook(every_steps=4),
        steps_per_loop=7,
    )
    assert (result.status, result.step, result.exit_code) == ("complete", 25, 0)
    assert world.loops == [4, 4, 2, 2, 4, 4, 4, 1]
    assert saved() == [10, 20, 25]
    assert steps() == events("loss") == [4, 8, 12, 16, 20, 24, 25]
    assert rows()[2]["metrics"] == {"loss": (9 + 10 + 11 + 12) / 4, "steps_per_second": 1.0}


def test_steps_per_loop_bounds_a_loop():
    world = World()
    world.run(25, controller.CheckpointHook(every_steps=1000), steps_per_loop=7)
    assert world.loops == [7, 7, 7, 4]


def test_its_checkpoints_are_ordinary():
    World().run(5)
    weight = tf.Variable(0.0)
    tf.train.Checkpoint(weight=weight).restore(tf.train.latest_checkpoint("run")).expect_partial()
    assert weight.numpy() == 10


cadences = st.fixed_dictionaries(
    {
        "every_steps": st.none() | st.integers(2, 15),
        "at_steps": st.lists(st.integers(1, 45), max_size=3),
    }
)


@pytest.mark.launches
@hypothesis.settings(max_examples=20)
@hypothesis.given(
    st.tuples(cadences, cadences, cadences, cadences),
    st.integers(1, 40),
    st.lists(st.tuples(st.integers(1, 40), st.integers(1, 12)), max_size=3),
)
def test_cadences_are_exact_wherever_the_run_restarts(settings, total, restarts):
    def expected(cadence):
        every = cadence["every_steps"]
        due = {*cadence["at_steps"], *(range(every, total + 1, every) if every else ())}
        return {step for step in due if step <= total}

    saves, summaries, evaluations, calls = settings
    stops = {step for step, _ in restarts if step <= total}
    user = Calls(**calls)
    with tempfile.TemporaryDirectory() as run:
        for _, steps_per_loop in [*restarts, (None, 5)]:
            world = World()
            world.run(
                total,
                user,
                controller.EvalHook(**evaluations),
                Calls(terminate, at_steps=stops),
                controller.SummaryHook(**summaries),
                controller.CheckpointHook(**saves, max_to_keep=None, keep_best=0),
                model_dir=run,
                steps_per_loop=steps_per_loop,
            )
            assert max(world.loops, default=0) <= steps_per_loop
        assert world.weight.numpy() == 2 * total
        assert user.steps == sorted(expected(calls))
        assert saved(run) == sorted(expected(saves) | stops | {total})
        assert steps("validation", run) == sorted(expected(evaluations) | {total})
        ends = sorted(expected(summaries) | {total})
        assert steps("train", run) == ends
        means = [(first + 1 + last) / 2 for first, last in itertools.pairwise([0, *ends])]
        assert [row["metrics"]["loss"] for row in rows("train", run)] == pytest.approx(means)


def test_every_secs_sizes_loops_from_the_rate():
    world, hook = World(step_secs=0.25), Calls(every_secs=10)
    world.run(200, hook)
    assert hook.steps == [40, 80, 120, 160, 200]
    assert len(world.loops) < 10


def test_by_default_it_also_saves_every_ten_minutes():
    World(step_secs=60).run(35)
    assert saved() == [10, 20, 30, 35]


def test_every_secs_counts_across_launches():
    hook = Calls(every_secs=10)
    for _ in range(7):
        World().run(24, controller.EvalHook(every_secs=8), hook, max_run_secs=4)
    assert hook.steps == [10, 20] and steps("validation") == [8, 16, 24]


def test_a_hook_slower_than_its_period_leaves_time_to_train():
    World(eval_secs=50).run(30, controller.EvalHook(every_secs=10))
    assert steps("validation") == [10, 20, 30]


def test_throttle_counts_from_start_to_start_and_moves_no_checkpoint(caplog):
    with caplog.at_level(logging.INFO, "epicycle"):
        World(eval_secs=6).run(
            50,
            controller.EvalHook(every_steps=10, throttle_secs=25),
            controller.CheckpointHook(every_steps=10),
        )
    assert steps("validation") == [10, 30, 50]
    assert saved() == [10, 20, 30, 40, 50]
    assert "step 20" in caplog.text and "throttle_secs is 25" in caplog.text


def test_the_final_evaluation_ignores_the_throttle():
    World().run(25, controller.EvalHook(every_steps=10, throttle_secs=1000))
    assert steps("validation") == [10, 25]


def test_max_time_share_caps_evaluation():
    world = World(eval_secs=10)
    world.run(400, controller.EvalHook(every_steps=10, max_time_share=0.2))
    assert steps("validation") == [10, *range(80, 401, 40)]


def test_the_order_at_a_boundary_is_fixed():
    seen = []

    class Witness(controller.Hook):
        def __call__(self, state):
            seen.append(("call", steps(), saved(), steps("validation"), state.metrics["loss"]))

        def on_evaluation(self, state):
            seen.append(("evaluated", saved(), state.metrics["validation/loss"]))

    built_in = (controller.EvalHook, controller.CheckpointHook, controller.SummaryHook)
    World().run(3, *(kind(every_steps=3) for kind in built_in), Witness(every_steps=3))
    assert seen == [("call", [3], [], [], 2.0), ("evaluated", [3], -6.0)]


def test_step_zero_fires_only_by_name():
    hook = Calls(every_steps=2)
    World().run(4, hook, controller.EvalHook(at_steps=[0]))
    assert (hook.steps, steps("validation")) == ([2, 4], [0, 4])


def test_max_run_secs_saves_and_a_relaunch_finishes():
    result = World().run(100, max_run_secs=60)
    assert (result.status, result.step, result.exit_code) == ("interrupted", 60, 75)
    assert (saved(), steps(), steps("validation")) == ([60], [], [])
    assert World().run(100, max_run_secs=60).status == "complete"
    assert rows()[0]["metrics"]["loss"] == 50.5


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP])
def test_each_signal_saves_and_gives_its_exit_code(number, request):
    inherited = signal.signal(number, signal.SIG_DFL)  # Under nohup it would be ignored.
    request.addfinalizer(lambda: signal.signal(number, inherited))
    result = World().run(9, Calls(lambda state: os.kill(os.getpid(), number), at_steps=[4]))
    assert (result.status, result.exit_code, saved()) == ("interrupted", 128 + number, [4])


@pytest.mark.parametrize("suffix", ["index", "data-00000-of-00001", "json"])
@pytest.mark.parametrize("harm", [flip_a_byte, Path.unlink, lambda path: path.write_bytes(b"")])
def test_a_damaged_checkpoint_is_set_aside(caplog, suffix, harm):
    World().run(4, controller.CheckpointHook(every_steps=2))
    harm(Path(f"run/ckpt-4.{suffix}"))
    world = World()
    world.run(4, controller.CheckpointHook(every_steps=2))
    assert "Set ckpt-4 aside" in caplog.text and any(Path("run/damaged/ckpt-4.1").iterdir())
    assert (world.loops, world.weight.numpy(), saved()) == ([2], 8, [2, 4])


def test_steps_past_int32():
    never = {"at_steps": []}
    for total in (2**31 + 5, 2**32 + 1):
        hooks = (controller.CheckpointHook, controller.SummaryHook, controller.EvalHook)
        World().run(total, *(kind(**never) for kind in hooks), steps_per_loop=10**12)
    assert saved() == steps() == events("loss") == [2**31 + 5, 2**32 + 1]


def test_a_standard_trainer_keeps_its_own_summaries_on_the_cadence():
    step = tf.Variable(0, dtype=tf.int64)

    class Trainer(orbit.StandardTrainer):
        def train_step(self, iterator):
            step.assign_add(1)
            tf.summary.scalar("batch", next(iterator))

    controller.Controller(
        trainer=Trainer(tf.data.Dataset.range(100), orbit.StandardTrainerOptions()),
        global_step=step,
        checkpoint=tf.train.Checkpoint(step=step),
        model_dir="run",
        hooks=[controller.SummaryHook(every_steps=4)],
    ).run(10)
    assert events("batch") == [4, 8, 10]


def test_a_trainer_that_does_not_count_is_told_so():
    world = World()
    world.train = lambda num_steps: {}
    with pytest.raises(controller.ConfigError, match="from 0 to 0"):
        world.run(5)


def test_a_diverged_trainer_saves_nothing():
    world = World()
    poison = Calls(lambda state: world.weight.assign(float("nan")), at_steps=[4])
    with pytest.raises(controller.RunError, match="non-finite by step 4"):
        world.run(9, poison, controller.CheckpointHook(every_steps=2, max_to_keep=1))
    assert saved() == [2]


def test_a_subclass_of_a_built_in_hook_is_called_like_any_hook():
    class Counting(controller.CheckpointHook):
        def on_start(self, state):
            self.calls = getattr(self, "calls", [])

        def __call__(self, state):
            self.calls.append(state.step)

        def state_dict(self):
            return {"calls": self.calls}

        def load_state_dict(self, state):
            self.calls = state["calls"]

    for total in (5, 9):
        World().run(total, hook := Counting(every_steps=4))
    assert (hook.calls, saved()) == ([4, 8], [4, 5, 8, 9])


def test_on_summary_is_told_what_was_written():
    class Witness(controller.Hook):
        def on_summary(self, state):
            seen.append((state.step, dict(state.metrics)))

    seen = []
    World().run(5, Witness(), controller.SummaryHook(every_steps=3))
    assert seen == [(row["step"], row["metrics"]) for row in rows()] and len(seen) == 2


class Ending(controller.Hook):
    def __init__(self, error=None):
        self.error, self.statuses = error, []

    def on_end(self, state):
        self.statuses.append(state.status)
        if self.error:
            raise self.error


def test_an_on_end_that_raises_fails_the_run_and_skips_no_other(caplog):
    hooks = Ending(KeyError("first")), Ending(SystemExit("second")), Ending()
    with pytest.raises(KeyError, match="first"):
        World().run(3, *hooks)
    assert [hook.statuses for hook in hooks] == [["complete"]] * 3 and "second" in caplog.text
    assert controller.Run("run").status == "failed" and saved() == [3]


def test_an_on_end_that_raises_does_not_hide_why_the_run_failed(caplog):
    with pytest.raises(ZeroDivisionError):
        World().run(3, Calls(lambda state: 1 / 0, at_steps=[1]), Ending(KeyError("later")))
    assert "later" in caplog.text


def test_hook_state_that_cannot_be_saved_is_refused_before_anything_is_written():
    class Unsaveable(controller.Hook):
        def on_start(self, state):
            raise AssertionError

        def state_dict(self):
            return {"seen": set()}

    with pytest.raises(controller.ConfigError, match=r"Unsaveable.state_dict\(\)/seen is a set"):
        World().run(3, Unsaveable())
    assert not os.path.exists("run")
