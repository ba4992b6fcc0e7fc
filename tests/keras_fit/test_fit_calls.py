"""Scripts that call `controller.fit` several times on one directory, with Keras as reference."""

import functools
import shutil
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tf_keras

import controller
from controller.display import notebook as cells
from controller.keras_fit import descriptions
from tests.fitting import (
    Crash,
    CrashAfter,
    assert_as_in_keras,
    assert_resumes,
    assert_same,
    by_keras,
    by_us,
    forget_this_process,
    loss_of,
    network,
    outcome,
)
from tests.keras_fit.test_fit import BOTH, HELD_OUT, X, Y, batches, in_turn, sequence

pytestmark = pytest.mark.launches

IN_ORDER = {"batch_size": 8, "shuffle": False}


def folds(k, fit, count=3):
    for held_out in np.array_split(np.arange(len(X)), count):
        rest = np.setdiff1d(np.arange(len(X)), held_out)
        model, validation = network(k), (X[held_out], Y[held_out])
        yield model, fit(model, X[rest], Y[rest], epochs=2, validation_data=validation, **IN_ORDER)


def chunks(k, fit):
    model = network(k)
    for rows in np.array_split(np.arange(len(X)), 2):
        yield model, fit(model, X[rows], Y[rows], batch_size=2, shuffle=False)


def phases(k, fit):
    model = network(k)
    yield model, fit(model, X, Y, epochs=2, **IN_ORDER)
    model.compile(k.optimizers.RMSprop(0.01), model.loss)
    yield model, fit(model, X, Y, epochs=2, **IN_ORDER)


def repeats(k, fit):
    model = network(k)
    for _ in range(3):
        yield model, fit(model, X, Y, epochs=1, **IN_ORDER)


def trials(k, fit):
    for rate in (0.1, 0.01):
        model = network(k, rate=rate)
        yield model, fit(model, X, Y, epochs=2, validation_data=HELD_OUT, **IN_ORDER)


def each_outcome(script, k, fit):
    forget_this_process()
    return [outcome(lambda _, call=call: call, None) for call in script(k, fit)]


def assert_each_same(found, expected, tolerance=0.0):
    for ours, theirs in zip(found, expected, strict=True):
        assert_same(ours, theirs, tolerance)


SCRIPTS = {script.__name__: script for script in (folds, chunks, phases, trials, repeats)}


@in_turn(SCRIPTS)
def test_each_call_is_as_in_keras_when_the_script_is_killed_and_when_it_has_finished(name, k):
    script = SCRIPTS[name]

    def fit_until(*steps):
        hooks = [controller.CheckpointHook(every_steps=1), CrashAfter(at_steps=steps)]
        return functools.partial(by_us, hooks=hooks)

    expected = each_outcome(script, k, by_keras)
    with pytest.raises(Crash):
        each_outcome(script, k, fit_until(8))
    resumed = each_outcome(script, k, fit_until())
    assert_each_same(resumed, expected, 1e-5)
    steps_taken = controller.Run("run").step
    assert_each_same(each_outcome(script, k, fit_until()), resumed)
    assert controller.Run("run").step == steps_taken


@pytest.fixture(scope="module")
def two_folds(tmp_path_factory):
    """Returns the folder of a run of two folds, and each one's model and History."""
    folder = tmp_path_factory.mktemp("folds") / "run"
    return folder, list(folds(keras, functools.partial(by_us, model_dir=folder), count=2))


def test_each_fold_has_its_own_best_checkpoint_and_export(two_folds):
    _, calls = two_folds
    for model, history in calls:
        expected = model(X)
        served = tf.saved_model.load(history.run.export())
        np.testing.assert_allclose(served.serve(X.astype("float32")), expected, atol=1e-6)
        best = history.run.evaluate("best")["validation/loss"]
        assert best == pytest.approx(min(history.history["val_loss"]), abs=1e-6)


