"""Lets `BackupAndRestore` work beside a run's own checkpoints.

The callback writes and deletes its backup as it does in Keras. It loads one only if that holds
work which the run does not: one that `Model.fit` or another run left. The run's own checkpoints
are exact, and survive a kill in mid-write, so they win over a backup that was made beside them.
"""

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence

from controller.cluster.workers import Workers
from controller.compat import keras_compat, keras_fit_private, optimizers_private
from controller.compat.variables import tf_variable
from controller.errors import ConfigError
from controller.hooks.keras_callbacks import callback_states
from controller.support import files
from controller.types import Callback, Model

_log = logging.getLogger("epicycle")

# While a call is unfinished, this file in the backup's folder names its run directory.
_MARKER = "epicycle_run"


class Backups:
    """The `BackupAndRestore` callbacks of one call.

    Attributes:
      is_loaded: Whether the call is to begin from a backup.
    """

    def __init__(self, callbacks: Sequence[Callback], directory: str) -> None:
        self.is_loaded = False
        self._directory = directory
        self._callbacks = [
            callback for callback in callbacks if callback_states.is_a(callback, "BackupAndRestore")
        ]
        for callback in self._callbacks:
            self._require_apart(callback)

    def take_up(self, model: Model, steps_per_epoch: int) -> int | None:
        """Has a new call begin from a backup, if there is one for it. Returns that one's epoch."""
        for callback in filter(self._has_other_work, self._callbacks):
            self.is_loaded = True
            if Workers.of(model.distribute_strategy).count > 1:
                raise ConfigError(
                    f"{_folder_of(callback)} holds a backup that this run did not make, and only "
                    "one worker can begin from such a backup. Finish that training with Model.fit, "
                    "or load its weights and remove the folder."
                )
            _log.warning(
                "This call goes on from the backup in %s, with its weights and its learning rate, "
                "as in Keras. To start afresh, remove that folder.",
                _folder_of(callback),
            )
            with model.distribute_strategy.scope():
                keras_compat.build_optimizer(model.optimizer, model.trainable_variables)
            variables = [*model.variables, *optimizers_private.optimizer_variables(model.optimizer)]
            with keras_compat.variables_restored(map(tf_variable, variables)):
                return keras_fit_private.epoch_of_backup(callback, model, steps_per_epoch)
        return None

    @contextlib.contextmanager
    def beginning(self, model: Model) -> Iterator[None]:
        """Is the context in which the callbacks get `on_train_begin`."""
        with contextlib.ExitStack() as cleanup:
            for callback in self._callbacks:
                cleanup.callback(keras_fit_private.forget_epoch_of_backup, model)
                if not self.is_loaded:
                    cleanup.enter_context(keras_fit_private.backup_ignored(callback))
            yield
        for callback in () if self.is_loaded else self._callbacks:
            files.make_directory(_folder_of(callback))
            files.write(_marker_of(callback), self._directory.encode())

    def release(self) -> None:
        """Leaves any backup that outlasts the call for a later one to load, as in Keras."""
        for callback in self._callbacks:
            if files.exists(_marker_of(callback)):
                files.remove(_marker_of(callback))

    def _has_other_work(self, callback: Callback) -> bool:
        marker = _marker_of(callback)
        if files.exists(marker) and files.read(marker) == self._directory.encode():
            return False
        return bool(set(files.list_names(_folder_of(callback))) - {_MARKER})

    def _require_apart(self, callback: Callback) -> None:
        folder = os.path.realpath(_folder_of(callback))
        if os.path.commonpath([folder, os.path.realpath(self._directory)]) == folder:
            raise ConfigError(
                f"BackupAndRestore deletes {_folder_of(callback)} when training ends, and "
                "model_dir is within that. Give them separate folders, or leave the callback out, "
                "since the run's own checkpoints do its work."
            )


def _folder_of(callback: Callback) -> str:
    return os.fspath(callback.backup_dir)


def _marker_of(callback: Callback) -> str:
    return os.path.join(_folder_of(callback), _MARKER)
