"""What the user's callbacks have gathered, after a restart and after a call that trains nothing."""

import functools
import time
import types
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest

import controller
from controller.hooks.keras_callbacks.effects import Effects
from tests.fitting import Crash, CrashAfter, by_keras, by_us, forget_this_process, network, table
from tests.helpers import contents

pytestmark = pytest.mark.launches

X, Y = table()
MARK = "a note on alice@example.com"


class Rows(keras.callbacks.Callback):
    def __init__(self, scale=1):
        super().__init__()
        self.scale, self.rows = scale, []

    def on_epoch_end(self, epoch, logs=None):
        self.rows.append({"epoch": epoch, "loss": logs["loss"] * self.scale})


class Outputs(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.outputs, self.notes, self.means = [], [], []

    def on_epoch_end(self, epoch, logs=None):
        self.outputs.append(self.model(X[:2]).numpy())
        self.notes.append(MARK)
        self.means.append(float(self.outputs[-1][:, 0].mean()))


def script(fit, *callbacks, epochs=3):
    """Returns what a closure has gathered."""
    forget_this_process()
    losses = []
    gather = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda _, logs: losses.append(logs["loss"])
    )
    callbacks = [gather, *callbacks]
    fit(network(), X, Y, batch_size=8, epochs=epochs, shuffle=False, callbacks=callbacks)
    return losses


def test_callbacks_have_what_keras_gives_them_or_raise_when_it_is_used():
    expected_rows, expected_outputs = Rows(), Outputs()
    expected = pytest.approx(script(by_keras, expected_rows, expected_outputs), abs=1e-5)
    with pytest.raises(Crash):
        script(functools.partial(by_us, hooks=[CrashAfter(at_steps=[7])]), Rows(), Outputs())
    shared = {path: data for path, data in contents().items() if "positions" not in str(path)}
    assert not any(MARK.encode() in data for data in shared.values())

    rows, outputs = Rows(), Outputs()
    assert script(by_us, rows, outputs) == expected
    assert [row["loss"] for row in rows.rows] == expected and outputs.notes == [MARK] * 3
    np.testing.assert_allclose(outputs.outputs, expected_outputs.outputs, atol=1e-5)
    assert not Path("run/positions").exists()

    edited, outputs, added = Rows(scale=2), Outputs(), keras.callbacks.CSVLogger("log.csv")
    assert script(by_us, edited, outputs, added) == expected
    assert [row["loss"] / 2 for row in edited.rows] == expected
    assert pd.read_csv("log.csv")["loss"].tolist() == expected
    assert outputs.means == pytest.approx(expected_outputs.means, abs=1e-5)
    for use in (len, np.mean, list, np.stack, lambda missing: missing.copy()):
        with pytest.raises(controller.ConfigError, match=r"Outputs\.outputs is not known"):
            use(outputs.outputs)

    accepting = functools.partial(by_us, accept_changes=True)
    assert len(script(accepting, outputs, epochs=4)) == len(outputs.means) == 4
    with pytest.raises(controller.ConfigError, match="earlier launch"):
        len(outputs.outputs)


def test_a_callback_that_is_added_to_a_finished_call_serves_the_next_one():
    script(by_us, epochs=1)
    script(by_us, outputs := Outputs(), epochs=1)
    with pytest.raises(controller.ConfigError, match="is new or has changed"):
        len(outputs.means)
    by_us(network(), X, Y, epochs=2, callbacks=[outputs])
    assert len(outputs.outputs) == 2


def test_another_try_in_one_process_shows_a_closure_no_epoch_twice():
    epochs = []
    gather = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: epochs.append(epoch))
    fit = functools.partial(by_us, network(), X, Y, batch_size=8, epochs=3, callbacks=[gather])
    with pytest.raises(Crash):
        fit(hooks=[CrashAfter(at_steps=[7])])
    fit()
    assert epochs.count(0) == 1 and epochs[-1] == 2