def test_more_epochs_in_the_last_of_two_phases_extend_it():
    def program(fit, epochs):
        forget_this_process()
        model = network()
        fit(model, X, Y, epochs=2, **IN_ORDER)
        return model, fit(model, X[:16], Y[:16], epochs=epochs, **IN_ORDER)

    outcome(functools.partial(program, epochs=1), by_us)
    assert_as_in_keras(functools.partial(program, epochs=3))
    assert controller.Run("run").step == 2 * 3 + 3 * 2


def test_more_epochs_in_every_fold_give_what_keras_gives(two_folds):
    def longer(k, fit):
        return folds(k, lambda *data, epochs, **rest: fit(*data, epochs=epochs + 1, **rest), 2)

    shutil.copytree(two_folds[0], "run")
    expected = each_outcome(longer, keras, by_keras)
    for _ in range(2):
        assert_each_same(each_outcome(longer, keras, by_us), expected, 1e-5)


@in_turn(["use_ema", "restore_best_weights"])
def test_the_run_uses_the_weights_that_fit_returned_and_leaves_the_model_alone(name, k):
    optimizer = k.optimizers.SGD(0.3, 0.9, use_ema=name == "use_ema", ema_momentum=0.9)
    model = network(k, optimizer=optimizer)
    stop = k.callbacks.EarlyStopping(patience=2, restore_best_weights=name != "use_ema")
    run = by_us(model, X, Y, 8, 9, validation_data=HELD_OUT, callbacks=[stop]).run
    returned, inputs = model.get_weights(), HELD_OUT[0].astype("float32")

    expected = loss_of(model, *HELD_OUT)
    assert run.evaluate()["validation/loss"] == pytest.approx(expected, abs=1e-6)
    served = tf.saved_model.load(run.export())
    np.testing.assert_allclose(served.serve(inputs), model(inputs), atol=1e-6)
    rows = np.loadtxt(run.predict("validation", output="out.csv"), str, delimiter=",")
    columns = [heading.startswith("outputs") for heading in rows[0]]
    np.testing.assert_allclose(rows[1:, columns].astype(float), model(inputs), atol=1e-6)
    assert run.evaluate("latest")["validation/loss"] != pytest.approx(expected, abs=1e-4)
    assert run.load_model("latest") is not model
    np.testing.assert_equal(model.get_weights(), returned)


def test_the_config_has_what_the_model_was_compiled_with():
    compiled = {
        "Solver.optimizer": "lion",
        "Solver.base_learning_rate": 0.004,
        "Solver.learning_policy": "constant",
        "compile.loss": "sparse_categorical_crossentropy",
    }
    for k in (tf_keras, keras):
        model = network(k, optimizer=k.optimizers.Lion(0.004))
        assert descriptions.describe_compiled(model) == compiled
    for config in (by_us(model, batches()).run.config, controller.Run("run").config):
        assert {name: config[name] for name in compiled} == compiled
        assert config["Experiment.batch_size"] == 8


def as_generator(x, y):
    while True:
        yield x[:8], y[:8]


def as_py_dataset(x, y):
    class Batches(keras.utils.PyDataset):
        def __init__(self):
            super().__init__()
            self.x, self.y = x, y

        def __len__(self):
            return 2

        def __getitem__(self, number):
            return self.x[8 * number :][:8], self.y[8 * number :][:8]

    return Batches()


INPUTS = {
    "arrays": lambda x, y: {"x": x, "y": y},
    "generator": lambda x, y: {"x": as_generator(x, y), "steps_per_epoch": 2},
    "py_dataset": lambda x, y: {"x": as_py_dataset(x, y)},
    "class_weight": lambda x, y: {"x": x, "y": Y, "class_weight": {0: 1, 1: 2, 2: 1 + y[0]}},
    "sample_weight": lambda x, y: {"x": x, "y": Y, "sample_weight": y + 1.0},
}


@pytest.mark.parametrize("kind", INPUTS)
def test_an_edited_label_is_noticed_in_each_kind_of_input(kind):
    def train(labels):
        forget_this_process()
        return by_us(network(), **INPUTS[kind](X.copy(), labels)).history

    assert train(Y) == train(Y.copy())
    edited = Y.copy()
    edited[0] = (Y[0] + 1) % 3
    with pytest.raises(controller.ConfigError, match="has finished"):
        train(edited)


