"""Examples that were planted to break a run: naming them, and getting past them."""

import json
from pathlib import Path

import gin
import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import tensorflow as tf

import controller
from controller.cluster import devices
from controller.policy import spikes
from tests import toy
from tests.engine.test_multi_worker import environments, finish
from tests.helpers import AS_BY_DEFAULT, assert_identical, history, saved, tensors

PLANTED = 137
LASTING = ("model/blocks/0", "model/blocks/1", "model/heads", "optimizer/", "ema/", "averages/")


def regression_data(label=None, feature=None):
    features = np.random.RandomState(0).normal(size=(400, 4)).astype(np.float32)
    labels = features @ np.float32([[1], [2], [0], [-1]])
    if label is not None:
        labels[PLANTED] = float(label)
    if feature is not None:
        features[PLANTED, 2] = float(feature)
    return features, labels


@gin.configurable
class Planted(controller.Task):
    eval_splits = ()

    def __init__(self, label=None, feature=None, feed="source", library="keras"):
        self._arrays, self._feed = regression_data(label, feature), feed
        self.library = toy.LIBRARIES[library]

    def build_model(self):
        return toy.network(self.library, 8, stochastic=True)

    def build_inputs(self, split, context):
        if self._feed == "source":
            return controller.data.from_arrays(*self._arrays)
        return tf.data.Dataset.from_tensor_slices(self._arrays).batch(context.batch_size)

    def build_losses(self, labels, outputs):
        return (outputs[:, 0] - labels[:, 0]) ** 2


def regression(**options):
    given = (f"Planted.{name} = {value!r}" for name, value in options.items())
    return ("Experiment.task = @Planted()", "Experiment.train_steps = 50", *given)


@pytest.fixture
def blame(launch):
    def run(**flags):
        out = launch(mode="blame", json=True, gin_file=None, **flags).out
        return json.loads(out, parse_constant=pytest.fail)

    return run


def named(report):
    return [each["name"] for each in report["examples"] if each["stands_out"]]


@pytest.mark.parametrize(
    ("library", "more"), [("keras", AS_BY_DEFAULT), ("tf_keras", "Experiment.num_virtual_cpus = 2")]
)
def test_an_absurd_label_is_warned_of_and_ranked_first(launch, blame, library, more):
    assert "--mode=blame" in launch(*regression(label=2e8, library=library), more).err
    report = blame()
    assert named(report) == [f"example {PLANTED}"] and report["is_proven"]
    assert report["examples"][0]["loss"] == pytest.approx(4e16, rel=1e-4)
    assert report["loss"] == pytest.approx(4e16 / 8, rel=1e-4)


def test_a_pipelines_example_is_named_by_its_place(launch, trained):
    trained(*regression(label=1e4, feed="dataset"), "SummaryHook.every_steps = 5")
    out = launch(mode="blame", gin_file=None).out
    assert f"Step {PLANTED // 8 + 1}, the largest spike" in out and "One example stands out" in out
    assert out.partition("\n*")[2].partition("\n")[0].endswith("row 1 of the batch")


