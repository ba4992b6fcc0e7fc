"""Replay, blame and forks of runs that `controller.fit` made."""

import contextlib
import functools
import shutil
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import controller
from controller.data.pipelines import Shuffles
from controller.jobs.replayer import replaying
from controller.keras_fit.replaying import beginnings
from tests.fitting import assert_same, by_us, forget_this_process, network, table

pytestmark = pytest.mark.launches
in_both = pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras", "tf_keras"])
# There are three steps to an epoch.
fit = functools.partial(by_us, batch_size=8, verbose=0)


def only_the_last():
    return [controller.CheckpointHook(max_to_keep=1, keep_best=0)]


def halving(k):
    return k.callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) / 2)


def state_of(model):
    variables = model.optimizer.variables
    variables = [*model.variables, *(variables() if callable(variables) else variables)]
    variables += [variable for metric in model.metrics for variable in metric.variables]
    flags = [layer.trainable for layer in model.layers], len(model.trainable_variables)
    objects = model.optimizer, model.loss, model.history
    return [np.array(variable).tolist() for variable in variables], flags, list(map(id, objects))


@contextlib.contextmanager
def unchanged(model):
    before = state_of(model)
    yield
    assert state_of(model) == before


def outcome(model, history):
    return model.get_weights(), history.history, history.epoch


@in_both
def test_each_of_two_phases_replays_with_the_rates_and_the_setup_that_it_had(k):
    model = network(k, dropout=0.3, activation="tanh")
    model.layers[0].trainable = False
    model.compile(k.optimizers.SGD(0.1, 0.9), "sparse_categorical_crossentropy")
    seen = {}
    watcher = k.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, _: seen.update({epoch: model.get_weights()})
    )
    first = fit(model, *table(), epochs=3, callbacks=[halving(k), watcher], hooks=only_the_last())
    model.layers[0].trainable = True
    model.compile(k.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    second = fit(model, *table(seed=1), epochs=2, hooks=only_the_last())

    with unchanged(model):
        assert first.run.replay(6).is_proven
        assert second.run.replay(11).is_proven
    for found, expected in zip(first.run.load_model(6).get_weights(), seen[1], strict=True):
        np.testing.assert_array_equal(found, expected)
    with pytest.raises(controller.ConfigError, match=r"steps 10 to 15.* an earlier call's"):
        second.run.replay(9)
    with pytest.raises(controller.ConfigError, match=r"steps 1 to 9.* a later call's"):
        first.run.blame(10)
    with pytest.raises(controller.ConfigError, match=r"Use the history\.run"):
        controller.Run("run").replay(2)


def test_folds_replay_when_the_script_is_run_again_and_the_second_can_be_forked():
    def fold(number, **options):
        model = network(dropout=0.3)
        options |= {"validation_data": table(seed=9), "epochs": 3}
        plateau = keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=9)
        return model, fit(model, *table(seed=number), callbacks=[plateau], **options)

    for _ in range(2):
        forget_this_process()
        folds = [fold(0), fold(1)]
    assert folds[0][1].run.replay(2).is_proven
    parent = folds[1][1].run
    assert parent.replay(17).is_proven

    with pytest.raises(controller.ConfigError, match="ReduceLROnPlateau"):
        fold(1, model_dir="fork", fork_from=parent, checkpoint=17)
    for _ in range(2):  # The second time it is only loaded.
        forget_this_process()
        fork = fold(1, model_dir="fork", fork_from=parent, checkpoint=12)
        assert_same(outcome(*fork), outcome(*folds[1]))
    with pytest.raises(controller.ConfigError, match="in its parent"):
        fork[1].run.replay(11)


@pytest.mark.parametrize(("k", "step"), [(keras, 3), (tf_keras, 5)], ids=["keras", "tf_keras"])
def test_a_fork_from_a_replay_equals_its_parent(k, step):
    def train(**options):
        model = network(k, dropout=0.3)
        options |= {"epochs": 3, "validation_split": 0.1, "hooks": only_the_last()}
        return model, fit(model, *table(), callbacks=[halving(k)], **options)

    parent = train()
    parent[1].run.replay(step)
    fork = train(model_dir="fork", fork_from=parent[1].run, checkpoint=step)
    assert_same(outcome(*fork), outcome(*parent))


