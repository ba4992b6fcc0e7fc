"""Finds what the user has asked for and the traced steps do not do, so that a run can refuse it.

A parameter of something that is switched off, such as `poly_learning_power` under another policy,
is not among these. The run is still the one that was asked for, so the Solver only warns of it.
"""

import dataclasses
import logging
from collections.abc import Collection, Iterable, Iterator, Sequence

from controller.compat import keras_compat
from controller.compat.variables import MODELS
from controller.engine.parts import ModelParts
from controller.engine.step.train_step import TrainStep
from controller.errors import ConfigError
from controller.solver import optimizers
from controller.solver.updater import is_kernel

_log = logging.getLogger("epicycle")

_RATE = (
    "learning_policy",
    "base_learning_rate",
    "warmup_steps",
    "poly_learning_power",
    "poly_end_learning_rate",
)
_DECAY = ("weight_decay", "adamw_weight_decay")
_RULES = (
    *_DECAY,
    "use_gradient_clipping",
    "backbone_learning_rate_multiplier",
    "accumulation_steps",
    "log_gradient_norm",
)
# The layer's attribute for each of the Solver's settings.
_BATCH_NORM = {
    "use_sync_batchnorm": "synchronized",
    "batchnorm_momentum": "momentum",
    "batchnorm_epsilon": "epsilon",
}


@dataclasses.dataclass(frozen=True)
class Ignored:
    """Something that was asked for and would not happen.

    Attributes:
      message: Names the cause and the remedy.
      settings: The gin parameters that ask for it.
    """

    message: str
    settings: Sequence[str] = ()


def find(step: TrainStep, parts: ModelParts, precision: str) -> Iterator[Ignored]:
    """Yields the Solver's settings, and the precision, that the training step does not follow."""
    is_applied = any(updater.is_used for updater in step.updaters.values())
    yield from _of_optimizer(parts, is_applied=is_applied)
    if not is_applied:
        yield from _changed(
            parts,
            _RULES,
            "train_step never applies the optimizer that it is given",
            "Call its apply_gradients",
        )
    elif not any(map(is_kernel, parts.variables.values())):
        yield from _changed(
            parts, _DECAY, "no variable has 'kernel' in its name", "Name those to decay so"
        )
    yield from _of_batch_norm(parts)
    yield from _of_precision(parts, precision)


def warn_of_precision(parts: ModelParts, precision: str) -> None:
    """Warns if a model that is only to be loaded keeps its own dtype, which it was trained in."""
    for ignored in _of_precision(parts, precision):
        _log.warning("%s", ignored.message)


def refuse(found: Iterable[Ignored], *, has_begun: bool, edited: Collection[str]) -> None:
    """Raises for the first of them, unless the run has trained that way so far.

    Args:
      has_begun: Whether the run goes on from a checkpoint.
      edited: The settings that differ from that checkpoint's.
    """
    for ignored in found:
        if not has_begun or any(setting in edited for setting in ignored.settings):
            raise ConfigError(ignored.message, setting=next(iter(ignored.settings), None))
        _log.warning("%s The run goes on as it began.", ignored.message)


def _of_optimizer(parts: ModelParts, *, is_applied: bool) -> Iterator[Ignored]:
    solver = parts.task.solver
    if is_applied:
        is_used = solver.has_built_optimizer
    else:  # The step may apply one that it finds on the model or the Task.
        is_used = any(map(optimizers.follows_a_solver, parts.optimizers.values()))
    if not is_used:
        # 'adamw' also switches on a decay, which holds for any optimizer.
        names = _RATE if solver.rules.adamw_weight_decay else ("optimizer", *_RATE)
        yield from _changed(
            parts,
            names,
            f"{type(parts.task).__name__} trains with an optimizer of its own",
            "Use self.solver.build_optimizer(model)",
        )
    elif optimizers.is_made(solver.arguments["optimizer"]):
        yield from _changed(
            parts,
            _RATE,
            "a Solver.optimizer that is bound with () keeps its own rate",
            "Bind it without the brackets",
        )


def _of_batch_norm(parts: ModelParts) -> Iterator[Ignored]:
    solver = parts.task.solver
    norms = [each for each in parts.layers.values() if isinstance(each, keras_compat.BATCH_NORMS)]
    if solver.has_made_batch_norm or not norms:
        return
    unmet = [
        name
        for name, attribute in _BATCH_NORM.items()
        if all(getattr(norm, attribute) != solver.arguments[name] for norm in norms)
    ]
    yield from _changed(
        parts,
        unmet,
        "the model's batch norm layers are not the Solver's",
        "Make them with self.solver.batch_norm()",
    )


def _of_precision(parts: ModelParts, precision: str) -> Iterator[Ignored]:
    """Yields the precision, if no layer with weights computes in it."""
    layers = [layer for layer in parts.layers.values() if not isinstance(layer, MODELS)]
    with_weights = [layer for layer in layers if layer.weights] or [parts.model]
    if precision not in ("float32", *(layer.compute_dtype for layer in with_weights)):
        yield Ignored(
            "Experiment.precision has no effect, since the model's layers have a dtype of their "
            "own, as those of a loaded model do. Make them in build_model with no dtype and load "
            "only the weights, or set Experiment.precision = 'float32'.",
            ["Experiment.precision"],
        )


def _changed(parts: ModelParts, names: Iterable[str], why: str, remedy: str) -> Iterator[Ignored]:
    """Yields those of the Solver's settings that are not at their defaults, if there are any."""
    defaults = {
        f"Solver.{name}": default for name, default in parts.task.solver.changed(names).items()
    }
    if defaults:
        verb = "has" if len(defaults) == 1 else "have"
        resets = ", ".join(f"{setting} = {default!r}" for setting, default in defaults.items())
        yield Ignored(
            f"{', '.join(defaults)} {verb} no effect, since {why}. {remedy}, or set {resets}.",
            list(defaults),
        )
