"""What a checkpoint keeps of a callback that has no `state_dict`."""

import collections
import copy
import dataclasses

import keras
import numpy as np
import pandas as pd
import pytest

from controller.checkpoints import nests
from controller.hooks.keras_callbacks.own_attributes import OwnAttributes

ROWS = np.arange(12.0).reshape(3, 4)


@dataclasses.dataclass
class Counter:
    total: int = 0


class Busy(keras.callbacks.Callback):
    def __init__(self, rate=0.1, name="alice@example.com"):
        super().__init__()
        self.rate, self.name, self.counter = rate, name, Counter()
        self.losses, self.curves, self.by_person, self.all_outputs, self.cells = [], {}, {}, [], []

    def set_params(self, params):
        pass

    def on_train_begin(self, logs=None):
        self.first_rate = self.rate * 2
        self.sample = ROWS[0].tolist()

    def on_epoch_end(self, epoch, logs=None):
        self.counter.total += 1
        self.losses.append(logs["loss"])
        for name, value in logs.items():
            self.curves.setdefault(name, []).append(value)
        self.best = {"epoch": epoch}
        self.recent = [*getattr(self, "recent", []), logs["loss"]][-2:]
        self.labels = dict(enumerate(ROWS[:, 0].tolist()))
        self.worst = {"features": ROWS[epoch, :2].tolist()}
        self.by_person[self.name] = 1.0
        self.row = ROWS[epoch, :2].tolist()
        self.cells.extend(ROWS[epoch].tolist())
        self.outputs = ROWS * epoch
        self.all_outputs.append(self.outputs)
        if epoch == 0:
            self.kept = ROWS + 1
        logs["distance"] = float((self.outputs - self.kept).sum())


def begun(callback):
    callback.set_model(keras.Sequential())
    attributes = OwnAttributes(callback, {"epochs": 3, "steps": 1})
    callback.on_train_begin()
    attributes.note_beginning()
    return attributes


@pytest.fixture
def saved():
    callback = Busy()
    attributes = begun(callback)
    for epoch in range(3):
        logs = {"loss": epoch / 2, "mae": 1.0}
        callback.on_epoch_end(epoch, logs)
        attributes.note_call(logs)
    return copy.deepcopy(attributes.save())


def test_counters_and_histories_are_saved_and_nothing_that_may_be_an_example(saved):
    assert saved["made"] == {"first_rate": 0.2}
    assert saved["changed"] == {
        "best": {"epoch": 2},
        "counter.total": 3,
        "curves": {"loss": [0, 0.5, 1], "mae": [1, 1, 1]},
        "losses": [0, 0.5, 1],
        "recent": [0.5, 1],
    }


def test_only_what_a_later_call_may_read_is_lost(saved):
    assert saved["lost"] == ["by_person", "kept"]


def test_a_restart_gets_the_state_back_and_keeps_an_edit(saved):
    saved["made"]["first_rate"] = 0.3  # As if it had come from the model.
    same, edited = Busy(), Busy(rate=0.001)
    for callback in (same, edited):
        begun(callback).load(saved)
        assert (callback.counter.total, callback.losses) == (3, [0, 0.5, 1])
    assert (same.first_rate, edited.first_rate) == (0.3, 0.002)


def test_the_results_of_a_callback_are_not_those_of_an_edited_one(saved):
    for callback, is_edited in [(Busy(), False), (Busy(name="bob"), True)]:
        assert OwnAttributes(callback, {}).was_edited_since(saved) == is_edited


def test_a_table_that_was_made_from_the_model_is_restored_whatever_is_shown():
    class Halving(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.rates = [self.model.rate / 2**epoch for epoch in range(3)]

    def begin(rate, verbose):
        callback = Halving()
        callback.set_model(keras.Sequential())
        callback.model.rate = rate
        attributes = OwnAttributes(callback, {"epochs": 3, "steps": 1, "verbose": verbose})
        callback.on_train_begin()
        attributes.note_beginning()
        return callback, attributes

    resumed, attributes = begin(0.25, verbose=2)
    first = begin(1.0, verbose=0)[1]
    saved = first.save()
    assert not saved["made"]  # It could as well be an example.
    attributes.load(saved | {"private": first.save_private()})
    assert resumed.rates == [1, 0.5, 0.25]


class Gathering(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.table = pd.DataFrame(columns=["loss"])
        self.seen, self.recent = set(), collections.deque(maxlen=2)
        self.nested = collections.defaultdict(lambda: collections.defaultdict(list))

    def on_epoch_end(self, epoch, logs=None):
        self.table.loc[epoch] = [epoch / 2]
        self.seen.add(epoch)
        self.recent.append(epoch)
        self.nested["a"][epoch].append(epoch)


def test_tables_sets_and_queues_go_on_after_a_restart():
    first, resumed = Gathering(), Gathering()
    attributes = begun(first)
    for epoch in range(2):
        first.on_epoch_end(epoch)
    saved = attributes.save()
    private = nests.decode(nests.encode(attributes.save_private(), "private"))
    begun(resumed).load(saved | {"private": private})
    resumed.on_epoch_end(2)
    assert resumed.table["loss"].tolist() == [0, 0.5, 1] and resumed.seen == {0, 1, 2}
    assert list(resumed.recent) == [1, 2] and resumed.nested == {"a": {0: [0], 1: [1], 2: [2]}}