def test_a_script_with_no_seed_is_no_change():
    def train():
        forget_this_process()
        keras.utils.set_random_seed(np.random.default_rng().integers(1 << 30).item())
        tf.random.set_seed(None)
        model = keras.Sequential([keras.layers.Dense(3, "softmax"), keras.layers.Dropout(0.2)])
        model.compile("sgd", "sparse_categorical_crossentropy")
        return by_us(model, sequence(keras), validation_data=HELD_OUT).history

    assert train() == train()


@BOTH
def test_an_unbuilt_model_with_a_frozen_base_is_not_taken_for_one_that_was_loaded(k):
    def train():
        forget_this_process()
        k.utils.set_random_seed(1)
        base = k.layers.Dense(2, trainable=False)
        base.build((None, 4))
        model = k.Sequential([base, k.layers.Dense(3, "softmax")])
        model.compile("sgd", "sparse_categorical_crossentropy")
        return by_us(model, X, Y).run.step

    assert train() == train()


@BOTH
def test_labels_in_a_series_or_in_another_type_of_integer_are_no_edit(k):
    def train(labels):
        forget_this_process()
        model = network(k, metrics=["accuracy"])
        return by_us(model, X, labels, class_weight={0: 1, 1: 2, 2: 1}).history

    assert train(Y) == train(pd.Series(Y, dtype="int32"))


def train_on_a_split(seed, scale=1.0, validates=True, epochs=2):
    forget_this_process()
    is_held_out = np.random.default_rng(seed).random(len(X)) < 0.3
    rest = np.random.default_rng(seed).permutation(np.flatnonzero(~is_held_out))
    x = scale * (X - X[rest].mean() if validates else X)
    validation = (x[is_held_out], Y[is_held_out]) if validates else None
    return by_us(network(), x[rest], Y[rest], epochs=epochs, validation_data=validation)


@pytest.mark.parametrize("validates", [True, False])
def test_a_split_with_no_seed_is_refused_whether_or_not_the_call_has_finished(validates):
    train_on_a_split(seed=0, validates=validates)
    with pytest.raises(controller.ConfigError, match="set a seed"):
        train_on_a_split(seed=1, validates=validates)
    shutil.rmtree("run/fits")
    with pytest.raises(controller.ConfigError, match="set a seed"):
        train_on_a_split(seed=1, validates=validates)


def test_scaling_the_same_split_is_no_leak():
    train_on_a_split(seed=0)
    assert train_on_a_split(seed=0, scale=255, epochs=3).epoch == [0, 1, 2]


def test_a_trial_that_is_pruned_leaves_nothing_to_the_next():
    def prune(epoch, logs):
        if epoch == 1:
            raise Crash

    def program(fit):
        forget_this_process()
        with pytest.raises(Crash):
            callback = keras.callbacks.LambdaCallback(on_epoch_end=prune)
            fit(network(rate=0.5), X, Y, epochs=3, callbacks=[callback], **IN_ORDER)
        model = network()
        return model, fit(model, X, Y, epochs=3, **IN_ORDER)

    expected = outcome(program, by_keras)
    for _ in range(2):
        assert_same(outcome(program, by_us), expected, 1e-5)


def between_calls(value):
    forget_this_process()
    model = network()
    by_us(model, X, Y)
    model.set_weights([each * value for each in model.get_weights()])
    by_us(model, X, Y)


def test_an_edit_of_the_weights_between_two_calls_is_refused():
    for _ in range(2):
        between_calls(1)
    with pytest.raises(controller.ConfigError, match="would have given another result"):
        between_calls(2)


@BOTH
def test_a_new_optimizer_between_two_calls_is_an_edit(k):
    def script(compiles_again):
        forget_this_process()
        model = network(k)
        by_us(model, X, Y)
        if compiles_again:
            model.compile(k.optimizers.SGD(0.02, 0.9), model.loss)
        by_us(model, X, Y)

    script(compiles_again=False)
    with pytest.raises(controller.ConfigError, match="step count was 1, and is 0"):
        script(compiles_again=True)


