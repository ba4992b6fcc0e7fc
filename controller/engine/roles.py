"""The chief runs the Controller and its hooks. The other workers do as it says.

So all that depends on a clock, a signal or a score is decided once, and only the chief writes.
"""

import base64
import math
from typing import Any, NoReturn

import tensorflow as tf

from controller.checkpoints import manifest
from controller.cluster.heartbeat import Heartbeat
from controller.compat import adapted
from controller.engine.trainer import TaskTrainer
from controller.errors import ConfigError, RunError
from controller.support.interruption import Interruption

_NEED_EVERY_WORKER = ("fit", "evaluate", "predict", "predict_on_batch", "test_on_batch")
_SAME_WITHIN = 1e-3  # Workers on different processors may differ in their last bits.


class ChiefTrainer(TaskTrainer):
    def prepare(self) -> None:
        super().prepare()
        for method in _NEED_EVERY_WORKER:
            vars(self.model)[method] = _refuse_to_wait_for_ever

    def take_steps(self, num_steps: int) -> None:
        self.workers.exchange(["train", [num_steps, self.rate_multiplier.value]])
        super().take_steps(num_steps)
        for part in self.workers.exchange(None)[1:]:
            self.tally.merge(part)

    def restore(self, checkpoint: manifest.Checkpoint, state: Any) -> None:
        super().restore(checkpoint, state)
        self.workers.exchange(["restore", checkpoint.step])
        self.workers.exchange(None)  # Nothing may be pruned until all have read it.

    def input_positions(self, newest: manifest.Checkpoint | None) -> dict[str, tf.Tensor]:
        self.workers.exchange(["positions", None])
        positions = super().input_positions(newest)
        sizes = _weight_sizes(self)
        for their_sizes, theirs in self.workers.exchange(None)[1:]:
            for name, size in sizes.items():
                if not math.isclose(size, their_sizes.get(name, math.nan), rel_tol=_SAME_WITHIN):
                    raise RunError(
                        f"The workers hold different values of {name}, so nothing was saved. All "
                        "need the same config, and a hook, which runs on the chief alone, may not "
                        "change the model."
                    )
            for key, (dtype, text) in theirs.items():
                positions[key] = tf.io.parse_tensor(base64.b64decode(text), tf.as_dtype(dtype))
        return positions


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
        return _weight_sizes(trainer), {
            key: [
                value.dtype.name,
                base64.b64encode(tf.io.serialize_tensor(value).numpy()).decode(),
            ]
            for key, value in trainer.input_positions(None).items()
        }
    if command == "restore":
        checkpoint = manifest.read_checkpoint(directory, argument)
        trainer.restore(checkpoint, checkpoint.read_state()["trainer"])
        return None
    trainer.tally.reset()  # The chief keeps the running totals.
    num_steps, multiplier = argument
    trainer.set_rate_multiplier(multiplier)
    trainer.take_steps(num_steps)
    return trainer.tally.export()


def _weight_sizes(trainer: TaskTrainer) -> dict[str, float]:
    digest = adapted.digest(trainer.constants.tensors)
    return {"the adapted layers": int(digest[:4], 16) + 1.0} | {
        name: float(tf.reduce_sum(tf.abs(weight)))
        for name, weight in trainer.state.weights.items()
        if weight.trainable
    }


def _refuse_to_wait_for_ever(*_: Any, **__: Any) -> NoReturn:
    raise ConfigError(
        "With several workers, Keras's predict, evaluate and fit would wait for ever, since hooks "
        "run on the chief alone. Call the model instead: state.model(x, training=False)."
    )