SCORING = """
import keras
import numpy as np
from tests.keras_fit.test_callback_results import X

best, outputs = 0.0, []
def make():
    scores, calls = {"mean": []}, 0
    def score(epoch, logs):
        global best
        nonlocal calls
        outputs.append(callback.model(X[:2]).numpy())
        scores["mean"].append(float(outputs[-1][:, 0].mean()))
        best = max(best, 1 / scores["mean"][-1])
        calls += 1
    callback = keras.callbacks.LambdaCallback(on_epoch_end=score)
    return callback, lambda: [best, calls, *scores["mean"]]
callback, numbers = make()
"""


def test_the_variables_of_the_script_that_a_callback_changes_are_restored(capsys):
    def run(fit, text=SCORING):
        exec(text, names := {"__name__": "users"})
        script(fit, names["callback"])
        return names

    in_keras = run(by_keras)
    expected = pytest.approx(in_keras["numbers"](), abs=1e-4)
    with pytest.raises(Crash):
        run(functools.partial(by_us, hooks=[CrashAfter(at_steps=[7])]))
    resumed = run(by_us)
    assert resumed["numbers"]() == expected
    np.testing.assert_allclose(resumed["outputs"], in_keras["outputs"], atol=1e-5)

    finished = run(by_us, SCORING.replace("scores", "results").replace("best", "record"))
    assert finished["numbers"]() == expected
    with pytest.raises(
        controller.ConfigError, match="<outputs>, which LambdaCallback fills, is not"
    ):
        len(finished["outputs"])
    assert "warning" not in capsys.readouterr().err


class Drift(keras.callbacks.Callback):
    """It reads an array that it makes when it begins, and fills an object of the script's."""

    def __init__(self, tracker):
        super().__init__()
        self.tracker = tracker

    def on_train_begin(self, logs=None):
        self.first = self.model.get_weights()[0]

    def on_epoch_end(self, epoch, logs=None):
        self.tracker.append(float(np.abs(self.model.get_weights()[0] - self.first).sum()))


def test_an_array_that_a_callback_reads_is_restored_or_the_run_does_not_go_on():
    expected, found = [], []
    script(by_keras, Drift(expected))
    with pytest.raises(Crash):
        script(functools.partial(by_us, hooks=[CrashAfter(at_steps=[7])]), Drift([]))
    script(by_us, Drift(found))
    assert found == pytest.approx(expected, abs=1e-5)
    with pytest.raises(controller.ConfigError, match="does not hold the first of Drift"):
        script(by_us, Drift([]), epochs=4)


TRACKER = types.SimpleNamespace(losses=[])


@pytest.mark.parametrize(
    ("function", "is_shown_again"),
    [
        (lambda epoch, logs: TRACKER.losses.append(logs["loss"]), True),
        (lambda epoch, logs: TRACKER.losses.append(logs.pop("loss")), False),
        (lambda epoch, logs: TRACKER.losses.append(time.time()), False),
        (lambda epoch, logs: (TRACKER.losses.append(1), print(logs, file=TRACKER)), False),
    ],
)
def test_only_a_callback_that_does_nothing_else_is_shown_epochs_again(function, is_shown_again):
    effects = Effects(keras.callbacks.LambdaCallback(on_epoch_end=function))
    assert effects.fills_the_scripts_variables
    assert effects.needs_only_the_history == is_shown_again


LOGGER = """
import keras
class Logger(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.file, self.rows = open("log.txt", "w"), []
        print("epoch value", file=self.file)
    def on_epoch_end(self, epoch, logs=None):
        self.rows.append({"epoch": epoch, "size": len(self.model.weights)})
        self.file.write(f"{epoch} {logs['loss']:.3f}\\n")
    def on_train_end(self, logs=None):
        self.file.write(f"{len(self.rows)} epochs")
        self.file.close()
callback = Logger()
"""


def edited(*replacements):
    text = LOGGER
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new)
    exec(text, names := {"__name__": "users"})
    return names["callback"]


