"""Trains an Experiment for a few steps and measures it. Each trial has a process to itself."""

import contextlib
import math
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence

import tensorflow as tf

from controller.engine.training.trainer import TaskTrainer
from controller.errors import ConfigError, Diverged
from controller.experiment import Experiment
from controller.jobs.tune import range_test
from controller.jobs.tune.findings import Outline, Pace, RateCurve
from controller.solver import optimizers

# A trial of memory or speed all but stands still, so that no rate can make it diverge.
_STANDING_STILL = 1e-9
_STEPS_FOR_MEMORY = 3
_WINDOWS = 5
_WINDOW_SECS = 0.3


def outline(experiment: Experiment) -> Outline:
    """Returns the settings that the other trials start from. It builds no model."""
    solver = experiment.solver
    return Outline(
        batch_size=experiment.arguments["batch_size"],
        replicas=experiment.replicas.count,
        accumulation_steps=solver.rules.accumulation_steps,
        precision=experiment.arguments["precision"],
        base_learning_rate=solver.arguments["base_learning_rate"],
        has_own_schedule=not isinstance(solver.arguments["learning_policy"], str),
    )


def take_a_few_steps(experiment: Experiment) -> bool:
    """Takes enough steps to reach the peak of memory, and returns whether XLA was used."""
    with _training(experiment) as trainer:
        experiment.require_settings_followed(trainer, evaluators={})
        trainer.train(tf.constant(_STEPS_FOR_MEMORY))
        return _uses_xla(trainer)


def time_steps(experiment: Experiment) -> Pace:
    """Returns the median pace of a few stretches of training, once all is compiled."""
    with _training(experiment) as trainer:
        experiment.require_settings_followed(trainer, evaluators={})  # A model may fix its dtypes.
        _secs_for(trainer, 2)
        count = 1
        while (secs := _secs_for(trainer, count)) < _WINDOW_SECS / 2:
            count *= 4
        count = math.ceil(count * _WINDOW_SECS / secs)
        windows = _WINDOWS if count > 1 else 2
        paces = [count / _secs_for(trainer, count) for _ in range(windows)]
        return Pace(steps_per_sec=statistics.median(paces), uses_xla=_uses_xla(trainer))


def raise_the_rate(experiment: Experiment, rates: Sequence[float]) -> RateCurve:
    """Takes one step at each of the rising `rates`, until the loss blows up."""
    with _training(experiment) as trainer:
        logs = trainer.train(tf.constant(1))
        own_rate = logs.get("learning_rate", 0.0) / _STANDING_STILL
        if not own_rate:
            raise ConfigError(
                "The range test scales the optimizer's learning rate, but that begins at 0, or no "
                "Keras optimizer has one. For tune, give the optimizer a constant rate."
            )
        losses: list[float] = []
        for rate in rates:
            trainer.set_rate_multiplier(rate / own_rate)
            try:
                logs = trainer.train(tf.constant(1))
            except Diverged:  # That is how a range test is meant to end.
                break
            # An optimizer's own schedule moves the rate that the multiplier applies to.
            own_rate *= logs["learning_rate"] / rate or 1
            losses.append(trainer.losses[-1])
            if range_test.has_blown_up(losses):
                break
        updaters = trainer.built.step.updaters.values()
        follows = [optimizers.follows_a_solver(each.keras_optimizer) for each in updaters]
        return RateCurve(rates=rates[: len(losses)], losses=losses, follows_solver=any(follows))


@contextlib.contextmanager
def _training(experiment: Experiment) -> Iterator[TaskTrainer]:
    """Yields a trainer at step 0, whose rate is next to nothing."""
    with tempfile.TemporaryDirectory() as no_run:
        trainer = experiment.build_trainer(no_run)
    with contextlib.closing(trainer.reader):
        trainer.set_rate_multiplier(_STANDING_STILL)
        trainer.prepare()
        yield trainer


def _secs_for(trainer: TaskTrainer, num_steps: int) -> float:
    began = time.perf_counter()
    trainer.train(tf.constant(num_steps))
    return time.perf_counter() - began


def _uses_xla(trainer: TaskTrainer) -> bool:
    return trainer.conditions()["XLA"] != "off"