def test_a_cell_that_is_run_again_is_no_edit_of_a_try_before_the_restart(monkeypatch):
    def tune(*rates):
        forget_this_process()
        for count, rate in enumerate(rates):
            execution = cells.CellExecution("the cell", count)
            monkeypatch.setattr(cells, "current_execution", lambda now=execution: now)
            history = by_us(network(rate=rate), X, Y, epochs=2, **IN_ORDER)
        return history.history["loss"]

    tune(0.1, 0.2)
    expected = by_keras(network(rate=0.3), X, Y, epochs=2, **IN_ORDER).history["loss"]
    assert tune(0.1, 0.3) == pytest.approx(expected, abs=1e-5)


def with_a_teacher(teacher, role):
    """Returns the arguments of a call in which another model has this role."""
    if role == "pipeline":
        return network(), batches().map(lambda x, y: (teacher(x), y))
    if role == "generator":
        return network(), ((teacher(X), Y) for _ in range(9))
    return network(loss=lambda y, p: teacher(tf.pad(p, [[0, 0], [0, 1]]))), batches()


@pytest.mark.parametrize("role", ["pipeline", "generator", "loss"])
def test_the_weights_of_a_model_outside_the_one_that_is_trained_count(role):
    def train(scale):
        forget_this_process()
        teacher = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
        teacher.set_weights([scale * np.eye(4), np.zeros(4)])
        return by_us(*with_a_teacher(teacher, role), steps_per_epoch=1).history

    assert train(1) == train(1)
    with pytest.raises(controller.ConfigError, match=r"variable"):
        train(2)


def test_a_teacher_that_the_script_loads_anew_between_two_calls_counts():
    def script(scale):
        forget_this_process()
        teacher = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4, use_bias=False)])
        for each in (1, scale):
            teacher.set_weights([each * np.eye(4)])
            by_us(*with_a_teacher(teacher, "pipeline"), steps_per_epoch=1)

    script(2)
    with pytest.raises(controller.ConfigError, match="variable that prepares"):
        script(3)


def test_the_size_of_validation_batches_counts_if_only_some_are_scored():
    def train(size):
        forget_this_process()
        validation = tf.data.Dataset.from_tensor_slices((X, Y)).batch(size)
        by_us(network(), X, Y, validation_data=validation, validation_steps=2)

    train(4)
    with pytest.raises(controller.ConfigError, match="examples to score was 8, and is 4"):
        train(2)


USUAL = {
    "variable_of_the_loss": 1.0,
    "given_embeddings": np.random.RandomState(1).normal(size=(3, 4)),
    "seed_of_an_initializer": 1,
    "curve_of_a_metric": "ROC",
    "order_of_unshuffled_rows": np.arange(len(X)),
    "monitor_of_a_checkpoint": "loss",
}
EDITED = {
    "variable_of_the_loss": 2.0,
    "given_embeddings": np.random.RandomState(2).normal(size=(3, 4)),
    "seed_of_an_initializer": 2,
    "curve_of_a_metric": "PR",
    "order_of_unshuffled_rows": np.roll(np.arange(len(X)), 1),
    "monitor_of_a_checkpoint": "val_loss",
}


def train_with(settings):
    forget_this_process()
    keras.utils.set_random_seed(1)
    table = keras.layers.Embedding(3, 4, weights=[settings["given_embeddings"]], trainable=False)
    initializer = keras.initializers.HeNormal(seed=settings["seed_of_an_initializer"])
    head = keras.layers.Dense(1, "sigmoid", kernel_initializer=initializer)
    model = keras.Sequential([keras.Input((), dtype="int32"), table, head])
    weight = tf.Variable(settings["variable_of_the_loss"], trainable=False)
    metric = keras.metrics.AUC(curve=settings["curve_of_a_metric"], name="auc")
    model.compile("sgd", lambda y, p: weight * tf.square(y - p), metrics=[metric])
    monitor = settings["monitor_of_a_checkpoint"]
    keep = keras.callbacks.ModelCheckpoint("best.keras", monitor, save_best_only=True)
    rows = settings["order_of_unshuffled_rows"]
    by_us(model, Y[rows], X[rows, :1] > 0, shuffle=False, callbacks=[keep])


