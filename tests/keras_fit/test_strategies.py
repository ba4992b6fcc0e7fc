"""`controller.fit` on a model that was made in the scope of a strategy."""

import functools
import json
import os
import pickle
import signal
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import controller
from controller.compat import keras_compat
from controller.errors import ConfigError
from tests import forked
from tests.fitting import (
    assert_as_in_keras,
    assert_resumes,
    assert_same,
    by_keras,
    by_us,
    forget_this_process,
    table,
)
from tests.helpers import free_ports

pytestmark = pytest.mark.launches

X, Y = table(19)  # In batches of 8 the last has 3 rows, which two replicas share unevenly.
X = X.astype("float32")
HELD_OUT = X[:8] + 1, Y[:8]


def mirrored():
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice())


def network(k, strategy, *hidden):
    keras_compat.seed_everything(0)
    with strategy.scope():
        layers = [k.Input((4,)), *(make(k.layers) for make in hidden), k.layers.Dense(3, "softmax")]
        model = k.Sequential(layers)
        optimizer = k.optimizers.SGD(0.1, 0.9)
        metrics = ["accuracy", k.metrics.SparseTopKCategoricalAccuracy(2, name="top")]
        model.compile(optimizer, "sparse_categorical_crossentropy", metrics=metrics)
    return model


def pipeline(rows=None):
    return {"x": tf.data.Dataset.from_tensor_slices((X[:rows], Y[:rows])).batch(8)}


def arrays(rows=None):
    return {"x": X[:rows], "y": Y[:rows], "batch_size": 8}


@pytest.mark.parametrize(
    ("k", "data", "hidden"),
    [
        (keras, arrays, []),
        (tf_keras, pipeline, []),
        (keras, functools.partial(pipeline, 16), [lambda layers: layers.BatchNormalization()]),
        (tf_keras, functools.partial(arrays, 16), [lambda layers: layers.BatchNormalization()]),
    ],
    ids=["keras", "tf_keras", "batch norm", "batch norm in tf_keras"],
)
def test_two_devices_give_the_weights_of_keras_and_resume_exactly(k, data, hidden):
    def program(fit):
        model = network(k, mirrored(), *hidden)
        # In Keras each replica validates with statistics of its own.
        validation = None if hidden else HELD_OUT
        return model, fit(model, **data(), epochs=2, shuffle=False, validation_data=validation)

    assert_resumes(program, 3, unbroken=assert_as_in_keras(program))


@pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras", "tf_keras"])
def test_a_call_within_the_scope_resumes_its_dropout_and_leaves_the_model_to_keras(k):
    def program(fit):
        strategy = mirrored()
        model = network(k, strategy, lambda layers: layers.Dropout(0.3))
        with strategy.scope():
            program.history = fit(model, **arrays(), epochs=2, validation_data=HELD_OUT)
        return model, program.history

    assert_resumes(program, 3)
    history = program.history
    scores = [history.history[f"val_{name}"][-1] for name in ("loss", "accuracy", "top")]
    assert history.run.evaluate()["validation/loss"] == pytest.approx(scores[0])
    assert history.model.evaluate(*HELD_OUT, batch_size=4, verbose=0) == pytest.approx(scores)
    exported = tf.saved_model.load(history.run.export())
    np.testing.assert_allclose(exported.serve(X), history.model(X), atol=1e-6)


def test_a_distributed_dataset_is_taken_unless_a_function_made_it():
    def program(fit):
        strategy = mirrored()
        model = network(keras, strategy)
        data = strategy.experimental_distribute_dataset(pipeline()["x"])
        return model, fit(model, data, epochs=2, shuffle=False)

    assert_as_in_keras(program)
    strategy = mirrored()
    data = strategy.distribute_datasets_from_function(lambda context: pipeline()["x"])
    with pytest.raises(ConfigError, match="of global batches"):
        by_us(network(keras, strategy), data, model_dir="other")