def test_a_callbacks_own_file_and_rows_are_whole_after_a_crash_a_rename_and_an_edit():
    def written(fit, callback, epochs):
        script(fit, callback, epochs=epochs)
        return Path("log.txt").read_text()

    expected = written(by_keras, edited(), 4)
    crash = functools.partial(by_us, hooks=[CrashAfter(at_steps=[7])])
    with pytest.raises(Crash):
        script(crash, edited())
    script(by_us, edited())
    renamed = edited(("Logger", "Diary"), ("rows", "table"))
    assert written(by_us, renamed, 4) == expected and len(renamed.table) == 4

    with pytest.raises(controller.ConfigError, match="never wrote the files of Logger"):
        script(by_us, edited((".3f", ".2f")), epochs=4)
    without_the_model = [(".3f", ".2f"), ("len(self.model.weights)", "2")]
    found = written(by_us, edited(*without_the_model), 4)
    assert found == written(by_keras, edited(*without_the_model), 4) != expected


def test_a_log_that_the_script_opens_is_whole_after_a_crash_and_a_finished_call():
    def written(fit, key="loss"):
        with open("log.txt", "w") as log:
            write = lambda epoch, logs: print(epoch, round(logs[key], 3), file=log)  # noqa: E731
            script(fit, keras.callbacks.LambdaCallback(on_epoch_end=write))
        return Path("log.txt").read_text()

    expected = written(by_keras)
    with pytest.raises(Crash):
        written(functools.partial(by_us, hooks=[CrashAfter(at_steps=[7])]))
    assert written(by_us) == written(by_us) == expected and expected.count("\n") == 3


def test_a_log_that_is_appended_to_has_no_row_twice():
    def appending(digits):
        def write(epoch, logs):
            with Path("log.txt").open("a") as log:
                print(round(logs["loss"], digits), file=log)

        return keras.callbacks.LambdaCallback(on_epoch_end=write)

    with pytest.raises(Crash):
        script(functools.partial(by_us, hooks=[CrashAfter(at_steps=[7])]), appending(3))
    for _ in range(2):
        losses = script(by_us, appending(3))
    with pytest.raises(controller.ConfigError, match="never wrote the files"):
        script(by_us, appending(2))
    assert Path("log.txt").read_text().split() == [str(round(loss, 3)) for loss in losses]


COUNTING = """
import keras
class Counting(keras.callbacks.Callback):
    seen = wait = 0
    def on_epoch_end(self, epoch, logs=None):
        self.seen += 1
        self.wait += logs["loss"] < 0
        self.model.stop_training = self.seen >= 2
"""


def test_a_callback_that_goes_by_another_of_its_counters_has_changed():
    def run(text):
        exec(text, names := {"__name__": "users"})
        return script(by_us, names["Counting"]())

    assert run(COUNTING) == run(COUNTING.replace("seen", "epochs"))
    with pytest.raises(controller.ConfigError, match="Counting has changed"):
        run(COUNTING.replace("self.seen >=", "self.wait >="))


SHARING = """
import argparse
import keras
import numpy as np
from tests.keras_fit.test_callback_results import MARK, X

config = {"token": MARK, "best": 0.0, "scores": [BASELINE], "loss": []}
options = argparse.Namespace(calls=0)
targets = previous = np.zeros((2, 3), "float32")
record = 0.0
def score(epoch, logs):
    global previous, record
    outputs = scoring.model(X[:2]).numpy()
    record = max(record, float(np.abs(outputs - previous).sum()))
    previous = outputs
    config["best"] = max(config["best"], record)
    config["scores"].append(record)
    options.calls += 1
scoring = keras.callbacks.LambdaCallback(on_epoch_end=score)
logging = keras.callbacks.LambdaCallback(
    on_epoch_end=lambda epoch, logs: config["loss"].append(logs["loss"])
)
"""


def sharing(fit, baseline=0.5, text=SHARING, epochs=3):
    exec(text, names := {"__name__": "users", "BASELINE": baseline})
    script(fit, names["scoring"], names["logging"], epochs=epochs)
    return names


