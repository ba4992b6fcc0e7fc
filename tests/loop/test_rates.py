"""Plateaus, the rate multiplier, 'wsd' and the gradient norm."""

import gin
import keras
import numpy as np
import pytest
import tensorflow as tf

import controller
from controller.policy.objective import Objective
from tests import toy
from tests.helpers import AS_BY_DEFAULT, assert_close, assert_identical, history, rows, tensors

SCORES = [9, 5, 6, 6, 6, 4, 4, 4, 4, 4, 4, 4, 4]


def rates(run="run"):
    return [row["metrics"]["learning_rate"] for row in rows(run=run)]


@pytest.mark.parametrize("seed", range(5))
def test_plateaus_are_those_of_reduce_lr_on_plateau(seed):
    scores = np.random.RandomState(seed).normal(np.linspace(3, 0, 40) ** 2).tolist()
    model = keras.Sequential()
    model.compile(keras.optimizers.SGD(1.0))
    theirs = keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=seed + 1, min_delta=0.3)
    theirs.set_model(model)
    ours = controller.PlateauHook(patience=seed + 1, min_delta=0.3)
    for count, score in enumerate(scores, 1):
        theirs.on_epoch_end(count, {"loss": score})
        found = ours.multiplier(Objective("a/loss", "min"), scores[:count])
        assert found == float(model.optimizer.learning_rate)


def test_a_plateau_lowers_the_rate_on_top_of_the_schedule_across_restarts(launch):
    settings = (
        *toy.scripted(SCORES),
        *("Experiment.train_steps = 12", "EvalHook.every_steps = 1", "SummaryHook.every_steps = 1"),
        *("PlateauHook.patience = 2", "PlateauHook.min_multiplier = 0.2"),
        "Solver.learning_policy = 'cosine'",
    )
    launch(*toy.BARE, *settings, model_dir="straight")
    multipliers = [1, 1, 1, 0.5, 0.5, 0.5, 0.5, 0.25, 0.25, 0.2, 0.2, 0.2]
    cosine = 0.005 * (1 + np.cos(np.pi * np.arange(1, 13) / 12))
    assert rates("straight") == pytest.approx(cosine * multipliers, abs=1e-8)
    launch(*toy.BARE, *settings, *toy.stop_at(7), expect=143)
    launch(*toy.BARE, *settings)
    assert_identical(tensors(), tensors("straight"))
    assert "multiply the rate by 0.5" in launch(*toy.BARE, *settings, mode="plan").out
    assert "depend on the clock" in launch(*toy.BARE, *settings, "EvalHook.throttle_secs = 1").err


@gin.configurable
class Halves(controller.Hook):
    def on_start(self, state):
        state.set_rate_multiplier(0.5)


@gin.configurable
class Linear(controller.Task):
    """Least squares from zero weights. Each batch is all of the data."""

    eval_splits = ()

    def __init__(self, library="keras"):
        self.library = toy.LIBRARIES[library]

    def build_model(self):
        return self.library.Sequential([self.library.layers.Dense(1, kernel_initializer="zeros")])

    def build_inputs(self, split, context):
        return controller.data.from_arrays(*toy.examples(8, 0))

    def build_losses(self, labels, outputs):
        return (outputs[:, 0] - tf.cast(labels, tf.float32)) ** 2


@gin.configurable
class OwnRate(Linear):
    def __init__(self, kind, rate, library):
        super().__init__(library)
        self._kind, self._rate = kind, rate

    def build_optimizer(self, model):
        optimizers, rate = self.library.optimizers, self._rate
        schedule = optimizers.schedules.ExponentialDecay(rate, 10, 0.5)
        given = {"number": rate, "schedule": schedule, "function": lambda: rate}
        kind = optimizers.legacy.Adam if "legacy" in self._kind else optimizers.AdamW
        return kind(given[self._kind.removeprefix("legacy ")])


def trained_by_hand(task, num_steps):
    """The kernel and the bias after steps of the task's optimizer, with nothing of ours."""
    model, (features, labels) = task.build_model(), toy.examples(8, 0)
    optimizer = task.build_optimizer(model)
    for _ in range(num_steps):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(task.build_losses(labels, model(features)))
        weights = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
    return dict(zip(("kernel", "bias"), model.get_weights(), strict=True))


@pytest.mark.parametrize(
    ("library", "kind", "how"),
    [
        ("keras", "number", "Experiment.num_virtual_cpus = 2"),
        ("keras", "number", AS_BY_DEFAULT),
        ("keras", "schedule", "Solver.accumulation_steps = 2"),
        ("keras", "function", ""),
        *[("tf_keras", k, "") for k in ("number", "schedule", "legacy number", "legacy schedule")],
    ],
)
def test_a_multiplier_of_a_half_is_half_an_optimizers_own_rate(launch, library, kind, how):
    task = f"OwnRate.kind = {kind!r}", f"OwnRate.library = {library!r}", "OwnRate.rate = 0.01"
    halved = "Experiment.hooks = [@Halves()]", "Experiment.train_steps = 5"
    launch("Experiment.task = @OwnRate()", *task, *toy.NO_RATE, *halved, how)
    found = {key.rpartition("/")[2]: value for key, value in tensors(under="model/").items()}
    assert_close(found, trained_by_hand(OwnRate(kind, 0.005, library), 5), 1e-6)
    decay = 0.5 ** (5 / 10) if "schedule" in kind else 1
    assert rates() == pytest.approx([0.005 * decay]) and not tensors(under="other/")