def test_an_edit_outside_the_graph_and_the_examples_is_refused():
    for _ in range(2):
        train_with(USUAL)
    for name, value in EDITED.items():
        with pytest.raises(controller.ConfigError, match="would have given another result"):
            train_with(USUAL | {name: value})
            pytest.fail(f"An edit of the {name} was let through.")


def test_columns_in_another_order_are_refused():
    by_us(network(), X, Y)
    forget_this_process()
    with pytest.raises(controller.ConfigError, match="column 0 is now column 3"):
        by_us(network(), X[:, ::-1], Y, epochs=2)


@BOTH
def test_adapting_to_the_same_column_in_another_order_is_no_change(k):
    def train(seed):
        forget_this_process()
        column = (X[:, :1] - X[:, :1].mean()).astype("float32")
        scaler = k.layers.Normalization()
        scaler.adapt(np.random.default_rng(seed).permutation(column))
        model = k.Sequential([k.Input((1,)), scaler, k.layers.Dense(1)])
        model.compile("sgd", "mse")
        return by_us(model, column, Y).history

    assert train(0) == train(1)


def stopping_early(k, fit, patience):
    """Trains with an EarlyStopping, which comes in a CallbackList."""
    forget_this_process()
    model = network(k, rate=0.3)
    stop = k.callbacks.EarlyStopping(patience=patience, restore_best_weights=True)
    callbacks = k.callbacks.CallbackList([stop], add_history=True, model=model)
    options = {"validation_data": HELD_OUT, "callbacks": callbacks, **IN_ORDER}
    return model, fit(model, X, Y, epochs=20, **options)


def test_callbacks_in_a_callback_list_keep_their_state():
    program = functools.partial(stopping_early, keras, patience=3)
    unbroken = assert_as_in_keras(program)
    assert_resumes(program, controller.Run("run").step - 2, unbroken=unbroken)


def test_more_patience_goes_on_as_keras_would_have():
    first = outcome(functools.partial(stopping_early, tf_keras, patience=1), by_us)
    patient = functools.partial(stopping_early, tf_keras, patience=4)
    longer = assert_as_in_keras(patient)
    assert len(first[2]) < len(longer[2]) == controller.Run("run").step / 3
    assert_same(outcome(patient, by_us), longer)


def test_more_epochs_at_another_rate_keep_what_the_callbacks_know():
    def train(rate, epochs):
        forget_this_process()
        keep = keras.callbacks.ModelCheckpoint("best.keras", save_best_only=True)
        options = {"validation_data": HELD_OUT, "callbacks": [keep], **IN_ORDER}
        return by_us(network(rate=rate), X, Y, epochs=epochs, **options).history["val_loss"]

    train(0.02, 3)
    losses = train(2.0, 4)
    kept = loss_of(keras.models.load_model("best.keras"), *HELD_OUT)
    assert kept == pytest.approx(min(losses), abs=1e-6) and kept < losses[-1]
    assert "learning_rate was 0.02" in Path("run/timeline.jsonl").read_text()


def test_each_fold_finds_its_own_best_in_a_file_that_they_share():
    def scores(fit):
        forget_this_process()
        for rate in (0.02, 0.5):
            keep = keras.callbacks.ModelCheckpoint("best.keras", save_best_only=True)
            options = {"validation_data": HELD_OUT, "callbacks": [keep], **IN_ORDER}
            fit(network(rate=rate), X, Y, epochs=4, **options)
            yield loss_of(keras.models.load_model("best.keras"), *HELD_OUT)

    expected = list(scores(by_keras))
    with pytest.raises(Crash):
        list(scores(functools.partial(by_us, hooks=[CrashAfter(at_steps=[23])])))
    for _ in range(2):
        assert list(scores(by_us)) == pytest.approx(expected, abs=1e-5)
        Path("best.keras").unlink()