def test_a_finished_call_on_another_number_of_replicas_is_a_change():
    by_us(network(keras, mirrored()), **arrays())
    forget_this_process()
    with pytest.raises(controller.ConfigError, match="number of replicas"):
        by_us(network(keras, tf.distribute.get_strategy()), **arrays())


def test_a_step_that_adds_a_log_still_reports_the_epochs_metrics():
    class Noting(keras.Sequential):
        def train_step(self, data):
            return {**super().train_step(data), "note": tf.constant(1.0)}

    def program(fit):
        keras_compat.seed_everything(0)
        strategy = mirrored()
        with strategy.scope():
            model = Noting([keras.Input((4,)), keras.layers.Dense(3, "softmax")])
            model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
        return model, fit(model, **pipeline(16), epochs=2, shuffle=False)

    assert_as_in_keras(program)


def two_phases(k, strategy, fit, folder):
    """Is a script whose callbacks set the rate, put back weights and write files."""
    model = network(k, strategy)
    callbacks = [
        k.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.5),
        k.callbacks.EarlyStopping(patience=2, min_delta=9, restore_best_weights=True),
        k.callbacks.CSVLogger(f"{folder}.csv"),
    ]
    first = fit(
        model, **arrays(), epochs=5, shuffle=False, validation_data=HELD_OUT, callbacks=callbacks
    )
    first = first.history
    second = fit(model, **pipeline(), epochs=2, shuffle=False)
    return model.get_weights(), first | {"second": second.history["loss"]}, second.epoch


class Signal(controller.Hook):
    def __init__(self, number, step):
        super().__init__(at_steps=[step])
        self.number = number

    def __call__(self, state):
        if not Path(f"had_{self.number}").exists():
            Path(f"had_{self.number}").touch()
            signal.raise_signal(self.number)


def work(library, model_dir):
    """Is each worker's script."""
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    name = f"{model_dir}_{strategy.cluster_resolver.task_id}"
    hooks = [Signal(signal.SIGTERM, 4), Signal(signal.SIGKILL, 13)] if model_dir == "run" else []
    fit = functools.partial(by_us, model_dir=model_dir, hooks=hooks)
    result = two_phases({"keras": keras, "tf_keras": tf_keras}[library], strategy, fit, name)
    Path(name).write_bytes(pickle.dumps(result))


def run_workers(*arguments):
    """Returns the exit codes of two workers, and their output."""
    Path("script.py").write_text(f"from {__name__} import work\nwork(*{arguments})")
    cluster = {"worker": [f"127.0.0.1:{port}" for port in free_ports(2)]}
    configs = ({"cluster": cluster, "task": {"type": "worker", "index": n}} for n in range(2))
    script = os.path.abspath("script.py")
    workers = [forked.Launch([], {"TF_CONFIG": json.dumps(each)}, None, script) for each in configs]
    try:
        outputs = [worker.communicate(timeout=240)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    return [worker.returncode for worker in workers], "\n".join(outputs)


def result_of(name):
    return pickle.loads(Path(name).read_bytes())


@pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras", "tf_keras"])
def test_two_workers_give_the_weights_of_keras(k):
    codes, output = run_workers(k.__name__, "unbroken")
    assert codes == [0, 0], output
    unbroken = result_of("unbroken_0")
    assert_same(unbroken, two_phases(k, mirrored(), by_keras, "in_keras"), 1e-5)
    assert_same(result_of("unbroken_1"), unbroken)
    assert Path("unbroken_0.csv").exists() and not Path("unbroken_1.csv").exists()
    if k is tf_keras:
        return

    codes, output = run_workers(k.__name__, "run")
    assert codes == [128 + signal.SIGTERM] * 2, output
    codes, output = run_workers(k.__name__, "run")
    assert codes[0] == -signal.SIGKILL and codes[1], output
    codes, output = run_workers(k.__name__, "run")
    assert codes == [0, 0], output
    assert_same(result_of("run_0"), unbroken)
    assert_same(result_of("run_1"), unbroken)
