"""`Experiment.eager`: a Task's steps run as plain Python, and the run's promises hold."""

import inspect
import threading

import gin
import keras
import numpy as np
import pytest
import tensorflow as tf

import controller
from controller.errors import ConfigError
from tests import toy
from tests.helpers import assert_close, assert_identical, events, saved, steps, tensors
from tests.trainers import assert_resumes_exactly, experiment_of, train

EAGER = "Experiment.eager = True"


def require_debuggable(tensor):
    """Fails unless its caller runs as it was written, on the main thread, with a real tensor."""
    assert inspect.stack(0)[1].filename == __file__
    assert threading.current_thread() is threading.main_thread()
    assert not tf.is_symbolic_tensor(tensor)


class NumpyMean(keras.metrics.Mean):
    def update_state(self, labels, outputs, sample_weight=None):
        require_debuggable(outputs)
        super().update_state(np.argmax(outputs.numpy(), axis=1) == labels.numpy())


@gin.configurable
class Untraceable(toy.Toy):
    """It draws from every kind of generator, and counts its steps in Python."""

    def __init__(self, feed="source", library="keras", scale=1.0):
        super().__init__(feed=feed, library=library)
        self.scale = scale
        self.steps_taken = 0

    def train_step(self, inputs, model, optimizer):
        features, labels = inputs
        require_debuggable(features)
        self.steps_taken += 1
        features += tf.random.normal(features.shape, stddev=0.1)
        features += np.random.normal(size=4).astype(np.float32) / self.steps_taken
        if self.library is keras:
            features += keras.random.normal(features.shape, stddev=0.1)
        if tf.reduce_mean(features) > 0:
            features *= 0.5
        tf.summary.scalar("mean", features.numpy().mean())
        return super().train_step((features, labels), model, optimizer)

    def build_losses(self, labels, outputs):
        require_debuggable(outputs)
        return super().build_losses(labels, outputs) * self.scale

    def build_metrics(self, training):
        return [NumpyMean(name="accuracy")]


class Noisy(toy.Toy):
    def train_step(self, inputs, model, optimizer):
        features = inputs[0] + tf.random.normal(tf.shape(inputs[0]), stddev=0.1)
        return super().train_step((features, inputs[1]), model, optimizer)


class Padded(controller.Task):
    """Its two heads have masks of their own, and `reduce` may take the positions out of a loss."""

    def __init__(self, reduce=lambda losses: losses):
        self.reduce = reduce

    def build_model(self):
        ids = [keras.Input((3,), dtype="int32") for _ in range(2)]
        heads = [keras.layers.Embedding(4, 3, mask_zero=True)(each) for each in ids]
        return keras.Model(ids, heads)

    def build_inputs(self, split, context):
        ids = np.random.RandomState(0).randint(4, size=(2, 22, 3))
        return controller.data.from_arrays(tuple(ids), np.ones(22, np.float32))

    def build_losses(self, labels, outputs):
        return {"first": self.reduce(tf.square(outputs[0] - 1)), "second": tf.abs(outputs[1])}


@pytest.mark.parametrize(
    ("make_task", "solver", "settings"),
    [
        (
            Noisy,
            {
                "accumulation_steps": 2,
                "use_gradient_clipping": True,
                "clip_gradient_norm": 0.1,
                "log_gradient_norm": True,
                "weight_decay": 0.01,
                "ema_decay": 0.9,
                "optimizer": "sgd",
            },
            {"max_bad_steps": 1},
        ),
        (
            lambda: toy.Toy("tf_keras", feed="dataset", stochastic=False),
            {"freeze": ["blocks"], "unfreeze_at": 2, "learning_policy": "poly"},
            {},
        ),
        (lambda: Padded(lambda losses: tf.reduce_sum(losses, 1)), {"accumulation_steps": 2}, {}),
    ],
    ids=["rules", "freezing", "masks"],
)
def test_eager_steps_give_what_traced_ones_do(make_task, solver, settings):
    traced = train(make_task(), 4, solver, **settings)
    eager = train(make_task(), 4, solver, eager=True, **settings)
    assert_identical(eager.initial, traced.initial)
    assert_close(eager.final, traced.final)
    assert_close(eager.logs, traced.logs)
    assert_close(eager.scores, traced.scores)


def test_a_loss_on_a_slice_of_masked_outputs_is_refused():
    with pytest.raises(ConfigError, match="padding would count"):
        train(Padded(lambda losses: losses[:, 1:]), 1, eager=True)


@pytest.mark.parametrize(("library", "feed"), [("keras", "source"), ("tf_keras", "dataset")])
def test_code_that_cannot_be_traced_resumes_exactly(launch, library, feed):
    bindings = (
        EAGER,
        f"Experiment.task = @Untraceable()\nUntraceable.library = {library!r}",
        f"Untraceable.feed = {feed!r}",
        "Experiment.train_steps = 7",
        "SummaryHook.every_steps = 3",
    )
    first, second = assert_resumes_exactly(launch, *bindings, step=4)
    assert steps() == [3, 6, 7]
    assert events("mean", run="straight") == [3, 6, 7]
    assert "changes" not in second.out and not first.err
    assert int(tensors(under="counters/")["counters/task/steps_taken"]) == 7
    launch(*bindings, mode="eval")
    launch(*bindings)
    refusal = launch(*bindings, "Untraceable.scale = 2.0", expect=2)
    assert "The loss has changed" in refusal.err


def test_a_signal_stops_it_and_toggling_resumes_the_run(launch):
    launch(EAGER, *toy.stop_at(3), expect=143)
    assert saved()[-1] == 3
    traced = launch(*toy.stop_at(5), expect=143)
    assert "Whether it runs eagerly was True" in traced.out and "The loss" not in traced.out
    assert "ckpt-5." in launch(EAGER, "Experiment.train_steps = 7").out


class Failing(toy.Toy):
    def __init__(self, fail):
        super().__init__(stochastic=False, eval_splits=())
        self.fail = fail
        self.calls = 0

    def build_losses(self, labels, outputs):
        self.calls += 1
        losses = super().build_losses(labels, outputs)
        return self.fail(self, losses) if self.calls >= 3 else losses


def keep_a_variable(task, losses):
    task.late = tf.Variable(0.0, name="late")
    return losses


@pytest.mark.parametrize(
    ("fail", "kind", "text"),
    [
        (lambda task, losses: {}["mine"], KeyError, "mine"),
        (lambda task, losses: tf.gather(losses, [99]), tf.errors.InvalidArgumentError, "99"),
        (lambda task, losses: losses * np.nan, controller.errors.Diverged, "at step"),
        (keep_a_variable, ConfigError, "Step 3 made the variable late"),
    ],
)
def test_a_fault_arrives_as_what_it_is(fail, kind, text):
    with pytest.raises(kind, match=text) as raised:
        train(Failing(fail), 5, eager=True)
    if kind is KeyError:
        assert "build_losses" in [entry.name for entry in raised.traceback]


def test_predictions_are_those_of_a_graph():
    def predictions(**settings):
        built = experiment_of(toy.Toy(), **settings).build_loader().built
        built.make_variables()
        return built.predictor(built.reader).function(built.reader.sample)

    assert_close(predictions(eager=True), predictions())


def test_a_strategy_with_threads_is_refused():
    strategy = tf.distribute.MirroredStrategy(["cpu:0"])
    with pytest.raises(ConfigError, match="Eager steps run on one device"):
        train(toy.Toy(), 1, strategy=strategy, eager=True)
