"""One table of `fit`'s and `compile`'s arguments, kinds of data and stock callbacks.

Each entry must give Keras's weights, history and sequence of callback calls, both unbroken and
after a stop.
"""

import collections
import dataclasses
import functools
import signal
from collections.abc import Callable

import keras
import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf
import tf_keras

import controller
from controller.compat import keras_compat
from tests.fitting import assert_same, by_keras, by_us, forget_this_process, network, table

pytestmark = pytest.mark.launches

X, Y = table(19)  # That is five batches of 4, of which the last is short.
X = X.astype("float32")
HELD_OUT = X[:10] + 1, Y[:10]
Pair = collections.namedtuple("Pair", "left right")
EPOCH_METHODS = ["train_begin", "epoch_begin", "test_begin", "test_end", "epoch_end", "train_end"]
BATCH_METHODS = ["train_batch_begin", "train_batch_end", "test_batch_begin", "test_batch_end"]


def recorder(k, methods):
    """Returns a callback that lists its calls, each with its number and its logs."""

    class Recorder(k.callbacks.Callback):
        def __init__(self):
            super().__init__()
            self.calls = []

        def state_dict(self):
            return {"calls": self.calls}

        def load_state_dict(self, state):
            self.calls = state["calls"]

    def note(method, self, *arguments, **named):
        *numbers, logs = [*arguments, *named.values()]
        self.calls.append([method, numbers, {key: float(value) for key, value in logs.items()}])

    def recording(method):
        return lambda self, *arguments, **named: note(method, self, *arguments, **named)

    for method in methods:
        setattr(Recorder, f"on_{method}", recording(method))
    return Recorder()


def arrays(k, x=X, y=Y):
    return {"x": x, "y": y, "batch_size": 4}


def pipeline(k, x=X, y=Y):
    return {"x": tf.data.Dataset.from_tensor_slices((x, y)).batch(4)}


def filtered(k, x=X, y=Y):
    """Returns a pipeline that does not tell its length."""
    return {"x": pipeline(k, x, y)["x"].filter(lambda x, y: True)}


def endless(k):
    return {"x": pipeline(k)["x"].repeat()}


def generator(k, x=X, y=Y, passes=1):
    starts = [*range(0, len(y), 4)] * passes
    return {"x": ((x[start : start + 4], y[start : start + 4]) for start in starts)}


def long_generator(k):
    return generator(k, passes=100)


def sparse_generator(k):
    return generator(k, scipy.sparse.csr_matrix(X * (X > 0)))