def test_summaries_of_an_earlier_release_are_enough(trained, blame):
    trained(*regression(label=1e4, feed="dataset"), "SummaryHook.every_steps = 5")
    curve = Path("run/train/metrics.jsonl")
    old = [json.loads(line) for line in curve.read_text().splitlines()]
    kept = ({name: row[name] for name in ("step", "time", "metrics")} for row in old)
    curve.write_text("".join(json.dumps(row) + "\n" for row in kept))
    report = blame()
    assert (report["step"], report["is_proven"]) == (PLANTED // 8 + 1, False)


@pytest.mark.parametrize(
    ("feed", "planted", "xla"),
    [
        ("source", {"feature": "inf"}, AS_BY_DEFAULT),
        ("dataset", {"label": "nan"}, ""),
        ("dataset", {"feature": "inf"}, ""),
    ],
)
def test_a_divergence_names_its_example(launch, blame, feed, planted, xla):
    name = f"example {PLANTED}" if feed == "source" else "row 1 of the batch"
    error = launch(*regression(feed=feed, **planted), xla, expect=1).err
    # tanh gives that loss a finite value, and a pipeline cannot go back to the step before.
    is_named = (feed, planted) != ("dataset", {"feature": "inf"})
    assert (f"is not finite for 1 example ({name})" in error) == is_named and not saved()
    assert named(blame()) == [name]


@gin.configurable
class DeepLinear(Planted):
    def build_model(self):
        return self.library.Sequential([self.library.layers.Dense(n) for n in (4, 4, 1)])


@pytest.mark.parametrize("label", [3e3, 1e5])
def test_a_blow_up_is_traced_back_to_its_start(launch, blame, label):
    task = *regression(label=label, feed="dataset"), "Experiment.task = @DeepLinear()"
    error = launch(*task, "Solver.optimizer = 'sgd'", expect=1).err
    assert f"had jumped at step {PLANTED // 8 + 1}," in error and "not finite for" not in error
    report = blame()
    assert report["step"] == PLANTED // 8 + 1 and named(report) == ["row 1 of the batch"]
    assert "before the run diverged" in report["why"]


@gin.configurable
class Heats(controller.Hook):
    def __call__(self, state):
        state.set_rate_multiplier(300)


def test_with_no_odd_example_the_layers_are_shown(launch, blame):
    launch(
        *regression(),
        "Experiment.hooks = [@Heats()]",
        "Heats.at_steps = [30]",
        "CheckpointHook.every_steps = 30",
    )
    report = blame(checkpoint=31)
    assert not named(report) and 100 < report["layers"][0]["growth"] < 900
    out = launch(mode="blame", checkpoint=31, gin_file=None).out
    assert "No example stands out" in out and "model/heads/class" in out


def test_a_step_of_ones_own_with_two_optimizers(trained, blame):
    trained("Experiment.task = @Gan()")
    examples = blame(checkpoint=9)["examples"]
    assert len(examples) == 8 and len({each["gradient"] for each in examples}) == 8


def compiled(library):
    library = toy.LIBRARIES[library]
    layers = [library.Input([4]), library.layers.Dense(8), library.layers.BatchNormalization()]
    model = library.Sequential([*layers, library.layers.Dense(1)])
    model.compile("adam", "mse", metrics=["mae"])
    return model


@gin.configurable
def keras_regression(library):
    return controller.KerasTask(lambda: compiled(library), regression_data(label=1e5))


def test_a_compiled_keras_model(launch, blame):
    task = "Experiment.task = @keras_regression()", "keras_regression.library = 'tf_keras'"
    launch(*task, *toy.NO_RATE, "Experiment.train_steps = 50", "Experiment.best_metric = None")
    report = blame()
    assert named(report) == [f"example {PLANTED}"] and report["examples"][0]["gradient"] > 1e4
    assert report["loss"] == pytest.approx(1e10 / 8, rel=1e-3)


@pytest.mark.launches
@pytest.mark.parametrize("library", toy.LIBRARIES)
def test_fit_gets_past_a_spike(library):
    toy.LIBRARIES[library].utils.set_random_seed(0)
    settings = {"max_bad_steps": 2, "spike_factor": 100, "verbose": 0, "model_dir": "run"}
    result = controller.fit(compiled(library), *regression_data(label=1e5), epochs=2, **settings)
    assert max(result.history["loss"]) < 20
    bad_steps = controller.api.status("run")["bad_steps"]
    assert [each["examples"] for each in bad_steps] == [[f"example {PLANTED}"]] * 2
    assert named(result.run.blame()) == [f"example {PLANTED}"]


GUARDED = ("Experiment.max_bad_steps = 3", "Experiment.spike_factor = 50", "Solver.ema_decay = 0.9")


@gin.configurable
class Kinked(Planted):
    """The planted example's loss is finite, and its gradient is not."""

    def build_losses(self, labels, outputs):
        flat = tf.sqrt(outputs[:, 0] ** 2 * tf.cast(labels[:, 0] != 0, tf.float32))
        return super().build_losses(labels, outputs) + flat


@pytest.mark.parametrize(
    ("options", "more", "fault"),
    [
        ({"label": "nan"}, [AS_BY_DEFAULT], "its loss was not finite"),
        ({"label": 1e4, "library": "tf_keras"}, [], "where the recent level is"),
        ({"label": 0}, ["Experiment.task = @Kinked()"], "its gradient or update was not"),
        ({"feature": "nan"}, ["Experiment.num_virtual_cpus = 2"], "its loss was not finite"),
        ({"label": 1e4}, ["Solver.accumulation_steps = 2"], "where the recent level is"),
    ],
)
def test_a_bad_step_changes_nothing_but_the_count(launch, options, more, fault):
    step = PLANTED // 8 + 1
    around = f"CheckpointHook.at_steps = [{step - 1}, {step}]", "CheckpointHook.max_to_keep = None"
    error = launch(*regression(feed="dataset", **options), *GUARDED, *more, *around).err
    assert f"Step {step} was taken back" in error and fault in error and "row 1 of the" in error
    before, after = (tensors(step=at, under=LASTING) for at in (step - 1, step))
    assert (before.pop("optimizer/iterations"), after.pop("optimizer/iterations")) == (
        step - 1,
        step,
    )
    assert_identical(before, after)
    assert history()[0][1]["loss"] < 10 and f"1 bad step ({step})" in launch(mode="status").out


@pytest.mark.parametrize(
    ("feed", "kind", "xla"), [("source", "CPU", AS_BY_DEFAULT), ("dataset", "GPU", "")]
)
def test_getting_past_depends_on_no_cadence_or_restart(launch, monkeypatch, feed, kind, xla):
    monkeypatch.setattr(devices, "kind_of", lambda _: kind)
    same = *regression(label=1e4, feed=feed), *GUARDED, xla, "Experiment.train_steps = 150"
    launch(*same, model_dir="straight")
    launch(*same, "Controller.steps_per_loop = 7", *toy.stop_at(60), expect=143)
    # This launch saves step 150, and goes on to meet the planted example for the fourth time.
    last = "Experiment.train_steps = 200", "CheckpointHook.every_steps = 75"
    error = launch(*same, *last, "SummaryHook.every_steps = 1000", expect=1).err
    assert "one bad step more than Experiment.max_bad_steps = 3" in error and saved()[-1] == 150
    assert_identical(tensors(under=LASTING), tensors("straight", under=LASTING))
    ours, theirs = (controller.api.status(run)["bad_steps"] for run in ("run", "straight"))
    assert len(ours) == 3 and ours == theirs
    assert controller.Run("straight").replay(100).is_proven


def test_a_guard_that_begins_just_before_the_spike_takes_it_back(launch, blame):
    task, step = regression(label=1e4, feed="dataset"), PLANTED // 8 + 1
    launch(*task, *toy.stop_at(step - 1), expect=143)
    assert launch(*task, *GUARDED).err.count("was taken back") == 1
    report = blame()
    assert report["step"] == step and named(report) == ["row 1 of the batch"]


def test_a_bad_first_batch_does_not_blind_the_guard(launch):
    task = *regression(label=1e8, feed="dataset"), "Experiment.batch_size = 200"
    assert "Step 3 was taken back" in launch(*task, *GUARDED, "Experiment.train_steps = 4").err


def test_workers_take_a_step_back_together(spawn):
    task = "import tests.jobs.test_blame", *regression(label=1e4), *GUARDED
    chief, _ = finish([spawn(*task, env=each) for each in environments(2)])
    assert chief.count("was taken back") == 1 and history()[0][1]["loss"] < 10


@pytest.mark.parametrize(
    ("binding", "words"),
    [("Experiment.max_bad_steps = -1", "max_bad_steps"), ("Experiment.spike_factor = 1", "than 1")],
)
def test_bad_settings(launch, binding, words):
    assert words in launch(binding, expect=2).err


def test_a_loop_longer_than_the_record_of_losses(launch):
    long = "Experiment.train_steps = 5000", "Controller.steps_per_loop = 5000", AS_BY_DEFAULT
    rare = [f"{name}Hook.every_steps = 5000" for name in ("Summary", "Checkpoint", "Eval")]
    launch(*toy.BARE, *long, *rare)
    launch(*toy.BARE, *long, model_dir="short")
    assert_identical(tensors(), tensors("short"))


@hypothesis.given(st.lists(st.floats(1, 9), min_size=2, max_size=60), st.integers(1, 30))
def test_the_largest_spike_is_the_same_in_any_loops(losses, length):
    finder = spikes.SpikeFinder()
    for first in range(0, len(losses), length):
        finder.see(min(first + length, len(losses)), losses[first : first + length])
    ratios = [losses[n] / max(losses[max(n - 20, 0) : n]) for n in range(1, len(losses))]
    found = finder.largest and (finder.largest.step, finder.largest.ratio)
    assert found == ((np.argmax(ratios) + 2, max(ratios)) if max(ratios) > 1 else None)