@pytest.mark.parametrize(("rate", "epochs"), [(0.01, 2), (0.5, 1)])
def test_a_notebook_whose_second_cell_was_tuned_is_run_from_the_top(rate, epochs):
    options = {"validation_data": HELD_OUT, **IN_ORDER}

    def notebook(fit, second_cells=((rate, epochs),)):
        forget_this_process()
        model = network()
        fit(model, X, Y, epochs=1, **options)
        for cell_rate, cell_epochs in second_cells:
            model.compile(keras.optimizers.SGD(cell_rate), model.loss)
            history = fit(model, X, Y, epochs=cell_epochs, **options)
        return model, history

    notebook(by_us, [(0.5, 2), (rate, epochs)])
    left_behind = controller.Run("run").step
    retrained = assert_as_in_keras(notebook)
    _, history = again = notebook(by_us)
    assert_same(outcome(lambda _: again, None), retrained)
    assert history.run.step == left_behind + 3 * epochs
    assert history.run.best_step > left_behind


def test_an_edited_model_goes_on_without_the_old_best_but_not_on_other_examples():
    def train(activation, rows=slice(None), hooks=()):
        forget_this_process()
        model = network(activation=activation)
        stop = keras.callbacks.EarlyStopping(patience=9, restore_best_weights=True)
        options = {"validation_data": HELD_OUT, "callbacks": [stop, *hooks], **IN_ORDER}
        return model, by_us(model, X[rows], Y[rows], epochs=4, **options).history["val_loss"]

    with pytest.raises(Crash):
        train("tanh", hooks=[CrashAfter(at_steps=[7])])
    with pytest.raises(controller.ConfigError, match="same training examples"):
        train("exponential", rows=slice(2, None))
    model, losses = train("exponential")
    assert min(losses[:2]) < min(losses[2:])
    assert loss_of(model, *HELD_OUT) == pytest.approx(min(losses[2:]), abs=1e-6)
    assert train("exponential")[1] == losses


def test_a_csv_logger_has_the_rows_that_it_would_after_each_call():
    logs = {Path("replaced.csv"): False, Path("appended.csv"): True}

    def epochs_in(path):
        return [line.partition(",")[0] for line in path.read_text().splitlines()]

    def rows(fit):
        forget_this_process()
        for path in logs:
            path.unlink(missing_ok=True)
        model = network()
        loggers = [
            keras.callbacks.CSVLogger(path, append=appends) for path, appends in logs.items()
        ]
        for epochs in (1, 3, 2):
            fit(model, X, Y, epochs=epochs, callbacks=loggers, **IN_ORDER)
            yield {path.name: epochs_in(path) for path in logs}

    expected = list(rows(by_keras))
    with pytest.raises(Crash):
        list(rows(functools.partial(by_us, hooks=[CrashAfter(at_steps=[10])])))
    for _ in range(2):
        assert list(rows(by_us)) == expected


def test_a_finished_call_stores_another_best_metric():
    by_accuracy = {"best_metric": "val_accuracy", "best_mode": "max"}
    for settings, name in (({}, "loss"), (by_accuracy, "accuracy"), ({}, "loss")):
        forget_this_process()
        model = network(rate=0.3, metrics=["accuracy"])
        history = by_us(model, X, Y, 8, 3, validation_data=HELD_OUT, **settings)
        run = controller.Run("run")
        assert run.config["Experiment.best_metric"] == f"validation/{name}"
        assert run.best_step == history.run.best_step


def test_the_order_of_a_dict_of_losses_is_no_edit_and_a_renamed_output_is_one():
    x = np.random.default_rng(0).normal(size=(22, 4))

    def script(losses):
        forget_this_process()
        keras.utils.set_random_seed(0)
        inputs = keras.Input((4,))
        outputs = {name: keras.layers.Dense(1, name=name)(inputs) for name in sorted(losses)}
        model = keras.Model(inputs, outputs)
        model.compile("sgd", losses)
        return by_us(model, x, dict.fromkeys(losses, x[:, :1]), batch_size=8).history

    first = script({"a": "mse", "b": "mae", "c": "huber"})
    assert script({"c": "huber", "b": "mae", "a": "mse"}) == first
    with pytest.raises(controller.ConfigError, match="metrics have changed"):
        script({"a": "mse", "b": "mae", "d": "huber"})
