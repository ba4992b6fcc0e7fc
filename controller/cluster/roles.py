"""The chief runs the Controller and its hooks. The other workers do as it says.

So all that depends on a clock, a signal or a score is decided once, and only the chief writes.
"""

import base64
from typing import Any, NoReturn

import tensorflow as tf

from controller.checkpoints import manifest
from controller.cluster.heartbeat import Heartbeat
from controller.hooks.base import BuiltinHook, Stage, State
from controller.interruption import Interruption
from controller.runners.trainer import TaskTrainer


class ChiefTrainer(TaskTrainer):
    def advance(self, num_steps: int) -> int:
        self.workers.exchange(["advance", num_steps])
        taken = super().advance(num_steps)
        for part in self.workers.exchange(None)[1:]:
            self.tally.merge(part)
        return taken

    def restore(self, checkpoint: manifest.Checkpoint, state: Any) -> None:
        super().restore(checkpoint, state)
        self.workers.exchange(["restore", checkpoint.step])
        self.workers.exchange(None)  # Nothing may be pruned until all have read it.

    def input_positions(self) -> dict[str, tf.Tensor]:
        self.workers.exchange(["positions", None])
        positions = super().input_positions()
        for theirs in self.workers.exchange(None)[1:]:
            for key, (dtype, text) in theirs.items():
                positions[key] = tf.io.parse_tensor(base64.b64decode(text), tf.as_dtype(dtype))
        return positions


class RelayHook(BuiltinHook):
    """Makes a signal to any worker stop the chief."""

    stage = Stage.SETUP

    def __init__(self, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat

    def on_start(self, state: State) -> None:
        self._heartbeat.on_signal = self.run.interruption.stop_on


def follow(trainer: TaskTrainer, directory: str, heartbeat: Heartbeat) -> NoReturn:
    """Obeys until the heartbeat ends the process."""

    def tell_the_chief() -> None:
        heartbeat.signal = interruption.exit_code - 128

    interruption = Interruption(tell_the_chief)
    with interruption.watching():
        while True:
            command, argument = trainer.workers.exchange(None)[0]
            trainer.workers.exchange(_obey(trainer, directory, command, argument))


def _obey(trainer: TaskTrainer, directory: str, command: str, argument: Any) -> Any:
    if command == "positions":
        return {
            key: [
                value.dtype.name,
                base64.b64encode(tf.io.serialize_tensor(value).numpy()).decode(),
            ]
            for key, value in trainer.input_positions().items()
        }
    if command == "restore":
        checkpoint = manifest.read_checkpoint(directory, argument)
        trainer.restore(checkpoint, checkpoint.read_state()["trainer"])
        return None
    trainer.reset_averages()  # The chief keeps the running totals.
    trainer.advance(argument)
    return trainer.tally.export()
