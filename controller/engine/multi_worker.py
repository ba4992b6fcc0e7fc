"""Trains on several workers: the chief runs the Controller and its hooks, and the rest follow it.

So all that depends on a clock, a signal or a score is decided once, and only the chief writes.
The chief sends each command as [name, arguments], which `FollowingWorker.obey` carries out.
"""

import contextlib
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

import tensorflow as tf

from controller.checkpoints import manifest
from controller.compat import adapted
from controller.engine.evaluation import distributed
from controller.engine.evaluation.scorer import Scorer
from controller.engine.training.trainer import TaskTrainer
from controller.errors import ConfigError, RunError
from controller.support.messages import describe_failure

_log = logging.getLogger("epicycle")

NEED_EVERY_WORKER = ("fit", "evaluate", "predict", "predict_on_batch", "test_on_batch")
_SAME_WITHIN = 1e-3  # Workers on different processors may differ in their last bits.


class ChiefTrainer(TaskTrainer):
    """The chief's trainer, which has the other workers take part in all that it does."""

    def prepare(self) -> None:
        super().prepare()
        for method in NEED_EVERY_WORKER:
            vars(self.model)[method] = _refuse_to_wait_for_ever

    def halt(self) -> None:
        super().halt()
        assert self._replicas.heartbeat
        self._replicas.heartbeat.is_stopping = True

    def share_evaluation(self, splits: Sequence[str]) -> None:
        # The others build their inputs only now, since the chief's may have been writing files.
        self.workers.exchange(["build", [splits]])

    def restore(self, checkpoint: manifest.Checkpoint) -> None:
        super().restore(checkpoint)
        self.workers.exchange(["restore", [checkpoint.step]])
        self.workers.exchange(None)  # Nothing may be pruned until all have read it.

    def input_positions(self) -> dict[str, tf.Tensor]:
        """Returns every worker's position, once it has checked that all hold the same weights."""
        self.workers.exchange(["positions", []])
        positions = super().input_positions()
        our_sizes = _weight_sizes(self)
        reports = self.workers.exchange(None)[1:]
        tensors = self.workers.exchange_tensors([])[1:]
        for (their_sizes, keys), values in zip(reports, tensors, strict=True):
            _require_same_weights(our_sizes, their_sizes)
            positions.update(zip(keys, values, strict=True))
        return positions

    def _begin_taking_steps(self, num_steps: int) -> None:
        self.workers.exchange(["train", [num_steps, self.rate_multiplier.value]])
        super()._begin_taking_steps(num_steps)

    def _results(self) -> dict[str, float]:
        for their_sums in self.workers.exchange(None)[1:]:
            self.accumulator.merge(their_sums)
        return super()._results()


class FollowingWorker:
    """A worker other than the chief. If it cannot evaluate, the chief does so alone."""

    def __init__(self, trainer: TaskTrainer, directory: str) -> None:
        self._trainer = trainer
        self._workers = trainer.workers
        self._directory = directory
        self._scorers: dict[str, Scorer] = {}
        self._failures: dict[str, str] = {}  # By split, why it cannot be evaluated here.

    def obey(self) -> NoReturn:
        """Carries out the chief's commands, until the heartbeat ends the process."""
        commands = self.commands()
        while True:
            name, arguments = self._workers.exchange(None)[0]
            commands[name](*arguments)

    def commands(self) -> dict[str, Callable[..., None]]:
        """Returns what carries out each command, by its name."""
        return {
            "train": self._train,
            "restore": self._restore,
            "positions": self._tell_positions,
            "build": self._build_evaluators,
            "evaluate": self._evaluate,
        }

    def _train(self, num_steps: int, multiplier: float) -> None:
        self._trainer.set_rate_multiplier(multiplier)
        self._trainer.train(tf.constant(num_steps))  # The chief keeps the running totals.
        self._workers.exchange(self._trainer.accumulator.export())

    def _restore(self, step: int) -> None:
        checkpoint = manifest.read_checkpoint(self._directory, step)
        self._trainer.restore(checkpoint)
        self._workers.exchange(None)

    def _tell_positions(self) -> None:
        positions = self._trainer.input_positions()
        self._workers.exchange([_weight_sizes(self._trainer), list(positions)])
        self._workers.exchange_tensors(list(positions.values()))

    def _build_evaluators(self, splits: Sequence[str]) -> None:
        for split in splits:
            scorer = Scorer(self._trainer.loader, [split], None, None)
            self._scorers[split] = scorer
            try:
                scorer.evaluators = scorer.build(self._trainer)
            except Exception as error:
                self._failures[split] = describe_failure(error)
                _log.warning("This worker cannot evaluate %r: %s", split, self._failures[split])

    def _evaluate(self, split: str, num_steps: int | None, held_step: int | None) -> None:
        """Scores this worker's share of a split, with the checkpoint of any `held_step`."""
        if split in self._failures or split not in self._scorers:
            distributed.decline(self._workers, self._failures.get(split, "it has no such split"))
            return
        scorer = self._scorers[split]
        with contextlib.ExitStack() as holding:
            try:
                if held_step is not None:
                    checkpoint = manifest.read_checkpoint(self._directory, held_step)
                    holding.enter_context(scorer.holding(checkpoint))
            except Exception as error:
                distributed.decline(self._workers, describe_failure(error))
            else:
                scorer.evaluators[split].take_share(num_steps)


def _weight_sizes(trainer: TaskTrainer) -> dict[str, float]:
    """Returns a number for each trainable weight and one for the adapted layers, to compare."""
    digest = adapted.digest(trainer.constants.tensors)
    sizes = {"the adapted layers": int(digest[:4], 16) + 1.0}
    for name, weight in trainer.state.weights.items():
        if weight.trainable:
            sizes[name] = float(tf.reduce_sum(tf.abs(weight)))
    return sizes


def _require_same_weights(ours: Mapping[str, float], theirs: Mapping[str, float]) -> None:
    for name, size in ours.items():
        if not math.isclose(size, theirs.get(name, math.nan), rel_tol=_SAME_WITHIN):
            raise RunError(
                f"The workers hold different values of {name}, so nothing was saved. All "
                "need the same config, and a hook, which runs on the chief alone, may not "
                "change the model."
            )


def _refuse_to_wait_for_ever(*_: object, **__: object) -> NoReturn:
    raise ConfigError(
        "With several workers, Keras's predict, evaluate and fit would wait for ever, since hooks "
        "run on the chief alone. Call the model instead: state.model(x, training=False)."
    )