def test_only_what_callbacks_add_to_the_scripts_variables_is_saved_and_put_back():
    def numbers(names):
        config = names["config"]
        assert config["token"] == MARK and not names["targets"].any()
        return [config["best"], *config["scores"], *config["loss"], names["options"].calls]

    with pytest.raises(Crash):
        sharing(functools.partial(by_us, hooks=[CrashAfter(at_steps=[7])]))
    assert not any(MARK.encode() in data for data in contents().values())
    for baseline in (0.25, 0.75):  # The first resumes, and the second finds the call finished.
        expected = pytest.approx(numbers(sharing(by_keras, baseline)), abs=1e-4)
        assert numbers(sharing(by_us, baseline)) == expected

    edited = sharing(by_us, text=SHARING.replace("np.abs", "np.square"))
    for name in ("record", "config"):
        with pytest.raises(controller.ConfigError, match="is new or has changed"):
            str(edited[name])
    with pytest.raises(controller.ConfigError, match="<previous>"):
        sharing(by_us, epochs=4)


def test_another_try_in_one_process_adds_no_score_twice():
    scores = [0.5]
    scoring = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: scores.append(epoch + len(model.weights))
    )
    model = network()
    fit = functools.partial(by_us, model, X, Y, batch_size=8, epochs=3, callbacks=[scoring])
    with pytest.raises(Crash):
        fit(hooks=[CrashAfter(at_steps=[7])])
    fit()
    assert scores == [0.5, 2, 3, 4]


class Extending(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        path = Path("read.txt")
        earlier = path.read_text() if path.exists() else ""
        path.write_text(f"{earlier}{epoch}\n")


class Writing(keras.callbacks.Callback):
    def __init__(self, mode):
        super().__init__()
        self.mode = mode

    def on_epoch_end(self, epoch, logs=None):
        with open("given.txt", self.mode) as log:
            log.write(f"{epoch}\n")


def test_a_finished_call_adds_nothing_to_a_log_however_that_is_extended():
    for _ in range(2):
        script(by_us, Extending(), Writing("a"))
    assert Path("read.txt").read_text() == Path("given.txt").read_text() == "0\n1\n2\n"


IN_CLASSES = """
import types
import keras

class Stats:
    best = 9.0
    calls = 0

state = types.SimpleNamespace(inner=types.SimpleNamespace(total=0.0))

class Tracking(keras.callbacks.Callback):
    losses = []
    batches = 0

    def on_train_batch_end(self, batch, logs=None):
        Stats.best = min(Stats.best, logs["loss"])
        Stats.calls += 1
        state.inner.total += logs["loss"]
        self.losses.append(logs["loss"])
        type(self).batches += 1
"""


def test_what_a_callback_keeps_in_classes_and_inner_objects_is_put_back():
    def numbers(fit):
        exec(IN_CLASSES, names := {"__name__": "users"})
        script(fit, names["Tracking"]())
        stats, tracking = names["Stats"], names["Tracking"]
        total = names["state"].inner.total
        return [stats.best, stats.calls, total, tracking.batches, *tracking.losses]

    with pytest.raises(Crash):
        numbers(functools.partial(by_us, hooks=[CrashAfter(at_steps=[7])]))
    for _ in range(2):  # The first resumes, and the second finds the call finished.
        assert numbers(by_us) == pytest.approx(numbers(by_keras), abs=1e-4)


def test_what_an_inherited_method_keeps_in_the_subclass_is_put_back():
    def batches(fit):
        exec(IN_CLASSES + "class Derived(Tracking): pass", names := {"__name__": "users"})
        script(fit, names["Derived"]())
        return names["Derived"].batches, names["Tracking"].batches, len(names["Tracking"].losses)

    with pytest.raises(Crash):
        batches(functools.partial(by_us, hooks=[CrashAfter(at_steps=[7])]))
    assert batches(by_us) == batches(by_keras)
