"""A log that a user's callback writes has each row once, however often the call is launched."""

import contextlib
import csv
import json
import os
from pathlib import Path

import keras
import pandas as pd
import pytest

from tests.fitting import Crash, by_keras, by_us, forget_this_process, network, table

pytestmark = pytest.mark.launches


def appending(epoch, logs):
    with open("appended.txt", "a") as log:
        log.write(f"{epoch}\n")


def appending_a_table(epoch, logs):
    pd.DataFrame({"epoch": [epoch]}).to_csv("table.csv", mode="a", header=epoch == 0)


def rewriting(epoch, logs):
    path = Path("rewritten.json")
    rows = json.loads(path.read_text()) if path.exists() else []
    path.write_text(json.dumps([*rows, epoch]))


def replacing(epoch, logs):
    path = Path("replaced.json")
    rows = json.loads(path.read_text()) if path.exists() else []
    Path("draft").write_text(json.dumps([*rows, epoch]))
    os.replace("draft", path)


class Emptying(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        Path("emptied.json").write_text("[]")

    def on_epoch_end(self, epoch, logs=None):
        path = Path("emptied.json")
        path.write_text(json.dumps([*json.loads(path.read_text()), epoch]))


class Crashing(keras.callbacks.Callback):
    """Raises after the other callbacks have ended an epoch, which is after its checkpoint."""

    def on_epoch_end(self, epoch, logs=None):
        if epoch == int(os.environ.get("CRASH_IN", -1)):
            raise Crash


def script(fit, epochs, folder):
    """Trains in `folder`, and returns the text of each log."""
    forget_this_process()
    Path(folder).mkdir(exist_ok=True)
    with (
        contextlib.chdir(folder),
        open("rows.csv", "a") as rows,
        open("dicts.csv", "a") as dicts,
        open("anew.csv", "w") as anew,
    ):
        row_writer = csv.writer(rows)
        dict_writer = csv.DictWriter(dicts, ["epoch"])
        anew_writer = csv.writer(anew)
        functions = [
            *(appending, appending_a_table, rewriting, replacing),
            lambda epoch, logs: row_writer.writerow([epoch]),
            lambda epoch, logs: dict_writer.writerow({"epoch": epoch}),
            lambda epoch, logs: anew_writer.writerow([epoch]),
        ]
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=each) for each in functions]
        fit(network(), *table(), epochs=epochs, callbacks=[*callbacks, Emptying(), Crashing()])
    return {path.name: path.read_text() for path in Path(folder).glob("*.*")}


def test_each_row_is_there_once_after_crashes(monkeypatch):
    expected = script(by_keras, 3, "keras")
    for epoch in ("0", "1"):
        monkeypatch.setenv("CRASH_IN", epoch)
        with pytest.raises(Crash):
            script(by_us, 3, "ours")
    monkeypatch.delenv("CRASH_IN")
    assert script(by_us, 3, "ours") == expected
    assert not Path("ours/run/positions").exists()  # The copies of the logs were there.
    assert script(by_us, 3, "ours") == expected


def test_each_row_is_there_once_after_more_epochs():
    for epochs in (1, 2, 3):
        found = script(by_us, epochs, "ours")
    assert found == script(by_keras, 3, "keras")


class Noting(keras.callbacks.Callback):
    def __init__(self, path, key):
        super().__init__()
        self.path, self.key, self.values = path, key, []

    def on_epoch_end(self, epoch, logs=None):
        self.values.append(logs[self.key] * len(self.model.weights))
        with open(self.path, "a") as log:
            log.write(f"{logs[self.key]}\n")


def test_callbacks_of_one_class_keep_their_own_results_when_they_are_swapped():
    def results(order):
        forget_this_process()
        noting = [Noting("loss.txt", "loss"), Noting("val.txt", "val_loss")]
        loggers = [keras.callbacks.CSVLogger(f"{name}.csv", name) for name in ";|"]
        callbacks = [*noting[::order], *loggers[::order]]
        by_us(network(), *table(), epochs=2, validation_split=0.3, callbacks=callbacks)
        texts = {path.name: path.read_text() for path in Path().glob("*.*")}
        return [each.values for each in noting], texts

    assert results(1) == results(-1)


def launch(*functions, epochs=3):
    forget_this_process()
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=each) for each in functions]
    by_us(network(), *table(), epochs=epochs, callbacks=[*callbacks, Crashing()])


@pytest.mark.parametrize("crash_in", ["0", "1", "-1"])
def test_what_another_run_has_added_to_a_log_is_kept(crash_in, monkeypatch):
    monkeypatch.setenv("CRASH_IN", crash_in)
    with contextlib.suppress(Crash):
        launch(appending, rewriting, epochs=2)
    monkeypatch.delenv("CRASH_IN")
    appending("other", {})
    rewriting("other", {})
    launch(appending, rewriting)
    for rows in Path("appended.txt").read_text(), Path("rewritten.json").read_text():
        assert [rows.count(row) for row in ("other", "2")] == [1, 1]


def test_a_file_that_a_callback_has_moved_aside_is_not_lost(monkeypatch):
    def moving_aside(epoch, logs):
        if os.path.exists("results.txt"):
            os.rename("results.txt", "earlier.txt")
        appending(epoch, logs)

    Path("results.txt").write_text("of last week")
    os.utime("results.txt", (0, 0))
    monkeypatch.setenv("CRASH_IN", "0")
    with pytest.raises(Crash):
        launch(moving_aside)
    monkeypatch.delenv("CRASH_IN")
    launch(moving_aside)
    assert Path("earlier.txt").read_text() == "of last week"