def test_a_fork_that_is_made_again_is_that_fork_or_is_refused():
    def train(rate, **options):
        model = network()
        model.compile(keras.optimizers.SGD(rate), "sparse_categorical_crossentropy")
        return model, fit(model, *table(), epochs=2, **options)

    train(0.1, hooks=[controller.CheckpointHook(every_steps=3)])
    forking = {"model_dir": "fork", "fork_from": "run", "checkpoint": 3}
    model, _ = train(0.01, **forking)
    with pytest.raises(controller.ConfigError, match="leave out fork_from"):
        fit(model, *table(seed=1), epochs=2, **forking)
    with pytest.raises(controller.ConfigError, match=r"learning_rate was 0\.01"):
        train(0.001, **forking)
    with pytest.raises(controller.ConfigError, match=r"such as history\.run"):
        train(0.01, model_dir="other", fork_from=model.history)
    shutil.rmtree("run")
    train(0.2)
    with pytest.raises(controller.ConfigError, match="trained anew"):
        train(0.01, **forking)


def test_the_first_steps_do_not_wait_for_the_beginning_to_be_written(monkeypatch):
    has_stepped = threading.Event()
    save = beginnings.save

    def save_late(*arguments):
        assert has_stepped.wait(20)
        return save(*arguments)

    monkeypatch.setattr(beginnings, "save", save_late)
    watcher = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_: has_stepped.set())
    assert fit(network(), *table(), callbacks=[watcher]).run.replay(1).is_proven


def test_an_eager_replay_leaves_the_scripts_random_draws_alone():
    noise = keras.layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x)))
    model = keras.Sequential([noise, keras.layers.Dense(1)])
    model.compile("sgd", "mse", run_eagerly=True)
    run = fit(model, *table()).run
    tf.random.set_seed(1)
    expected = float(tf.random.normal([]))
    tf.random.set_seed(1)
    assert run.replay(2).is_proven
    assert float(tf.random.normal([])) == expected


def test_blame_names_the_example_on_which_a_call_diverged():
    x, y = table()
    x[13] = np.nan
    model = network()
    with pytest.raises(controller.RunError, match=r"model\.history\.run\.blame\(\)"):
        fit(model, x, y, shuffle=False)
    report = model.history.run.blame()
    assert (report["step"], report["examples"][0]["name"]) == (2, "example 13")


def test_two_replays_take_turns_with_one_model_and_one_shuffled_pipeline():
    model = network(dropout=0.3)
    data = tf.data.Dataset.from_tensor_slices(table()).shuffle(22, seed=1).batch(8)
    runs = [by_us(model, data, epochs=3, model_dir=name, verbose=0).run for name in "ab"]
    shuffles = Shuffles(data)
    next_batch, _ = next(iter(data))
    shuffles.rewind()
    with unchanged(model), contextlib.ExitStack() as stack:
        histories = [stack.enter_context(run._run_history()) for run in runs]
        replayers = [stack.enter_context(replaying(each, 0, 9)) for each in histories]
        for step in range(1, 10):
            for replayer in replayers:
                replayer.advance(step)
        assert [replayer.checked.step for replayer in replayers] == [9, 9]
        assert replayers[0].trainer.digest() != replayers[1].trainer.digest()
    np.testing.assert_array_equal(next(iter(data))[0], next_batch)


class SelfShuffling(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.x, self.y = table(24)
        self.order = np.arange(24)

    def __len__(self):
        return 3

    def __getitem__(self, index):
        rows = self.order[index * 8 : index * 8 + 8]
        return self.x[rows], self.y[rows]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


def test_a_dataset_that_shuffles_itself_replays_and_keeps_its_order():
    data = SelfShuffling()
    run = by_us(network(), data, epochs=3, verbose=0).run
    order = data.order.tolist()
    assert run.replay(5).is_proven
    assert data.order.tolist() == order


def test_what_cannot_be_replayed_is_refused_with_its_cause():
    model = network()
    batches = (table(8, seed) for seed in range(9))
    run = by_us(model, batches, steps_per_epoch=2, model_dir="generator", verbose=0).run
    with pytest.raises(controller.ConfigError, match=r"a generator.* Give fit arrays"):
        run.replay(1)

    def shrink(epoch, logs):
        model.set_weights([weight / 2 for weight in model.get_weights()])

    callback = keras.callbacks.LambdaCallback(on_epoch_end=shrink)
    run = fit(model, *table(), epochs=2, callbacks=[callback]).run
    with unchanged(model), pytest.raises(controller.RunError, match="a callback has changed"):
        run.replay(5)