@pytest.mark.parametrize(("library", "how"), [("keras", AS_BY_DEFAULT), ("tf_keras", "")])
def test_a_multiplier_of_a_half_is_half_the_solvers_rate(launch, library, how):
    task = "Experiment.task = @Linear()", f"Linear.library = {library!r}", how
    task += "Solver.optimizer = 'adamw'", "Solver.adamw_weight_decay = 0.5"
    launch(*task, "Solver.base_learning_rate = 0.005", model_dir="half")
    launch(*task, "Experiment.hooks = [@Halves()]")
    assert_close(tensors(under="model/"), tensors("half", under="model/"), 1e-6)
    assert rates() == pytest.approx(rates("half")) and not tensors(under="other/")


@gin.configurable
class LowersAfterEvaluating(controller.Hook):
    def on_evaluation(self, state):
        state.set_rate_multiplier(10 / state.step / 2)


def test_a_multiplier_set_after_the_save_and_the_gradient_norms_mean_survive_a_crash(launch):
    hooks = "Experiment.hooks = [@LowersAfterEvaluating(), @Crash()]"
    settings = (
        hooks,
        "Solver.log_gradient_norm = True",
        "EvalHook.every_steps = 10",
        "CheckpointHook.at_steps = [10]",
        "CheckpointHook.keep_best = 0",
    )
    launch(*toy.BARE, *settings, "Crash.at_steps = []", model_dir="straight")
    with pytest.raises(ZeroDivisionError):
        launch(*toy.BARE, *settings, "Crash.at_steps = [25]")
    launch(*toy.BARE, *settings, "Crash.at_steps = []")
    assert_identical(tensors(), tensors("straight"))
    assert history() == history(run="straight") and "gradient_norm" in history()[0][1]
    assert rates() == pytest.approx([0.0025])


def test_wsd_extended_before_its_decay_is_the_run_planned_that_long(launch):
    wsd = "Solver.learning_policy = 'wsd'", "Solver.warmup_steps = 4", "Solver.decay_steps = 5"
    wsd += ("SummaryHook.every_steps = 1",)
    launch(*toy.BARE, *wsd, model_dir="long")
    expected = np.interp(np.arange(1, 31), [0, 4, 25, 30], [0, 0.01, 0.01, 0])
    assert rates("long") == pytest.approx(expected)
    launch(*toy.BARE, *wsd, "Experiment.train_steps = 20", *toy.stop_at(15), expect=143)
    assert "After step 25: decay begins" in launch(*toy.BARE, *wsd, mode="plan").out
    launch(*toy.BARE, *wsd)
    assert_identical(tensors(), tensors("long"))
    assert "do not fit" in launch(*toy.BARE, *wsd, "Solver.decay_steps = 27", expect=2).err


@pytest.mark.parametrize(
    "how", ["", "Experiment.num_virtual_cpus = 2", "Solver.accumulation_steps = 2"]
)
def test_the_gradient_norm_is_that_before_clipping(launch, how):
    clipped = "Solver.use_gradient_clipping = True", "Solver.clip_gradient_norm = 1e-3"
    settings = "Experiment.task = @Linear()", "Solver.log_gradient_norm = True", *clipped, how
    launch(*settings, "Experiment.train_steps = 1")
    features, labels = toy.examples(8, 0)
    expected = np.linalg.norm(-2 * labels @ np.c_[features, np.ones(8)] / 8)
    assert rows()[0]["metrics"]["gradient_norm"] == pytest.approx(expected, rel=1e-5)


def test_plateaus_still_count_once_the_evaluation_data_has_changed(launch):
    settings = "PlateauHook.patience = 1", "PlateauHook.min_delta = 99", "EvalHook.every_steps = 2"
    settings += ("SummaryHook.every_steps = 1",)
    launch(*toy.BARE, *settings, "Experiment.train_steps = 6")
    launch(*toy.BARE, *settings, "Experiment.train_steps = 10", "EvalHook.eval_steps = 1")
    assert rates("run")[-4:] == pytest.approx([0.0025] * 4)


def test_early_stopping_waits_for_the_unfreeze(launch):
    settings = "EarlyStoppingHook.patience = 2", "EarlyStoppingHook.min_delta = 99"
    frozen = "Solver.freeze = ['blocks']", "Solver.unfreeze_at = 10"
    result = launch(*toy.BARE, *settings, *frozen, "EvalHook.every_steps = 2")
    assert "Stopped early at step 14" in result.out and "holds up to step 10" in result.out