def py_dataset(k, x=X, y=Y, is_endless=False, **options):
    class Rolling(k.utils.Sequence):
        """Moves its rows on by one at the end of each epoch."""

        shift = 0

        def __len__(self):
            return -(-len(y) // 4)

        def __getitem__(self, index):
            rows = np.roll(np.arange(len(y)), self.shift)[index % len(self) * 4 :][:4]
            return x[rows], y[rows]

        def on_epoch_end(self):
            self.shift += x is X and not is_endless

    if is_endless:
        Rolling.num_batches = None
    return {"x": Rolling(**options)}


def validating(make, **arguments):
    return lambda k: {"validation_data": make(k, *HELD_OUT)["x"], **arguments}


def calling(*makers, **arguments):
    """Each maker takes the library's module of callbacks."""
    return lambda k: {"callbacks": [make(k.callbacks) for make in makers], **arguments}


def stopping_in(method, number):
    def make(callbacks):
        def stop(self, count, logs=None):
            if count == number:
                self.model.stop_training = True

        return type("Stopper", (callbacks.Callback,), {method: stop})()

    return make


def with_optional_input(k, **options):
    class Optional(k.Model):
        def __init__(self):
            super().__init__()
            self.dense = k.layers.Dense(3, "softmax")

        def call(self, inputs):
            extra = inputs["extra"]
            return self.dense(inputs["x"] if extra is None else inputs["x"] + extra)

    keras_compat.seed_everything(0)
    model = Optional()
    model.compile("sgd", "sparse_categorical_crossentropy", **options)
    return model


def adding_up(pick):
    """Returns a maker of models that add up what `pick` finds in their inputs."""

    def make(k, **options):
        class Adder(k.Model):
            def __init__(self):
                super().__init__()
                self.dense = k.layers.Dense(3, "softmax")

            def call(self, inputs):
                return self.dense(sum(pick(inputs)))

        keras_compat.seed_everything(0)
        model = Adder()
        model.compile("sgd", "sparse_categorical_crossentropy", **options)
        return model

    return make


def with_sparse_input(k, **options):
    keras_compat.seed_everything(0)
    model = k.Sequential([k.Input((4,), sparse=True), k.layers.Dense(3, "softmax")])
    model.compile("adagrad", "sparse_categorical_crossentropy", **options)
    return model


def averaging(k, **options):
    return network(k, optimizer=k.optimizers.Adam(0.05, use_ema=True, ema_momentum=0.6), **options)


def generator_with_none(k):
    return {"x": (({"x": x, "extra": None}, y) for x, y in generator(k)["x"])}


def nested_generator(k):
    return {"x": (([{"x": x}, Pair(x, x + 1)], y) for x, y in generator(k)["x"])}


def pipeline_with_optional(k):
    def add_nothing(x, y):
        return {"x": x, "extra": tf.experimental.Optional.empty(None)}, y

    return {"x": pipeline(k)["x"].map(add_nothing)}


@dataclasses.dataclass
class Entry:
    k: object
    data: Callable
    fit: dict | Callable = dataclasses.field(default_factory=dict)
    compile: dict = dataclasses.field(default_factory=dict)
    model: Callable = network
    sees_batches: bool = True  # Without batch methods, an inner loop has many steps.
    stop_at: int = 3
    only_for_us: dict = dataclasses.field(default_factory=dict)  # Further arguments of fit.


EAGERLY = {"run_eagerly": True}
IN_TWOS = {"steps_per_execution": 2}
IN_THREES = {"steps_per_execution": 3, "metrics": ["accuracy"]}
ON_ARRAYS = {"validation_data": HELD_OUT, "validation_batch_size": 4}

TABLE = {
    "executions": Entry(keras, arrays, ON_ARRAYS, IN_TWOS),
    "executions in tf_keras": Entry(tf_keras, pipeline, validating(pipeline), IN_TWOS),
    "executions beyond the steps asked for": Entry(
        keras, arrays, {"steps_per_epoch": 2, "validation_steps": 1, **ON_ARRAYS}, IN_THREES
    ),
    "executions of unknown length": Entry(keras, filtered, validating(filtered), IN_THREES),
    "arrays that run out": Entry(keras, arrays, {"steps_per_epoch": 3, "epochs": 4}),
    "too few arrays in tf_keras": Entry(tf_keras, arrays, {"steps_per_epoch": 8}, stop_at=8),
    "a pipeline that runs out in tf_keras": Entry(tf_keras, pipeline, {"steps_per_epoch": 2}),
    "a length that is found": Entry(
        keras, filtered, {"steps_per_epoch": 3, "epochs": 5}, sees_batches=False, stop_at=4
    ),
    "an epoch with no steps": Entry(
        keras, filtered, {"steps_per_epoch": 5, "epochs": 4, **ON_ARRAYS}, stop_at=5
    ),
    "a length that is found in tf_keras": Entry(
        tf_keras, filtered, {"steps_per_epoch": 3}, sees_batches=False
    ),
    "a counted pipeline in tf_keras": Entry(tf_keras, filtered, validating(filtered)),
    "an endless pipeline, validated at times": Entry(
        keras, endless, {"steps_per_epoch": 2, "validation_freq": 2, **ON_ARRAYS}
    ),
    "a finite generator": Entry(keras, generator, sees_batches=False, stop_at=6),
    "a finite generator, to validate on too": Entry(
        keras, generator, validating(generator, epochs=1)
    ),
    "a finite generator in tf_keras": Entry(tf_keras, generator),
    "a generator that runs out": Entry(keras, generator, {"steps_per_epoch": 3}, IN_TWOS),
    "a long generator in tf_keras": Entry(
        tf_keras, long_generator, {"steps_per_epoch": 3}, IN_TWOS, stop_at=4
    ),
    "run_eagerly": Entry(
        keras, filtered, {"steps_per_epoch": 3, **ON_ARRAYS}, EAGERLY, sees_batches=False
    ),
    "run_eagerly in executions": Entry(keras, generator, compile=EAGERLY | IN_TWOS),
    "run_eagerly in tf_keras": Entry(tf_keras, arrays, ON_ARRAYS, EAGERLY | IN_TWOS),
    "jit_compile": Entry(
        keras, filtered, {"steps_per_epoch": 3}, {"jit_compile": True}, sees_batches=False
    ),
    "sparse batches": Entry(keras, sparse_generator, {"epochs": 1}, model=with_sparse_input),
    "a PyDataset": Entry(keras, py_dataset, validating(py_dataset), stop_at=7),
    "a PyDataset on threads": Entry(keras, functools.partial(py_dataset, workers=3), stop_at=7),
    "a PyDataset in processes": Entry(
        keras, functools.partial(py_dataset, workers=2, use_multiprocessing=True), stop_at=7
    ),
    "a PyDataset that runs out": Entry(
        keras, lambda k: py_dataset(k, X.copy()), {"steps_per_epoch": 3}, stop_at=4
    ),
    "an endless PyDataset": Entry(
        keras, functools.partial(py_dataset, is_endless=True), {"steps_per_epoch": 3}, stop_at=4
    ),
    # With workers, tf_keras's own fit waits 5 s on an empty queue after most passes.
    "a part of a Sequence, with workers": Entry(
        tf_keras, py_dataset, validating(py_dataset, steps_per_epoch=2), only_for_us={"workers": 2}
    ),
    "an input that is None": Entry(
        keras, lambda k: arrays(k, {"x": X, "extra": None}), model=with_optional_input
    ),
    "a generator of None": Entry(keras, generator_with_none, model=with_optional_input),
    "an empty Optional": Entry(keras, pipeline_with_optional, model=with_optional_input),
    "lists within a list": Entry(
        keras, lambda k: arrays(k, [[X, X + 1], X]), model=adding_up(lambda x: [*x[0], x[1]])
    ),
    "a namedtuple of arrays": Entry(
        keras, lambda k: arrays(k, Pair(X, X + 1)), model=adding_up(lambda x: [x.left, x.right])
    ),
    "a dict and a namedtuple within a list": Entry(
        tf_keras, nested_generator, model=adding_up(lambda x: [x[0]["x"], x[1].right])
    ),
    "shuffling within batches": Entry(keras, arrays, {"shuffle": "batch"}, sees_batches=False),
    "a stop as an epoch begins": Entry(
        keras, arrays, calling(stopping_in("on_epoch_begin", 1)), sees_batches=False
    ),
    "a stop as a batch begins": Entry(
        tf_keras, arrays, calling(stopping_in("on_train_batch_begin", 2), **ON_ARRAYS), IN_TWOS
    ),
    "BackupAndRestore": Entry(
        keras, arrays, calling(lambda c: c.BackupAndRestore("backup", save_freq=2)), stop_at=7
    ),
    "BackupAndRestore in tf_keras": Entry(
        tf_keras, arrays, calling(lambda c: c.BackupAndRestore("backup")), stop_at=7
    ),
    "SwapEMAWeights": Entry(
        keras,
        arrays,
        calling(lambda c: c.SwapEMAWeights(), **ON_ARRAYS),
        model=averaging,
        stop_at=5,
    ),
    "SwapEMAWeights each epoch": Entry(
        keras,
        arrays,
        calling(lambda c: c.SwapEMAWeights(swap_on_epoch=True), validation_freq=2, **ON_ARRAYS),
        model=averaging,
        stop_at=7,
    ),
    "the steering callbacks": Entry(
        keras,
        pipeline,
        calling(
            lambda c: c.LearningRateScheduler(lambda epoch, rate: rate * 2),
            lambda c: c.ReduceLROnPlateau(patience=1, min_delta=9),
            lambda c: c.EarlyStopping(patience=2, min_delta=9, restore_best_weights=True),
            lambda c: c.TerminateOnNaN(),
            epochs=5,
            class_weight={0: 2.0, 1: 1.0, 2: 0.5},
            **ON_ARRAYS,
        ),
        stop_at=7,
    ),
    "the writing callbacks in tf_keras": Entry(
        tf_keras,
        arrays,
        calling(
            lambda c: c.ModelCheckpoint("weights.h5", save_weights_only=True, save_freq=4),
            lambda c: c.CSVLogger("log.csv"),
            lambda c: c.TensorBoard("board", write_graph=False),
            initial_epoch=1,
            validation_split=0.2,
        ),
        IN_TWOS,
    ),
}


def outcome(entry, fit):
    """Returns the weights, the history and its epochs, and then the calls of a callback."""
    k = entry.k
    model = entry.model(k, **entry.compile)
    own = entry.fit(k) if callable(entry.fit) else entry.fit
    arguments = {"epochs": 3, "shuffle": False, **entry.data(k), **own}
    if fit is not by_keras:
        arguments |= entry.only_for_us
    watcher = recorder(k, EPOCH_METHODS + BATCH_METHODS * entry.sees_batches)
    arguments["callbacks"] = [*arguments.get("callbacks", ()), watcher]
    history = fit(model, **arguments)
    return (model.get_weights(), history.history, history.epoch), watcher.calls


def assert_same_calls(found, expected, tolerance=0.0):
    assert [(*call[:2], sorted(call[2])) for call in found] == [
        (*call[:2], sorted(call[2])) for call in expected
    ]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours[2] == pytest.approx(theirs[2], abs=tolerance, rel=0, nan_ok=True), ours


class Terminate(controller.Hook):
    def __call__(self, state):
        signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("entry", TABLE.values(), ids=TABLE)
def test_it_gives_what_keras_gives_unbroken_and_after_a_stop(entry):
    in_keras, calls_in_keras = outcome(entry, by_keras)
    unbroken, calls = outcome(entry, functools.partial(by_us, model_dir="unbroken"))
    assert_same_calls(calls, calls_in_keras, 1e-5)
    assert_same(unbroken, in_keras, 1e-5)

    with pytest.raises(SystemExit):
        outcome(entry, functools.partial(by_us, hooks=Terminate(at_steps=[entry.stop_at])))
    forget_this_process()
    resumed, resumed_calls = outcome(entry, by_us)
    assert_same_calls(resumed_calls, calls)
    assert_same(resumed, unbroken)


def test_a_generator_keeps_its_precision_if_floatx_is_float64():
    def weights_after(fit):
        model = adding_up(lambda x: [(x - 1) * 1e9])(keras)
        fit(model, generator(keras, 1 + X.astype("float64") / 1e9)["x"])
        return model.get_weights()[0]

    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    try:
        np.testing.assert_allclose(weights_after(by_us), weights_after(by_keras), atol=1e-5)
    finally:
        keras.config.set_floatx("float32")
        keras.config.set_dtype_policy("float32")
